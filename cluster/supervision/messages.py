"""What passes between the launcher, its driver process and the supervisor. No Ray in here."""

import logging
from dataclasses import dataclass
from typing import Any

from lockstep.cluster.supervision.recipes import Recipes
from lockstep.protos.config import ClusterConfig
from lockstep.protos.errors import LockstepError

NAMESPACE = "lockstep"  # Ray keeps our actors' names in this namespace.
# An error that says this keeps a local Ray's logs from being removed.
SEE_RAY_LOGS = "See raylet.err and the workers' files in Ray's logs."


@dataclass(frozen=True)
class LaunchOrder:
    """The driver's first message. With no config, it attaches to a cluster that runs."""

    address: str | None
    name: str
    config: ClusterConfig | None = None
    further_models: tuple[ClusterConfig, ...] = ()
    recipes: Recipes | None = None  # without them, no model can be deployed later


@dataclass(frozen=True)
class Call:
    """A call of one of the supervisor's methods."""

    number: int
    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reply:
    number: int
    value: Any = None
    error: LockstepError | None = None


@dataclass(frozen=True)
class LogLine:
    """A log record, formatted in the process that made it."""

    logger: str
    level: int
    text: str

    @classmethod
    def of(cls, record: logging.LogRecord, prefix: str = "") -> "LogLine":
        return cls(record.name, record.levelno, prefix + logging.Formatter().format(record))


@dataclass(frozen=True)
class Beat:
    """The driver still runs. It says so until the cluster is ready."""


@dataclass(frozen=True)
class Ready:
    """Every group serves."""

    http_url: str
    grpc_address: str


@dataclass(frozen=True)
class Ended:
    """The cluster is gone, because it was told to stop or because of `error`."""

    error: LockstepError | None = None


Event = LogLine | Ready | Ended
