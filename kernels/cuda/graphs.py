"""Replay decode steps from CUDA graphs, one for each padded batch size."""

import logging
from collections.abc import Callable, Sequence

from lockstep.kernels.cuda.layout.step import Batch, CudaStep
from lockstep.kernels.cuda.layout.tiles import MAX_DECODE_TOKENS
from lockstep.kernels.cuda.operations import Operations
from lockstep.kernels.inputs import StepLimits

logger = logging.getLogger(__name__)

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def graph_sizes(limits: StepLimits) -> list[int]:
    """The batch sizes to capture, rising. Past the last, launches cost little beside the work."""
    largest = min(limits.max_seqs, limits.max_tokens, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


class Recording:
    """A forward pass, warmed up and captured. Steps that no graph fits run it eagerly."""

    def __init__(
        self, step: CudaStep, forward: Callable[[], None], ops: Operations, sizes: Sequence[int]
    ) -> None:
        self.graphs: dict[int, Callable[[], None]] = {}
        self._step = step
        self._forward = forward
        # Check and compile the kernels of both kinds of step now, so that no request waits for it.
        limits = step.limits
        context = limits.max_pages_per_seq * limits.page_size
        self._rehearse([min(MAX_DECODE_TOKENS + 1, limits.max_tokens, context)])
        self._rehearse([1])
        self._graph_tokens = ops.graph_tokens
        # A rank with no graphs pads and rehearses like the rest, or their collectives would differ.
        step.padded_sizes = sizes
        if sizes:
            self._capture(sizes)
        step.batch = Batch()

    def __call__(self) -> None:
        batch = self._step.batch
        fits = batch.padded and batch.longest_query <= self._graph_tokens
        (self.graphs.get(batch.tokens, self._forward) if fits else self._forward)()

    def _rehearse(self, counts: list[int]) -> None:
        self._step.rehearse(counts)
        self._forward()

    def _capture(self, sizes: Sequence[int]) -> None:
        gpu, capturing = self._step.gpu, self._graph_tokens > 0
        with gpu.graph_pool() as pool:
            # Largest first, so that the smaller graphs find their temporaries in the pool.
            for size in reversed(sizes):
                self._rehearse([1] * size)
                try:
                    if capturing:
                        self.graphs[size] = gpu.capture(self._forward, pool)
                except RuntimeError as error:
                    capturing = False
                    self.graphs.clear()  # the failed graph may take their workspace with it
                    logger.warning(
                        "Capturing a CUDA graph failed at %d tokens, so every step runs eagerly "
                        "(--enforce-eager skips capture): %s",
                        size,
                        error.__context__ or error,  # ending a spoilt capture raises a second
                    )
