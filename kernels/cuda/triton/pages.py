"""Loads and stores of KV pages, whose 8-bit floats are converted in integer arithmetic.

Triton refuses FP8 types on a card that lacks them, as the A100 does. So kernels get such pages as
bytes, and the byte's type tells the format: int8 for E4M3, and uint8 for E5M2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BYTES = {torch.float8_e4m3fn: torch.int8, torch.float8_e5m2: torch.uint8}


def for_kernels(pages: Tensor) -> Tensor:
    """The same memory, in the type that `load_pages` and `store_pages` take."""
    return pages.view(_BYTES[pages.dtype]) if pages.dtype in _BYTES else pages


@triton.jit
def load_pages(pointers, mask, DTYPE: tl.constexpr):
    """The values as `DTYPE`, which holds any 8-bit float exactly, and zeros outside `mask`."""
    x = tl.load(pointers, mask, 0.0)
    if pointers.dtype.element_ty == tl.int8:
        # The shift makes an f16 of 1/256 of the value, but for a second copy of the sign at the top
        # of its exponent. That bit must be clear, except in NaN, which alone carries into it.
        shifted = x.to(tl.int16) << 7
        halves = (shifted ^ ((shifted + 0x80) & 0x4000)).to(tl.int16)
        return (halves.to(tl.float16, bitcast=True) * 256.0).to(DTYPE)
    elif pointers.dtype.element_ty == tl.uint8:
        return (x.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(DTYPE)
    else:
        return x.to(DTYPE)


@triton.jit
def _codes(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """The nearest float of 8 bits, with ties to even. What is beyond `LARGEST` becomes that."""
    SHIFT: tl.constexpr = 23 - MANTISSA
    # Adding this power of two leaves the count of subnormal steps in the low bits.
    POWER: tl.constexpr = 24 - BIAS - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    rebiased = bits - ((127 - BIAS) << 23)
    normal = (rebiased + ((1 << (SHIFT - 1)) - 1) + ((bits >> SHIFT) & 1)) >> SHIFT
    subnormal = (size + (1 << POWER)).to(tl.int32, bitcast=True) - ((127 + POWER) << 23)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal) | sign
    return tl.where(x == x, code, 0x7F)


@triton.jit
def store_pages(pointers, x, mask):
    """Round f32 values to the pages' type."""
    if pointers.dtype.element_ty == tl.int8:
        tl.store(pointers, _codes(x, 3, 7, 448.0).to(tl.int8), mask)
    elif pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, _codes(x, 2, 15, 57344.0).to(tl.uint8), mask)
    else:
        tl.store(pointers, x, mask)
