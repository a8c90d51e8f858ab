"""Carries out a trainer's commands on one model, wherever that runs.

There is one way to change what is loaded: every group frees its model, and loads one as it did at
its start. Sleep is the first half, waking the second, and an update both. So the bits are always
those of a fresh load, and no page outlives its weights.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import NamedTuple

from lockstep.cluster.training import adapters
from lockstep.cluster.training.host import Host
from lockstep.cluster.training.settings import settings_json
from lockstep.protos import training as commands
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import (
    ConfigError,
    InvalidRequestError,
    LockstepError,
    ModelError,
    StartupError,
    UnavailableError,
)
from lockstep.protos.model import ModelBundle
from lockstep.protos.training import WAKE_TAGS, Command, PauseMode, TrainingState
from lockstep.workers.loading.updates.copies import Copy
from lockstep.workers.loading.updates.gathering import Gathering, with_version

logger = logging.getLogger(__name__)

PAUSED, ASLEEP, UPDATING = "is paused", "is asleep", "is updating its weights"
# Trainers ask for these in every round and cannot do without an answer, so each is logged once.
_KEEP_WAITS = (
    "mode=keep is taken as mode=wait: the requests in flight finish first, since no reply may mix "
    "two versions of the weights"
)
_LEVELS_ARE_ALIKE = (
    "Sleep at level 1 keeps no weights in memory. As at level 2, waking reads them from their "
    "files, so leave those in place or send an update first."
)
_FOLDER_STAYS = (
    "A reset of the prefix cache leaves the pages in kv_cache_dir, which others may share, unless "
    "it has reset_external (in Python, reset_connector). They hold only for their own weights."
)
_RUNNING_GO_ON = (
    "reset_running_requests has no effect: a reset succeeds while requests run, and they would "
    "only compute the same pages again"
)


class _Weights(NamedTuple):
    """The weights of one update. Their bundle's adapters may be out of date."""

    bundle: ModelBundle
    label: str  # the trainer's own name for them

    def in_place_of(self, served: ModelBundle) -> ModelBundle:
        new = self.bundle
        return replace(served, model=new.model, version=new.version, weights=new.weights)


class Trainee:
    """Use it on one event loop. A command runs to its end even if its caller is cancelled."""

    def __init__(self, host: Host, config: ClusterConfig) -> None:
        self._host = host
        self._config = config
        self._turn = asyncio.Lock()
        # Tensors take only this lock, since `ReceiveTensors` has the other while they arrive.
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._paused = self._asleep = self._unloaded = False
        self._woken: set[str] = set()
        self._update: tuple[str, Gathering] | None = None  # with its id
        self._pending: _Weights | None = None  # for the next load
        self._label = ""  # of the weights that were last loaded
        self._copies: dict[str, Copy] = {}
        self._retired = adapters.RetiredAdapters()
        self._warn_once = functools.cache(logger.warning)

    @property
    def state(self) -> TrainingState:
        newest = self._newest
        return TrainingState(
            fingerprint=self._host.fingerprint,
            version=newest.bundle.version,
            paused=self._paused,
            asleep=self._asleep,
            updating=self._update is not None,
            label=newest.label,
            settings=settings_json(self._config, self._host.bundle),
        )

    async def carry_out(self, command: Command) -> TrainingState:
        if not isinstance(command, commands.GetTrainingState):
            task = asyncio.create_task(self._run(command))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.shield(task)
        return self.state

    def close(self) -> None:
        """Remove the private copies, once nothing will load them again."""
        for task in self._tasks:
            task.cancel()
        self._drop_update()
        while self._copies:
            self._copies.popitem()[1].release()

    async def _run(self, command: Command) -> None:
        with _as_refusals():
            if isinstance(command, commands.SendTensors):
                async with self._writing, self._gathering(command.update_id) as update:
                    await asyncio.to_thread(update.add_pieces, command.pieces)
                return
            async with self._turn:
                try:
                    await self._dispatch(command)
                finally:
                    await self._drop_unused_copies()

    async def _dispatch(self, command: Command) -> None:
        match command:
            case commands.Pause():
                await self._pause(command)
            case commands.Resume():
                self._paused = False
                await self._settle_hold()
            case commands.Sleep():
                await self._sleep(command)
            case commands.WakeUp():
                await self._wake_up(command.tags or WAKE_TAGS)
            case commands.ResetPrefixCache():
                await self._reset_prefix_cache(command)
            case commands.LoadAdapter():
                await self._load_adapter(command)
            case commands.UnloadAdapter(name):
                await self._amend(name, adapters.without_adapter(self._host.bundle, name))
                logger.info("The adapter %r is unloaded", name)
            case commands.StartUpdate(update_id):
                async with self._writing:
                    await asyncio.to_thread(self._drop_update)
                    self._update = (update_id, await asyncio.to_thread(Gathering))
            case commands.SendFolder(update_id, folder):
                async with self._writing, self._gathering(update_id) as update:
                    await asyncio.to_thread(update.add_folder, folder, self._newest.bundle)
            case commands.JoinTrainer() | commands.LeaveTrainer():
                await self._host.use_nccl(command)
            case commands.ReceiveTensors(update_id):
                async with self._gathering(update_id):
                    await self._host.use_nccl(command)
            case commands.FinishUpdate():
                await self._finish_update(command)

    # Pauses and sleep.

    async def _pause(self, command: commands.Pause) -> None:
        async with self._held(PAUSED, command.mode):
            self._paused = True
        if command.clear_cache:
            await self._reset_prefix_cache(commands.ResetPrefixCache())

    async def _reset_prefix_cache(self, command: commands.ResetPrefixCache) -> None:
        if command.reset_running_requests:
            self._warn_once(_RUNNING_GO_ON)
        if self._config.group.cache.kv_cache_dir:
            if not command.reset_external:
                self._warn_once(_FOLDER_STAYS)
            elif self._unloaded:
                raise InvalidRequestError(
                    "a model that is asleep cannot remove its pages from kv_cache_dir: wake it up"
                )
        await self._host.reset_prefix_cache(folder_too=command.reset_external)

    async def _sleep(self, command: commands.Sleep) -> None:
        if command.level == 1:
            self._warn_once(_LEVELS_ARE_ALIKE)
        async with self._held(ASLEEP, command.mode):
            self._asleep, self._woken = True, set()
            if command.level:
                await self._unload()

    async def _wake_up(self, tags: tuple[str, ...]) -> None:
        self._woken.update(tags)
        if not self._asleep or (self._unloaded and not self._woken.issuperset(WAKE_TAGS)):
            return
        try:
            if self._unloaded:
                await self._load()
        finally:
            self._asleep = self._unloaded
            await self._settle_hold()

    @contextlib.asynccontextmanager
    async def _held(self, why: str, mode: PauseMode = "wait") -> AsyncIterator[None]:
        """No request is in flight in this block. After it, they wait only in a pause or sleep."""
        if mode == "keep":
            self._warn_once(_KEEP_WAITS)
        try:
            await self._host.hold(why, mode == "abort")
            yield
        finally:
            await self._settle_hold()

    async def _settle_hold(self) -> None:
        # After an update that failed half way, nothing is loaded, and only `WakeUp` can mend that.
        self._asleep |= self._unloaded
        if self._asleep or self._paused:
            await self._host.hold(ASLEEP if self._asleep else PAUSED, abort=False)
        else:
            await self._host.release()

    async def _unload(self) -> None:
        if not self._unloaded:
            self._unloaded = True
            await self._host.unload()

    async def _load(self) -> None:
        """Load the newest weights. If new ones do not start, load the earlier ones, and raise."""
        before, new, self._pending = self._host.bundle, self._pending, None
        if new is None:
            return await self._start(before)
        try:
            await self._start(new.in_place_of(before))
        except LockstepError as error:
            logger.warning("The new weights did not start, so the earlier ones return: %s", error)
            await self._go_back(before, error)
            raise ModelError(f"the new weights did not start: {error}") from None
        self._label = new.label

    async def _go_back(self, before: ModelBundle, cause: LockstepError) -> None:
        try:
            await self._start(before)
        except LockstepError as error:
            raise UnavailableError(
                f"the new weights did not start ({cause}), and nor did the earlier ones ({error}). "
                "The model is asleep: send other weights, and wake it up."
            ) from None

    async def _start(self, bundle: ModelBundle) -> None:
        """Load this bundle, or else raise with nothing loaded."""
        try:
            await self._host.load(bundle)
        except LockstepError:
            await self._host.unload()
            raise
        self._unloaded = False

    # Weights.

    @property
    def _newest(self) -> _Weights:
        """Those that came while the model slept, or else the served ones."""
        return self._pending or _Weights(self._host.bundle, self._label)

    @contextlib.asynccontextmanager
    async def _gathering(self, update_id: str) -> AsyncIterator[Gathering]:
        """The open update. An error drops it, so that its other parts are never served alone."""
        if (update := self._update) is None or update[0] != update_id:
            raise InvalidRequestError(
                "this update is not open: it was never started, a part of it was refused, or "
                "another was started since. Start it again."
            )
        try:
            yield update[1]
        except BaseException:
            if self._update is update:
                await asyncio.to_thread(self._drop_update)
            raise

    def _drop_update(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            update[1].discard()

    async def _finish_update(self, command: commands.FinishUpdate) -> None:
        started_s = time.monotonic()
        async with self._writing, self._gathering(command.update_id) as update:
            if command.discard:
                return await asyncio.to_thread(self._drop_update)
            unhashed = await asyncio.to_thread(update.finish, self._newest.bundle)
            self._update = None
        await self._keep(update.copy)
        bundle, _ = await asyncio.gather(
            asyncio.to_thread(with_version, unhashed), self._host.rehearse(unhashed)
        )
        if self._unloaded:
            self._pending = _Weights(bundle, command.label)
            return
        async with self._held(UPDATING):
            held_s = time.monotonic()
            await self._unload()
            self._pending = _Weights(bundle, command.label)
            await self._load()
        now_s = time.monotonic()
        logger.info(
            "The weights are now version %.12s, with the fingerprint %s. The update took %.2f s, "
            "of which the load took %.2f s.",
            bundle.version,
            self._host.fingerprint,
            now_s - started_s,
            now_s - held_s,
        )

    # Adapters.

    async def _load_adapter(self, command: commands.LoadAdapter) -> None:
        bundle, name, place = self._host.bundle, command.lora_name, command.lora_path
        own_names = self._config.requests.names_of(bundle.model.name)
        adapters.check_loadable(command, bundle, own_names)
        copy = await asyncio.to_thread(Copy.new)
        try:
            adapter = await asyncio.to_thread(adapters.copy_adapter, place, bundle, copy)
        except BaseException:
            copy.release()
            raise
        await self._keep(copy)
        await self._host.rehearse(bundle, adapter)
        await self._amend(name, adapters.with_adapter(bundle, name, adapter, place))
        logger.info("The adapter %r is loaded, from %r", name, place)

    async def _amend(self, name: str, bundle: ModelBundle) -> None:
        old = self._host.bundle.adapters.get(name)
        await self._host.amend(bundle)
        if old is not None:
            self._retired.add(old, time.monotonic())

    # Private copies.

    async def _keep(self, copy: Copy) -> None:
        self._copies[str(copy.path)] = copy
        await self._host.share(list(self._copies))

    async def _drop_unused_copies(self) -> None:
        served = self._host.bundle
        used = {bundle.model.config.weights_dir for bundle in (served, self._newest.bundle)}
        used.update(adapter.location for adapter in served.adapters.values())
        used.update(self._retired.folders(time.monotonic()))
        if unused := [self._copies.pop(folder) for folder in self._copies.keys() - used]:
            with contextlib.suppress(LockstepError):  # the next `share` will tell that host again
                await self._host.share(list(self._copies))
            for copy in unused:
                await asyncio.to_thread(copy.release)


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    """Bad files and tensors are the fault of the command that brought them."""
    try:
        yield
    except (ConfigError, ModelError, OSError) as error:
        raise InvalidRequestError(f"{error}".rstrip(".") + ". Nothing has changed.") from None
    except StartupError as error:
        raise UnavailableError(str(error)) from None
