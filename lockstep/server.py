"""`Server`: `lockstep serve`, from Python."""

import os
from typing import Any

from lockstep.cluster.launch.launcher import launch
from lockstep.options.args import ServerArgs
from lockstep.options.models import plan, portable
from lockstep.runtime.logs import show_logs


class Server:
    """A cluster with its HTTP and gRPC doors. Any thread may use it.

    Takes the options of `lockstep serve`, and returns once every group serves. Leaving a `with`
    block stops it, unless it is detached.
    """

    def __init__(self, model: str | os.PathLike[str] = "", **options: Any) -> None:
        show_logs()
        configs, recipes = plan(ServerArgs(model, **options))
        self._cluster = launch(*configs, recipes=recipes)

    @property
    def http_url(self) -> str:
        """Such as http://127.0.0.1:8000."""
        return self._cluster.http_url

    @property
    def grpc_address(self) -> str:
        """What `Client` takes."""
        return self._cluster.grpc_address

    def status(self) -> dict[str, Any]:
        """What `/status` shows."""
        return self._cluster.status()

    def scale(self, replicas: int, model: str | None = None) -> None:
        """Begin to add or drain a model's groups. `status` shows how far that has come."""
        self._cluster.scale(replicas, model)

    def deploy(
        self, model: str | os.PathLike[str] = "", *, reset: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Add a model, or roll a name over to new weights or options, as `lockstep deploy` does.

        Returns its entry in `status` once it serves, or raises `DeployError` after a rollback.
        """
        return self._cluster.deploy(portable({"model": model, **options}), reset)

    def undeploy(self, name: str) -> None:
        """Remove a model, and return once its requests have ended and its groups have gone."""
        self._cluster.undeploy(name)

    def reload_tenants(self) -> None:
        """Read the tenants file now. A broken one raises `ConfigError`, and changes nothing."""
        self._cluster.reload_tenants()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until the cluster ends, and raise if it failed. False if the time ran out."""
        return self._cluster.wait(timeout_s)

    def stop(self, drain_s: float | None = None) -> None:
        """Give the running requests `drain_s`, or else `shutdown_timeout_s`, and then stop."""
        self._cluster.stop(drain_s)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *details: object) -> None:
        self._cluster.__exit__(*details)
