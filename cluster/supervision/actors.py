"""Starting, hearing and killing actors."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.supervision.hub import HubSettings
from lockstep.cluster.supervision.messages import LogLine
from lockstep.cluster.supervision.processes import raise_file_limit, return_home
from lockstep.protos.errors import LockstepError, StartupError

logger = logging.getLogger(__name__)

# Ray types a handle by the class's methods, which it then replaces with `.remote` stubs.
Actor = Any

# Each cause of death is known by words in Ray's own report. The first that is found counts.
_DEATHS = {
    "running low on memory": "Ray killed it, because its node ran out of memory",
    "node has died": "its node was lost",
    "node was terminated": "its node was lost",
    "owner has died": "the process that started it died",
    "ray.kill": "it was killed through Ray",
    "SYSTEM_ERROR": "it crashed or was killed, perhaps for lack of memory (see `dmesg`)",
}


def supervisor_name(name: str) -> str:
    """The name that `attach` looks up."""
    return f"{name}/supervisor"


def spawn(
    cls: type,
    name: str,
    supervisor: Actor,
    arguments: tuple[Any, ...],
    prefix: str,
    model: str,
    hub: HubSettings,
    **options: Any,
) -> Actor:
    """Start a plain class as a named actor, whose log lines reach the supervisor under `prefix`."""

    class Shell(cls):  # type: ignore[misc]
        def __init__(self, listener: Actor, hub: HubSettings, *arguments: Any) -> None:
            return_home()
            raise_file_limit()
            hub.apply()
            relay_logs(listener.relay.remote, prefix)
            super().__init__(*arguments)

        def __repr__(self) -> str:
            return f"{name} ({model})"  # Ray's dashboard shows this

    Shell.__name__ = Shell.__qualname__ = cls.__name__
    options = {"num_cpus": 0, "max_restarts": 0, "name": name, **options}
    return ray.remote(Shell).options(**options).remote(supervisor, hub, *arguments)


def this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


class _Relay(logging.Handler):
    def __init__(self, send: Callable[[LogLine], object], prefix: str) -> None:
        super().__init__()
        self._send = send
        self._prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # a log line is not worth a failure
            self._send(LogLine.of(record, self._prefix))


def relay_logs(send: Callable[[LogLine], object], prefix: str = "") -> None:
    """Send this actor's log lines on, and write them to its own file in Ray's logs too.

    The file also gets the debug lines, in which an actor notes its changes of state.
    """
    to_file = logging.StreamHandler()
    to_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    relay = _Relay(send, prefix)
    verbose = os.environ.get("LOCKSTEP_LOGGING_LEVEL", "").upper() == "DEBUG"
    relay.setLevel(logging.DEBUG if verbose else logging.INFO)
    ours = logging.getLogger("lockstep")
    ours.handlers = [to_file, relay]
    ours.setLevel(logging.DEBUG)
    ours.propagate = False


def cause_of(error: BaseException, who: str) -> LockstepError:
    """An actor's error without Ray's wrapping. Ours keep their class and their words."""
    logger.debug("%s failed", who, exc_info=error)
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        error = getattr(error, "cause", None) or error
    if isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, LockstepError):
        return error
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return StartupError(f"{who} failed: {str(error).strip().splitlines()[-1]}")
    if isinstance(error, RayActorError | OutOfMemoryError):
        return StartupError(f"{who} died: {cause_of_death(error)}")
    return StartupError(f"{who} failed: {type(error).__name__}: {error}")


def cause_of_death(error: BaseException) -> str:
    """Why Ray says that an actor died, in one line."""
    report = str(error).strip()
    last_line = report.rpartition("\n")[2][:300]
    return next((cause for words, cause in _DEATHS.items() if words in report), last_line)


async def first_of(*waits: Coroutine[Any, Any, Any]) -> Any:
    """The result, or the error, of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # so that asyncio does not report it as lost


async def all_of(*waits: Coroutine[Any, Any, Any]) -> list[Any]:
    """Every result, or the first error, which cancels the others."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def answer(
    call: Any,
    who: str,
    timeout_s: float | None = None,
    why: str = "",
    progress: Callable[[], int] = lambda: 0,
) -> Any:
    """The result of an actor's call, or its cause of failure in our words.

    The time limit runs in slices, so a pause of this process or of its whole machine does not
    count as the other side's silence. It begins again whenever `progress` rises, up to ten times
    its length.
    """
    future = asyncio.ensure_future(call)
    try:
        silent_slices = 0
        for _ in range(100):
            before = progress()
            await asyncio.wait([future], timeout=None if timeout_s is None else timeout_s / 10)
            if future.done():
                return future.result()
            silent_slices = 0 if progress() > before else silent_slices + 1
            if silent_slices == 10:
                break
    except Exception as error:
        raise cause_of(error, who) from None
    finally:
        future.cancel()
    raise StartupError(f"{who} did not answer for {timeout_s:g} s{why}")
