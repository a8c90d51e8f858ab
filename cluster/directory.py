"""The served models by name, as the doors are given them."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass

from lockstep.cluster.requests.bounds.portions import Stock
from lockstep.cluster.views import DirectoryView, Lineup, Listing
from lockstep.protos.errors import (
    DeadlineError,
    LockstepError,
    UnavailableError,
    UnknownModelError,
)
from lockstep.protos.reading.checks import check_text
from lockstep.protos.text.requests import RequestService

RefusalSink = Callable[[str, LockstepError], None]  # the model's name, and the refusal

# A held call has not been tokenized, so the queue's limit on tokens cannot bound its memory.
MAX_HELD_BYTES = 2**30  # for each model


@dataclass(slots=True, eq=False)
class Visit:
    """A call that computes, as a door knows it before parsing it. `serving` sets the last two."""

    key: str | None = None  # its request's id as `Tenant.own` gives it, if its client chose one
    size_bytes: int = 0  # of the request, which stays in memory while the call is held
    timeout_s: float | None = None
    held_s: float = 0.0
    is_aborted: bool = False  # while it was held, so none of its requests may reach a group


class Directory:
    """Lends each call the service of one edition, which is kept for as long as the call lasts.

    It knows of no group: the supervisor's `Lineup` comes in, and a `DirectoryView` goes back.
    `among` narrows any method to the models that have one of those names. Use it on one loop.
    """

    def __init__(self, on_refused: RefusalSink = lambda model, error: None) -> None:
        self._on_refused = on_refused
        self._lineup = Lineup()
        self._services: dict[int, RequestService] = {}
        self._calls: Counter[int] = Counter()
        # These are each model's room for held calls. Its listing says how many places it has.
        self._places: defaultdict[str, Stock] = defaultdict(lambda: Stock(0))
        self._memory: defaultdict[str, Stock] = defaultdict(lambda: Stock(MAX_HELD_BYTES))
        self._arrivals: Counter[str] = Counter()
        self._held: dict[str | None, dict[Visit, asyncio.Event]] = {}  # by key, the oldest first
        self._closed = False

    @classmethod
    async def of(cls, service: RequestService) -> "Directory":
        """A directory of one model, which never changes."""
        directory, info = cls(), await service.model_info()
        directory.add(0, service)
        directory.set_lineup(Lineup(1, (Listing((*info.names, *info.adapters), 0),)))
        return directory

    # For the doors.

    def find(self, name: object, among: Collection[str] | None = None) -> Listing:
        """The model that has this name, or an adapter of this name. No name means the first."""
        if name is not None:
            name = check_text("model", name)
        for listing in self.listings(among):
            if not name or name in listing.names:
                return listing
        raise self.unknown(name, among)

    def unknown(self, name: object, among: Collection[str] | None) -> UnknownModelError:
        """It has the same words for a hidden model as for none, and names only those `among`."""
        names = (
            x.names[:1] if among is None else [each for each in x.names if each in among]
            for x in self._lineup.listings
        )
        known = " or ".join(repr(each) for own in names for each in own)
        if not name:
            problem = f"a model must be named; use {known}" if known else "no model is served"
            return UnknownModelError(problem)
        advice = f"use {known}" if known else "nor is any other"
        return UnknownModelError(f"the model {str(name)[:200]!r} is not served; {advice}")

    def listings(self, among: Collection[str] | None = None) -> list[Listing]:
        """Every model, in the order in which they were first deployed."""
        listings = self._lineup.listings
        return [x for x in listings if among is None or any(name in among for name in x.names)]

    def services(self, among: Collection[str] | None = None) -> list[RequestService]:
        """The service that each of those models now sends its calls to."""
        return [self._services[listing.edition] for listing in self.listings(among)]

    @contextlib.asynccontextmanager
    async def serving(
        self, name: object, among: Collection[str] | None, visit: Visit | None
    ) -> AsyncIterator[RequestService]:
        """The service for one whole call, from its parsing to the last byte of its reply.

        A `visit` waits while its model is held. A call that only needs the tokenizer has none,
        and neither waits nor brings the model's groups back.
        """
        listing = self.find(name, among) if visit is None else await self._admit(name, among, visit)
        edition = listing.edition
        self._calls[edition] += 1
        try:
            yield self._services[edition]
        finally:
            self._calls[edition] -= 1
            if not self._calls[edition]:
                del self._calls[edition]

    async def abort(self, key: str) -> bool:
        """End the request that has this key, whether it is held or on any edition."""
        services = list(self._services.values())
        return any([await service.abort(key) for service in services]) or self.abort_held(key)

    def abort_held(self, key: str) -> bool:
        """End the wait of the oldest visit that has this key."""
        for visit, changed in self._held.get(key, {}).items():
            if not visit.is_aborted:
                visit.is_aborted = True
                changed.set()
                return True
        return False

    @property
    def num_waiting(self) -> int:
        """Calls that wait for a held model."""
        return sum(places.used for places in self._places.values())

    # For whoever keeps it.

    def add(self, edition: int, service: RequestService) -> None:
        """Take an edition's service, before any lineup names it."""
        self._services[edition] = service

    def remove(self, edition: int) -> None:
        """Forget an edition that the lineup no longer names."""
        self._services.pop(edition, None)

    def set_lineup(self, lineup: Lineup) -> None:
        """Take the supervisor's whole list of models, unless a later one came first."""
        if lineup.serial > self._lineup.serial:
            self._lineup = lineup
            self._wake()

    def view(self) -> DirectoryView:
        """A snapshot."""
        waiting = {name: places.used for name, places in self._places.items() if places.used}
        return DirectoryView(self._lineup.serial, dict(self._calls), waiting, dict(self._arrivals))

    def close(self) -> None:
        """Refuse the calls that wait, and those that would."""
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        for visits in self._held.values():
            for changed in visits.values():
                changed.set()

    async def _admit(self, name: object, among: Collection[str] | None, visit: Visit) -> Listing:
        listing = None
        try:
            listing = self.find(name, among)
            self._arrivals[listing.name] += 1
            return await self._wait(listing, visit) if listing.held else listing
        except LockstepError as error:
            # A name that is not served has no counters, so the first model's take its refusal.
            for charged in [listing] if listing else self._lineup.listings[:1]:
                self._on_refused(charged.name, error)
            raise

    async def _wait(self, listing: Listing, visit: Visit) -> Listing:
        name, why, timeout_s = listing.name, listing.held, visit.timeout_s
        places, memory = self._places[name], self._memory[name]
        places.size, full = max(listing.max_waiting, 1), f"{name!r} {why}, and the queue is full"
        # A time-out that is not valid is left for the request layer to refuse.
        own_limit = timeout_s is not None and 0 < timeout_s < listing.wait_s
        limit_s = timeout_s if own_limit else listing.wait_s
        try:
            with (
                places.holding(1, f"{full}, with {places.used} requests"),
                memory.holding(visit.size_bytes, f"{full}, with {memory.used} bytes"),
                self._holding(visit) as changed,
            ):
                async with asyncio.timeout(limit_s):
                    while (listing := self.find(name)).held and not visit.is_aborted:
                        if self._closed:
                            raise UnavailableError("the server is shutting down")
                        await changed.wait()
                        changed.clear()
        except TimeoutError:
            kind = DeadlineError if own_limit else UnavailableError
            raise kind(f"{name!r} {why}, and was not ready in {limit_s:g} s") from None
        return listing

    @contextlib.contextmanager
    def _holding(self, visit: Visit) -> Iterator[asyncio.Event]:
        """Time a visit's wait. The event is set whenever that may be over."""
        loop, visits = asyncio.get_running_loop(), self._held.setdefault(visit.key, {})
        visits[visit], since_s = asyncio.Event(), loop.time()
        try:
            yield visits[visit]
        finally:
            visit.held_s = loop.time() - since_s
            del visits[visit]
            if not visits:
                del self._held[visit.key]
