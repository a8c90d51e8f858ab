"""Compare what a graph leaves in the back end's memory with what an eager step leaves there."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.kernels.cuda.checks.draws import draw
from lockstep.kernels.cuda.layout.padding import StepShape
from lockstep.kernels.cuda.layout.step import CudaStep
from lockstep.kernels.cuda.layout.tiles import MAX_DECODE_TOKENS

_ROWS = MAX_DECODE_TOKENS + 3  # a prompt and two decodes


class ReplayCheck:
    """Watches the first rows of `buffers`, and the first slots of page 0 of `pools`.

    Each pass starts with the same random values there, so a later pipeline stage has an input and
    a pass that skips a write is seen. Leaving the `with` block puts back what was there.
    """

    def __init__(
        self, step: CudaStep, buffers: Sequence[Tensor], pools: Sequence[Tensor], tolerance: float
    ) -> None:
        self._step = step
        self._tolerance = tolerance
        views = [buffer[:_ROWS] for buffer in buffers] + [pool[0, :_ROWS] for pool in pools]
        self._views = [view for view in views if view.numel()]
        self._before = [view.clone() for view in self._views]
        self._random = [draw(seed, view, *view.shape) for seed, view in enumerate(self._views)]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._fill(self._before)

    def outputs(self, shape: StepShape, run: Callable[[], None]) -> NDArray[Any]:
        """Run a small batch that is padded to `shape`, and return all the watched values."""
        limits = self._step.limits
        room = min(shape.tokens, limits.max_pages_per_seq * limits.page_size)
        first = min(MAX_DECODE_TOKENS + 1, room) if shape.prompts else 1
        counts = [first] + [1] * min(shape.tokens - first, limits.max_seqs - 1, 2)
        self._fill(self._random)
        self._step.rehearse(counts, shape, written_rows=_ROWS)
        run()
        if not self._views:
            return np.zeros(0)
        values = torch.cat([view.flatten().float() for view in self._views])
        # Damaged weights give NaN in both passes, and are reported by the warm-up step.
        return np.nan_to_num(self._step.gpu.download(values)(), nan=0, posinf=0, neginf=0)

    def difference(self, got: NDArray[Any], want: NDArray[Any]) -> str | None:
        """How two passes differ, if by more than NCCL's or cuBLAS's choice of order can explain."""
        if np.array_equal(got, want):
            return None
        ends = np.cumsum([view.numel() for view in self._views])[:-1]
        pairs = zip(*(np.split(x.astype(np.float64), ends) for x in (got, want)), strict=True)
        for view, (ours, theirs) in zip(self._views, pairs, strict=True):
            error, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
            if error > self._tolerance * size:
                return (
                    f"rows of {view[0].numel()} values, whose norm is {size:.3g} after an eager "
                    f"step, are {error:.3g} away from that"
                )
        return None

    def _fill(self, sources: Sequence[Tensor]) -> None:
        for view, source in zip(self._views, sources, strict=True):
            view.copy_(source)
