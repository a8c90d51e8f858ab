"""The CUDA back end at full size on fake CUDA tensors, which have a device and no values.

Reading one back or mixing devices raises. Triton launches are kept, to be compiled for any card.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

from lockstep.kernels.cuda.checks import matrix_trials
from lockstep.kernels.cuda.checks.selfcheck import Operation
from lockstep.kernels.cuda.device.gpu import Gpu

CUDA = torch.device("cuda", 0)
_CUDA_CALLS = (
    *("set_device", "synchronize", "current_stream", "stream", "empty_cache"),
    *("graph_pool_handle", "CUDAGraph", "Event", "Stream"),
)
_translated = set()


@dataclass(frozen=True)
class Pointer:
    """All that Triton specialises on in a tensor."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment


@dataclass(frozen=True)
class Launch:
    kernel: JITFunction
    args: tuple
    options: tuple


class FakeGpu(Gpu):
    """`Gpu`'s own code, over stand-ins for `torch.cuda` that check each call's signature."""

    def __init__(self, capability):
        self.device, self.name, self.processors = CUDA, "a fake card", 132
        self.capability = capability
        self.launches = []
        self.calls = {name: getattr(torch.cuda, name) for name in _CUDA_CALLS}

    def pinned(self, size, dtype):
        return torch.empty(size, dtype=dtype)

    def waits(self):
        """How often the host has waited for the card."""
        event = self.calls["Event"].return_value
        return self.calls["synchronize"].call_count + event.synchronize.call_count

    def launch(self, kernel, *args, grid, warmup, **options):
        assert all(
            0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False)
        )
        self.launches.append(Launch(kernel, tuple(map(_argument, args)), tuple(options.items())))


class EchoingRanks:
    """The first rank's link to others that say whatever it has just said."""

    def broadcast(self, message, source):
        if source == 0:
            self._said = message
        return self._said


def _argument(value):
    if not isinstance(value, torch.Tensor):
        return value
    assert value.device == CUDA, f"a kernel was given a tensor on {value.device}"
    return Pointer(value.dtype, value.storage_offset() * value.element_size() % 16)


class NoBlockingCopies(TorchDispatchMode):
    """A copy between host and card waits for the card unless it is told not to."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten.copy_.default:
            assert args[0].device == args[1].device or args[2:] == (True,), "a blocking copy"
        if operation is torch.ops.aten._to_copy.default:
            stays = kwargs.get("device", args[0].device) == args[0].device
            assert stays or kwargs.get("non_blocking"), "a blocking copy"
        return operation(*args, **kwargs)


def _indexed(tensor, index):
    axis = 0
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, int):
            tensor = torch.ops.aten.select(tensor, axis, part)
            continue
        if part is None:
            tensor = torch.ops.aten.unsqueeze(tensor, axis)
        elif isinstance(part, list):
            tensor = tensor.index_select(axis, tensor.new_empty(len(part), dtype=torch.int64))
        else:
            tensor = torch.ops.aten.slice(tensor, axis, part.start, part.stop, part.step or 1)
        axis += 1
    return tensor


class _WithoutDeviceGuards(TorchFunctionMode):
    """Some of Tensor's methods select the device first, which a CPU build of torch cannot do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        if function is torch.Tensor.numpy and args[0].is_cpu:  # pinned memory, which is fake too
            return np.zeros(args[0].shape, str(args[0].dtype).removeprefix("torch."))
        if function is torch.Tensor.item and args[0].is_cpu:  # a scalar in a checkpoint
            return 0.5
        if args and isinstance(args[0], torch.Tensor) and args[0].is_cuda:
            if function is torch.addmm:  # Its fake copies to `out`, where a card launches once.
                return torch.mm(*args[1:], **kwargs)
            if function is torch.Tensor.__getitem__:
                return _indexed(*args)
            if function is torch.Tensor.__setitem__:
                return aten.copy_(_indexed(*args[:2]), args[2])
            if function in (torch.Tensor.copy_, torch.Tensor.contiguous):
                function = getattr(aten, function.__name__)
        return function(*args, **kwargs)


def _no_fault(operation, candidate, args):
    """With no values to compare, the first choice stands. The tiles' trial compiles, so it runs."""
    if operation._trial is matrix_trials.tiles:
        operation._trial(candidate.run, *args)


@contextmanager
def fake_gpu(capability=(9, 0)):
    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_WithoutDeviceGuards())
        for name in _CUDA_CALLS:
            stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True))
        gpu = FakeGpu(capability)
        stack.enter_context(
            mock.patch.object(JITFunction, "run", lambda *a, **k: gpu.launch(*a, **k))
        )
        stack.enter_context(mock.patch.object(Operation, "_fault", _no_fault))
        yield gpu


def compile_launches(launches, capability):
    """Each launch's binary for a card, made and cached by the code that a real launch runs."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        return [
            launch.kernel.run(*launch.args, grid=(1,), warmup=True, **dict(launch.options))
            for launch in dict.fromkeys(launches)
        ]


def translate_launches(launches, capability):
    """Run only Triton's front end, which checks every type, and name the kernels that passed.

    It takes a small part of the time of `compile_launches`.
    """
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)

    def translate(kernel, key, signature, device, constexprs, options, attrs, warmup):
        if (kernel, key, capability) not in _translated:
            context = ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
            helpers = backend.get_codegen_implementation(options), backend.get_module_map()
            ASTSource(kernel, signature, constexprs, attrs).make_ir(
                target, options, *helpers, context
            )
            _translated.add((kernel, key, capability))

    with mock.patch.object(JITFunction, "_do_compile", translate):
        compile_launches(launches, capability)
    return {launch.kernel.__name__ for launch in launches}
