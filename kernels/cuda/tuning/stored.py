"""The file that holds a card's tuned tiles."""

import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import triton

from lockstep.kernels.cuda.device.gpu import Gpu
from lockstep.kernels.cuda.layout.products import BANDS
from lockstep.kernels.cuda.tuning.table import KINDS, Kind, Ladder, candidates

logger = logging.getLogger(__name__)

VERSION = 1
MAX_BYTES = 2**20  # A whole file has about 2,000.


def tiles_path(gpu: Gpu) -> Path:
    """Each model of card has its file in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower())
    return cache / "lockstep" / "tiles" / f"{name}-{gpu.processors}.json"


def _timed_with(gpu: Gpu) -> dict[str, Any]:
    """What the timings hold for. Another Triton compiles other code."""
    return {
        "card": gpu.name,
        "capability": list(gpu.capability),
        "processors": gpu.processors,
        "triton": ".".join(triton.__version__.split(".")[:2]),
    }


def save_tiles(gpu: Gpu, ladders: Mapping[Kind, Ladder]) -> Path:
    """Replace the card's file in one step, so that a rank that starts meanwhile reads it whole."""
    path, tiles = tiles_path(gpu), {str(kind): ladder for kind, ladder in ladders.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        print(json.dumps({"version": VERSION, **_timed_with(gpu), "tiles": tiles}), file=file)
    os.chmod(file.name, 0o644)
    os.replace(file.name, path)
    return path


def load_tiles(gpu: Gpu) -> dict[Kind, Ladder]:
    """The card's tuned ladders. A file that cannot be trusted gives a warning and none."""
    path = tiles_path(gpu)
    try:
        with path.open("rb") as file:
            ladders = _ladders(json.loads(file.read(MAX_BYTES)), gpu)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        logger.warning(
            "The tuned tiles in %s are not used: %s. Run `scripts/gpu-check --tune` again, or "
            "delete the file.",
            path,
            error,
        )
        return {}
    logger.info("Using the tuned tiles in %s", path)
    return ladders


def _ladders(stored: Any, gpu: Gpu) -> dict[Kind, Ladder]:
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    if (version := stored.get("version")) != VERSION:
        raise ValueError(f"its version is {version!r}, and this release reads {VERSION}")
    for key, own in _timed_with(gpu).items():
        if stored.get(key) != own:
            raise ValueError(f"it was tuned with {key} {stored.get(key)!r}, and this is {own!r}")
    if not isinstance(tiles := stored.get("tiles"), dict):
        raise ValueError("it has no tiles")
    return {kind: _ladder(tiles[str(kind)], kind, gpu) for kind in KINDS if str(kind) in tiles}


def _ladder(stored: Any, kind: Kind, gpu: Gpu) -> Ladder:
    """A file only chooses among the candidates, so no kernel is ever built from its numbers."""
    if not isinstance(stored, list) or len(stored) != len(BANDS):
        raise ValueError(f"{kind} does not have {len(BANDS)} tiles")
    ladder = []
    for band, numbers in enumerate(stored):
        known = [tile for tile in candidates(gpu.capability, kind, band) if list(tile) == numbers]
        if not known:
            raise ValueError(f"{kind} has the tile {numbers!r}, which this release does not offer")
        ladder.append(known[0])
    return tuple(ladder)
