"""A private Ray on this machine: loopback only, silent toward the outside, and small.

`ray.init()` always starts the dashboard's process, which asks cloud metadata services where it
runs, and takes seconds to come up. So the node is started here, without the parts that we do not
use, through Ray's internals. Only the driver process calls this, since it changes the environment.
"""

import importlib.metadata
import logging
import os
import secrets
import site
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.protos.errors import StartupError

logger = logging.getLogger(__name__)

# The release whose internals these are. pyproject.toml asks for the same one.
RAY_RELEASE = "2.61"

# Ray's minimum is 75 MiB. Only the tokenizer and the stats checkpoints pass through the store.
OBJECT_STORE_BYTES = 256 * 2**20

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy the working directory
}
_DEFAULTS = {
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # Ray's 15 would put the ranks behind every other process
    "RAY_ROTATION_MAX_BYTES": str(32 * 2**20),  # without a size, an actor's log never rotates
    "RAY_ROTATION_BACKUP_COUNT": "2",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",
    # Each wake-up takes a core from a rank. These timers serve many nodes, tasks or large objects.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_object_manager_timer_freq_ms": "2000",
    "RAY_report_worker_backlog_interval_ms": "30000",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # or the agent polls /proc
}
# What only the dashboard would show.
_WITHOUT_DASHBOARD = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "30000",
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
}


class LocalRay:
    """Its files lie in `folder`, and it dies with the thread that makes it.

    Ray must not have been imported yet: it reads part of its environment on import.
    """

    def __init__(self, folder: Path, dashboard_port: int | None) -> None:
        _set_environment(folder, _DEFAULTS | (_WITHOUT_DASHBOARD if dashboard_port is None else {}))
        if dashboard_port is None:
            # Without these imports Ray starts its minimal agent, which opens no port.
            sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
        try:
            self._node = _start_node(folder, dashboard_port)
        except Exception as error:
            raise StartupError(f"The local Ray did not start: {error}{_release_hint()}") from error
        self.address = str(self._node.address)
        if dashboard_port is not None:
            logger.info("Ray's dashboard is at http://%s%s", self._node.webui_url, _token_hint())

    def lost_process(self) -> str | None:
        """The name of a process that Ray cannot do without, if one has died."""
        dead = (name for name, _ in self._node.dead_processes())
        return next((name for name in dead if name in ("gcs_server", "raylet")), None)


def _set_environment(folder: Path, defaults: dict[str, str]) -> None:
    os.environ.update(_PRIVATE)
    os.environ.pop("RAY_ADDRESS", None)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        # Ray would write a token to ~/.ray. Only its owner can enter `folder`.
        (folder / "token").write_text(secrets.token_hex(32))
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(folder / "token")


def _release_hint() -> str:
    installed = importlib.metadata.version("ray")
    if installed.startswith(f"{RAY_RELEASE}."):
        return ""
    return (
        f". Lockstep starts it through the internals of Ray {RAY_RELEASE}, and this is Ray "
        f"{installed}. Run `pip install 'ray[default]=={RAY_RELEASE}.*'`, or start a Ray with "
        "`ray start --head` and pass `--address auto`."
    )


def _token_hint() -> str:
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    in_use = path and os.environ["RAY_AUTH_MODE"] == "token" and "RAY_AUTH_TOKEN" not in os.environ
    return f", and its token is in {path}" if in_use else ""


def _start_node(folder: Path, dashboard_port: int | None) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    # Were it renamed, this fails. An override alone would be passed over, and the promise with it.
    start_api_server = Node.start_api_server

    class PrivateNode(Node):
        def start_api_server(self, **options: Any) -> None:
            if dashboard_port is not None:
                _start_dashboard(partial(start_api_server, self, **options), folder)

    params = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=str(folder),
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=dashboard_port is not None,
        dashboard_host="127.0.0.1",
        dashboard_port=dashboard_port,  # type: ignore[arg-type]
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=dashboard_port is None,  # the dashboard's overview reads the monitor's report
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    return PrivateNode(params, head=True, shutdown_at_exit=False, ray_init_cluster=True)


def _start_dashboard(start: Callable[[], None], folder: Path) -> None:
    """The dashboard asks no metadata service if a file in its home names the provider."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    before = dict(os.environ)
    os.environ.update(HOME=str(folder), PYTHONUSERBASE=site.getuserbase())
    try:
        start()
    finally:
        os.environ.clear()
        os.environ.update(before)
