"""The router's `Admission`: refusals are quick and counted, and it can be shut."""

from time import monotonic

from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.router.decisions.register import Register
from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.tenants import Sender, Tenant


class Gate:
    """Once `shut` is set, new requests are refused and those in flight go on.

    All the gates of a cluster have one `register`.
    """

    def __init__(self, router: RouterBackend, ledger: Ledger, register: Register) -> None:
        self.shut = False
        self._router = router
        self._ledger = ledger
        self._register = register

    def check(self, tenant: Tenant) -> None:
        if self.shut:
            raise UnavailableError("the server is shutting down")
        self._router.expect_request(tenant)  # under overload, spend nothing on tokenizing

    async def enter(self, key: str, sender: Sender) -> None:
        self._register.enter(key, sender, 0, monotonic())

    def leave(self, key: str, sender: Sender) -> None:
        self._register.leave(key, sender, 0)

    def bill(self, tenant: Tenant, tokens: int) -> None:
        self._register.bill(tenant, tokens, monotonic())

    def refused(self, error: LockstepError, tenant: Tenant) -> None:
        self._ledger.count_refusal(error, tenant.name)
