"""TCP connections from each rank to rank 0, for messages that ranks may wait hours for."""

import contextlib
import hmac
import socket
import struct
import time

_LENGTH = struct.Struct("<Q")
_RANK = struct.Struct("<I")
_GREETING_TIMEOUT_S = 5.0
_COPY_BYTES = 2**17  # copying a shorter message behind its header costs less than a second send


class Star:
    """Broadcasts through rank 0. A waiting rank sleeps in the kernel, with no time limit."""

    def __init__(self, rank: int, peers: dict[int, socket.socket]) -> None:
        self._rank = rank
        self._peers = peers
        for peer in peers.values():
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def accept(cls, listener: socket.socket, size: int, key: bytes, timeout_s: float) -> "Star":
        """Rank 0's end. Connections that do not know `key` are dropped."""
        peers: dict[int, socket.socket] = {}
        deadline = time.monotonic() + timeout_s
        with listener:
            while len(peers) < size - 1:
                listener.settimeout(max(deadline - time.monotonic(), 0.001))
                try:
                    peer, _ = listener.accept()
                except TimeoutError:
                    missing = sorted(set(range(1, size)) - peers.keys())
                    raise TimeoutError(f"ranks {missing} did not connect to rank 0") from None
                rank = _read_greeting(peer, key)
                if rank is None:
                    peer.close()
                else:
                    peers[rank] = peer
        return cls(0, peers)

    @classmethod
    def connect(cls, address: tuple[str, int], rank: int, key: bytes, timeout_s: float) -> "Star":
        """Another rank's end."""
        leader = socket.create_connection(address, timeout_s)
        leader.sendall(key + _RANK.pack(rank))
        return cls(rank, {0: leader})

    def broadcast(self, message: bytes | None, source: int) -> bytes:
        if self._rank != source:
            message = _receive(self._peers[source if self._rank == 0 else 0])
        assert message is not None
        if self._rank in (0, source):
            header = _LENGTH.pack(len(message))
            parts = (header + message,) if len(message) < _COPY_BYTES else (header, message)
            for rank, peer in self._peers.items():
                if rank != source:
                    for part in parts:
                        peer.sendall(part)
        return message

    def close(self) -> None:
        """Wake every waiting call, here and on the other ranks, with an error."""
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            peer.close()


def _read_greeting(peer: socket.socket, key: bytes) -> int | None:
    peer.settimeout(_GREETING_TIMEOUT_S)
    try:
        greeting = _read(peer, len(key) + _RANK.size)
    except OSError:
        return None
    if not hmac.compare_digest(greeting[: len(key)], key):
        return None
    return int(_RANK.unpack(greeting[len(key) :])[0])


def _receive(peer: socket.socket) -> bytes:
    (length,) = _LENGTH.unpack(_read(peer, _LENGTH.size))
    return _read(peer, length)


def _read(peer: socket.socket, count: int) -> bytes:
    parts = []
    while count:
        part = peer.recv(count, socket.MSG_WAITALL)
        if not part:
            raise ConnectionError("the link between the ranks is closed")
        parts.append(part)
        count -= len(part)
    return b"".join(parts)
