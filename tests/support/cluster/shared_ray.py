"""A running Ray as users have one: two nodes on loopback, each with 3 CPUs and 4 pretend GPUs.

Run as a program, this is that Ray, until its standard input closes.
"""

import contextlib
import json
import os
import subprocess
import sys
import textwrap

from lockstep.cluster.launch.scratch import make_scratch, remove_scratch
from lockstep.cluster.supervision import processes
from tests.support.cluster.clusters import CHECKOUT, PATIENCE_S
from tests.support.cluster.forking.server import listen_for_workers, start_forking

_CLIENT_NEEDS = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")


@contextlib.contextmanager
def shared_ray():
    """Gives the Ray's address, and the environment that its clients need."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=CHECKOUT,
        env={**inherited, "HF_HUB_OFFLINE": "1", "RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "GPU": 4}'},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        yield json.loads(process.stdout.readline())


def run_as_driver(address, code):
    """Run `code` in a new process that is connected to the Ray; give the JSON that it prints."""
    start = f"import json, ray; ray.init({address!r}, namespace='lockstep', log_to_driver=False)\n"
    done = subprocess.run(
        [sys.executable, "-c", start + textwrap.dedent(code)],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _serve(scratch):
    from lockstep.cluster.launch.local_ray import OBJECT_STORE_BYTES, LocalRay

    listener = listen_for_workers(scratch)
    LocalRay(scratch, dashboard_port=None)
    start_forking(listener)

    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    # `ray start` refuses to add a node to a Ray that is kept to loopback.
    address = ray.get_runtime_context().gcs_address
    params = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        object_store_memory=OBJECT_STORE_BYTES,
        include_log_monitor=False,
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    )
    Node(params, head=False, shutdown_at_exit=False)
    print(json.dumps([address, {k: os.environ[k] for k in _CLIENT_NEEDS}]), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    processes.adopt_orphans()
    folder = make_scratch()
    try:
        _serve(folder)
    finally:
        processes.end_session(os.getsid(0))
        processes.reap_children()
        remove_scratch(folder)
    os._exit(0)
