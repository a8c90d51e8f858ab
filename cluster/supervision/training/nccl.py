"""Keeps the actor that is in a trainer's NCCL group. A broadcast that hangs there costs no rank."""

from functools import partial

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.supervision.actors import Actor, answer, cause_of, spawn
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.training.receiver import Receiver
from lockstep.protos.errors import InvalidRequestError, StartupError, UnavailableError
from lockstep.protos.training import Command, JoinTrainer, LeaveTrainer, NcclCommand

JOIN_TIMEOUT_S = 300.0
RECEIVE_TIMEOUT_S = 1800.0


class NcclLink:
    """The receiver shares the GPU of a leader, and outlives that rank."""

    def __init__(self, model: str, edition: Edition) -> None:
        self._model = model
        self._edition = edition
        self._receiver: Actor | None = None
        self._joins = 0

    async def carry_out(self, command: NcclCommand) -> None:
        if isinstance(command, LeaveTrainer):
            return self.close()
        if isinstance(command, JoinTrainer):
            self.close()
            self._receiver = self._spawn()
            call, timeout_s = self._receiver.join.remote(command), JOIN_TIMEOUT_S
        elif self._receiver is None:
            raise InvalidRequestError(
                "no trainer's group is joined: call /init_weight_transfer_engine first, or give "
                "a folder in update_info"
            )
        else:
            call, timeout_s = self._receiver.receive.remote(command), RECEIVE_TIMEOUT_S
        try:
            await answer(call, "the receiver of weights", timeout_s)
        except BaseException as error:
            if isinstance(command, JoinTrainer) or not isinstance(error, InvalidRequestError):
                self.close()
            if isinstance(error, StartupError):  # Clients repeat after a 503, and would hang.
                raise InvalidRequestError(f"{error}. The trainer must join again.") from None
            raise

    def close(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            ray.kill(receiver)

    def _spawn(self) -> Actor:
        fleet, site = self._edition.fleet, self._edition.fleet.deployment
        if not (leaders := [group.places[0] for group in fleet.staying if group.places]):
            raise UnavailableError("no group is running, so there is no GPU to receive on")
        self._joins += 1
        return spawn(
            Receiver,
            f"{site.config.deployment.name}/receiver{self._edition.number}#{self._joins}",
            site.supervisor,
            (leaders[0].gpu_id, partial(_send, site.supervisor, self._model)),
            prefix="",
            model=site.label,
            hub=site.hub,
            scheduling_strategy=NodeAffinitySchedulingStrategy(leaders[0].node_id, soft=False),
        )


def _send(supervisor: Actor, model: str, command: Command) -> None:
    try:
        ray.get(supervisor.train.remote(command, model))
    except RayError as error:
        raise cause_of(error, "the supervisor") from None
