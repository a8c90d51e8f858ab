"""Reads some outputs of a quantized matrix, in any stored layout, as an `IntegerMatrix`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.extensions import IntegerMatrix
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.models.quantization import IntegerFormat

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

    def read(self, rows: slice) -> IntegerMatrix:
        """These outputs, with the columns of each group brought together."""
        if self.form.method == "compressed-tensors":
            levels, scales, zeros = self._compressed(rows)
            order = self._order("weight_g_idx")
        else:
            levels = self._awq_levels(rows) if self.form.layout == "awq" else self._levels(rows)
            shape = (self._groups, self.outputs)
            scales = self._read("scales", shape, (_ALL, rows), torch.float32).T
            zeros, order = self._zeros()[:, rows].T, self._order("g_idx")
        if not scales.any():
            raise self.checkpoint.error(self.name, "has scales that are all zero")
        return IntegerMatrix(
            levels=(levels if order is None else levels[:, order]).contiguous(),
            scales=scales.contiguous(),
            zeros=zeros.float().contiguous(),
            bits=self.form.bits,
            group_size=self._group_size,
            order=order,
        )

    @property
    def _group_size(self) -> int:
        return min(self.form.group_size or self.inputs, self.inputs)

    @property
    def _groups(self) -> int:
        return -(-self.inputs // self._group_size)

    def _words(self, values: int) -> int:
        return -(-values * self.form.bits // 32)

    def _read(
        self,
        tensor: str,
        shape: tuple[int, ...],
        part: tuple[slice, ...] = (),
        dtype: torch.dtype = torch.int32,
    ) -> Tensor:
        return self.checkpoint.read(f"{self.name}.{tensor}", shape, part, dtype)

    def _stores(self, tensor: str) -> bool:
        return self.checkpoint.stores(f"{self.name}.{tensor}")

    def _unpack(self, words: Tensor) -> Tensor:
        """The values in each row of 32-bit words."""
        values = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
        if self.form.bits == 8:
            return values
        values = torch.stack((values & 15, values >> 4), -1).view(len(words), -1, 8)
        return (values[..., _AWQ_NIBBLES] if self.form.layout == "awq" else values).flatten(1)

    def _levels(self, rows: slice) -> Tensor:
        words = self._read("qweight", (self._words(self.inputs), self.outputs), (_ALL, rows))
        return self._unpack(words.T)[:, : self.inputs]

    def _awq_levels(self, rows: slice) -> Tensor:
        own = slice(rows.start // 8, self._words(rows.stop))
        words = self._read("qweight", (self.inputs, self._words(self.outputs)), (_ALL, own))
        return self._unpack(words)[:, rows.start - 8 * own.start : rows.stop - 8 * own.start].T

    def _zeros(self) -> Tensor:
        words = self._read("qzeros", (self._groups, self._words(self.outputs)))
        if self.form.layout == "gptq":  # which stores each zero less one, borrowing from the next
            words = words + (0x11111111 if self.form.bits == 4 else 0x01010101)
        zeros, middle = self._unpack(words), 1 << self.form.bits - 1
        low, high = map(int, zeros[:, : self.outputs].aminmax())
        # Zeros that vary are believed, since some configs claim a symmetry that is not there.
        if self.form.symmetric and low == high != middle:
            fault = (
                f"holds only the zero point {low}, but symmetric weights have {middle}: "
                f"it is damaged, or its checkpoint_format is not {self.form.layout}"
            )
            raise self.checkpoint.error(f"{self.name}.qzeros", fault)
        return zeros

    def _compressed(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Its values are signed, and raised by half their range where they are packed."""
        half, shape = 1 << self.form.bits - 1, (self.outputs, self._groups)
        scales = self._read("weight_scale", shape, (rows,), torch.float32)
        zeros = torch.full_like(scales, half)
        has_zeros = self._stores("weight_zero_point") or not self.form.symmetric
        if self.form.layout == "pack-quantized":
            words = self._read("weight_packed", (self.outputs, self._words(self.inputs)), (rows,))
            levels = self._unpack(words)[:, : self.inputs]
            if has_zeros:
                words = self._read("weight_zero_point", (self._words(self.outputs), self._groups))
                zeros = self._unpack(words.T)[:, rows].T
            return levels, scales, zeros
        signed = self._read("weight", (self.outputs, self.inputs), (rows,), torch.int8)
        if has_zeros:
            zeros += self._read("weight_zero_point", shape, (rows,), torch.int8)
        levels = signed.view(torch.uint8) + half
        if int(levels.max()) >> self.form.bits or not 0 <= zeros.min() <= zeros.max() < 2 * half:
            raise self.checkpoint.error(self.name, f"has values beyond {self.form.bits} bits")
        return levels, scales, zeros

    def _order(self, tensor: str) -> Tensor | None:
        """The inputs by group, if act-order has scattered the groups."""
        if not (self._stores(tensor) or (self.form.act_order and self._groups > 1)):
            return None
        groups = self._read(tensor, (self.inputs,))
        plain = torch.arange(self.inputs, dtype=torch.int32) // self._group_size
        if torch.equal(groups, plain):
            return None
        gathered, order = groups.sort(stable=True)
        if not torch.equal(gathered, plain):
            fault = f"does not put {self._group_size} inputs in each group"
            raise self.checkpoint.error(f"{self.name}.{tensor}", fault)
        return order.int()
