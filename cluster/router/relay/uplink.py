"""A door's end of its link: stand-ins for all that a door finds in the router's own process."""

import asyncio
import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from lockstep.cluster.apis.responses.store import ResponseStore, Stored
from lockstep.cluster.router.pacing import Pacer
from lockstep.cluster.router.relay.news import RouterNews
from lockstep.cluster.router.relay.wire import Handlers, Wire
from lockstep.cluster.router.text import Footing
from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.tenants import Owner, Sender, Tenant
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission, UpdateSink

_STORE_WAIT_S = 60.0


class Uplink:
    """The `Ground` of a door's request layers.

    It counts in ledgers of its own, and empties them into the router's before a client can see what
    they have counted. So the counts outlive this process.
    """

    def __init__(self, secret: str, handlers: Handlers, on_lost: Callable[[], None]) -> None:
        self.news = RouterNews(False, 0, {})
        self.pacer = Pacer()
        self.sinks: dict[int, UpdateSink] = {}
        self._ledgers: defaultdict[str, Ledger] = defaultdict(lambda: Ledger(0))
        self._ids: Iterator[int] = iter(())
        self._batches: deque[list[tuple[Any, ...]]] = deque()
        self._has_batches = asyncio.Event()
        self._owes_counts = False
        own: Handlers = {"begin": self._begin, "news": self._note_news, "updates": self._queue}
        self.wire = Wire(secret, {**handlers, **own}, on_lost, is_server=False)

    def footing(self, number: int, model: str) -> Footing:
        edition = _RemoteEdition(self, number, ledger := self._ledgers[model])
        return Footing(edition, ledger, edition, edition.fingerprint, self._ids)

    def count_refusal(self, model: str, error: LockstepError) -> None:
        self._ledgers[model].count_refusal(error)
        self.count_soon()

    def count_soon(self) -> None:
        if not self._owes_counts:
            self._owes_counts = True
            asyncio.get_running_loop().call_soon(self._count_if_owed)

    def count(self) -> None:
        """Tell the router all that has been counted since the last time."""
        self._owes_counts = False
        for model, ledger in self._ledgers.items():
            if (entries := ledger.take()) is not None:
                self.wire.tell("count", model, entries)
        self.wire.flush()

    async def deliver_for_ever(self) -> None:
        """The pacer holds back only updates. The answers that let new requests in pass them."""
        while True:
            await self._has_batches.wait()
            await self.pacer.reading.wait()
            self.pacer.note_report()
            self.deliver()

    def deliver(self) -> None:
        """Give each update that has come to its sink."""
        self._has_batches.clear()
        sinks, batches = self.sinks, len(self._batches)
        while self._batches:
            for update in itertools.starmap(SequenceUpdate, self._batches.popleft()):
                if (sink := sinks.get(update.sequence_id)) is not None:
                    if update.finish is not None:
                        del sinks[update.sequence_id]
                    sink(update)
        self.wire.tell("acknowledge", batches)
        # No reader has run yet, so the router hears first. This door may die, and a client that has
        # its reply may at once ask another for the metrics, or send it a request with the same id.
        self.count()

    def _count_if_owed(self) -> None:
        if self._owes_counts:
            self.count()

    def _begin(self, first_id: int, step: int) -> None:
        self._ids = itertools.count(first_id, step)

    def _note_news(self, news: RouterNews) -> None:
        self.news = news

    def _queue(self, rows: list[tuple[Any, ...]]) -> None:
        self._batches.append(rows)
        self._has_batches.set()


class _RemoteEdition:
    """The `TokenBackend` and the `Admission` of one edition."""

    def __init__(self, uplink: Uplink, number: int, ledger: Ledger) -> None:
        self._uplink = uplink
        self._wire = uplink.wire
        self._number = number
        self._ledger = ledger
        self._known = ("", 0)  # what the router last said of it, which stands once it has gone

    def fingerprint(self) -> str:
        self._known = self._uplink.news.editions.get(self._number, self._known)
        return self._known[0]

    @property
    def max_sequence_tokens(self) -> int:
        return self._uplink.news.editions.get(self._number, self._known)[1]

    def submit(
        self, submissions: Sequence[Submission], sink: UpdateSink, *, admitted: bool = False
    ) -> Awaitable[None] | None:
        ids, sinks = [submission.sequence_id for submission in submissions], self._uplink.sinks
        sinks.update(dict.fromkeys(ids, sink))
        if admitted:
            self._wire.tell("submit", self._number, submissions, True)
            return None
        answer = self._wire.ask("submit", self._number, submissions, False)

        def forget_if_refused(_: object) -> None:
            if not answer.cancelled() and answer.exception() is not None:
                for sequence_id in ids:
                    sinks.pop(sequence_id, None)

        answer.add_done_callback(forget_if_refused)
        return answer

    def abort(self, sequence_ids: Sequence[int]) -> None:
        for sequence_id in sequence_ids:
            self._uplink.sinks.pop(sequence_id, None)
        self._wire.tell("abort", sequence_ids)

    def check(self, tenant: Tenant) -> None:
        self._uplink.pacer.note_arrival()

    async def enter(self, key: str, sender: Sender) -> None:
        await self._wire.ask("enter", self._number, key, sender)

    def leave(self, key: str, sender: Sender) -> None:
        self._wire.tell("leave", key, sender)
        self._uplink.count_soon()

    def bill(self, tenant: Tenant, tokens: int) -> None:
        if tenant.tokens_per_minute is not None:
            self._wire.tell("bill", tenant, tokens)

    def refused(self, error: LockstepError, tenant: Tenant) -> None:
        self._ledger.count_refusal(error, tenant.name)
        self._uplink.count()


class RemoteMonitor:
    """The router's `Monitor`. Every method that is not written here is a call to it."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink

    def serving(self) -> bool:
        return self._uplink.news.serving and not self._uplink.wire.is_lost

    def requests_in_flight(self) -> int:
        return self._uplink.news.in_flight

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return lambda *values, **named: self._uplink.wire.ask("monitor", method, values, named)


class RemoteStore:
    """The router's stored responses. `get` and `delete` are for other threads than the loop's."""

    def __init__(self, wire: Wire, config: DoorConfig) -> None:
        self.max_bytes = ResponseStore.of(config).max_bytes
        self._wire = wire
        self._loop = asyncio.get_running_loop()

    def put(self, owner: Owner, response_id: str, stored: Stored) -> bool:
        if fits := stored.size_bytes <= self.max_bytes:
            call = ("store", "put", owner, response_id, stored)
            self._loop.call_soon_threadsafe(self._wire.tell, *call)
        return fits

    def get(self, owner: Owner, response_id: str) -> Stored | None:
        stored: Stored | None = self._wait("get", owner, response_id)
        return stored

    def delete(self, owner: Owner, response_id: str) -> bool:
        return bool(self._wait("delete", owner, response_id))

    def trim(self) -> None:
        """The router does that itself."""

    async def settle(self) -> None:
        await asyncio.sleep(0)  # so that the latest `put` is sent first
        # The store is lost with the router, and a stream that has begun must still get its end.
        with contextlib.suppress(UnavailableError):
            await self._wire.ask("store", "settle")

    def _wait(self, *call: Any) -> Any:
        async def ask() -> Any:
            return await self._wire.ask("store", *call)

        try:
            return asyncio.run_coroutine_threadsafe(ask(), self._loop).result(_STORE_WAIT_S)
        except TimeoutError:
            raise UnavailableError("the router does not answer") from None
