"""A private Ray on this machine: loopback only, silent toward the outside, and small.

Only the driver process starts it, since that changes the environment.
"""

import contextlib
import logging
import os
import secrets
import site
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from lockstep.cluster.supervision import processes
from lockstep.cluster.supervision.messages import NAMESPACE
from lockstep.protos.errors import StartupError

logger = logging.getLogger(__name__)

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
    # When any program fills the host's memory, Ray would kill our actors, and have the kernel
    # prefer them to that program.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_oom_score_adjustment": "0",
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
# These turn off, or slow down, the collection of what only the dashboard would show.
_WITHOUT_DASHBOARD = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "30000",
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
}
_DASHBOARD_SCRIPTS = ("dashboard.py", "monitor.py")  # its overview shows the monitor's report


class LocalRay:
    """Starts a Ray and connects to it. Its files lie in `folder`; it dies with the calling thread.

    Ray must not have been imported yet: it reads part of its environment on import.
    """

    def __init__(self, folder: Path, dashboard_port: int | None) -> None:
        bare = dashboard_port is None
        token_in_file = "RAY_AUTH_TOKEN" not in os.environ
        _set_environment(folder, _DEFAULTS | (_WITHOUT_DASHBOARD if bare else {}))
        if bare:
            # Without the dashboard's packages, Ray starts its minimal agent, which opens no port.
            sys.modules["aiohttp_cors"] = None  # type: ignore[assignment]
        import ray

        try:
            with _ending_scripts({"log_monitor.py", *(_DASHBOARD_SCRIPTS if bare else ())}):
                context = ray.init(
                    "local",
                    namespace=NAMESPACE,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=not bare,
                    dashboard_host="127.0.0.1",
                    dashboard_port=dashboard_port,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
        except Exception as error:
            raise StartupError(f"The local Ray did not start: {error}") from error
        (folder / "session_latest").symlink_to("ray/session_latest")
        children = psutil.Process().children()
        self._vital = {p.name(): p for p in children if p.name() in ("gcs_server", "raylet")}
        if not bare:
            hint = _token_hint() if token_in_file else ""
            logger.info("Ray's dashboard is at http://%s%s", context.dashboard_url, hint)

    def lost_process(self) -> str | None:
        """The name of a process that Ray cannot do without, if one has died."""
        return next((name for name, p in self._vital.items() if not processes.is_alive(p)), None)


def _set_environment(folder: Path, defaults: dict[str, str]) -> None:
    os.environ.update(_PRIVATE, RAY_TMPDIR=str(folder))
    os.environ.pop("RAY_ADDRESS", None)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        # Only its owner can enter `folder`.
        (folder / "token").write_text(secrets.token_hex(32))
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(folder / "token")
    if "RAY_AUTH_TOKEN" not in os.environ:
        # Each new worker would read the file, which may be gone by then. The variable comes first.
        with contextlib.suppress(OSError):  # Ray names a file that it cannot read
            os.environ["RAY_AUTH_TOKEN"] = (
                Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip()
            )
    # Ray asks cloud metadata services where it runs, unless a file in its home names the provider.
    (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ[processes.USERS_HOME] = os.path.expanduser("~")
    os.environ.update(HOME=str(folder), PYTHONUSERBASE=site.getuserbase())


def _token_hint() -> str:
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    in_use = path and os.environ["RAY_AUTH_MODE"] == "token"
    return f", and its token is in {path}" if in_use else ""


@contextlib.contextmanager
def _ending_scripts(names: set[str]) -> Iterator[None]:
    """Kill the children that run these scripts as soon as the block starts them.

    `ray.init` cannot be told to leave them out, and each costs a second of CPU time and 100 MB.
    If a release renames one, it only runs for nothing: privacy does not rest on this.
    """
    ended = threading.Event()

    def watch() -> None:
        while names and not ended.wait(0.1):
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if found := names.intersection(map(os.path.basename, child.cmdline()[:3])):
                        child.kill()
                        child.wait()
                        names.difference_update(found)

    threading.Thread(target=watch, name="ray-scripts", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
