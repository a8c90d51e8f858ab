"""An event loop whose time is simulated, so that the supervisor's own coroutines can run on it."""

import asyncio
import contextlib
import heapq
import selectors
import sys
from types import SimpleNamespace
from unittest import mock

from tests.support.simulation.network import Network


class _Skipper(selectors.SelectSelector):
    """Moves the clock where a real selector would sleep."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and nothing is due"
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipper = _Skipper()
        super().__init__(self._skipper)

    def time(self):
        return self._skipper.now

    def run_in_executor(self, executor, function, *args):
        (future := self.create_future()).set_result(function(*args))
        return future

    def end_all(self):
        """Cancel every task, and those that they start as they end, and close."""
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self.close()


class LoopNetwork(Network):
    """Events that are due together keep their order, which the loop's own timers do not promise."""

    now = property(lambda self: self._loop.time(), lambda self, _: None)

    def __init__(self, seed, loop):
        super().__init__(seed)
        self._loop = loop

    def at(self, time_s, action, *args):
        super().at(time_s, action, *args)
        self._loop.call_at(time_s, self._run_next)

    def _run_next(self):
        _, _, action, args = heapq.heappop(self._events)
        action(*args)


@contextlib.contextmanager
def telling_its_time(loop):
    """Make the router's and the supervisor's modules read this loop's clock."""
    ours = ("lockstep.cluster.router", "lockstep.cluster.supervision")
    clocks = {"monotonic": loop.time, "time": SimpleNamespace(monotonic=loop.time)}
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith(ours)]:
            for name in clocks.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, clocks[name]))
        yield
