"""Forks the workers of a Ray from one process, which has imported Ray and torch for them all.

Those imports are most of an actor's cost. Each worker still imports Lockstep itself, and the tests
that start a Ray of their own do without this. Run as a program, this is that process.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

_SLOW_IMPORTS = ("ray", "torch", "aiohttp.web", "grpc")


def listen_for_workers(folder):
    """Call this before Ray starts, so that its workers come to the socket that is returned."""
    paths = (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["LOCKSTEP_TEST_FORKS"] = address = str(folder / "forks")
    return socket.create_server(address, family=socket.AF_UNIX)


def start_forking(listener):
    """Call this once Ray's settings are in the environment, since it reads some on import."""
    with listener:
        subprocess.Popen([sys.executable, "-m", __name__], stdin=listener, stdout=sys.stderr)


def _next_fork(listener):
    """Returns only in a fork, and gives its connection to the process that Ray started."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no worker stays as a zombie
    while True:
        caller, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return caller
        caller.close()


def _become_worker(caller):
    os.setpgid(0, 0)  # Ray kills the process group of a worker that has ended.
    _, outputs, _, _ = socket.recv_fds(caller, 1, 2)
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv, environment = json.load(caller.makefile())
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy every page
    listener = socket.socket(fileno=sys.stdin.fileno())
    _become_worker(_next_fork(listener))
