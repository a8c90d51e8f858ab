"""The request layer as the doors see it: refusals are quick and counted, and it can be shut."""

from lockstep.cluster.requests.layer import RequestLayer
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.cluster.router.backend import RouterBackend
from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.model import ModelBundle
from lockstep.protos.requests import Request, RequestStream


class GatedLayer(RequestLayer):
    """Once `shut` is set, new requests are refused and those in flight go on."""

    def __init__(
        self, bundle: ModelBundle, config: RequestConfig, router: RouterBackend, ledger: Ledger
    ) -> None:
        super().__init__(bundle, config, router, ledger)
        self.shut = False
        self._router = router
        self._ledger = ledger

    async def _admit(self, request: Request, timeline: Timeline) -> RequestStream:
        try:
            if self.shut:
                raise UnavailableError("the server is shutting down")
            self._router.expect_request()  # under overload, spend nothing on tokenizing
            return await super()._admit(request, timeline)
        except LockstepError as error:
            self._ledger.count_refusal(error)
            raise
