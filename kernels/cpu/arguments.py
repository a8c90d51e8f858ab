"""From the interface's tensors and objects to what the native module takes."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.cpu import _native
from lockstep.kernels.inputs import StepInputs, StepLimits
from lockstep.kernels.interface import Activation, Norm, Quantization, Rows, Step

T = TypeVar("T")

FORMATS = {
    torch.float32: _native.Format.float32,
    torch.bfloat16: _native.Format.bfloat16,
    torch.float16: _native.Format.float16,
}
FP8_FORMATS = {
    torch.float8_e4m3fn: _native.Format.float8_e4m3fn,
    torch.float8_e5m2: _native.Format.float8_e5m2,
}
QUANTIZATIONS = {None: None, "int8": _native.Format.int8, "int4": _native.Format.int4}
NO_COLUMNS = np.empty((1, 0), np.float32)
NO_SLOTS = np.empty(0, np.int32)
NO_PICTURES = np.empty((0, 0), np.int32)
NO_TABLES = np.empty((0, 0, 0), np.int32)


class CpuStep:
    """A step descriptor. `load` copies its inputs."""

    def __init__(self, device: _native.Device, limits: StepLimits) -> None:
        self.limits = limits
        sizes = (limits.max_tokens, limits.max_seqs, limits.max_logit_rows, limits.page_size)
        self.native = _native.Step(device, *sizes, limits.page_tables)
        self._row_counts = {"tokens": 0, "logits": 0}

    def load(self, inputs: StepInputs) -> None:
        self.native.load(
            inputs.token_ids,
            inputs.seq_starts,
            inputs.seq_lens,
            inputs.page_table,
            inputs.logit_rows,
            NO_SLOTS if inputs.adapter_slots is None else inputs.adapter_slots,
            NO_TABLES if inputs.more_tables is None else inputs.more_tables,
            NO_SLOTS if inputs.state_sources is None else inputs.state_sources,
            NO_SLOTS if inputs.state_targets is None else inputs.state_targets,
            NO_SLOTS if inputs.token_types is None else inputs.token_types,
            NO_PICTURES if inputs.pictures is None else inputs.pictures,
        )
        self._row_counts = {"tokens": len(inputs.token_ids), "logits": len(inputs.logit_rows)}

    def count(self, rows: Rows) -> int:
        return rows.repeat * self._row_counts[rows.kind]


def own(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"the CPU kernels need a {kind.__name__} of their own, not {type(value)}")
    return value


def native_step(step: Step) -> _native.Step:
    return own(step, CpuStep).native


def native_rows(rows: Rows) -> tuple[_native.Step, bool]:
    if rows.repeat != 1:
        raise ValueError("only all_gather takes repeated rows")
    return native_step(rows.step), rows.kind == "logits"


def native_format(dtype: torch.dtype, what: str) -> _native.Format:
    if dtype not in FORMATS:
        raise ValueError(f"{what} on the CPU must be float32, bfloat16 or float16, not {dtype}")
    return FORMATS[dtype]


def native_quantization(quantization: Quantization | None) -> _native.Format | None:
    if quantization not in QUANTIZATIONS:
        raise ValueError(f"quantization must be 'int8' or 'int4', not {quantization!r}")
    return QUANTIZATIONS[quantization]


def raw_array(matrix: Tensor) -> NDArray[Any]:
    """The same memory as an array. NumPy has no bf16."""
    matrix = matrix.detach()
    return (matrix.view(torch.int16) if matrix.itemsize == 2 else matrix).numpy()


def aligned_array(values: Tensor) -> NDArray[Any]:
    """The same memory, or a copy if it begins at an odd address, as a mapped checkpoint's may."""
    return np.require(values.detach().numpy(), requirements="A")


def one_row(vector: Tensor | None) -> NDArray[np.float32]:
    """A vector as a matrix, which has no columns if there is no vector."""
    return NO_COLUMNS if vector is None else vector.contiguous().numpy()[None]


def native_norm(norm: Norm | None) -> _native.Norm | None:
    if norm is None:
        return None
    bias = None if norm.bias is None else aligned_array(norm.bias)
    return _native.Norm(aligned_array(norm.weight), bias, norm.eps, norm.kind == "layer")


def native_bias(bias: Tensor | None) -> NDArray[np.float32] | None:
    return None if bias is None else aligned_array(bias.float())


def native_activation(activation: Activation | None) -> _native.Activation:
    return _native.Activation[activation or "none"]
