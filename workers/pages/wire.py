"""Messages of raw bytes over TCP, for copies between ranks and between groups."""

import contextlib
import hmac
import socket
import struct
import threading
from collections.abc import Callable
from hashlib import sha256

import numpy as np

from lockstep.workers.pages.form import Bytes

_LENGTH = struct.Struct("<Q")
_GREETING_TIMEOUT_S = 5.0
_ACCEPT_RETRY_S = 0.1
MAX_CONNECTIONS = 64  # to one port. Any more are closed at once.


def listen(host: str) -> socket.socket:
    """A listener on a free port of this one address."""
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


def _greeting(secret: str) -> bytes:
    return sha256(b"pages " + secret.encode()).digest()


class Wire:
    """One connection. Every call raises `OSError` once it is broken, or past its time limit."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def dial(cls, address: str, secret: str, timeout_s: float | None) -> "Wire":
        host, _, port = address.rpartition(":")
        wire = cls(socket.create_connection((host, int(port)), _GREETING_TIMEOUT_S))
        wire.send(_greeting(secret))
        wire._socket.settimeout(timeout_s)
        return wire

    def send(self, message: bytes | Bytes) -> None:
        data = memoryview(message) if isinstance(message, bytes) else message.reshape(-1).data
        self._socket.sendall(_LENGTH.pack(len(data)))
        if data:
            self._socket.sendall(data)

    def receive(self, most_bytes: int) -> Bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).data)
        if length > most_bytes:
            raise ConnectionError(f"a message of {length} bytes came, and {most_bytes} were due")
        return self._read(length)

    def close(self) -> None:
        """A call that waits, at either end, raises."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, count: int) -> Bytes:
        buffer = np.empty(count, np.uint8)
        rest = buffer.data
        while rest:
            if not (received := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection is closed")
            rest = rest[received:]
        return buffer


class Port:
    """A listener whose callers wait until it is told how to `serve` them."""

    def __init__(self, host: str, secret: str, timeout_s: float | None) -> None:
        self._listener = listen(host)
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._greeting, self._timeout_s = _greeting(secret), timeout_s
        self._open: set[socket.socket] = set()
        self._closed = threading.Event()

    def serve(self, talk: Callable[[Wire], None]) -> None:
        """From now on, run `talk` on a thread of its own for each caller that knows the secret."""
        threading.Thread(target=self._accept, args=(talk,), name="page-port", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for each in (self._listener, *self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, talk: Callable[[Wire], None]) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:  # it is closed, a caller gave up, or descriptors are short for now
                    self._closed.wait(_ACCEPT_RETRY_S)
                    continue
                if len(self._open) >= MAX_CONNECTIONS:
                    connection.close()
                    continue
                self._open.add(connection)
                threading.Thread(target=self._answer, args=(connection, talk), daemon=True).start()

    def _answer(self, connection: socket.socket, talk: Callable[[Wire], None]) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                connection.settimeout(_GREETING_TIMEOUT_S)
                wire = Wire(connection)
                if hmac.compare_digest(wire.receive(len(self._greeting)).data, self._greeting):
                    connection.settimeout(self._timeout_s)
                    talk(wire)
        finally:
            self._open.discard(connection)
