"""Runs an engine on a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from queue import Empty, SimpleQueue

from lockstep.protos.config import FLUSH_TIMEOUT_S
from lockstep.protos.tokens.sequences import StepReport, Submission
from lockstep.workers.engine.engine import Engine

_RETRY_S = 0.002  # while all that runs waits for its grammar or its pages
_STOP_TIMEOUT_S = 10.0


class EngineThread:
    """Steps an engine while it has work, and sleeps otherwise.

    Any thread may call its methods; they take effect in order, before the next step. The
    callbacks run on the engine's thread. After `on_failure` nothing more happens.
    """

    def __init__(
        self,
        engine: Engine,
        on_report: Callable[[StepReport], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = self._is_closing = False
        self._busy_since_s: float | None = None
        self._thread = threading.Thread(
            target=self._run, args=(on_report, on_failure), name="lockstep-engine", daemon=True
        )
        self._thread.start()

    def submit(self, submissions: Iterable[Submission]) -> None:
        """See `Engine.submit`."""
        self._post(partial(self._engine.submit, tuple(submissions), self._engine.clock()))

    def abort(self, sequence_ids: Iterable[int]) -> None:
        """See `Engine.abort`. The step under way may still report them."""
        self._post(partial(self._engine.abort, tuple(sequence_ids)))

    def abort_all(self) -> None:
        """Free every sequence submitted so far."""
        self._post(self._engine.abort_all)

    def reset_prefix_cache(self, folder_too: bool = False) -> None:
        """See `Engine.reset_prefix_cache`."""
        self._post(partial(self._engine.reset_prefix_cache, folder_too))

    def finish(self) -> None:
        """Drop every sequence, see out the steps in flight, and wait until the engine is closed.

        Unlike `stop`, this leaves nothing on the links between ranks, so they can be used again.
        """

        def wind_up() -> None:
            self._engine.abort_all()
            while self._engine.has_work:
                self._engine.step()
            self._stopping = True

        self._post(wind_up)
        self._thread.join()

    def stalled_s(self) -> float:
        """How long it has had work and finished no step; 0 when idle."""
        since_s = self._busy_since_s
        return 0.0 if since_s is None else time.monotonic() - since_s

    def stop(self) -> None:
        """End after the step under way, and close the engine. A stuck step is left behind."""
        self._stopping = True
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_TIMEOUT_S)
            if self._is_closing:
                self._thread.join(FLUSH_TIMEOUT_S)

    def _post(self, command: Callable[[], None]) -> None:
        if not self._stopping:
            self._inbox.put(command)

    def _run(
        self, on_report: Callable[[StepReport], None], on_failure: Callable[[BaseException], None]
    ) -> None:
        try:
            self._serve(on_report)
            self._is_closing = True
            self._engine.close()
        except BaseException as error:
            stopped, self._stopping = self._stopping, True
            if not stopped:  # ranks that are shutting down may break the link first
                on_failure(error)

    def _serve(self, on_report: Callable[[StepReport], None]) -> None:
        while not self._stopping:
            if not self._engine.has_work:
                self._busy_since_s = None
                self._wait(None)
            self._busy_since_s = time.monotonic()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            if self._stopping:
                break
            if report := self._engine.step():
                on_report(report)
            else:
                self._wait(_RETRY_S)
        self._busy_since_s = None

    def _wait(self, timeout_s: float | None) -> None:
        try:
            command = self._inbox.get(timeout=timeout_s)
        except Empty:
            return
        command()
