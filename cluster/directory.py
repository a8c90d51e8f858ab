"""The served models by name, as the doors are given them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection

from lockstep.cluster.views import DirectoryView, Lineup, Listing
from lockstep.protos.checks import check_text
from lockstep.protos.errors import (
    DeadlineError,
    LockstepError,
    QueueFullError,
    UnavailableError,
    UnknownModelError,
)
from lockstep.protos.requests import RequestService

RefusalSink = Callable[[str, LockstepError], None]  # the model's name, and the refusal

# A held call has not been tokenized, so the queue's limit on tokens cannot bound its memory.
MAX_HELD_BYTES = 2**30  # for each model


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
        self._waiting: Counter[str] = Counter()
        self._waiting_bytes: Counter[str] = Counter()
        self._arrivals: Counter[str] = Counter()
        self._changed = asyncio.Event()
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
        self,
        name: object,
        among: Collection[str] | None = None,
        *,
        computes: bool = True,
        timeout_s: float | None = None,
        size_bytes: int = 0,
    ) -> AsyncIterator[RequestService]:
        """The service for one whole call, from its parsing to the last byte of its reply.

        A call that `computes` waits while its model is held, for `timeout_s` at most. One that
        only needs the tokenizer neither waits nor brings the model's groups back. `size_bytes`
        is the size of the request, which stays in memory while the call waits.
        """
        if computes:
            edition = (await self._admit(name, among, timeout_s, size_bytes)).edition
        else:
            edition = self.find(name, among).edition
        self._calls[edition] += 1
        try:
            yield self._services[edition]
        finally:
            self._calls[edition] -= 1
            if not self._calls[edition]:
                del self._calls[edition]

    def all_services(self) -> list[RequestService]:
        """The service of every edition, since a request to abort may run on one that drains."""
        return list(self._services.values())

    @property
    def num_waiting(self) -> int:
        """Calls that wait for a held model."""
        return self._waiting.total()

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
        waiting, arrivals = dict(+self._waiting), dict(self._arrivals)
        return DirectoryView(self._lineup.serial, dict(self._calls), waiting, arrivals)

    def close(self) -> None:
        """Refuse the calls that wait, and those that would."""
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _admit(
        self, name: object, among: Collection[str] | None, timeout_s: float | None, size_bytes: int
    ) -> Listing:
        listing = None
        try:
            listing = self.find(name, among)
            self._arrivals[listing.name] += 1
            return await self._wait(listing, timeout_s, size_bytes) if listing.held else listing
        except LockstepError as error:
            # A name that is not served has no counters, so the first model's take its refusal.
            for charged in [listing] if listing else self._lineup.listings[:1]:
                self._on_refused(charged.name, error)
            raise

    async def _wait(self, listing: Listing, timeout_s: float | None, size_bytes: int) -> Listing:
        name, why = listing.name, listing.held
        if (waiting := self._waiting[name]) >= max(listing.max_waiting, 1):
            raise QueueFullError(f"{name!r} {why}, and the queue is full, with {waiting} requests")
        if (held_bytes := self._waiting_bytes[name]) + size_bytes > MAX_HELD_BYTES:
            raise QueueFullError(f"{name!r} {why}, and the queue is full, with {held_bytes} bytes")
        own_limit = timeout_s is not None and timeout_s < listing.wait_s
        limit_s = timeout_s if own_limit else listing.wait_s
        self._waiting[name] += 1
        self._waiting_bytes[name] += size_bytes
        try:
            async with asyncio.timeout(limit_s):
                while (listing := self.find(name)).held:
                    if self._closed:
                        raise UnavailableError("the server is shutting down")
                    await self._changed.wait()
        except TimeoutError:
            kind = DeadlineError if own_limit else UnavailableError
            raise kind(f"{name!r} {why}, and was not ready in {limit_s:g} s") from None
        finally:
            self._waiting[name] -= 1
            self._waiting_bytes[name] -= size_bytes
        return listing
