"""Streaming clients that only count. A library's client costs as much as the server it measures."""

import asyncio
import contextlib
import json
import struct
from dataclasses import dataclass
from itertools import count

from router_bench.servers import WORD

from lockstep.protos import inference_pb2 as pb

STREAMS_PER_CONNECTION = 100  # of HTTP/2
_ID = "bench-"  # every message holds its request's id once
_ID_BYTES, _WORD_BYTES = _ID.encode(), WORD.encode()
_numbers = count()

# HTTP/2's frame types and flags, from RFC 9113.
_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE, _WINDOW_BYTES = 4, 2**31 - 2**16


@dataclass
class Tally:
    messages: int = 0
    tokens: int = 0

    def add(self, data):
        self.messages += data.count(_ID_BYTES)
        self.tokens += data.count(_WORD_BYTES)


class _HttpReader(asyncio.Protocol):
    def __init__(self, tally, streams):
        self.data_received = tally.add

    def connection_made(self, transport):
        fields = {"request_id": f"{_ID}{next(_numbers)}", "prompt": "Hi", "stream": True}
        body = json.dumps(fields)
        head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json"
        transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


class _GrpcReader(asyncio.Protocol):
    def __init__(self, tally, streams):
        self._tally, self._streams, self._rest = tally, streams, b""

    def connection_made(self, transport):
        self._transport = transport
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES))
        self._send(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WINDOW_BYTES))
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": "/lockstep.v1.Inference/Generate",
            ":authority": "127.0.0.1",
            "content-type": "application/grpc",
            "te": "trailers",
        }
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
        for stream in range(1, 2 * self._streams, 2):
            request = pb.GenerateRequest(request_id=f"{_ID}{next(_numbers)}", prompt="Hi")
            body = request.SerializeToString()
            self._send(_HEADERS, _END_HEADERS, stream, block)
            self._send(_DATA, _END_STREAM, stream, struct.pack(">BI", 0, len(body)) + body)

    def data_received(self, data):
        data, at = self._rest + data, 0
        while (end := at + 9 + int.from_bytes(data[at : at + 3], "big")) <= len(data):
            if data[at + 3] in (_SETTINGS, _PING) and not data[at + 4] & _ACK:
                kind = data[at + 3]
                self._send(kind, _ACK, 0, data[at + 9 : end] if kind == _PING else b"")
            at = end
        self._tally.add(data[:at])
        self._rest = data[at:]

    def _send(self, kind, flags, stream, payload):
        header = len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        self._transport.write(header + payload)


@contextlib.asynccontextmanager
async def reading(door, port, streams, per_connection=STREAMS_PER_CONNECTION):
    """Keep this many streams open, and count what comes."""
    reader, tally = {"http": _HttpReader, "grpc": _GrpcReader}[door], Tally()
    each = per_connection if door == "grpc" else 1
    connect = asyncio.get_running_loop().create_connection
    connections = await asyncio.gather(
        *(connect(lambda: reader(tally, each), "127.0.0.1", port) for _ in range(streams // each))
    )
    try:
        yield tally
    finally:
        for transport, _ in connections:
            transport.abort()
