"""The router's `Admission`: refusals are quick and counted, and it can be shut."""

from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.errors import LockstepError, UnavailableError


class Gate:
    """Once `shut` is set, new requests are refused and those in flight go on."""

    def __init__(self, router: RouterBackend, ledger: Ledger) -> None:
        self.shut = False
        self._router = router
        self._ledger = ledger

    def check(self) -> None:
        if self.shut:
            raise UnavailableError("the server is shutting down")
        self._router.expect_request()  # under overload, spend nothing on tokenizing

    def refused(self, error: LockstepError) -> None:
        self._ledger.count_refusal(error)
