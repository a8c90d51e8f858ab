"""The private folder of one launch: the driver's output, and a local Ray's sockets and logs."""

import contextlib
import fcntl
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


def hold_scratch(scratch: Path) -> None:
    """Lock the folder for this process's life, which makes systemd-tmpfiles leave it alone."""
    with contextlib.suppress(OSError):  # some file systems have no locks
        fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


def remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
