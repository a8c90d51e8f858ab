"""Accepts HTTP connections up to a cap. At the cap, the longest idle one makes room."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable

logger = logging.getLogger(__name__)

# A connection that makes room closes a turn of the loop later, so a turn accepts only so many.
_ACCEPTS_PER_TURN = 32
_RETRY_S = 0.1


class Connections:
    """Owns a listener. The event loop's own server would accept until no descriptor is left."""

    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        cap: int,
    ) -> None:
        self._listener = listener
        self._new_protocol = new_protocol
        self._tls = tls
        self._cap = cap
        self._loop = asyncio.get_running_loop()
        # Both are keyed by descriptor. The connection that was used longest ago comes first.
        self._open: OrderedDict[int, socket.socket] = OrderedDict()
        self._requests: dict[int, asyncio.Task[object]] = {}
        self._opening: set[asyncio.Task[None]] = set()
        self._warned = False
        listener.setblocking(False)
        self._listen()

    def keep_during(self, request: asyncio.Task[object], descriptor: int) -> None:
        """Keep a connection from making room until its request's task has ended."""

        def release(_: object) -> None:
            if self._requests.get(descriptor) is request:
                del self._requests[descriptor]
                if descriptor in self._open:
                    self._open.move_to_end(descriptor)

        self._requests[descriptor] = request
        request.add_done_callback(release)

    def stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
        for task in self._opening:
            task.cancel()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        if len(self._open) + _ACCEPTS_PER_TURN > self._cap:
            for closed in [number for number, each in self._open.items() if each.fileno() < 0]:
                del self._open[closed]
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # the host is out of descriptors or memory, and the backlog can wait
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_RETRY_S, self._listen)
                return
            self._open.pop(connection.fileno(), None)
            if len(self._open) >= self._cap and not self._make_room():
                connection.close()
                continue
            self._open[connection.fileno()] = connection
            task = self._loop.create_task(self._serve(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _make_room(self) -> bool:
        if not self._warned:
            self._warned = True
            logger.warning(
                "The HTTP door is at its cap of %d connections, which follows from `ulimit -Hn`. "
                "Idle ones are closed to make room, and if none is idle, new ones are refused.",
                self._cap,
            )
        idle = next((number for number in self._open if number not in self._requests), None)
        if idle is not None:
            with contextlib.suppress(OSError):
                self._open.pop(idle).shutdown(socket.SHUT_RDWR)  # its transport then closes it
        return idle is not None

    async def _serve(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._new_protocol, connection, ssl=self._tls)
        except OSError:  # the client left, or failed its TLS handshake
            connection.close()
