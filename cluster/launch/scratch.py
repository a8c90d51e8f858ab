"""The private folder of one launch: the driver's output, and a local Ray's sockets and logs."""

import os
import shutil
import tempfile
from pathlib import Path

# Ray's sockets lie 69 characters deeper, and a socket's path may have 107.
_MAX_PARENT_CHARS = 20


def make_scratch() -> Path:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_PARENT_CHARS or not os.path.isdir(parent):
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="lockstep-", dir=parent))


def remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
