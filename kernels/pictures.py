"""Kernels for models that take pictures. `Attention` and `Rotary` have the rest."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from lockstep.kernels.interface import Rows, Step


@runtime_checkable
class PictureKernels(Protocol):
    """Runs the decoder of a model that takes pictures, and with `SpanKernels` its tower."""

    def place_pictures(self, step: Step, encoded: Tensor, out: Tensor, add: bool = False) -> None:
        """`out = encoded[slot]`, or `out += encoded[slot]`, in each row that has a picture's slot.

        Other rows are not touched. `encoded` is a buffer, with a row for each slot.
        """

    def clamp(self, rows: Rows, x: Tensor, low: float, high: float, out: Tensor) -> None:
        """`out = min(max(x, low), high)`, which keeps NaN. `out` may be `x`."""
