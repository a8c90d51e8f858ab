"""A `TokenBackend` over an engine thread in this process: no Ray and no sockets."""

import asyncio
import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence

from lockstep.protos.config import GroupConfig
from lockstep.protos.errors import LockstepError, StartupError, UnavailableError
from lockstep.protos.model import ModelBundle
from lockstep.protos.tokens.sequences import (
    GroupLoad,
    SequenceUpdate,
    StepReport,
    Submission,
    UpdateSink,
)
from lockstep.workers.engine.thread import EngineThread
from lockstep.workers.loading.version import proving_version
from lockstep.workers.rank.backends import return_memory
from lockstep.workers.rank.start import start_engine

logger = logging.getLogger(__name__)


class EmbeddedBackend:
    """Loads the model on the calling thread, then serves the loop of its first `submit`.

    Its queue has no limit: the caller shares the process, and bounds what it sends.

    Waking the loop takes a core, and the GIL, from a step that may last only milliseconds. For a
    caller that streams nothing, `hold_s` lets tokens wait that long for others; a sequence's first
    and last are never held.
    """

    def __init__(self, bundle: ModelBundle, config: GroupConfig, hold_s: float = 0.0) -> None:
        engine = start_engine(bundle, config)
        self.capacity = engine.capacity
        self.open_pages: Callable[[str], None] = engine.open_pages  # given the fingerprint
        self.load = GroupLoad()
        self._config = config
        self._changing = threading.Lock()  # `close` waits for a load that is under way
        self._sinks: dict[int, UpdateSink] = {}
        self._unheard: set[int] = set()  # sequences with no update yet
        self._hold_s = hold_s
        self._held: list[SequenceUpdate] = []  # these two belong to the engine's thread
        self._due_s = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._failure: UnavailableError | None = None
        self._thread: EngineThread | None = EngineThread(engine, self._on_report, self._on_failure)

    @property
    def max_sequence_tokens(self) -> int:
        return self.capacity.max_sequence_tokens

    def submit(
        self, submissions: Sequence[Submission], sink: UpdateSink, *, admitted: bool = False
    ) -> None:
        self._loop = asyncio.get_running_loop()
        if not admitted:
            self.check_health()
        for submission in submissions:
            self._sinks[submission.sequence_id] = sink
            self._unheard.add(submission.sequence_id)
        if self._failure is not None:
            self._loop.call_soon(self._fail_all, self._failure)
        elif self._thread is not None:
            self._thread.submit(submissions)

    def check_health(self) -> None:
        """Raise `UnavailableError` if the engine has failed or been closed."""
        if self._failure is not None:
            raise UnavailableError(str(self._failure))

    def abort(self, sequence_ids: Sequence[int]) -> None:
        self._unheard.difference_update(sequence_ids)
        live = [i for i in sequence_ids if self._sinks.pop(i, None) is not None]
        if live and self._thread is not None:
            self._thread.abort(live)

    def reset_prefix_cache(self, folder_too: bool = False) -> None:
        """Forget every cached page, before any later submission starts."""
        if (thread := self._thread) is not None:
            thread.reset_prefix_cache(folder_too)

    def unload(self) -> None:
        """Free the weights and the pages, while no sequence is in flight. It blocks."""
        with self._changing:
            if self._thread is not None:
                self._thread.finish()
            self._thread, self.load = None, GroupLoad()
        return_memory(self._config.device)

    def load_again(self, bundle: ModelBundle) -> None:
        """Start another engine after `unload`, with these weights. It blocks."""
        with self._changing, contextlib.ExitStack() as unproven:
            self.check_health()
            try:
                with proving_version(bundle):
                    engine = start_engine(bundle, self._config, with_tower=self.capacity.has_tower)
                    unproven.callback(engine.close)
            except (LockstepError, OSError, RuntimeError, MemoryError) as error:
                traceback.clear_frames(error.__traceback__)  # the next load needs their memory
                known = isinstance(error, LockstepError)
                raise StartupError(str(error) if known else f"the load failed: {error!r}") from None
            unproven.pop_all()
            self.capacity, self.open_pages = engine.capacity, engine.open_pages
            self._thread = EngineThread(engine, self._on_report, self._on_failure)

    def close(self) -> None:
        """Stop the engine thread and let go of the weights and pages."""
        self._failure = UnavailableError("the engine is closed")
        with self._changing:
            thread, self._thread = self._thread, None
        if thread is not None:
            thread.stop()

    def _on_report(self, report: StepReport) -> None:
        self.load = report.load
        self._held += report.updates
        now_s = time.monotonic()
        if now_s < self._due_s and not (self._unheard or any(u.finish for u in report.updates)):
            return
        updates, self._held, self._due_s = self._held, [], now_s + self._hold_s
        if self._loop is not None and updates:
            with contextlib.suppress(RuntimeError):  # the loop closed first; nobody listens
                self._loop.call_soon_threadsafe(self._deliver, updates)

    def _on_failure(self, cause: BaseException) -> None:
        logger.error("The engine stopped", exc_info=cause)
        self._failure = UnavailableError(f"the engine stopped: {cause!r}")
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._fail_all, self._failure)

    def _deliver(self, updates: Sequence[SequenceUpdate]) -> None:
        for update in updates:
            self._unheard.discard(update.sequence_id)
            take = self._sinks.get if update.finish is None else self._sinks.pop
            if (sink := take(update.sequence_id, None)) is not None:
                sink(update)

    def _fail_all(self, error: UnavailableError) -> None:
        self._deliver([SequenceUpdate(i, 0, (), "error", error=error) for i in self._sinks])
