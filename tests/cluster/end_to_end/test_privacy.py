"""The local Ray, in a network namespace with no route out, where the kernel counts every try."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster.clusters import Served
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.cluster

# The second address gives Ray something other than loopback to bind.
_SET_UP = 'ip link set lo up && ip address add 10.11.12.13/32 dev lo && exec "$@"'
ISOLATED = ("unshare", "--map-root-user", "--net", "sh", "-c", _SET_UP, "-")
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


@pytest.fixture(autouse=True)
def namespaces():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this machine does not allow network namespaces")


def unroutable(snmp):
    """How many connections and packets were meant for somewhere else."""
    names, values = (line.split() for line in snmp.splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def listening(pid):
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A"}


def test_the_kernel_counts_a_try():
    code = (
        "import socket; socket.socket().connect_ex(('10.11.12.14', 9));"
        "print(open('/proc/net/snmp').read())"
    )
    assert unroutable(subprocess.check_output([*ISOLATED, sys.executable, "-c", code], text=True))


@pytest.mark.parametrize("extra", [(), ("--dashboard-port", 8265)], ids=["plain", "dashboard"])
def test_it_listens_on_loopback_contacts_nothing_and_leaves_home_alone(tmp_path, extra):
    home = tmp_path / "home"
    # The ranks can find this model only through the user's home, which is not Ray's.
    cached, commit = home / ".cache/huggingface/hub/models--org--tiny", "a" * 40
    shutil.copytree(tiny_checkpoint(), cached / "snapshots" / commit)
    before = set(home.rglob("*"))
    environment = {"HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
    prefix = (
        *ISOLATED,
        "env",
        "-uHF_HOME",
        "-uHF_HUB_CACHE",
        "-uXDG_CACHE_HOME",
        "HF_HUB_OFFLINE=1",
    )
    words = ("org/tiny", "--revision", commit, *extra)
    with Served(tmp_path, *words, environment=environment, prefix=prefix) as served:
        served.wait_ready()
        pid = served.process.pid
        assert set() < listening(pid) <= LOOPBACK
        assert unroutable(Path(f"/proc/{pid}/net/snmp").read_text()) == 0
        assert ("dashboard is at http://127.0.0.1:8265" in served.log()) == bool(extra)
        served.process.send_signal(signal.SIGINT)
        assert served.wait_clean_exit() == 0
    assert set(home.rglob("*")) == before
