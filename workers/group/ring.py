"""The connections that join the stages of a pipeline."""

import queue
import secrets
import threading

from lockstep.workers.group.links import JOIN_TIMEOUT_S
from lockstep.workers.group.star import Star
from lockstep.workers.pages.wire import listen

Address = tuple[str, int, bytes]  # a host, a port, and the key that it asks for


class RingPipe:
    """A `Pipe` over TCP. A thread does the sending, or a full ring would wait on itself."""

    def __init__(self, host: str) -> None:
        self._listener = listen(host)
        self.address: Address = (host, self._listener.getsockname()[1], secrets.token_bytes(32))
        # The queue needs no limit of its own: the leader keeps only so many batches in flight.
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._ends: list[Star] = []

    def join(self, next_stage: Address) -> None:
        """Connect to both neighbours. Every stage must call this at the same time."""
        host, port, key = next_stage
        self._to_next = Star.connect((host, port), 1, key, JOIN_TIMEOUT_S)
        self._from_before = Star.accept(self._listener, 2, self.address[2], JOIN_TIMEOUT_S)
        self._ends = [self._to_next, self._from_before]
        threading.Thread(target=self._write, name="lockstep-pipe", daemon=True).start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def receive(self) -> bytes:
        return self._from_before.broadcast(None, 1)

    def close(self) -> None:
        """A `receive` that waits, here or in the next stage, raises."""
        self._outbox.put(None)
        self._listener.close()
        for end in self._ends:
            end.close()

    def _write(self) -> None:
        try:
            while (message := self._outbox.get()) is not None:
                self._to_next.broadcast(message, 1)
        except OSError:
            self.close()  # so that this stage's next `receive` reports it
