"""Only Ray's public API is used, so that a team's own release of Ray serves."""

import re

import pytest

from tests.support.surface.options import SOURCES

# A name with a leading underscore, in an import from Ray, a path under it or a keyword of `init`.
INTERNAL = re.compile(
    r"\bray(\.\w+)*\._(?!_version__)|from ray\b\S* import [^\n]*\b_|ray\.init\([^)]*\b_\w+=|__ray_"
)


@pytest.mark.parametrize(
    "code",
    [
        "from ray._private.node import Node",
        "from ray.experimental.internal_kv import _internal_kv_get",
        "ray.autoscaler._private.util",
        "ray.init(\n    'local',\n    _temp_dir=folder,\n)",
    ],
)
def test_internals_are_recognized(code):
    assert INTERNAL.search(code)


def test_the_source_names_none_of_ray_s_internals():
    paths = [path for folder in SOURCES for path in folder.rglob("*.py")]
    assert paths
    assert [path for path in paths if INTERNAL.search(path.read_text())] == []
