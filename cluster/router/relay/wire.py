"""Calls in both directions between a door's process and the router's, in order, on one socket.

A gRPC stream would cost the router several times as much for each message. Both ends are one build,
as Ray's are, so values travel as pickles, and none is read from a peer that lacks the secret,
or sent to one. Each end proves that it has it by signing a challenge of the other's.
"""

import asyncio
import hmac
import inspect
import itertools
import logging
import pickle
import secrets
import struct
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import fields
from operator import attrgetter
from typing import Any, cast

from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.tokens.sequences import SequenceUpdate

logger = logging.getLogger(__name__)

# An update as a plain tuple, which pickles ten times as fast. `SequenceUpdate(*row)` undoes it.
row_of = attrgetter(*(field.name for field in fields(SequenceUpdate)))

_LENGTH = struct.Struct("<Q")
_PROOF_TIMEOUT_S = 30.0
_PROOF_BYTES = 32  # of a challenge, and of its signature
# A message is a name, a number and a value. These two names answer the call with that number.
_RESULT, _ERROR = "result", "error"

Handlers = Mapping[str, Callable[..., Any]]


class Wire(asyncio.Protocol):
    """One end. What is sent in one turn of the loop goes as one frame.

    A handler that returns an awaitable is answered when that ends, and holds up no other.
    """

    def __init__(
        self, secret: str, handlers: Handlers, on_lost: Callable[[], None], *, is_server: bool
    ) -> None:
        self.is_lost = False
        self._secret = secret.encode()
        self._is_server = is_server
        self._challenge = secrets.token_bytes(_PROOF_BYTES)
        self._has_signed = False
        self._awaits_proof = True
        self._handlers = handlers
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._outbox: list[tuple[str, int, Any]] = []
        self._numbers = itertools.count(1)  # 0 wants no answer
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def tell(self, name: str, *arguments: Any) -> None:
        """Call a handler of the other end, and want no answer."""
        self._send(name, 0, arguments)

    def ask(self, name: str, *arguments: Any) -> asyncio.Future[Any]:
        """Its result or its error, or `UnavailableError` if the link is lost first."""
        answer = self._loop.create_future()
        if self.is_lost:
            answer.set_exception(_lost())
        else:
            self._answers[number := next(self._numbers)] = answer
            self._send(name, number, arguments)
        return answer

    def flush(self) -> None:
        """Write now what would be written at the end of this turn."""
        if self._awaits_proof:
            return
        messages, self._outbox = self._outbox, []
        if not messages or self.is_lost:
            return
        try:
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        except Exception:  # With these messages gone, their callers would wait for ever.
            logger.exception("A message between a door and the router could not be sent")
            self._transport.abort()
        else:
            self._transport.write(_LENGTH.pack(len(data)) + data)

    def close(self) -> None:
        """End the link at once. `on_lost` is called once, however the link ends."""
        if self.is_lost:
            return
        self.is_lost = True
        self._transport.abort()
        answers, self._answers = self._answers, {}
        for answer in answers.values():
            if not answer.done():
                answer.set_exception(_lost())
        self._on_lost()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._challenge)
        self._loop.call_later(_PROOF_TIMEOUT_S, self._close_if_unproved)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if self._awaits_proof and not self._take_proof():
            return
        while len(received) >= _LENGTH.size and not self.is_lost:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages = pickle.loads(received[_LENGTH.size : end])
            del received[:end]
            for message in messages:
                if not self.is_lost:
                    self._receive(*message)
        self.flush()

    def _take_proof(self) -> bool:
        """The other end's challenge comes first, and then its signature of ours."""
        received, size = self._received, _PROOF_BYTES
        if len(received) >= size and not self._has_signed:
            self._has_signed = True
            self._transport.write(self._signature(bytes(received[:size]), self._is_server))
        if len(received) >= 2 * size:
            expected = self._signature(self._challenge, not self._is_server)
            self._awaits_proof = not hmac.compare_digest(received[size : 2 * size], expected)
            del received[: 2 * size]
            self._close_if_unproved()
        return not self._awaits_proof

    def _signature(self, challenge: bytes, by_server: bool) -> bytes:
        """It names its side, so that no end can be given its own signature back."""
        return hmac.digest(self._secret, bytes([by_server]) + challenge, "sha256")

    def _close_if_unproved(self) -> None:
        if self._awaits_proof:
            self.close()

    def _send(self, name: str, number: int, value: Any) -> None:
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append((name, number, value))

    def _receive(self, name: str, number: int, value: Any) -> None:
        if name in (_RESULT, _ERROR):
            if not (answer := self._answers.pop(number)).cancelled():
                (answer.set_result if name == _RESULT else answer.set_exception)(value)
            return
        try:
            result = self._handlers[name](*value)
        except Exception as error:
            self._fail(name, number, error)
            return
        if result is not None and inspect.isawaitable(result):
            self._tasks.add(task := self._loop.create_task(self._finish(name, number, result)))
            task.add_done_callback(self._tasks.discard)
        elif number:
            self._send(_RESULT, number, result)

    async def _finish(self, name: str, number: int, work: Awaitable[Any]) -> None:
        try:
            result = await work
        except Exception as error:
            self._fail(name, number, error)
        else:
            if number:
                self._send(_RESULT, number, result)

    def _fail(self, name: str, number: int, error: Exception) -> None:
        if not isinstance(error, LockstepError):
            logger.error("The call %r between a door and the router failed", name, exc_info=error)
            error = LockstepError("internal error; the server's log has the cause")
        if number:
            self._send(_ERROR, number, error)


def _lost() -> UnavailableError:
    return UnavailableError("the link between this door and the router was lost")
