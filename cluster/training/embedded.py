"""The `Host` of a model that runs on a thread of this process."""

import asyncio
from collections.abc import Sequence

from lockstep.cluster.embedded import EmbeddedBackend
from lockstep.cluster.polling import wait_until
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.cluster.training.host import DRAIN_TIMEOUT_S
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import InvalidRequestError, UnavailableError
from lockstep.protos.model import Adapter, ModelBundle
from lockstep.protos.text.requests import RequestObserver
from lockstep.protos.training import NcclCommand
from lockstep.workers.loading.version import fingerprint_of
from lockstep.workers.rank.backends import card_of
from lockstep.workers.rank.rehearsal import rehearse

_POLL_S = 0.005


class EmbeddedHost:
    """It owns the request layer. Whoever starts a request there first waits for `is_open`."""

    def __init__(
        self,
        bundle: ModelBundle,
        config: ClusterConfig,
        backend: EmbeddedBackend,
        observer: RequestObserver,
    ) -> None:
        self.bundle = bundle
        self.is_open = asyncio.Event()
        self.is_open.set()
        self._config = config
        self._backend = backend
        self.fingerprint = self._fingerprint_of(bundle)
        backend.open_pages(self.fingerprint)
        self.layer = RequestLayer(
            bundle, config.requests, backend, observer, fingerprint=lambda: self.fingerprint
        )
        self.layer.log_parsers()

    async def hold(self, why: str, abort: bool) -> None:
        self.is_open.clear()
        if abort:
            self.layer.abort_all()
        if not await wait_until(lambda: not self.layer.num_in_flight, DRAIN_TIMEOUT_S, _POLL_S):
            raise UnavailableError(f"the requests in flight did not end in {DRAIN_TIMEOUT_S:g} s")

    async def release(self) -> None:
        self.is_open.set()

    async def share(self, copies: Sequence[str]) -> None:
        """There is no other host."""

    async def rehearse(self, bundle: ModelBundle, adapter: Adapter | None = None) -> None:
        await asyncio.to_thread(rehearse, bundle.model, adapter)

    async def amend(self, bundle: ModelBundle) -> None:
        self.bundle, self.fingerprint = bundle, self._fingerprint_of(bundle)
        self.layer.set_bundle(bundle)

    async def unload(self) -> None:
        await asyncio.to_thread(self._backend.unload)

    async def load(self, bundle: ModelBundle) -> None:
        await self.amend(bundle)
        await asyncio.to_thread(self._backend.load_again, bundle)
        await asyncio.to_thread(self._backend.open_pages, self.fingerprint)

    async def reset_prefix_cache(self, folder_too: bool) -> None:
        self._backend.reset_prefix_cache(folder_too)

    async def use_nccl(self, command: NcclCommand) -> None:
        raise InvalidRequestError("a model in the trainer's own process takes its tensors directly")

    def _fingerprint_of(self, bundle: ModelBundle) -> str:
        group = self._config.group
        return fingerprint_of(bundle, group, self._config.requests, card_of(group.device))
