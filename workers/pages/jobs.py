"""Threads for the copies. A job is a generator, so that a simulation can take it bit by bit."""

import logging
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Protocol

logger = logging.getLogger(__name__)

Copying = Iterator[None]  # It yields between two batches.


class Runner(Protocol):
    """Takes jobs to their ends, apart from the engine's thread."""

    def run(self, job: Copying) -> None: ...

    def close(self) -> None: ...


class Threads:
    """A `Runner`. Its threads are daemons, as one that a dead disk holds must not delay an exit."""

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[Copying | None] = SimpleQueue()
        self._count = count
        for _ in range(count):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(self, job: Copying) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                for _ in job:
                    pass
            except Exception:
                logger.exception("A copy of KV pages failed, so they will be computed again")
