"""Ray's processes, and ending them for certain: Ray asks, and a stopped one never answers."""

import contextlib
import ctypes
import os
import resource
import sys
import time

import psutil

USERS_HOME = "_LOCKSTEP_USERS_HOME"  # This holds the user's home while HOME is the local Ray's.

_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_TIMEOUT_S = 10.0


def return_home() -> None:
    """Give an actor of the local Ray the user's home, where models and compiled kernels lie."""
    if USERS_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(USERS_HOME)


def raise_file_limit() -> None:
    """Take every descriptor that the host allows. A shell's soft limit is often only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # some kernels refuse an unlimited soft limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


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


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _living_members(session: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == session:
                members.append(psutil.Process(pid))
    return list(filter(is_alive, members))
