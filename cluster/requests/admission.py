"""What the request layer asks before it admits a request, and what follows from its sender."""

from dataclasses import replace
from typing import Protocol, TypeVar

from lockstep.protos.errors import LockstepError
from lockstep.protos.tenants import Sender, Tenant
from lockstep.protos.text.pooling import PoolingRequest
from lockstep.protos.text.requests import Request

R = TypeVar("R", Request, PoolingRequest)


class Admission(Protocol):
    """A say in which requests are admitted, besides the layer's own checks.

    A `LockstepError` from `check` or `enter` refuses the request.
    """

    def check(self, tenant: Tenant) -> None:
        """A request has arrived, and nothing is spent on it yet."""

    async def enter(self, key: str, sender: Sender) -> None:
        """Its id is valid, and no other request of this layer has it."""

    def leave(self, key: str, sender: Sender) -> None:
        """It has ended. This follows every `enter`, even one that raised."""

    def bill(self, tenant: Tenant, tokens: int) -> None:
        """Its prompt when it is admitted, and its reply when it ends."""

    def refused(self, error: LockstepError, tenant: Tenant) -> None:
        """A request was refused, by `check` or by anything after it."""


class AdmitAll:
    """The `Admission` of a layer that serves its own process."""

    def check(self, tenant: Tenant) -> None:
        pass

    async def enter(self, key: str, sender: Sender) -> None:
        pass

    def leave(self, key: str, sender: Sender) -> None:
        pass

    def bill(self, tenant: Tenant, tokens: int) -> None:
        pass

    def refused(self, error: LockstepError, tenant: Tenant) -> None:
        pass


def as_its_tenant_may(request: R) -> tuple[R, tuple[str, ...]]:
    """A checked request with its tenant's own salt, call and priority, and any notice of that."""
    tenant, given_salt = request.sender.tenant, request.cache_salt or ""
    salt, priority = tenant.own(given_salt), tenant.priority(request.priority)
    call_id = request.call_id and tenant.own(request.call_id)
    if (salt, call_id, priority) == (given_salt, request.call_id, request.priority):
        return request, ()
    notice = f"priority {request.priority} has no effect: the best that this key has is {priority}"
    own = replace(request, cache_salt=salt, call_id=call_id, priority=priority)
    return own, (notice,) if request.priority not in (0, priority) else ()
