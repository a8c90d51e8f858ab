"""A pytest plugin that sends the native module's calls to a program, which an emulator can run.

LOCKSTEP_KERNEL_SERVER is the command that starts tests/kernels/cpu/isa_check/kernel_server.cpp. A
call is three strings, each after its length: a name, the arguments as doubles, and a payload. The
answer is two: a refusal, and a result. None is NaN, and an object is its number. An array is its
block of memory, its offset there, and two sizes and strides.
"""

import ctypes
import enum
import itertools
import math
import os
import shlex
import struct
import subprocess
import threading
from functools import partial, partialmethod

import numpy as np
import torch

from lockstep.kernels.cpu import _native

_server = subprocess.Popen(
    shlex.split(os.environ["LOCKSTEP_KERNEL_SERVER"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
)
_numbers, _turn = itertools.count(), threading.Lock()


def _call(name, *arguments, payload=b"", blocks=None):
    numbers = np.array(list(_flattened(arguments, {} if blocks is None else blocks)), np.float64)
    with _turn:
        for part in (name.encode(), numbers.tobytes(), payload):
            _server.stdin.write(struct.pack("<Q", len(part)) + part)
        _server.stdin.flush()
        read = _server.stdout.read
        refusal, result = (read(*struct.unpack("<Q", read(8))) for _ in range(2))
    if refusal:
        raise ValueError(refusal.decode())
    return result


def _flattened(values, blocks):
    for value in values:
        if isinstance(value, list):
            yield len(value)
        if isinstance(value, tuple | list):
            yield from _flattened(value, blocks)
        elif isinstance(value, np.ndarray):
            extent = _extent(value)
            block = blocks[extent] = blocks.get(extent) or _Block(value, *extent)
            matrix = value if value.ndim == 2 else value.reshape(1, -1)
            yield from (block.number, value.ctypes.data - extent[0] if value.size else 0)
            yield from (*matrix.shape, *(stride // value.itemsize for stride in matrix.strides))
        elif isinstance(value, enum.Enum):
            yield value.value
        else:
            yield math.nan if value is None else getattr(value, "number", value)


def _extent(array):
    """The address and size of all the memory of which an array is a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array.base, torch.Tensor):
        storage = array.base.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    return array.ctypes.data, array.nbytes


class _Block:
    """Some of this process's memory, and the server's copy of it."""

    def __init__(self, holder, address, size):
        self.number, self._holder, self._extent = next(_numbers), holder, (address, size)
        self._sent = None
        self.send()

    def send(self):
        if (now := ctypes.string_at(*self._extent)) != self._sent:
            _call("write", self.number, payload=now)
            self._sent = now

    def fetch(self):
        if (now := _call("read", self.number)) != self._sent:
            ctypes.memmove(self._extent[0], now, len(now))
            self._sent = now


class _Remote:
    def __init__(self, *arguments, kind=None):
        self.number = next(_numbers)
        _call("new", self.number, *arguments, payload=(kind or type(self).__name__).encode())

    def ask(self, method, *arguments, blocks=None):
        return _call(f"{type(self).__name__}.{method}", self, *arguments, blocks=blocks)

    load = partialmethod(ask, "load")
    clear = partialmethod(ask, "clear")


class Device(_Remote):
    def __init__(self, threads, isa, compacts):
        super().__init__(threads, _supported_isas().index(isa), compacts)

    def sample(self, logits, temperature, *arguments):
        blocks, rows = {}, len(temperature)
        reply = self.ask("sample", logits, temperature, *arguments, blocks=blocks)
        blocks[_extent(logits)].fetch()  # processed rows are written back
        words = np.frombuffer(bytearray(reply), "i4")
        ids, status, logprobs, ranks = words[: 4 * rows].reshape(4, rows)
        top_ids, top_logprobs = words[4 * rows :].reshape(2, rows, -1)
        return ids, status, logprobs.view("f4"), ranks, top_ids, top_logprobs.view("f4")


class Weight(_Remote):
    @property
    def nbytes(self):
        return int(self.ask("nbytes"))

    def regions(self):
        return []  # None of its memory is in this process.


class Program(_Remote):
    def __init__(self, device):
        super().__init__(device)
        self._blocks = {}

    def __getattr__(self, kernel):
        if kernel.startswith("_"):
            raise AttributeError(kernel)
        return lambda *given, **named: self.ask(
            kernel, *given, *named.values(), blocks=self._blocks
        )

    def run(self):
        for block in self._blocks.values():
            block.send()
        self.ask("run")
        for block in self._blocks.values():
            block.fetch()


def _supported_isas():
    return _call("supported_isas").decode().split()


def _pack_blocks(device, blocks, outputs, inputs, source_format, quantization):
    weight, first = Weight(device, outputs, inputs, source_format, quantization, kind="empty"), 0
    for block in blocks:
        weight.ask("fill", device, first, block, source_format)
        first += len(block)
    return weight


for _name in ("Adapters", "Experts", "KVCache", "Norm", "Routes", "States", "Step"):
    setattr(_native, _name, type(_name, (_Remote,), {}))
_native.Device, _native.Program, _native.Weight = Device, Program, Weight
_native.supported_isas, _native.pack_blocks = _supported_isas, _pack_blocks
_native.pack_integers = partial(Weight, kind="integers")
_native.narrow_cache = partial(_native.KVCache, kind="narrowed")
_native.pack_minifloats = partial(Weight, kind="minifloats")


def pytest_unconfigure():
    _server.communicate()
