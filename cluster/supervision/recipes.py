"""From a model's options to its config and its bundle. No Ray in here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lockstep.cluster.supervision.scaling import ReplicaRange
from lockstep.protos.config import CLUSTER_WIDE_DEPLOYMENT, ClusterConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.model import ModelBundle

MAX_MODELS = 64
MAX_LABEL_CHARS = 1024

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Recipes:
    """How the launcher's options become configs, for the supervisor to do again at a deploy.

    `revise(before, asked, guarded)` gives the options that result, and their config. A `guarded`
    deploy comes from someone who is not known to own the cluster's hosts.
    """

    revise: Callable[[Options, Options, bool], tuple[Options, ClusterConfig]]
    shared: Options = field(repr=False)  # what a new model begins with
    own: tuple[Options, ...] = field(repr=False)  # those of each model at the start


class Resolver:
    """Runs as an actor that lasts for one deploy, since it may download, and import torch."""

    def resolve(
        self, recipes: Recipes, before: Options, asked: Options, guarded: bool
    ) -> tuple[Options, ClusterConfig, ModelBundle]:
        options, config = recipes.revise(before, asked, guarded)
        check_model(config)
        return options, config, resolve(config)

    def ping(self) -> None:
        """Return, to show that the process has started."""


def resolve(config: ClusterConfig) -> ModelBundle:
    """The model's bundle, if its groups can run with their options."""
    from lockstep.workers.loading.fit import check_fit
    from lockstep.workers.loading.resolve import resolve_bundle

    bundle = resolve_bundle(config.model, config.group.speculative)
    check_fit(bundle, config.group)
    if (prefill_ranks := config.deployment.prefill_tensor_parallel_size) is not None:
        try:
            check_fit(bundle, replace(config.group, tensor_parallel_size=prefill_ranks))
        except ConfigError as error:
            raise ConfigError(f"prefill_tensor_parallel_size: {error}") from None
    return bundle


def check_model(config: ClusterConfig) -> None:
    """Check its counts, and bound the names that go into `/metrics`, where 400 series have each."""
    ReplicaRange.of(config.deployment)
    adapters = config.model.lora.modules if config.model.lora else ()
    names = [("served_model_name", config.model_name), *(("lora_modules", n) for n, _ in adapters)]
    for option, name in names:
        if len(name) > MAX_LABEL_CHARS or not name.isprintable():
            raise ConfigError(
                f"{name!r:.80} cannot be a name in the metrics: give {option} one of at most "
                f"{MAX_LABEL_CHARS} printable characters"
            )


def own_names_of(config: ClusterConfig) -> tuple[str, ...]:
    return config.requests.names_of(config.model.model)


def names_of(config: ClusterConfig) -> tuple[str, ...]:
    """Every name that a client may give as `model`: the model's own first, its adapters' last."""
    adapters = config.model.lora.modules if config.model.lora else ()
    return (*own_names_of(config), *(name for name, _ in adapters))


def check_distinct(names: tuple[str, ...], taken: Mapping[str, str]) -> None:
    """Refuse a name that is `taken`, which maps each to the model that has it."""
    for name in names:
        if name in taken:
            raise ConfigError(
                f"the name {name!r:.200} belongs to the model {taken[name]!r:.200} already: give "
                "each model its own served_model_name"
            )


def joining(config: ClusterConfig, cluster: ClusterConfig) -> ClusterConfig:
    """A model's config, with the cluster's own in the parts that all models share."""
    shared = {name: getattr(cluster.deployment, name) for name in CLUSTER_WIDE_DEPLOYMENT}
    deployment = replace(config.deployment, **shared)
    return replace(config, doors=cluster.doors, stats=cluster.stats, deployment=deployment)
