"""The leader's end of the group stream: orders go to the engine thread, and its steps come back."""

import asyncio
import contextlib
import hmac
import logging
import threading
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
import uvloop

from lockstep.protos.group_wire import codec
from lockstep.protos.group_wire import group_pb2 as pb
from lockstep.protos.group_wire.group_pb2_grpc import add_LeaderServicer_to_server
from lockstep.protos.tokens.sequences import GroupLoad, HeldPrefixes, SequenceUpdate, StepReport

if TYPE_CHECKING:
    from lockstep.workers.engine.thread import EngineThread

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_HANG_UP_S = 0.5
_MAX_REASON_CHARS = 1000  # the reason travels in a header, and gRPC limits those to 8 KiB


def merge_steps(steps: Sequence[Sequence[SequenceUpdate]]) -> tuple[SequenceUpdate, ...]:
    """The updates of consecutive steps, as one for each attempt of each sequence."""
    if len(steps) == 1:
        return tuple(steps[0])
    merged: dict[tuple[int, int], SequenceUpdate] = {}
    for updates in steps:
        for update in updates:
            key = update.sequence_id, update.attempt
            if (earlier := merged.get(key)) is not None:
                update.token_ids = earlier.token_ids + update.token_ids
                update.marks = earlier.marks + update.marks
                update.prompt_logprobs = earlier.prompt_logprobs
                if earlier.logprobs is not None:
                    update.logprobs = earlier.logprobs + (update.logprobs or ())
            merged[key] = update
    return tuple(merged.values())


class PrefixNews:
    """All that the engine has said of its prefixes, and what of that the router has yet to hear."""

    def __init__(self) -> None:
        self._address = ""
        self._held: set[int] = set()
        self._untold: dict[int, bool] | None = None

    def add(self, news: HeldPrefixes) -> None:
        self._address, untold = news.address, self._untold or {}
        for key, is_held in news.changes.items():
            if is_held != (key in self._held):
                self._held ^= {key}
                # A change that undoes an untold one leaves nothing to tell, so this stays small.
                if untold.pop(key, None) is None:
                    untold[key] = is_held
        self._untold = untold

    def start_over(self) -> None:
        """A new router knows nothing."""
        self._untold = dict.fromkeys(self._held, True) if self._address else None

    def take(self) -> HeldPrefixes | None:
        untold, self._untold = self._untold, None
        return None if untold is None else HeldPrefixes(self._address, untold)


class _Session:
    """One router's stream."""

    def __init__(self) -> None:
        self.steps: list[Sequence[SequenceUpdate]] = []
        self.credit = codec.REPORT_WINDOW
        self.due = True  # the first report tells the router that the group is there
        self.ending: str | None = None
        self.wake = asyncio.Event()

    def report_soon(self) -> None:
        self.due = True
        self.wake.set()

    def end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self.wake.set()


class GroupServer:
    """Serves one engine to the router, from an event loop on a thread of its own.

    Heartbeats come from that thread, so they keep their pace however long a step takes.
    """

    def __init__(self, secret: str, host: str) -> None:
        self._secret = secret.encode()
        self._host = f"[{host}]" if ":" in host else host
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stream", daemon=True)
        self._engine: EngineThread  # none of the calls made on it here blocks
        self._server: grpc.aio.Server | None = None
        self._session: _Session | None = None
        self._incarnation = 0
        self._load = GroupLoad()
        self._prefixes = PrefixNews()
        self._failure: str | None = None

    def start(self, engine: "EngineThread") -> str:
        """Listen on a free port, and return the address."""
        self._engine = engine
        self._thread.start()
        return f"{self._host}:{self._call(self._listen())}"

    def stop(self) -> None:
        """End the stream and stop listening. The engine is the caller's to stop."""
        if self._thread.is_alive():
            self._call(self._close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()

    def on_report(self, report: StepReport) -> None:
        """Pass on a step. Called on the engine thread."""
        with contextlib.suppress(RuntimeError):  # the loop is closed once the server has stopped
            self._loop.call_soon_threadsafe(self._add_step, report)

    def on_failure(self, cause: BaseException) -> None:
        """Tell the router that the engine is lost. Called on the engine thread."""
        logger.error("The engine stopped", exc_info=cause)
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._fail, f"the engine stopped: {cause!a}")

    async def Run(self, frames: AsyncIterator[pb.Frame], context: Any) -> None:
        """The `Leader.Run` call."""
        metadata = dict(context.invocation_metadata())
        if not hmac.compare_digest(metadata.get(codec.SECRET_KEY, "").encode(), self._secret):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong cluster secret")
        incarnation = int(metadata[codec.INCARNATION_KEY])
        if incarnation < self._incarnation:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "a newer router has connected")
        self._incarnation = incarnation
        session = self._open_session()
        reading = asyncio.create_task(self._read(session, frames))
        beating = asyncio.create_task(self._beat(session, float(metadata[codec.HEARTBEAT_KEY])))
        try:
            reason = (await self._write(session, context))[:_MAX_REASON_CHARS]
            if not reading.done():
                # gRPC loses the status if a write of the router's meets the end of the call. So
                # the router is told in a frame, and gets a moment to hang up first.
                await context.write(pb.Frame(ending=reason))
                await asyncio.wait([reading], timeout=_HANG_UP_S)
        finally:
            reading.cancel()
            beating.cancel()
            if self._session is session:
                self._drop_session("the stream ended")
        await context.abort(grpc.StatusCode.UNAVAILABLE, reason)

    def _call(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self) -> int:
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        add_LeaderServicer_to_server(self, self._server)  # type: ignore[arg-type]
        port = self._server.add_insecure_port(f"{self._host}:0")
        await self._server.start()
        return port

    async def _close(self) -> None:
        self._fail("the group was stopped")
        server, self._server = self._server, None
        if server is not None:
            await server.stop(grace=1.0)

    def _open_session(self) -> _Session:
        self._drop_session("another stream replaced this one")
        self._session = _Session()
        self._prefixes.start_over()
        if self._failure is not None:
            self._session.end(self._failure)
        return self._session

    def _drop_session(self, reason: str) -> None:
        """Forget the router, and the sequences that nobody else can deliver."""
        session, self._session = self._session, None
        if session is not None:
            session.end(reason)
            self._engine.abort_all()

    def _add_step(self, report: StepReport) -> None:
        self._load = report.load
        if report.prefixes:
            self._prefixes.add(report.prefixes)
        if self._session is not None:
            self._session.steps.append(report.updates)
            self._session.report_soon()

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        if self._session is not None:
            self._session.end(self._failure)

    async def _read(self, session: _Session, frames: AsyncIterator[pb.Frame]) -> None:
        joiner = codec.Joiner()
        try:
            async for frame in frames:
                if (data := joiner.add(frame)) is not None and session.ending is None:
                    self._obey(session, codec.decode_orders(data))
            session.end("the router closed the stream")
        except Exception as error:
            session.end(f"the router's orders could not be read: {error!a}")

    def _obey(self, session: _Session, orders: codec.Orders) -> None:
        if orders.aborts:
            self._engine.abort(orders.aborts)
        if orders.submissions:
            self._engine.submit(orders.submissions)
        session.credit += orders.credit
        if session.due:
            session.wake.set()

    async def _beat(self, session: _Session, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            session.report_soon()

    async def _write(self, session: _Session, context: Any) -> str:
        """Send reports until the session ends, and return why it did."""
        while session.ending is None:
            if not (session.due and session.credit):
                session.wake.clear()
                await session.wake.wait()
                continue
            steps, session.steps = session.steps, []
            session.due = False
            session.credit -= 1
            report = StepReport(merge_steps(steps), self._load, self._prefixes.take())
            for frame in codec.split(codec.encode_report(report, self._engine.stalled_s())):
                await context.write(frame)
        return session.ending
