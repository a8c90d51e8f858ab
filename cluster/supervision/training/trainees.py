"""Takes each command to its model, and keeps it apart from rollouts and scaling."""

from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.registry import Models
from lockstep.cluster.supervision.models.served import ServedModel
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.training.host import ClusterHost
from lockstep.cluster.training.trainee import Trainee
from lockstep.protos import training as commands
from lockstep.protos.reading.checks import invalid
from lockstep.protos.training import Command, TrainingState

# These neither wait for a rollout nor wake a parked model.
_NEED_NO_GROUP = (
    commands.GetTrainingState,
    commands.StartUpdate,
    commands.SendFolder,
    commands.SendTensors,
)


class Trainees:
    """One for each edition that has had a command. A deploy starts from its own files again."""

    def __init__(self, models: Models, router: RouterService) -> None:
        self._models = models
        self._router = router
        self._trainees: dict[Edition, tuple[Trainee, ClusterHost]] = {}

    async def carry_out(self, command: Command, name: str | None) -> TrainingState:
        if isinstance(command, commands.UnloadAdapter):
            name = name or command.lora_name
        model = self._models.find(name)
        if isinstance(command, _NEED_NO_GROUP):
            assert model.edition is not None
            return await self._trainee(model, model.edition).carry_out(command)
        async with model.changing() as edition:
            if isinstance(command, commands.LoadAdapter):
                self._check_free(command.lora_name, model)
            return await self._trainee(model, edition).carry_out(command)

    def close_unused(self, stopping: bool = False) -> None:
        """Remove the files of editions that have gone."""
        for edition in self._trainees.keys() - (() if stopping else self._models.editions):
            for part in self._trainees.pop(edition):
                part.close()

    def _trainee(self, model: ServedModel, edition: Edition) -> Trainee:
        if edition not in self._trainees:
            host = ClusterHost(model, edition, self._router)
            self._trainees[edition] = Trainee(host, edition.config), host
        return self._trainees[edition][0]

    def _check_free(self, name: str, model: ServedModel) -> None:
        if (owner := self._models.owner_of(name)) not in (None, model.name):
            raise invalid("lora_name", f"{name!r} belongs to the model {owner!r}")
