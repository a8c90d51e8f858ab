"""The process that talks to Ray on the launcher's behalf.

Ray's driver takes over signal handlers, reads its environment once, allows one connection per
process, and ends the process when Ray's head is lost. Here none of that touches the user's program.
When the launcher goes, however it goes, this process cleans up and follows.
"""

import contextlib
import logging
import os
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from lockstep.cluster.launch.local_ray import LocalRay
from lockstep.cluster.launch.scratch import hold_scratch, remove_scratch
from lockstep.cluster.supervision import processes
from lockstep.cluster.supervision.messages import (
    SEE_RAY_LOGS,
    Beat,
    Call,
    Ended,
    Event,
    LaunchOrder,
    LogLine,
    Ready,
    Reply,
)
from lockstep.protos.errors import LockstepError, StartupError, UnavailableError

if TYPE_CHECKING:
    from lockstep.cluster.launch.contact import Contact

_CHECK_INTERVAL_S = 1.0
CONNECT_TIMEOUT_S = 300.0
_LEAVE_TIMEOUT_S = 15.0


class Driver(logging.Handler):
    """The main thread follows the supervisor, and a second one listens to the launcher."""

    def __init__(self, launcher: Connection, scratch: Path) -> None:
        super().__init__()
        self._launcher = launcher
        self._scratch = scratch
        self._parent = os.getppid()
        self._sending = threading.Lock()
        self._ending = threading.Lock()
        self._starting = True
        self._local_ray: LocalRay | None = None
        self._contact: Future[Contact] = Future()

    def run(self) -> NoReturn:
        try:
            order: LaunchOrder = self._launcher.recv()
            threading.Thread(target=self._listen, name="launcher", daemon=True).start()
            self._end(self._connect(order).follow(self._send))
        except EOFError:
            self._end(Ended())
        except LockstepError as error:
            self._end(Ended(error))
        except Exception as error:
            logging.exception("The driver failed")
            failure = StartupError(f"Ray failed: {type(error).__name__}: {error}")
            self._end(Ended(failure), keep_logs=True)

    def emit(self, record: logging.LogRecord) -> None:
        self._send(LogLine.of(record))

    def _connect(self, order: LaunchOrder) -> "Contact":
        if order.address is None:
            assert order.config is not None
            self._local_ray = LocalRay(self._scratch, order.config.deployment.dashboard_port)
        from lockstep.cluster.launch.contact import Contact  # imports Ray

        self._contact.set_result(Contact(order))
        return self._contact.result()

    def _listen(self) -> NoReturn:
        waited_s = 0.0
        with contextlib.suppress(EOFError, OSError):
            # A fork of the launcher may hold its end open after it has died.
            while os.getppid() == self._parent:
                if self._launcher.poll(_CHECK_INTERVAL_S):
                    self._forward(self._launcher.recv())
                if self._starting:
                    self._send(Beat())
                waited_s += _CHECK_INTERVAL_S
                if waited_s >= CONNECT_TIMEOUT_S and not self._contact.done():
                    problem = f"Ray did not start, or did not answer, in {CONNECT_TIMEOUT_S:g} s."
                    self._end(Ended(StartupError(problem)), keep_logs=True)
                if self._local_ray and (lost := self._local_ray.lost_process()):
                    self._end(Ended(UnavailableError(f"Ray's {lost} died.")))
        self._end(Ended())

    def _forward(self, call: Call) -> None:
        self._contact.add_done_callback(lambda contact: contact.result().call(call, self._send))

    def _send(self, message: Event | Reply | Beat) -> None:
        if isinstance(message, Ready):
            self._starting = False
        with self._sending, contextlib.suppress(OSError):
            self._launcher.send(message)

    def _end(self, ended: Ended, keep_logs: bool = False) -> NoReturn:
        self._ending.acquire()  # never released, so that only one thread's ending counts
        try:
            if self._contact.done() and self._local_ray is None:
                # A call to a head that hangs would never return.
                leaving = threading.Thread(target=self._contact.result().leave, daemon=True)
                leaving.start()
                leaving.join(_LEAVE_TIMEOUT_S)
            processes.end_session(os.getsid(0))
            processes.reap_children()
            keep_logs |= isinstance(ended.error, UnavailableError)  # a failure after the start
            keep_logs |= SEE_RAY_LOGS in str(ended.error)
            if keep_logs and ended.error is not None and (self._scratch / "ray").exists():
                ended = Ended(type(ended.error)(f"{ended.error} Ray's logs: {self._scratch}"))
            else:
                remove_scratch(self._scratch)
            self._send(ended)
        finally:
            os._exit(0)  # Ray's exit handlers would wait for processes that are gone


def main() -> NoReturn:
    descriptor, scratch = int(sys.argv[1]), Path(sys.argv[2])
    os.set_inheritable(descriptor, False)
    processes.adopt_orphans()
    processes.raise_file_limit()  # a local Ray's processes inherit it
    hold_scratch(scratch)
    driver = Driver(Connection(descriptor), scratch)
    logger = logging.getLogger("lockstep")
    logger.addHandler(driver)
    logger.setLevel(logging.INFO)
    driver.run()


if __name__ == "__main__":
    main()
