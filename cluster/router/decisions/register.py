"""The requests in flight at every door and on every model, and each tenant's limits on them."""

import math
from collections import Counter

from lockstep.protos.errors import TenantLimitError, duplicate_request
from lockstep.protos.tenants import Sender, Tenant

_Visit = tuple[int, int]  # the number of a door, and of one HTTP request or RPC there


class Register:
    """One for the cluster. A request's key is its id, as `Tenant.own` gives it."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[str, _Visit]] = {}  # each with its tenant's name
        self._visits: dict[str, Counter[_Visit]] = {}  # by tenant: how many requests each holds
        # By tenant: the tokens that it has used and not yet regained, and when that was so.
        self._spent: dict[str, tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def enter(self, key: str, sender: Sender, door: int, now: float) -> None:
        """Book a request or refuse it. The limits are checked once for each visit."""
        tenant, visit = sender.tenant, (door, sender.visit)
        if key in self._entries:
            raise duplicate_request(sender.tenant.chosen(key))
        visits = self._visits.get(tenant.name) or Counter()
        if visit not in visits:
            self._check_limits(tenant, len(visits), now)
        self._entries[key] = tenant.name, visit
        self._visits[tenant.name] = visits
        visits[visit] += 1

    def leave(self, key: str, sender: Sender, door: int) -> None:
        """Forget a request, unless it was refused and the key is another's."""
        if self._entries.get(key) == (sender.tenant.name, (door, sender.visit)):
            self._forget(key)

    def bill(self, tenant: Tenant, tokens: int, now: float) -> None:
        """Count tokens against a tenant's limit. What passes it is a debt, and is waited off."""
        if tenant.tokens_per_minute is not None:
            self._spent[tenant.name] = self._spent_by(tenant, now) + tokens, now

    def door_of(self, key: str) -> int | None:
        return self._entries[key][1][0] if key in self._entries else None

    def lose_door(self, door: int) -> None:
        """Forget all that a door held."""
        for key in [key for key, (_, visit) in self._entries.items() if visit[0] == door]:
            self._forget(key)

    def in_flight(self) -> dict[str, int]:
        """Each tenant's visits."""
        return {name: len(visits) for name, visits in self._visits.items()}

    def _forget(self, key: str) -> None:
        name, visit = self._entries.pop(key)
        visits = self._visits[name]
        visits[visit] -= 1
        if not visits[visit]:
            visits.pop(visit)
            if not visits:
                del self._visits[name]

    def _spent_by(self, tenant: Tenant, now: float) -> float:
        tokens, at = self._spent.get(tenant.name, (0.0, now))
        return max(0.0, tokens - (now - at) * (tenant.tokens_per_minute or 0) / 60)

    def _check_limits(self, tenant: Tenant, in_flight: int, now: float) -> None:
        most = tenant.tokens_per_minute
        if most is not None and (over := self._spent_by(tenant, now) - most) >= 0:
            wait_s = math.floor(over * 60 / most) + 1
            raise TenantLimitError(
                f"the tenant {tenant.name!r} has used its {most} tokens a minute "
                f"(tokens-per-minute); try again in {wait_s} s",
                wait_s,
            )
        most = tenant.max_concurrent_requests
        if most is not None and in_flight >= most:
            raise TenantLimitError(
                f"the tenant {tenant.name!r} has {in_flight} requests in flight, and may have "
                f"{most} (max-concurrent-requests)"
            )
