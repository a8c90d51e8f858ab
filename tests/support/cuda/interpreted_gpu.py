"""The host standing in for a GPU, so that the CUDA back end's own code runs without one.

Triton picks its interpreter when a kernel is defined: set TRITON_INTERPRET=1 before any import.
"""

import os
import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from lockstep.kernels.cuda import backend
from lockstep.kernels.cuda.device.gpu import GIB, Gpu, Memory
from lockstep.workers.group.collectives import TorchExchange
from tests.support.cuda import arithmetic, assembly, shortcuts

assert os.environ.get("TRITON_INTERPRET") == "1", "this module needs Triton's interpreter"


_capturing = threading.local()  # a group's ranks may be threads, which each capture by themselves


def _launch(call, *args, **kwargs):
    """Work for the card: done at once, or kept for the graph that this thread is capturing."""
    if (calls := getattr(_capturing, "calls", None)) is None:
        return call(*args, **kwargs)
    calls.append(partial(call, *args, **kwargs))


def _adapt_interpreter():
    patch_tensor = interpreter._patch_lang_tensor

    def patch_loop_bounds(tensor, scope):
        # Triton 3.6 calls int() on an array of one value, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    launch, lock = interpreter.GridExecutor.__call__, threading.Lock()

    def launch_alone(*args, **kwargs):
        # The interpreter's state is global, and a group's ranks may be threads.
        with lock:
            launch(*args, **kwargs)

    run = interpreter.InterpretedFunction.run
    interpreter.InterpretedFunction.run = lambda *args, **kwargs: _launch(run, *args, **kwargs)
    interpreter.GridExecutor.__call__ = launch_alone
    interpreter._patch_lang_tensor = patch_loop_bounds


_adapt_interpreter()
shortcuts.take_shortcuts()
arithmetic.teach_bfloat16()
assembly.teach_assembly()
arithmetic.divide_through_reciprocals()


class _Capture(TorchDispatchMode):
    """Keeps torch's operations with their arguments frozen, as a graph keeps its kernels."""

    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read back during capture")
        call = partial(operation, *args, **(kwargs or {}))
        result = call()
        if operation._schema.is_mutable:
            self._calls.append(call)
        elif not operation.is_view and "empty" not in str(operation):
            self._calls.append(lambda: result.copy_(call()))
        return result


class InterpretedGpu(Gpu):
    """A card of `total_bytes` whose memory is the host's. Its graphs rerun no model code."""

    def __init__(self, total_bytes=GIB, processors=4, capability=(8, 0)):
        self.device = torch.device("cpu")
        self.name = "Triton's interpreter"
        self.processors = processors
        self.capability = capability
        self.total_bytes = total_bytes
        self.replays = 0  # leaving out those of the self-check
        self.activate()

    def activate(self):
        # Masked lanes and padding rows overflow freely, as they do on a card.
        np.seterr(all="ignore")

    def synchronize(self):
        pass

    def pinned(self, size, dtype):
        # What an earlier copy left behind must never be read.
        return torch.full((size * dtype.itemsize,), 0x7F, dtype=torch.uint8).view(dtype)

    def fence(self):
        return self.synchronize

    @contextmanager
    def graph_pool(self):
        _capturing.starting = True
        try:
            yield
        finally:
            _capturing.starting = False

    def capture(self, forward, pool):
        calls = _capturing.calls = []
        try:
            with _Capture(calls):
                forward()
        finally:
            del _capturing.calls

        def replay():
            self.replays += not getattr(_capturing, "starting", False)
            for call in calls:
                call()

        return replay

    def memory(self):
        return Memory(self.total_bytes, self.total_bytes, 0)

    def peak_bytes(self, work):
        with torch.profiler.profile(profile_memory=True) as profile:
            work()
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return int(np.cumsum([0, *(size for _, size in changes)]).max())


class SharedGpu(InterpretedGpu):
    """A card for ranks that are threads. It measures nothing, since torch has only one profiler."""

    def peak_bytes(self, work):
        return 0


class CapturedExchange(TorchExchange):
    """Stands for NCCL: the code around its two calls, which a graph keeps, over any other link."""

    def __init__(self, link):
        super().__init__(link.rank, link.size, link)
        self._link = link
        self.close = link.close

    def copy_from_first(self, packed):
        _launch(self._link.copy_from_first, packed)

    def gather_packed(self, parts, mine):
        def gather():
            parts[self.rank] = mine
            self._link.all_gather(parts.view(1, -1), range(0, parts.numel() + 1, mine.numel()))

        _launch(gather)

    def reduce_packed(self, packed):
        _launch(self._link.all_reduce, packed)


def as_the_card(gpu):
    """A scope in which an engine that is started with `device="cuda"` runs on `gpu`."""

    class Opener:
        def __new__(cls, device):
            return gpu

    return mock.patch.object(backend, "Gpu", Opener)
