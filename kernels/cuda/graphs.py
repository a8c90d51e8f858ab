"""Replay steps from CUDA graphs, one for each shape that steps are padded to."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from lockstep.kernels.cuda.checks.replays import ReplayCheck
from lockstep.kernels.cuda.layout.padding import StepShape
from lockstep.kernels.cuda.layout.step import CudaStep
from lockstep.kernels.cuda.layout.tiles import MAX_DECODE_TOKENS
from lockstep.kernels.cuda.operations import Operations

logger = logging.getLogger(__name__)


class Recording:
    """A forward pass and its graphs. Steps that no graph serves run it eagerly."""

    def __init__(self, step: CudaStep, forward: Callable[[], None], ops: Operations) -> None:
        self.graphs: dict[StepShape, Callable[[], None]] = {}
        self._step = step
        self._forward = forward
        self._ops = ops
        self._graph_tokens = 0
        self._graphs_long_prompts = False

    def __call__(self) -> None:
        batch = self._step.batch
        graph = self.graphs.get(batch.shape) if batch.shape else None
        fits = batch.longest_query <= self._graph_tokens and (
            self._graphs_long_prompts or not batch.long_prompts
        )
        (graph if graph and fits else self._forward)()

    def capture(self, shapes: Sequence[StepShape], check: ReplayCheck) -> None:
        """Capture a graph of each shape, and compare it with an eager step.

        NCCL demands that a collective come from a graph on every rank or on none. So the ranks of a
        stage agree on each finding here, and then make the same choice for every step.
        """
        step, capturing = self._step, True
        step.shapes = shapes
        with step.gpu.graph_pool() as pool, check:
            # Largest first, so that the smaller graphs find their temporaries in the pool.
            for shape in sorted(shapes, key=lambda s: (s.tokens, s.logit_rows), reverse=True):
                # The eager pass also checks and compiles any kernel that only this shape needs.
                expected = check.outputs(shape, self._forward)
                self._graph_tokens = self._least(self._ops.graph_tokens)
                self._graphs_long_prompts = self._all(self._ops.graphs_long_prompts)
                capturing = capturing and self._graph_tokens > 0
                if capturing and (self._graph_tokens > MAX_DECODE_TOKENS or not shape.prompts):
                    capturing = self._all(self._captures(shape, pool)) and self._all(
                        self._replays(shape, check, expected)
                    )
                if not capturing:
                    self.graphs.clear()  # A failed graph may take their workspace with it.

    def _captures(self, shape: StepShape, pool: object) -> bool:
        # This is not the batch that the graph is checked on, so whatever it bakes in will show.
        self._step.rehearse([1], shape)
        try:
            self.graphs[shape] = self._step.gpu.capture(self._forward, pool)
        except RuntimeError as error:
            # Ending a spoilt capture raises a second error, which hides the first.
            _warn("Capturing a CUDA graph failed", shape, error.__context__ or error)
        return shape in self.graphs

    def _replays(self, shape: StepShape, check: ReplayCheck, expected: NDArray[Any]) -> bool:
        if fault := check.difference(check.outputs(shape, self.graphs[shape]), expected):
            _warn("A CUDA graph failed its self-check", shape, fault)
        return fault is None

    def _all(self, own: bool) -> bool:
        return bool(self._least(own))

    def _least(self, own: int) -> int:
        """The least of the values that the stage's ranks bring."""
        if (exchange := self._step.exchange) is None:
            return own
        return min(
            int(exchange.broadcast(b"%d" % own if source == exchange.rank else None, source))
            for source in range(exchange.size)
        )


def _warn(what: str, shape: StepShape, fault: object) -> None:
    logger.warning(
        "%s at %d tokens, so every step runs eagerly (--enforce-eager skips capture): %s",
        what,
        shape.tokens,
        fault,
    )
