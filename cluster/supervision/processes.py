"""Ending processes for certain: Ray asks first, and a stopped process never answers."""

import contextlib
import ctypes
import os
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_TIMEOUT_S = 10.0


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that they can be reaped here."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_session(session: int) -> None:
    """Kill every other process of a session that we started, and wait until they are gone."""
    deadline = time.monotonic() + _SWEEP_TIMEOUT_S
    while (members := _living_members(session)) and time.monotonic() < deadline:
        for process in members:
            kill(process)
        time.sleep(0.02)


def reap_children() -> None:
    """Wait for the children that `end_session` killed, so that no zombie is left to a lazy init."""
    psutil.wait_procs(psutil.Process().children(), timeout=_SWEEP_TIMEOUT_S)


def find(pid: int) -> psutil.Process | None:
    """A handle that will not hit another process if the pid is used again."""
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def kill(process: psutil.Process | None) -> None:
    if process is not None:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _living_members(session: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == session:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
    return members
