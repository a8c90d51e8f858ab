"""Replay steps from CUDA graphs, one for each shape that steps are padded to."""

import logging
from collections.abc import Callable, Sequence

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

        Whatever a rank finds, it pads steps to these shapes, and here runs two passes of each. Its
        collectives would otherwise differ from those of the other ranks.
        """
        step, capturing = self._step, True
        step.shapes = shapes
        with step.gpu.graph_pool() as pool, check:
            # Largest first, so that the smaller graphs find their temporaries in the pool.
            for shape in sorted(shapes, key=lambda s: (s.tokens, s.logit_rows), reverse=True):
                # The eager pass also checks and compiles any kernel that only this shape needs.
                expected = check.outputs(shape, self._forward)
                self._graph_tokens = self._ops.graph_tokens
                self._graphs_long_prompts = self._ops.graphs_long_prompts
                if not self._graph_tokens:
                    capturing = False
                    self.graphs.clear()
                if capturing and (self._graph_tokens > MAX_DECODE_TOKENS or not shape.prompts):
                    capturing = self._add_graph(shape, pool)
                outputs = check.outputs(shape, self.graphs.get(shape, self._forward))
                if capturing and (fault := check.difference(outputs, expected)):
                    capturing = False
                    self._drop_graphs("A CUDA graph failed its self-check", shape, fault)

    def _add_graph(self, shape: StepShape, pool: object) -> bool:
        # This is not the batch that the graph is checked on, so whatever it bakes in will show.
        self._step.rehearse([1], shape)
        try:
            self.graphs[shape] = self._step.gpu.capture(self._forward, pool)
        except RuntimeError as error:
            # Ending a spoilt capture raises a second error, which hides the first.
            self._drop_graphs("Capturing a CUDA graph failed", shape, error.__context__ or error)
        return shape in self.graphs

    def _drop_graphs(self, what: str, shape: StepShape, fault: object) -> None:
        self.graphs.clear()  # the failed graph may take their workspace with it
        logger.warning(
            "%s at %d tokens, so every step runs eagerly (--enforce-eager skips capture): %s",
            what,
            shape.tokens,
            fault,
        )
