"""What a `Trainee` needs of wherever its model runs: this process, or a cluster."""

from collections.abc import Sequence
from typing import Protocol

from lockstep.protos.model import Adapter, ModelBundle
from lockstep.protos.training import NcclCommand

# How long the requests in flight get to finish before a pause, sleep or update is given up.
DRAIN_TIMEOUT_S = 600.0


class Host(Protocol):
    """One model's groups and its way in. Calls come one at a time, and raise `LockstepError`."""

    @property
    def bundle(self) -> ModelBundle:
        """What it serves, or was last told to load."""

    @property
    def fingerprint(self) -> str:
        """The one that its replies carry."""

    async def hold(self, why: str, abort: bool) -> None:
        """Keep new requests out, and wait until those in flight have finished or been aborted."""

    async def release(self) -> None:
        """Let requests in again."""

    async def share(self, copies: Sequence[str]) -> None:
        """See to it that every host of every group, now and later, has these private folders."""

    async def rehearse(self, bundle: ModelBundle, adapter: Adapter | None = None) -> None:
        """Raise `ModelError` if a load would refuse the adapter, or with none the weights."""

    async def amend(self, bundle: ModelBundle) -> None:
        """Serve this bundle's adapters. Its weights are those that are loaded."""

    async def unload(self) -> None:
        """Free whatever is loaded. The model is held."""

    async def load(self, bundle: ModelBundle) -> None:
        """Load this on every group, after `unload`."""

    async def reset_prefix_cache(self, folder_too: bool) -> None:
        """On every group, and perhaps in `kv_cache_dir`."""

    async def use_nccl(self, command: NcclCommand) -> None:
        """Carry it out. Tensors that it receives come back as `SendTensors` before it returns."""
