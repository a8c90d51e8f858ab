"""The local Ray is started through the internals of one release of Ray."""

import re
import subprocess
import sys

import pytest

from lockstep.cluster.launch.local_ray import RAY_RELEASE
from tests.support.cluster.clusters import CHECKOUT

_ON_A_LATER_RAY = """
import importlib.metadata, pathlib, sys
from ray._private.node import Node
from lockstep.cluster.launch.local_ray import LocalRay
importlib.metadata.version = lambda _: "9.0.0"
Node.__init__ = lambda *_, **__: sys.exit("a node was started")
{change}
LocalRay(pathlib.Path(sys.argv[1]), None)
"""


def test_pip_installs_that_release_and_no_other():
    major, minor = map(int, RAY_RELEASE.split("."))
    (bounds,) = re.findall(r'"ray\[default\](.*?)"', (CHECKOUT / "pyproject.toml").read_text())
    assert bounds == f">={RAY_RELEASE},<{major}.{minor + 1}"


@pytest.mark.parametrize(
    "change", ["del Node.start_api_server", "sys.modules['ray._private.parameter'] = None"]
)
def test_a_ray_with_other_internals_starts_nothing_and_says_what_to_do(change, tmp_path):
    command = [sys.executable, "-c", _ON_A_LATER_RAY.format(change=change), tmp_path]
    last = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert re.search(rf"StartupError: .* is Ray 9\.0\.0\. Run .*=={RAY_RELEASE}.*--address", last)
