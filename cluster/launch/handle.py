"""The launcher's hold on a cluster, through a driver process."""

import atexit
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from lockstep.cluster.launch.scratch import make_scratch, remove_scratch
from lockstep.cluster.supervision import processes
from lockstep.cluster.supervision.messages import Call, Ended, LaunchOrder, LogLine, Ready, Reply
from lockstep.cluster.supervision.tenants import TenantWatch
from lockstep.protos.errors import ConfigError, LockstepError, StartupError, UnavailableError

logger = logging.getLogger(__name__)

CALL_TIMEOUT_S = 60.0
DRIVER_SILENCE_S = 300.0
_STOP_MARGIN_S = 30.0  # past the drain, for the actors to stop
_CLOSE_TIMEOUT_S = 20.0


class ClusterHandle:
    """Made by `launch` and `attach`. Any thread may use it.

    As a context manager it stops a cluster that it owns, and leaves any other running.
    """

    def __init__(self, order: LaunchOrder) -> None:
        self._owns = order.config is not None and not order.config.deployment.detach
        self._config = order.config
        # This is done once every group serves, or with the error that stopped the start.
        self.ready: Future[Ready] = Future()
        # This is done only if the cluster ends by a fault, and holds that fault.
        self.failure: Future[LockstepError] = Future()
        self._ended = threading.Event()
        self._error: LockstepError | None = None
        self._closing = False
        self._tenants: TenantWatch | None = None
        self._numbers = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._creator = os.getpid()
        self._scratch = make_scratch()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # the program may have set a default timeout
        with theirs:
            theirs.setblocking(True)
            self._process = _start_driver(theirs.fileno(), self._scratch)
        self._driver = Connection(os.dup(self._socket.fileno()))
        self._driver.send(order)
        threading.Thread(target=self._read, name="lockstep-cluster", daemon=True).start()
        atexit.register(self.close)

    @property
    def http_url(self) -> str:
        return self.ready.result().http_url

    @property
    def grpc_address(self) -> str:
        return self.ready.result().grpc_address

    def status(self) -> dict[str, Any]:
        """What `/status` shows."""
        return dict(self._result(self.call("status")))

    def scale(self, replicas: int, model: str | None = None) -> None:
        """Begin to add or drain groups. `status` shows how far that has come."""
        self._result(self.call("scale", replicas, model))

    def deploy(self, options: Mapping[str, Any], reset: bool = False) -> dict[str, Any]:
        """Add a model or roll its name over, and then give its entry in `status`."""
        return dict(self.call("deploy", options, reset).result())  # each step has its own limit

    def undeploy(self, model: str) -> None:
        """Remove a model, once its requests have ended."""
        self.call("undeploy", model).result()

    def follow_tenants(self) -> None:
        """Watch the tenants file from this process, which is sure to be able to read it."""
        doors = self._config.doors if self._config else None
        if self._owns and doors and doors.tenant_source and doors.tenants:
            self._tenants = TenantWatch(
                doors.tenant_source,
                doors.tenants,
                lambda table: self._result(self.call("set_tenants", table)),
            )
            self._tenants.follow(self._ended)

    def reload_tenants(self) -> None:
        """Return once every door follows the file as it is now, or raise `ConfigError`."""
        if self._tenants is None:
            raise ConfigError("there is no tenants file, or the detached cluster follows it itself")
        self._tenants.reload()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until the cluster ends, and raise if it failed. False if the time ran out."""
        ended = self._ended.wait(timeout_s)
        if self._error is not None:
            raise self._error
        return ended

    def stop(self, drain_s: float | None = None) -> None:
        """Refuse new requests, give the running ones `drain_s` to finish, and remove everything.

        None is the cluster's own `shutdown_timeout_s`.
        """
        try:
            wait_s = self._shutdown_timeout_s() if drain_s is None else drain_s
            self.call("shutdown", drain_s)
            in_time = self._ended.wait(limit_s := wait_s + _STOP_MARGIN_S)
            if not in_time and not self._owns:
                raise UnavailableError("The supervisor does not answer, so the cluster still runs")
        finally:
            self.close()
        if not in_time:
            logger.warning(
                "The supervisor did not stop the cluster in %g s, so it was killed", limit_s
            )

    def close(self) -> None:
        """Let go. A cluster that this handle owns ends at once; any other goes on."""
        if os.getpid() != self._creator:
            return
        self._closing = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if not self._ended.wait(_CLOSE_TIMEOUT_S):
            self._process.kill()
            self._ended.wait(_CLOSE_TIMEOUT_S)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call the supervisor, without waiting for its answer."""
        future: Future[Any] = Future()
        with self._lock:
            if self._driver.closed:
                future.set_exception(self._error or UnavailableError("The cluster has stopped"))
                return future
            number = next(self._numbers)
            self._calls[number] = future
            with contextlib.suppress(OSError):  # if the driver is gone, `_finish` fails the call
                self._driver.send(Call(number, method, arguments))
        return future

    def __enter__(self) -> "ClusterHandle":
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns:
            self.stop()
        else:
            self.close()

    def _shutdown_timeout_s(self) -> float:
        if self._config is not None:
            return self._config.deployment.shutdown_timeout_s
        try:
            return float(self.status()["shutdown_timeout_s"])
        except UnavailableError:  # it has stopped already, or `stop` will say that it is silent
            return 0.0

    @staticmethod
    def _result(future: Future[Any]) -> Any:
        try:
            return future.result(CALL_TIMEOUT_S)
        except TimeoutError:
            message = f"The supervisor did not answer in {CALL_TIMEOUT_S:g} s"
            raise UnavailableError(message) from None

    def _read(self) -> None:
        ended = None
        with contextlib.suppress(Exception):  # whatever ends the reading, nobody is left waiting
            while ended is None:
                match self._receive():
                    case LogLine(name, level, text):
                        logging.getLogger(name).log(level, "%s", text)
                    case Reply(number, value, None):
                        self._calls.pop(number).set_result(value)
                    case Reply(number, _, error):
                        self._calls.pop(number).set_exception(error)
                    case Ready() as ready:
                        self.ready.set_result(ready)
                    case Ended() as last:
                        ended = last
        self._finish(ended or self._after_crash())

    def _receive(self) -> object:
        """The driver's next message. It times a start's waits, and this times the driver."""
        # The limit runs in slices, so that a pause of the whole machine does not count as silence.
        if self.ready.done() or any(self._driver.poll(DRIVER_SILENCE_S / 10) for _ in range(10)):
            return self._driver.recv()
        processes.end_session(self._process.pid)
        return Ended(
            StartupError(
                f"The process that drives Ray was silent for {DRIVER_SILENCE_S:g} s: it was "
                f"stopped, or it hung. Logs: {self._scratch}"
            )
        )

    def _after_crash(self) -> Ended:
        processes.end_session(self._process.pid)
        if self._closing:
            remove_scratch(self._scratch)
            return Ended()
        return Ended(
            UnavailableError(
                f"The connection to Ray was lost: its driver ended with status "
                f"{self._process.wait()}. Logs: {self._scratch}"
            )
        )

    def _finish(self, ended: Ended) -> None:
        self._process.wait()
        self._error = ended.error
        with self._lock:
            self._driver.close()
            self._socket.close()
        for future in (self.ready, *self._calls.values()):
            if not future.done():
                future.set_exception(ended.error or UnavailableError("The cluster has stopped"))
        atexit.unregister(self.close)
        self._ended.set()
        if ended.error is not None:
            self.failure.set_result(ended.error)


def _start_driver(descriptor: int, scratch: Path) -> "subprocess.Popen[bytes]":
    """The driver gets its own session, which Ctrl-C does not reach and which can be ended whole."""
    # Passing the path on makes the driver and a local Ray import what the launcher would.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    module = "lockstep.cluster.launch.driver"
    with open(scratch / "driver.log", "wb") as log:
        return subprocess.Popen(
            [sys.executable, "-m", module, str(descriptor), str(scratch)],
            env={**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            start_new_session=True,
        )
