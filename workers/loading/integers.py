"""Reads some outputs of a quantized matrix, in any stored layout, as an `IntegerMatrix`.

For the CPU the work is done in NumPy: each torch operator brings about a megabyte of code into
memory. A GPU is sent the levels as they are stored, and unpacks them itself.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.extensions import IntegerMatrix
from lockstep.workers.architectures.quantization import IntegerFormat
from lockstep.workers.loading.checkpoint import Checkpoint

Array = NDArray[Any]

_ALL = slice(None)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its eight outputs
_SIGNS_OF_INTEGERS = ("qweight", "qzeros", "weight_packed", "weight_scale")


def stores_integers(checkpoint: Checkpoint, module: str) -> bool:
    """Whether this module is quantized. The tensors tell more surely than a config's patterns."""
    return any(checkpoint.stores(f"{module}.{name}") for name in _SIGNS_OF_INTEGERS)


@dataclass(frozen=True)
class IntegerModule:
    """A linear module for which `stores_integers`."""

    checkpoint: Checkpoint
    form: IntegerFormat
    name: str
    outputs: int
    inputs: int
    device: torch.device | None = None  # The result is made there. None is the host, in NumPy.

    def read(self, rows: slice) -> IntegerMatrix:
        """These outputs, with the columns of each group brought together."""
        if self.form.method == "compressed-tensors":
            levels, scales, zeros = self._compressed(rows)
        else:
            levels = self._awq_levels(rows) if self.form.layout == "awq" else self._levels(rows)
            shape = (self._groups, self.outputs)
            scales = self._read("scales", shape, (_ALL, rows), torch.float32).T
            zeros = self._zeros()[rows]
        order = self.order()
        if not scales.any():
            raise self.checkpoint.error(self.name, "has scales that are all zero")
        columns = None if order is None else self._sent(order)
        if columns is not None and self.device:
            levels = levels.index_select(1, columns)
        elif order is not None:
            levels = torch.from_numpy(levels.numpy().take(order, axis=1))
        return IntegerMatrix(
            levels=self._contiguous(levels),
            scales=self._contiguous(self._sent(scales)),
            zeros=self._sent(np.ascontiguousarray(zeros, np.float32)),
            bits=self.form.bits,
            group_size=self.group_size,
            order=columns,
        )

    def _sent(self, values: Array) -> Tensor:
        """On the device, with the strides that it has, so that the host transposes nothing."""
        tensor = torch.from_numpy(values)
        return tensor.to(self.device) if self.device else tensor

    def _contiguous(self, tensor: Tensor) -> Tensor:
        if self.device:
            return tensor.contiguous()
        return torch.from_numpy(np.ascontiguousarray(tensor.numpy()))

    def _unpack_on_device(self, words: Array) -> Tensor:
        """The values in each row of 32-bit words, from the lowest bits up."""
        values = self._sent(words).contiguous().view(-1).view(torch.uint8)
        values = values.view(len(words), 4 * words.shape[1])
        if self.form.bits == 4:
            values = torch.stack([values & 15, values >> 4], 2).flatten(1)
        return values

    @property
    def group_size(self) -> int:
        return min(self.form.group_size or self.inputs, self.inputs)

    @property
    def _groups(self) -> int:
        return -(-self.inputs // self.group_size)

    def _words(self, values: int) -> int:
        return -(-values * self.form.bits // 32)

    def _read(
        self,
        tensor: str,
        shape: tuple[int, ...],
        part: tuple[slice, ...] = (),
        dtype: torch.dtype = torch.int32,
    ) -> Array:
        return self.checkpoint.read(f"{self.name}.{tensor}", shape, part, dtype).numpy()

    def _stores(self, tensor: str) -> bool:
        return self.checkpoint.stores(f"{self.name}.{tensor}")

    def _unpack_inputs(self, words: Array) -> Tensor:
        """Each row of 32-bit words holds the inputs of one output."""
        if self.device:
            return self._unpack_on_device(words)[:, : self.inputs]
        values = np.ascontiguousarray(words).view(np.uint8)
        if self.form.bits == 4:
            pairs = np.multiply(values >> 4, 0xF0, dtype=np.uint16)  # high nibble to the next byte
            pairs += values
            values = pairs.view(np.uint8)
        return torch.from_numpy(values[:, : self.inputs])

    def _unpack_outputs(self, words: Array) -> Array:
        """Each row of 32-bit words holds several outputs, and becomes a row for each."""
        bits = self.form.bits
        places = _AWQ_NIBBLES if self.form.layout == "awq" else range(32 // bits)
        words = np.ascontiguousarray(words)
        values = np.empty((len(words), len(places), words.shape[1]), np.uint8)
        for output, place in enumerate(places):
            np.right_shift(words, place * bits, out=values[:, output], casting="unsafe")
        values &= (1 << bits) - 1
        return values.reshape(-1, words.shape[1])

    def _levels(self, rows: slice) -> Tensor:
        words = self._read("qweight", (self._words(self.inputs), self.outputs), (_ALL, rows))
        return self._unpack_inputs(words.T)

    def _awq_levels(self, rows: slice) -> Tensor:
        own = slice(rows.start // 8, self._words(rows.stop))
        words = self._read("qweight", (self.inputs, self._words(self.outputs)), (_ALL, own))
        wanted = slice(rows.start - 8 * own.start, rows.stop - 8 * own.start)
        if self.device:
            # A word has its four even outputs first, and then its four odd ones.
            nibbles = self._unpack_on_device(words).view(self.inputs, words.shape[1], 2, 4)
            return nibbles.permute(1, 3, 2, 0).flatten(0, 2)[wanted]
        return torch.from_numpy(self._unpack_outputs(words.T)[wanted])

    def _zeros(self) -> Array:
        words = self._read("qzeros", (self._groups, self._words(self.outputs)))
        ones, middle = 0x11111111 if self.form.bits == 4 else 0x01010101, 1 << self.form.bits - 1
        # GPTQ's first layout subtracts one from each zero, within the packed word. Qwen3.5's
        # checkpoints claim it and subtract nothing, which their symmetry gives away.
        is_plain = self.form.symmetric and (words.view(np.uint32) == middle * ones).all()
        if self.form.layout == "gptq" and not is_plain:
            words = words + ones
        zeros = self._unpack_outputs(words.T)[: self.outputs]
        low, high = int(zeros.min()), int(zeros.max())
        # Zeros that vary are believed, since some configs claim a symmetry that is not there.
        if self.form.symmetric and low == high != middle:
            fault = (
                f"holds only the zero point {low}, but symmetric weights have {middle}: "
                f"it is damaged, or its checkpoint_format is not {self.form.layout}"
            )
            raise self.checkpoint.error(f"{self.name}.qzeros", fault)
        return zeros

    def _compressed(self, rows: slice) -> tuple[Tensor, Array, Array]:
        """Its values are signed, and raised by half their range where they are packed."""
        half, shape = 1 << self.form.bits - 1, (self.outputs, self._groups)
        scales = self._read("weight_scale", shape, (rows,), torch.float32)
        zeros = np.full_like(scales, half)
        has_zeros = self._stores("weight_zero_point") or not self.form.symmetric
        if self.form.layout == "pack-quantized":
            words = self._read("weight_packed", (self.outputs, self._words(self.inputs)), (rows,))
            levels = self._unpack_inputs(words)
            if has_zeros:
                words = self._read("weight_zero_point", (self._words(self.outputs), self._groups))
                zeros = self._unpack_outputs(words)[rows]
            return levels, scales, zeros
        signed = self._read("weight", (self.outputs, self.inputs), (rows,), torch.int8)
        if has_zeros:
            zeros += self._read("weight_zero_point", shape, (rows,), torch.int8)
        raised = signed.view(np.uint8) + half
        if int(raised.max()) >> self.form.bits or not 0 <= zeros.min() <= zeros.max() < 2 * half:
            raise self.checkpoint.error(self.name, f"has values beyond {self.form.bits} bits")
        return self._sent(raised), scales, zeros

    def order(self) -> Array | None:
        """The inputs by group, if act-order has scattered the groups."""
        tensor = "weight_g_idx" if self.form.method == "compressed-tensors" else "g_idx"
        if not (self._stores(tensor) or (self.form.act_order and self._groups > 1)):
            return None
        groups = self._read(tensor, (self.inputs,))
        plain = np.arange(self.inputs) // self.group_size
        if np.array_equal(groups, plain):
            return None
        order = groups.argsort(kind="stable")
        if not np.array_equal(groups[order], plain):
            fault = f"does not put {self.group_size} inputs in each group"
            raise self.checkpoint.error(f"{self.name}.{tensor}", fault)
        return order.astype(np.int32)
