"""What the doors ask of the cluster, apart from replies."""

from collections.abc import Mapping
from typing import Any, Protocol

from lockstep.protos.training import TrainingService


class Monitor(TrainingService, Protocol):
    """Health, figures and control. A `LockstepError` from any call reaches the client as such."""

    def serving(self) -> bool:
        """Whether any model can take a request now. Polled often, so it never blocks."""

    def requests_in_flight(self) -> int:
        """How many requests, from either door, are being prepared, waiting or running."""

    async def abort_elsewhere(self, key: str) -> bool:
        """End a request that another process's door holds. False if there is none."""

    async def metrics(self) -> bytes:
        """The Prometheus text exposition."""

    async def status(self) -> dict[str, Any]:
        """The JSON document behind `/status`."""

    async def scale(self, replicas: int, model: str | None = None) -> None:
        """Ask for this many groups, without waiting for them. One of several models is named."""

    async def deploy(self, options: Mapping[str, Any], reset: bool) -> dict[str, Any]:
        """Add a model or roll its name over, and then give its entry in `/status`."""

    async def undeploy(self, model: str) -> None:
        """Remove a model, once its requests have ended."""

    async def shutdown(self) -> None:
        """Ask the cluster to stop, without waiting for it: the reply still has to go out."""
