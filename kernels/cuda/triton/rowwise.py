"""Kernels that treat each row alone: table lookup, fused residual and norm, activations."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.cuda.layout.weights import Matrices
from lockstep.kernels.interface import Activation, Norm

_BLOCK = 1024


@triton.jit
def tanh(x):
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0


@triton.jit(do_not_specialize=["table_rows", "shift"])
def _lookup(
    table, scales, ids, out, table_stride, out_stride, width, table_rows, shift, scale,
    GROUP_SIZE: tl.constexpr, BITS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    index = tl.load(ids + row).to(tl.int64) + shift
    found = inside & (index >= 0) & (index < table_rows)
    if scales is None:
        y = tl.load(table + index * table_stride + columns, found, 0).to(tl.float32)
    else:
        # This undoes the order of `layout.levels`.
        PLACES: tl.constexpr = 16 // BITS
        word = columns // (16 * PLACES) * 8 + columns // 2 % 4 * 2 + columns // (8 * PLACES) % 2
        words = tl.load(table + index * table_stride + word, found, 0)
        place = columns % 2 * 16 + columns // 8 % PLACES * BITS
        y = ((words >> place) & ((1 << BITS) - 1)).to(tl.float32)
        group = scales + 2 * ((columns // GROUP_SIZE).to(tl.int64) * table_rows + index)
        y -= tl.load(group + 1, found, 0.0).to(tl.float32)
        y *= tl.load(group, found, 0.0).to(tl.float32)
    y *= scale
    target = out + row * out_stride + columns
    if ADD:
        y += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, y, inside)


def lookup(table: Matrices, ids: Tensor, out: Tensor, shift: int, scale: float, add: bool) -> None:
    """Store or add `scale * table[ids + shift]`, which is zero outside the table."""
    rows, width = out.shape
    _lookup[rows, triton.cdiv(width, _BLOCK)](
        table.values, table.scales, ids, out,
        table.values.stride(0), out.stride(0), width, len(table.values), shift, float(scale),
        GROUP_SIZE=table.group_size, BITS=table.bits, ADD=add, BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit
def _norm(
    x, residual, weight, bias, out, x_stride, residual_stride, out_stride, width, eps,
    CENTER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    y = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + row * residual_stride + columns
        total = (y + tl.load(stream, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        # A narrow row is read by several warps, which must all be done before one writes it.
        tl.debug_barrier()
        tl.store(stream, total, inside)
        y = total.to(tl.float32)
    if weight is not None:
        if CENTER:
            y = tl.where(inside, y - tl.sum(y) / width, 0.0)
        y = y * tl.rsqrt(tl.sum(y * y) / width + eps) * tl.load(weight + columns, inside, 0.0)
        if bias is not None:
            y += tl.load(bias + columns, inside, 0.0)
    tl.debug_barrier()  # `out` may be `x` or `residual`
    tl.store(out + row * out_stride + columns, y, inside)


def norm(x: Tensor, norm: Norm | None, out: Tensor, residual: Tensor | None) -> None:
    """`Kernels.norm` in one pass over each row."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    weight, bias, eps = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    _norm[(rows,)](
        x, residual, weight, bias, out,
        x.stride(0), 0 if residual is None else residual.stride(0), out.stride(0), width, eps,
        CENTER=norm is not None and norm.kind == "layer", BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip


@triton.jit
def activated(y, cap, KIND: tl.constexpr):
    """A function of f32 values. Its callers turn fused multiply-adds off, and so round alike."""
    if KIND == "relu":
        y = tl.where(y < 0.0, 0.0, y)  # unlike `maximum`, this lets a NaN reach the sampler
    elif KIND == "relu2":
        y = tl.where(y < 0.0, 0.0, y * y)
    elif KIND == "silu":
        y = y * tl.sigmoid(y)
    elif KIND == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif KIND == "sigmoid":
        y = tl.sigmoid(y)
    elif KIND == "softcap":
        y = cap * tanh(y / cap)
    elif KIND == "scale":
        y = cap * y
    return y


@triton.jit
def _activate(
    x, factor, out, x_stride, factor_stride, out_stride, width, cap,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    y = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    y = activated(y, cap, KIND)
    if factor is not None:
        y *= tl.load(factor + row * factor_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + columns, y, inside)


def activate(
    x: Tensor,
    factor: Tensor | None,
    out: Tensor,
    kind: Activation | Literal["softcap", "scale"] | None,
    cap: float,
) -> None:
    """`out = f(x)`, or `f(x) * factor`."""
    rows, width = out.shape
    # Ranks with different widths compile different variants, which must round alike.
    _activate[rows, triton.cdiv(width, _BLOCK)](
        x, factor, out, x.stride(0), 0 if factor is None else factor.stride(0), out.stride(0),
        width, float(cap), KIND=kind or "identity", BLOCK=_BLOCK, enable_fp_fusion=False,
    )  # fmt: skip
