"""A Ray as `ray start --head` gives it, with its dashboard, jobs and metrics, on loopback."""

import contextlib
import importlib.metadata
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from lockstep.cluster.supervision import processes
from tests.support.cluster.clusters import CHECKOUT, PATIENCE_S, Traces, get, until

_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_metrics_report_interval_ms": "2000",
    "no_proxy": "127.0.0.1",
}
if importlib.metadata.version("ray").startswith("2.52."):
    _SETTINGS["RAY_enable_open_telemetry"] = "0"  # whose exporter sends no token there
_ANY_PORT = ("dashboard-agent-listen-port", "min-worker-port", "max-worker-port")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class StartedRay:
    """Its files, and its users' home, are in `folder`."""

    def __init__(self, folder, cpus):
        # With no provider named here, the dashboard would ask cloud metadata services for one.
        (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        self.folder, self.token, self.traces = folder, secrets.token_hex(32), Traces()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        own = {"HOME": str(folder), "RAY_AUTH_TOKEN": self.token, "PYTHONPATH": str(CHECKOUT)}
        self.environment = inherited | _SETTINGS | self.traces.environment | own
        gcs, dashboard, metrics, client, monitor, agent = free_ports(6)
        self.environment |= {
            "AUTOSCALER_METRIC_PORT": str(monitor),
            "DASHBOARD_METRIC_PORT": str(agent),
        }
        self.address = f"127.0.0.1:{gcs}"
        self.dashboard_url = f"http://127.0.0.1:{dashboard}"
        self.metrics_url = f"http://127.0.0.1:{metrics}/metrics"
        self._options = {
            "port": gcs,
            "dashboard-port": dashboard,
            "metrics-export-port": metrics,
            "ray-client-server-port": client,
            "num-cpus": cpus,
            "object-store-memory": 2**28,
            "temp-dir": folder,
            **dict.fromkeys(_ANY_PORT, 0),
        }

    def start(self):
        self.ray("start", "--head", *(f"--{name}={value}" for name, value in self._options.items()))
        until(lambda: get(self.metrics_url, self.token)[0] == 200, "Ray's agent is up")

    def ray(self, *words):
        """What a command of Ray's prints."""
        return self._run("ray.scripts.scripts", words)

    def lockstep(self, *words):
        """What a command of ours prints, given this Ray."""
        return self._run("lockstep", [*words, "--address", self.address])

    def log_of(self, pid):
        """An actor's own log."""
        (path,) = self.folder.glob(f"session_latest/logs/worker-*-{pid}.err")
        return path.read_text()

    def _run(self, module, words):
        done = subprocess.run(
            [sys.executable, "-m", module, *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            start_new_session=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@contextlib.contextmanager
def started_ray(cpus=2):
    """Ends with its own processes killed: `ray stop` would end every Ray on the machine."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:  # sockets need it short
        ray = StartedRay(Path(folder), cpus)
        try:
            ray.start()
            yield ray
        finally:
            until(lambda: not [processes.kill(p) for p in ray.traces.processes()], "Ray is gone")
