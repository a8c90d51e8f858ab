"""An event loop whose time is simulated, so that the supervisor's own coroutines can run on it."""

import asyncio
import contextlib
import contextvars
import sys
from collections import deque
from types import SimpleNamespace
from unittest import mock


class _Callback:
    __slots__ = ("_args", "_context", "_function")

    def __init__(self, function, args, context):
        self._function, self._args = function, args
        self._context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self._function = self._args = None

    def run(self):
        if self._function is not None:
            self._context.run(self._function, *self._args)


class SimulatedLoop(asyncio.AbstractEventLoop):
    """Its timers are events of a `Network`, so those that are due together keep their order.

    An error in a callback ends the run. One that no task has retrieved is added to `faults`.
    """

    def __init__(self, network):
        self.faults = []
        self._network = network
        self._ready = deque()

    def run(self, work):
        """The result of a coroutine. Every other task is cancelled when it ends."""
        with _telling_its_time(self):
            try:
                return self.run_until_complete(work)
            finally:
                while tasks := asyncio.all_tasks(self):  # some start others as they end
                    for task in tasks:
                        task.cancel()
                    self.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def run_until_complete(self, future):
        future, ready = asyncio.ensure_future(future, loop=self), self._ready
        asyncio._set_running_loop(self)
        try:
            while not future.done():
                if ready:
                    ready.popleft().run()
                else:
                    self._network.run_next()
        finally:
            asyncio._set_running_loop(None)
        return future.result()

    def time(self):
        return self._network.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := _Callback(callback, args, context))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._network.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = _Callback(callback, args, context)
        self._network.at(max(when, self._network.now), handle.run)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        return asyncio.Task(coro, loop=self, **options)

    def run_in_executor(self, executor, func, *args):
        (future := self.create_future()).set_result(func(*args))
        return future

    def call_exception_handler(self, context):
        self.faults.append(context.get("exception", context))

    def get_debug(self):
        return False


@contextlib.contextmanager
def _telling_its_time(loop):
    """Make the router's and the supervisor's modules read this loop's clock."""
    ours = ("lockstep.cluster.router", "lockstep.cluster.supervision")
    clocks = {"monotonic": loop.time, "time": SimpleNamespace(monotonic=loop.time)}
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith(ours)]:
            for name in clocks.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, clocks[name]))
        yield
