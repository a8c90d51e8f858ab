"""An event loop on a thread of its own, which blocking and async callers can both use."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any, TypeVar

from lockstep.protos.errors import UnavailableError

T = TypeVar("T")


class LoopThread:
    """Cancelling or interrupting a caller cancels its coroutine; stopping fails every caller."""

    def __init__(self, on_stop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()  # a finalizer may call `stop` while it is held
        self._stopped = False
        self._cause: str | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._serve, args=(on_stop,), name="lockstep-loop", daemon=True
        )
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block for its result."""
        # A queue is much quicker than a pair of chained futures, and a short call notices that.
        ended: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        started: list[asyncio.Task[T]] = []

        def start() -> None:
            started.append(self._loop.create_task(self._guard(coroutine)))
            started[0].add_done_callback(ended.put)

        try:
            with self._lock:
                self._check_open(coroutine)
                self._loop.call_soon_threadsafe(start)
            task = ended.get()
        except UnavailableError:
            raise
        except BaseException:
            self.soon(lambda: started and started[0].cancel())
            raise
        return task.result()

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await its result from another loop."""
        with self._lock:
            self._check_open(coroutine)
            future = asyncio.run_coroutine_threadsafe(self._guard(coroutine), self._loop)
        return await asyncio.wrap_future(future)

    def soon(self, callback: Callable[[], object]) -> None:
        """Run a callback on the loop, unless that has stopped."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def stop(self, cause: str | None = None) -> None:
        """Cancel what runs, await `on_stop`, and end the thread. Callers are told the `cause`."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._stopped:
                self._cause, self._stopped = cause, True
                self._loop.call_soon_threadsafe(self._loop.stop)
        # The collector may run a finalizer on any thread, even one that `on_stop` waits for.
        if not threading.current_thread().name.startswith("lockstep-"):
            self._thread.join()

    def _check_open(self, coroutine: Coroutine[Any, Any, T]) -> None:
        if not self._stopped and os.getpid() == self._pid:
            return
        coroutine.close()
        forked = "the engine belongs to the process that this one was forked from"
        raise UnavailableError((self._cause or "the engine is closed") if self._stopped else forked)

    async def _guard(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await coroutine
        except asyncio.CancelledError:
            if self._stopped:
                raise UnavailableError(self._cause or "the engine was closed") from None
            raise

    def _serve(self, on_stop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def wind_up() -> None:
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            await on_stop()

        with contextlib.closing(self._loop) as loop:
            loop.run_forever()
            loop.run_until_complete(wind_up())
