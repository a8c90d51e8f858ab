"""The driver's connection to Ray and to the supervisor."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from lockstep.cluster.supervision.actors import (
    Actor,
    cause_of,
    cause_of_death,
    supervisor_name,
    this_node,
)
from lockstep.cluster.supervision.hub import HubSettings
from lockstep.cluster.supervision.messages import (
    NAMESPACE,
    Call,
    Ended,
    Event,
    LaunchOrder,
    Ready,
    Reply,
)
from lockstep.cluster.supervision.supervisor import Supervisor
from lockstep.protos.errors import StartupError, UnavailableError

_LEAVE_TIMEOUT_S = 5.0
# The supervisor answers every poll within 20 s, even when it has no news.
SILENCE_S = 180.0


class Contact:
    """Starts the supervisor that the order describes, or finds the one that it names."""

    def __init__(self, order: LaunchOrder) -> None:
        if order.address is not None:  # a local Ray is connected from its start
            _connect(order.address)
        self._attached = order.config is None
        self._owned = not self._attached  # a detached cluster is owned only until it is ready
        self._detach = order.config is not None and order.config.deployment.detach
        self._supervisor = _find(order) if self._attached else _start(order)

    def follow(self, send: Callable[[Event], None]) -> Ended:
        """Pass on the supervisor's events until the last, which is returned."""
        try:
            return self._follow(send)
        except RayError as error:
            if isinstance(error, RayActorError) and error.actor_init_failed:
                raise cause_of(error, "The supervisor") from None
            cause = cause_of_death(error).rstrip(".")
            raise UnavailableError(
                f"The supervisor died, and the cluster with it: {cause}."
            ) from None

    def call(self, call: Call, send: Callable[[Reply], None]) -> None:
        def reply(future: Future[Any]) -> None:
            error = future.exception()
            if error is None:
                send(Reply(call.number, future.result()))
            else:
                send(Reply(call.number, error=cause_of(error, "The supervisor")))

        result = getattr(self._supervisor, call.method).remote(*call.arguments)
        result.future().add_done_callback(reply)

    def leave(self) -> None:
        """Take down what this driver owns, and wait until its name is free again."""
        if self._owned:
            with contextlib.suppress(RayError):
                self._supervisor.shutdown.remote(0.0)
                self._wait_ended()
            ray.kill(self._supervisor)

    def _follow(self, send: Callable[[Event], None]) -> Ended:
        seen = 0
        if self._attached:
            seen, ready = _hear(self._supervisor.greet.remote())
            if ready is not None:
                send(ready)
        while True:
            seen, events = _hear(self._supervisor.events.remote(seen))
            for event in events:
                if isinstance(event, Ended):
                    self._wait_gone(seen)
                    return event
                if isinstance(event, Ready):
                    self._owned &= not self._detach
                    send(event)
                elif not self._attached:
                    send(event)

    def _wait_ended(self) -> None:
        seen, deadline_s = 0, time.monotonic() + _LEAVE_TIMEOUT_S
        while (left_s := deadline_s - time.monotonic()) > 0:
            seen, events = ray.get(self._supervisor.events.remote(seen), timeout=left_s)
            if any(isinstance(event, Ended) for event in events):
                return

    def _wait_gone(self, seen: int) -> None:
        """Wait for an ended supervisor that this driver does not own. `leave` kills its own."""
        if not self._owned:
            with contextlib.suppress(RayError):
                ray.get(self._supervisor.events.remote(seen), timeout=_LEAVE_TIMEOUT_S)


def _hear(call: Any) -> Any:
    """The limit runs in slices, so that a pause of the whole machine does not count as silence."""
    for _ in range(10):
        with contextlib.suppress(GetTimeoutError):
            return ray.get(call, timeout=SILENCE_S / 10)
    raise UnavailableError(
        f"The supervisor did not answer for {SILENCE_S:g} s: its process is stopped or hung, or "
        "Ray never started it."
    )


def _connect(address: str) -> None:
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(f"Cannot connect to Ray at {address}: {error}") from None


def _find(order: LaunchOrder) -> Actor:
    try:
        return ray.get_actor(supervisor_name(order.name))
    except ValueError:
        actors = ray.util.list_named_actors()
        suffix = supervisor_name("")
        names = sorted(name.removesuffix(suffix) for name in actors if name.endswith(suffix))
        raise StartupError(
            f"No cluster named {order.name!r} runs on the Ray at {order.address}. "
            f"Those that do: {', '.join(names) or 'none'}."
        ) from None


def _start(order: LaunchOrder) -> Actor:
    assert order.config is not None
    options = ray.remote(Supervisor).options(
        name=supervisor_name(order.name),
        lifetime="detached" if order.config.deployment.detach else None,
        num_cpus=0,
        max_restarts=0,
        scheduling_strategy=this_node(),  # the router joins it, so users find it on this node
    )
    try:
        configs, hub = (order.config, *order.further_models), HubSettings.of_this_process()
        return options.remote(configs, order.recipes, order.address is not None, hub)
    except ValueError as error:
        if "already" not in str(error):
            raise
        raise StartupError(
            f"A cluster named {order.name!r} already runs on the Ray at {order.address}. "
            "Stop it, or choose another name."
        ) from None
