"""The methods that trainers call, under vLLM's names. docs/training.md has their promises."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from lockstep.cluster.training.sending import Weights, parts_of
from lockstep.protos import training as commands
from lockstep.protos.errors import LockstepError
from lockstep.protos.training import Command, PauseMode, TrainingState


class TrainingCalls:
    """Blocking calls, each of which `send`s a command or a few."""

    def __init__(self, send: Callable[..., Any]) -> None:
        self._send: Callable[[Command], TrainingState] = send

    def update_weights(self, weights: Weights) -> None:
        """Serve the checkpoint in a folder, or the served one with these (name, tensor) pairs.

        Requests in flight finish first, on the old weights. After an error nothing has changed.
        """
        update_id = uuid.uuid4().hex
        self._send(commands.StartUpdate(update_id))
        try:
            for part in parts_of(weights, update_id):
                self._send(part)
        except BaseException:
            with contextlib.suppress(LockstepError):
                self._send(commands.FinishUpdate(update_id, discard=True))
            raise
        self._send(commands.FinishUpdate(update_id))

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the memory of the weights and the KV cache, until `wake_up`."""
        self._send(commands.Sleep(level, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Load the latest weights. With tags, that waits for both "weights" and "kv_cache"."""
        self._send(commands.WakeUp(tuple(tags or ())))

    def is_sleeping(self) -> bool:
        return self._send(commands.GetTrainingState()).asleep

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every cached page, and with `reset_connector` those in `kv_cache_dir` too.

        It succeeds even while requests run, so it always gives True.
        """
        self._send(commands.ResetPrefixCache(reset_running_requests, reset_connector))
        return True


class ServerTrainingCalls(TrainingCalls):
    """Those, and the calls that make sense where others send requests too."""

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Make new requests wait until `resume_generation`, and return once none is in flight."""
        self._send(commands.Pause(mode, clear_cache))

    def resume_generation(self) -> None:
        self._send(commands.Resume())

    def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Serve the adapter in a folder of the server's host, or on the hub, under this name."""
        self._send(commands.LoadAdapter(name, os.fspath(path), load_inplace))

    def unload_lora_adapter(self, name: str) -> None:
        self._send(commands.UnloadAdapter(name))

    def state(self) -> TrainingState:
        return self._send(commands.GetTrainingState())


class AsyncTrainingCalls:
    """`TrainingCalls` and pauses, for a caller on an event loop."""

    def __init__(self, send: Callable[..., Any]) -> None:
        self._send: Callable[[Command], Awaitable[TrainingState]] = send

    async def update_weights(self, weights: Weights) -> None:
        """See `TrainingCalls.update_weights`. The tensors are read on this loop, in turn."""
        update_id = uuid.uuid4().hex
        await self._send(commands.StartUpdate(update_id))
        try:
            for part in parts_of(weights, update_id):
                await self._send(part)
        except (Exception, asyncio.CancelledError):
            with contextlib.suppress(LockstepError):
                await self._send(commands.FinishUpdate(update_id, discard=True))
            raise
        await self._send(commands.FinishUpdate(update_id))

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await self._send(commands.Sleep(level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._send(commands.WakeUp(tuple(tags or ())))

    async def is_sleeping(self) -> bool:
        return (await self._send(commands.GetTrainingState())).asleep

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        await self._send(commands.ResetPrefixCache(reset_running_requests, reset_connector))
        return True

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        await self._send(commands.Pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await self._send(commands.Resume())

    async def is_paused(self) -> bool:
        return (await self._send(commands.GetTrainingState())).paused
