"""The one event loop on which all of a process's asyncio clients make their calls.

`grpc.aio` polls for all of a process's event loops through one socket, over which they race, and
it never forgets a loop that has closed. So this loop lives as long as the process, and callers may
use any loop they like.
"""

import asyncio
import gc
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from lockstep.protos.errors import UnavailableError

T = TypeVar("T")


def _hide_garbage_from_forks() -> None:
    """A fork that collected its parent's gRPC calls would crash or hang, and stall the parent."""
    was_enabled: list[bool] = []

    def pause() -> None:
        was_enabled.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if was_enabled and was_enabled.pop():
            gc.enable()

    def resume_in_child() -> None:
        gc.freeze()
        while was_enabled:  # other threads' forks, which overlapped this one, never end here
            resume()

    os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=resume_in_child)


class _GrpcLoop:
    """The loop that `grpc.aio` runs on, started at first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started_in: int | None = None

    def check_usable(self) -> None:
        """Raise in a fork, which has the loop and gRPC's state but none of their threads."""
        if self._started_in not in (None, os.getpid()):
            raise UnavailableError(
                "this process was forked from one that had used a cluster, and gRPC's asyncio "
                "client does not survive a fork: start workers with multiprocessing's 'spawn' "
                "method, or fork them first"
            )

    def submit(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        try:
            self.check_usable()
        except UnavailableError:
            work.close()
            raise
        with self._lock:
            if self._loop is None:
                self._started_in = os.getpid()
                _hide_garbage_from_forks()
                self._loop = asyncio.new_event_loop()
                run = self._loop.run_forever
                threading.Thread(target=run, name="lockstep-grpc", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)


GRPC_LOOP = _GrpcLoop()
