"""The files of `lockstep bench --json`, beside those that each version of their format wrote."""

import json
from pathlib import Path

from lockstep.bench.report import JSON_VERSION
from tests.support.surface import pins
from tests.support.surface.traits import json_keys

FOLDER = Path(__file__).parents[2] / "lockstep" / "formats"


def check_format(path, mode):
    """The report has the version, and every key and type, of the stored one."""
    stored = FOLDER / f"bench_{mode}_{JSON_VERSION}.json"
    old, new = (json.loads(file.read_text()) for file in (stored, path))
    assert old["version"] == new["version"]
    breaks = pins.compare(json_keys(mode, old), json_keys(mode, new)).breaks
    assert not breaks, breaks
