"""Which of a server's options are the same for all its models."""

import dataclasses
from collections.abc import Iterable

from lockstep.protos import config
from lockstep.protos.errors import ConfigError

# Every other option of a server is a model's own.
CLUSTER_WIDE = frozenset(
    {
        *(field.name for field in dataclasses.fields(config.DoorConfig)),
        *(field.name for field in dataclasses.fields(config.StatsConfig)),
        *config.CLUSTER_WIDE_DEPLOYMENT,
        "models",
    }
)


def refuse_cluster_wide(names: Iterable[str]) -> None:
    """Raise `ConfigError` unless a model may have its own value for each of these options."""
    if wide := sorted(CLUSTER_WIDE.intersection(names)):
        raise ConfigError(f"{wide[0]} is the same for the whole cluster, so no model has its own")
