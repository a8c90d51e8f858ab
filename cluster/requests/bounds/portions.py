"""How tenants divide what a door has little of: its threads, and its memory for requests."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from functools import partial

from lockstep.protos.errors import QueueFullError, UnavailableError
from lockstep.protos.tenants import DEFAULT_TENANT, Tenant

# A door sets this for the task of each call, so it also covers the calls that only tokenize.
WORKING_FOR: ContextVar[Tenant] = ContextVar("working_for", default=DEFAULT_TENANT)

# A tenant gets no more once it holds over this many times what is free. So one alone stops at
# three quarters, two stop at six sevenths, and there is something left for the next to come.
_MOST_PER_FREE = 3


class Stock:
    """So many units, and who holds them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.held: Counter[Tenant] = Counter()

    @property
    def free(self) -> int:
        return self.size - self.used

    def has_had_enough(self, tenant: Tenant) -> bool:
        """Whether the rest is kept for others. `default` has no limits, and may take it all."""
        return self.held[tenant] > _MOST_PER_FREE * max(self.free, 0) and tenant != DEFAULT_TENANT

    def book(self, tenant: Tenant, change: int) -> None:
        self.used += change
        self.held[tenant] += change
        if not self.held[tenant]:
            del self.held[tenant]

    @contextlib.contextmanager
    def holding(self, amount: int, refusal: str) -> Iterator[None]:
        """Hold units at once, or raise `QueueFullError`. The last to get any may overdraw."""
        tenant = WORKING_FOR.get()
        if self.free <= 0 or self.has_had_enough(tenant):
            raise QueueFullError(refusal)
        self.book(tenant, amount)
        try:
            yield
        finally:
            self.book(tenant, -amount)


class Portions:
    """Units that are waited for. The tenant that holds the fewest for its weight goes next.

    Tenants that hold alike take turns, and each one's own waits end in the order of their coming.
    Units that are held for long need `keeps_some_free`, or a newcomer would wait as long.
    """

    def __init__(self, size: int, *, keeps_some_free: bool = False) -> None:
        self._stock = Stock(size)
        self._keeps_some_free = keeps_some_free
        self._waiting: dict[Tenant, OrderedDict[asyncio.Event, int]] = {}
        self._closed = False

    async def take(self, amount: int = 1) -> Callable[[], None]:
        """Wait for the units, and give the function that returns them. A raise holds none."""
        tenant, turn = WORKING_FOR.get(), asyncio.Event()
        give_back = partial(self._give_back, tenant, amount)
        self._waiting.setdefault(tenant, OrderedDict())[turn] = amount
        self._grant()
        try:
            await turn.wait()
            if self._closed:
                raise UnavailableError("the server is shutting down")
        except BaseException:
            if turn.is_set():
                give_back()
            else:
                self._leave_queue(tenant, turn)
                self._grant()
            raise
        return give_back

    @contextlib.asynccontextmanager
    async def holding(self, amount: int = 1) -> AsyncIterator[None]:
        give_back = await self.take(amount)
        try:
            yield
        finally:
            give_back()

    def close(self) -> None:
        """Refuse those that wait, and all that come later."""
        self._closed = True
        self._grant()

    def _give_back(self, tenant: Tenant, amount: int) -> None:
        self._stock.book(tenant, -amount)
        if tenant in self._waiting:  # It has had its turn, so it goes behind the others.
            self._waiting[tenant] = self._waiting.pop(tenant)
        self._grant()

    def _grant(self) -> None:
        """Nothing passes a wait that is next and does not fit yet, so large ones end too."""
        while (tenant := self._next_tenant()) is not None:
            turn, amount = next(iter(self._waiting[tenant].items()))
            if amount > self._stock.free and not self._closed:
                return
            self._leave_queue(tenant, turn)
            self._stock.book(tenant, amount)
            turn.set()

    def _next_tenant(self) -> Tenant | None:
        stock, tenants = self._stock, list(self._waiting)
        if self._keeps_some_free and not self._closed:
            tenants = [each for each in tenants if not stock.has_had_enough(each)]
        return min(tenants, key=lambda each: stock.held[each] / each.weight, default=None)

    def _leave_queue(self, tenant: Tenant, turn: asyncio.Event) -> None:
        del self._waiting[tenant][turn]
        if not self._waiting[tenant]:
            del self._waiting[tenant]
