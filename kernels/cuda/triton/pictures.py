"""The kernels of `PictureKernels`, and how others read `StepInputs.pictures`."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels.inputs import PictureField

FIELDS = tl.constexpr(len(PictureField))
SLOT_FIELD = tl.constexpr(int(PictureField.SLOT))
HORIZON_FIELD = tl.constexpr(int(PictureField.HORIZON))
FIRST_AXIS_FIELD = tl.constexpr(int(PictureField.TIME))
_BLOCK = 1024


@triton.jit
def _place(
    encoded, pictures, out, encoded_stride, out_stride, width,
    ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(pictures + row * FIELDS + SLOT_FIELD).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (columns < width) & (slot >= 0)
    y = tl.load(encoded + slot * encoded_stride + columns, inside, 0.0).to(tl.float32)
    target = out + row * out_stride + columns
    if ADD:
        y += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, y, inside)


def place(encoded: Tensor, pictures: Tensor, out: Tensor, add: bool) -> None:
    """`PictureKernels.place_pictures`, for all the rows of `out`."""
    rows, width = out.shape
    _place[rows, triton.cdiv(width, _BLOCK)](
        encoded, pictures, out, encoded.stride(0), out.stride(0), width, ADD=add, BLOCK=_BLOCK
    )


@triton.jit
def _clamp(x, out, x_stride, out_stride, width, low, high, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    y = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    y = tl.where(y < low, low, tl.where(y > high, high, y))
    tl.store(out + row * out_stride + columns, y, inside)


def clamp(x: Tensor, low: float, high: float, out: Tensor) -> None:
    """`PictureKernels.clamp`, for all the rows of `out`."""
    rows, width = out.shape
    _clamp[rows, triton.cdiv(width, _BLOCK)](
        x, out, x.stride(0), out.stride(0), width, float(low), float(high), BLOCK=_BLOCK
    )
