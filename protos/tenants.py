"""Who sends a request, and what they are allowed. A tenant travels with each of its requests."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class Tenant:
    """An entry of the tenants file, without its keys. None means no limit."""

    name: str
    weight: float = 1.0
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    best_priority: int | None = None
    models: tuple[str, ...] | None = None

    def own(self, chosen: str) -> str:
        """A salt or an id that a client chose, in a form which no other tenant's can have."""
        if self.name == DEFAULT_TENANT.name and not chosen.startswith("\0"):
            return chosen
        return f"\0{self.name}\0{chosen}"

    def chosen(self, own: str) -> str:
        """The inverse of `own`."""
        return own.removeprefix(f"\0{self.name}\0")

    def priority(self, wanted: int) -> int:
        """The priority that a request gets if it asks for this one."""
        return wanted if self.best_priority is None else max(wanted, self.best_priority)


# Whoever holds the API key or the admin key, or needs no key.
DEFAULT_TENANT = Tenant("default")


class Sender(NamedTuple):
    """Only a door sets this on a request. It is in no body and on no public wire."""

    tenant: Tenant = DEFAULT_TENANT
    visit: int = 0  # the same for all the requests of one HTTP request or one RPC
    # If its id is in flight, the door sends the request again under another, so that is no refusal.
    has_spare_id: bool = False
    held_s: float = 0.0  # how long it has waited at the door, which counts against its time-out
    is_aborted: bool = False  # during that wait


class Owner(NamedTuple):
    """Who may find a stored response."""

    tenant: str
    digest: bytes = b""  # of its key, for the default tenant, whose keys share no response


@dataclass(frozen=True)
class TenantTable:
    """A tenants file, as it travels through the cluster. It holds no key."""

    by_digest: dict[bytes, Tenant] = field(default_factory=dict, repr=False)  # SHA-256 of a key

    @property
    def tenants(self) -> list[Tenant]:
        """Each once, in the file's order."""
        return list(dict.fromkeys(self.by_digest.values()))


class TenantSource(Protocol):
    """The tenants file, on the host that started the cluster."""

    def stamp(self) -> Hashable:
        """Something cheap that changes whenever the file does."""

    def read(self) -> TenantTable:
        """What it says now, or a `ConfigError` that names the line at fault and shows no key."""
