"""A card's arithmetic on the host: bfloat16 in Triton's interpreter, and torch's division."""

import sys

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widened(handle):
    """The interpreter holds a bfloat16 as its bits, which NumPy would take for a whole number."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    """The nearest bfloat16, with ties to even. The interpreter's own conversion truncates."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16), tl.bfloat16)


def teach_bfloat16():
    """Have the interpreter compute in float32 and round once, as a card does."""
    builder = InterpreterBuilder
    cast, convert = builder.cast_impl, builder.create_fp_to_fp

    def cast_impl(self, source, to):
        source = _widened(source)
        return _rounded(source.data) if to.scalar == tl.bfloat16 else cast(self, source, to)

    def create_fp_to_fp(self, source, to, rounding):
        if tl.bfloat16 in (source.dtype.scalar, to.scalar):
            return cast_impl(self, source, to)
        return convert(self, source, to, rounding)

    def through_float32(operation):
        def run(self, *args):
            wide = [_widened(a) if isinstance(a, TensorHandle) else a for a in args]
            result = operation(self, *wide)
            if result.data.dtype == bool:
                # A comparison keeps its operands' type, which Triton 3.9 refuses as a mask.
                return TensorHandle(result.data, tl.int1)
            return result if wide[0] is args[0] else _rounded(result.data)

        return run

    def create_dot(self, a, b, total, *options):
        # A GPU sums every row of a tile alike. The host's BLAS may not, so its order is hidden.
        # It rounds after each matrix instruction's 16 inputs, however many a tile has.
        (a, b), result = (_widened(x).data.astype(np.float64) for x in (a, b)), total.data
        for k in range(0, a.shape[-1], 16):
            result = (a[..., k : k + 16] @ b[..., k : k + 16, :] + result).astype(result.dtype)
        return TensorHandle(result, total.dtype.scalar)

    builder.cast_impl, builder.create_fp_to_fp = cast_impl, create_fp_to_fp
    builder.create_dot = create_dot
    builder.get_bf16 = lambda self, value: _rounded([value])
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(builder, name, through_float32(getattr(builder, name)))


def _called_by_the_back_end():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("lockstep.kernels.cuda."):
        frame = frame.f_back
    return frame is not None


def divide_through_reciprocals():
    """Have the CUDA back end's tensors divide by a Python number as torch's CUDA kernel does.

    It multiplies by the reciprocal, which can differ in the last bit. The stand-in card's tensors
    are the host's, so the caller tells them apart, and the reference keeps the true quotient.
    """

    def emulate(owner, name, multiply):
        divide = getattr(owner, name)

        def run(x, *args, **options):
            by_number = len(args) == 1 and type(args[0]) in (int, float) and args[0] != 0
            if by_number and not options and _called_by_the_back_end():
                return multiply(x, 1 / args[0])
            return divide(x, *args, **options)

        setattr(owner, name, run)

    for name in ("__truediv__", "div", "divide", "true_divide"):
        emulate(torch.Tensor, name, torch.mul)
    for name in ("__itruediv__", "div_", "divide_", "true_divide_"):
        emulate(torch.Tensor, name, torch.Tensor.mul_)
    for name in ("div", "divide", "true_divide"):
        emulate(torch, name, torch.mul)
