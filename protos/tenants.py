"""Who sends a request, and what they are allowed. A tenant travels with each of its requests."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Tenant:
    """An entry of the tenants file, without its keys. None means no limit."""

    name: str
    weight: float = 1.0
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    best_priority: int | None = None
    models: tuple[str, ...] | None = None

    def salt(self, cache_salt: str) -> str:
        """The salt of its prompts, which no other tenant's `cache_salt` can give."""
        if self.name == DEFAULT_TENANT.name and not cache_salt.startswith("\0"):
            return cache_salt
        return f"\0{self.name}\0{cache_salt}"

    def call_id(self, call_id: str | None) -> str:
        """The id of one of its calls, which likewise no other tenant's can equal."""
        return self.salt(call_id) if call_id else ""

    def priority(self, wanted: int) -> int:
        """The priority that a request gets if it asks for this one."""
        return wanted if self.best_priority is None else max(wanted, self.best_priority)


# Whoever holds the API key or the admin key, or needs no key.
DEFAULT_TENANT = Tenant("default")


class Sender(NamedTuple):
    """Only a door sets this on a request. It is in no body and on no public wire."""

    tenant: Tenant = DEFAULT_TENANT
    visit: int = 0  # the same for all the requests of one HTTP request or one RPC


@dataclass(frozen=True)
class TenantTable:
    """A tenants file, as it travels through the cluster. It holds no key."""

    by_digest: dict[bytes, Tenant] = field(default_factory=dict, repr=False)  # SHA-256 of a key

    @property
    def tenants(self) -> list[Tenant]:
        """Each once, in the file's order."""
        return list(dict.fromkeys(self.by_digest.values()))
