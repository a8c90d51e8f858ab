"""The `Host` of one edition of a cluster's model."""

import asyncio
from collections.abc import Sequence
from operator import methodcaller
from typing import NoReturn

from lockstep.cluster.polling import wait_until
from lockstep.cluster.supervision.actors import all_of, first_of
from lockstep.cluster.supervision.groups.group import Group
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.served import ServedModel
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.training.nccl import NcclLink
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.model import Adapter, ModelBundle
from lockstep.protos.training import NcclCommand

_POLL_S = 0.01
_ABORT_INTERVAL_S = 0.1


class ClusterHost:
    """Its calls are made inside `ServedModel.changing`."""

    def __init__(self, model: ServedModel, edition: Edition, router: RouterService) -> None:
        self._model = model
        self._edition = edition
        self._router = router
        self._nccl = NcclLink(model.name, edition)

    @property
    def bundle(self) -> ModelBundle:
        return self._edition.bundle

    @property
    def fingerprint(self) -> str:
        return self._edition.fingerprint

    async def hold(self, why: str, abort: bool) -> None:
        await first_of(self._model.hold(why), *([self._keep_aborting()] if abort else []))

    async def release(self) -> None:
        self._model.release()

    async def share(self, copies: Sequence[str]) -> None:
        for fleet in self._edition.fleets.values():
            fleet.deployment.copies[:] = copies
        await all_of(*(g.with_ranks(lambda ranks: ranks.share_copies()) for g in self._groups()))

    async def rehearse(self, bundle: ModelBundle, adapter: Adapter | None = None) -> None:
        """With no rank to ask, weights are tried by the load itself, but an adapter has to wait."""
        for group in self._groups():
            if await group.with_ranks(lambda ranks: ranks.rehearse(bundle.model, adapter)):
                return
        if adapter is not None:
            raise UnavailableError("no group is running, so none can check the adapter")

    async def amend(self, bundle: ModelBundle) -> None:
        await self._model.amend(bundle)

    async def unload(self) -> None:
        """The router lets go of the groups before they stop, or it would count each as lost."""
        fleets = self._edition.fleets.values()
        leaving, staying = [group for fleet in fleets for group in fleet.leaving], self._groups()
        for group in (*leaving, *staying):
            group.take_no_work()
        await self._router.deliver_roster()
        for group in leaving:
            group.withdraw()
        for group in staying:
            group.suspend()
        await self._router.deliver_roster()
        await all_of(*(group.unload() for group in staying))

    async def load(self, bundle: ModelBundle) -> None:
        """Weights that start on one group are sound. Another that fails is rebuilt with them."""
        await self._model.amend(bundle)
        stored = self._edition.stored_bundle
        loads = {g: asyncio.create_task(g.resume(stored)) for g in self._groups()}
        try:
            await _first_success([loads[group] for group in self._edition.fleet.staying])
            # Groups that are being rebuilt may take an hour to find their seats.
            if in_place := [load for group, load in loads.items() if group.state == "loading"]:
                await asyncio.wait(in_place)
            await self._wait_connected()
        finally:
            for load in loads.values():
                if not load.cancel() and not load.cancelled():
                    load.exception()  # the group has logged it

    async def reset_prefix_cache(self, folder_too: bool) -> None:
        """A group that is being rebuilt has no page to forget, but the folder outlives it."""
        reset = methodcaller("reset_prefix_cache", folder_too)
        done = await all_of(*(group.with_ranks(reset) for group in self._groups()))
        if folder_too and self._edition.config.group.cache.kv_cache_dir and not any(done):
            raise UnavailableError("no group is running, so none can empty kv_cache_dir")

    async def use_nccl(self, command: NcclCommand) -> None:
        await self._nccl.carry_out(command)

    def close(self) -> None:
        self._nccl.close()

    def _groups(self) -> list[Group]:
        return [group for fleet in self._edition.fleets.values() for group in fleet.staying]

    async def _keep_aborting(self) -> NoReturn:
        """A call that was let in just before the hold may start its requests later."""
        while True:
            await self._router.ask("abort_all", self._edition.number)
            await asyncio.sleep(_ABORT_INTERVAL_S)

    async def _wait_connected(self) -> None:
        """Until the router has a stream to each group, it would refuse the calls that wait."""
        config, fleet = self._edition.config.router, self._edition.fleet

        def is_connected() -> bool:
            return fleet.census().serving >= sum(group.state == "ready" for group in fleet.staying)

        await self._router.deliver_roster()
        await wait_until(is_connected, config.heartbeat_timeout_s, _POLL_S, self._router.refresh)


async def _first_success(loads: Sequence[asyncio.Task[None]]) -> None:
    """Return once any load has succeeded, or raise the error of the last to fail."""
    error: LockstepError = UnavailableError("the model has no group")
    for load in asyncio.as_completed(loads):
        try:
            return await load
        except LockstepError as failure:
            error = failure
    raise error
