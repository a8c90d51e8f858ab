"""Every served model, and the changes to their set."""

import asyncio
import itertools
import logging
import time
from collections.abc import Coroutine, Sequence
from typing import Any, NoReturn, TypeVar

import ray

from lockstep.cluster.supervision.actors import all_of, answer, spawn, this_node
from lockstep.cluster.supervision.launches import launched
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.served import ServedModel
from lockstep.cluster.supervision.recipes import (
    MAX_MODELS,
    Options,
    Recipes,
    Resolver,
    check_distinct,
    joining,
    names_of,
)
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.supervision.site import Site
from lockstep.cluster.views import Lineup, Roster
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import (
    ConfigError,
    DeployError,
    InvalidRequestError,
    LockstepError,
    UnavailableError,
    UnknownModelError,
)
from lockstep.protos.model import ModelBundle

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_CHANGES = 8  # deploys and undeploys at one time, each of another model
RESOLVE_TIMEOUT_S = 6 * 3600.0  # to download a model and hash its weights

_LOAD_INTERVAL_S = 1.0
_PARKED_INTERVAL_S = 0.25  # a parked model's first call waits this long to be noticed


class Models:
    """The first ones start with the cluster, and `set_bundle` follows for each."""

    def __init__(
        self,
        configs: Sequence[ClusterConfig],
        recipes: Recipes | None,
        site: Site,
        router: RouterService,
    ) -> None:
        self._recipes = recipes
        self._site = site
        self._router = router
        self._numbers = itertools.count(1)
        self._serials = itertools.count(1)
        self._models: dict[str, ServedModel] = {}
        self._changes: dict[str, asyncio.Task[Any]] = {}
        for index, config in enumerate(configs):
            model = self._add(config.model_name)
            model.edition = self._new_edition(config, recipes.own[index] if recipes else {})
            model.editions.append(model.edition)

    @property
    def editions(self) -> list[Edition]:
        return [edition for model in self._models.values() for edition in model.editions]

    def find(self, name: str | None) -> ServedModel:
        """The model that has this name. With none, the only model."""
        models = [model for model in self._models.values() if model.edition is not None]
        known = " or ".join(repr(model.name) for model in models)
        if not name and len(models) > 1:
            problem = f"several models are served: give {known} as model, or --served-model-name"
            raise InvalidRequestError(problem, "model")
        for model in models:
            if not name or name in model.names:
                return model
        if not models:
            raise UnknownModelError("no model is served")
        raise UnknownModelError(f"the model {name!r:.200} is not served; use {known}")

    def owner_of(self, name: str) -> str | None:
        """The model that has this name, or is about to."""
        return next((model.name for model in self._models.values() if name in model.names), None)

    def set_bundle(self, index: int, bundle: ModelBundle) -> None:
        """Take the bundle of one of the first models."""
        edition = self.editions[index]
        edition.set_bundle(bundle)
        self._router.editions[edition.number] = edition.config, edition.stored_bundle
        if len(self._router.editions) == len(self.editions):
            self._publish()
            self._site.resolved.set()

    async def start(self) -> None:
        """Start the first models' groups, or raise the first error."""
        await all_of(*(edition.start() for edition in self.editions))

    async def keep(self) -> NoReturn:
        """Follow the load, and end the cluster once no group will ever serve again."""
        while True:
            if any(edition.idler.holds_calls for edition in self.editions):
                await asyncio.sleep(_PARKED_INTERVAL_S)
                await self._router.refresh()
            else:
                await asyncio.sleep(_LOAD_INTERVAL_S)
            # Nothing would start a detached cluster afresh. It stays, to be asked why and scaled.
            if not (self._site.config.deployment.detach or self._changes):
                self._check_alive()
            for model in self._models.values():
                model.follow_load(time.monotonic())

    async def deploy(self, options: Options, reset: bool, guarded: bool) -> dict[str, Any]:
        """Add a model, or roll its name over. It goes on even if its caller leaves."""
        if self._recipes is None:
            raise DeployError("this cluster belongs to an `LLM`, and takes no other model")
        asked = {key.replace("-", "_"): value for key, value in options.items()}
        name = _name_in(asked)
        if name not in self._models and len(self._models.keys() | self._changes) >= MAX_MODELS:
            raise DeployError(f"a cluster serves at most {MAX_MODELS} models")
        return await self._change(name, self._deploy(name, self._recipes, asked, reset, guarded))

    async def undeploy(self, name: str) -> None:
        """Remove a model. It goes on even if its caller leaves."""
        if not name:
            raise InvalidRequestError("give the name of the model to undeploy", "model")
        model = self.find(name)
        if name != model.name:
            problem = f"{name!r:.200} is only a further name, or an adapter, of {model.name!r}"
            raise InvalidRequestError(f"{problem}; undeploy that, or deploy it anew", "model")
        await self._change(name, model.remove())

    def report_failed(self, slot: int, epoch: int, reason: str) -> None:
        for edition in self.editions:
            for fleet in edition.fleets.values():
                fleet.report_failed(slot, epoch, reason)

    def status(self) -> list[dict[str, Any]]:
        return [model.status() for model in self._models.values() if model.editions]

    def abandon_changes(self) -> None:
        """Leave each deploy where it is, for the cluster to stop."""
        for task in self._changes.values():
            task.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*(edition.stop() for edition in self.editions))

    async def _change(self, name: str, work: Coroutine[Any, Any, T]) -> T:
        if name in self._changes or len(self._changes) >= MAX_CHANGES:
            work.close()
            busy = f"{name!r:.200} is" if name in self._changes else f"{MAX_CHANGES} models are"
            raise DeployError(f"{busy} being deployed or undeployed already; try again afterwards")
        task: asyncio.Task[T] = asyncio.create_task(work)
        self._changes[name] = task
        task.add_done_callback(lambda _: self._end_change(name))
        await asyncio.wait([task])
        if task.cancelled():
            raise UnavailableError("the cluster is stopping")
        return task.result()

    def _end_change(self, name: str) -> None:
        del self._changes[name]
        if name in self._models and not self._models[name].editions:
            del self._models[name]

    async def _deploy(
        self, name: str, recipes: Recipes, asked: Options, reset: bool, guarded: bool
    ) -> dict[str, Any]:
        old = self._models[name].edition if name in self._models else None
        self._check_names(name, (name,))
        if old is None and not asked.get("model"):
            known = ", ".join(map(repr, self._models)) or "none"
            problem = f"{name!r:.200} is not one of the served models ({known})"
            raise InvalidRequestError(f"{problem}; to add it, give the model to deploy", "model")
        if old is not None and old.is_amended and not asked.get("model"):
            raise DeployError(
                f"{name!r} has weights or adapters that were loaded while it served, and a deploy "
                "would drop them. To do that, name the model to deploy."
            )
        before = recipes.shared if old is None or reset else old.options
        options, config, bundle = await self._resolve(name, recipes, before, asked, guarded)
        self._check_names(name, names_of(config))
        model = self._models.get(name) or self._add(name)
        new = self._new_edition(joining(config, self._site.config), options, old)
        new.set_bundle(bundle)
        recounts = reset or options.get("replicas") != before.get("replicas") or "replicas" in asked
        await model.roll_to(new, new.limits.start if recounts else None)
        return model.status()

    async def _resolve(
        self, name: str, recipes: Recipes, before: Options, asked: Options, guarded: bool
    ) -> tuple[Options, ClusterConfig, ModelBundle]:
        site, who = self._site, "the process that reads the model"
        logger.info("%.200r: reading the model, and downloading what is not cached", name)
        resolver = spawn(
            Resolver,
            f"{site.config.deployment.name}/resolver#{next(site.numbering.resolvers)}",
            site.supervisor,
            (),
            prefix="",
            model=f"{name:.200}",
            hub=site.hub,
            scheduling_strategy=this_node(),
        )
        try:
            await launched(resolver.ping.remote(), who)
            call = resolver.resolve.remote(recipes, before, asked, guarded)
            options, config, bundle = await answer(call, who, RESOLVE_TIMEOUT_S)
        except ConfigError as error:
            raise InvalidRequestError(str(error), "options") from None
        except LockstepError as error:
            failure = f"{name!r:.200} was not deployed: {error}"
            logger.warning("%r", failure)  # it quotes the caller's text
            if name in self._models:
                self._models[name].last_error = failure
            raise DeployError(failure) from None
        finally:
            ray.kill(resolver)
        return options, config, bundle

    def _check_names(self, name: str, names: tuple[str, ...]) -> None:
        others = [model for model in self._models.values() if model.name != name]
        try:
            check_distinct(names, {taken: model.name for model in others for taken in model.names})
        except ConfigError as error:
            raise InvalidRequestError(str(error), "served_model_name") from None

    def _check_alive(self) -> None:
        """One model that is lost leaves the others serving."""
        errors = []
        for edition in self.editions:
            try:
                edition.fleet.check_alive()
            except UnavailableError as error:
                errors.append(error)
        if errors and len(errors) == len(self.editions):
            raise errors[0]

    def _add(self, name: str) -> ServedModel:
        self._models[name] = ServedModel(name, self._router, self._publish)
        return self._models[name]

    def _new_edition(
        self, config: ClusterConfig, options: Options, replaces: Edition | None = None
    ) -> Edition:
        number, site = next(self._numbers), self._site
        return Edition(number, config, options, site, self._router, self._publish, replaces)

    def _publish(self) -> None:
        serial, listings, groups = next(self._serials), [], {}
        for model in self._models.values():
            model.note_listed(listing := model.listing(), serial)
            listings += [listing] if listing else []
            for edition in model.editions:
                # A rollout may leave an edition with one group, whose loss should cost no request.
                patient = model.is_rolling and not edition.fleet.census().error
                groups[edition.number] = edition.groups(patient)
        self._router.set_roster(Roster(Lineup(serial, tuple(listings)), groups))


def _name_in(asked: Options) -> str:
    """The name that a deploy is for. The rest of its options are checked where they are read."""
    names = asked.get("served_model_name") or asked.get("model")
    name = names[0] if names and isinstance(names, list | tuple) else names
    if not isinstance(name, str) or not name:
        raise InvalidRequestError("give the model to deploy, or its served_model_name", "model")
    return name
