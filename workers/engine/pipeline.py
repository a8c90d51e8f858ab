"""Keeps as many batches in flight as there are stages, so that the stages overlap."""

from collections import deque
from collections.abc import Callable
from typing import Any

from lockstep.kernels.inputs import StepInputs
from lockstep.protos.sequences import StepReport
from lockstep.workers.engine.engine import Engine, PlannedStep
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.step.plan import Plan
from lockstep.workers.engine.step.sequence import Sequence


class PipelineScheduler(Scheduler):
    """Divides the decoding sequences among `depth` batches. A prompt's chunks may be in several."""

    def __init__(self, *arguments: Any, depth: int) -> None:
        super().__init__(*arguments)
        self._depth = depth
        self._seats = 0

    def plan(self, now_s: float) -> Plan:
        self._seats = -(-len(self.running) // self._depth)
        return super().plan(now_s)

    def _wants_token(self, sequence: Sequence, length: int) -> bool:
        is_free = sequence.pending_row is None and self._seats > 0
        wants = is_free and super()._wants_token(sequence, length)
        self._seats -= wants
        return wants


class PipelineEngine(Engine):
    """Its executor is the last stage, and `launch` starts a batch in the first.

    Every stage computes batches in the order of their plans, so pages may be shared, freed and
    used again while earlier batches are still on their way.
    """

    def __init__(
        self, *arguments: Any, launch: Callable[[StepInputs], None], depth: int, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._launch = launch
        self._depth = depth
        self._launched: deque[PlannedStep] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._launched) or super().has_work

    def step(self) -> StepReport | None:
        """Fill the pipeline, and finish its oldest batch."""
        if not self._launched:
            self._fetch_adapter()
        # An adapter is loaded into an empty pipeline.
        while len(self._launched) < self._depth and self._adapter_vacancy() is None:
            if not (step := self._plan()):
                break
            step.launched_s = self.clock()
            self._launch(step.inputs)
            self._launched.append(step)
        if not self._launched:
            return self._report(stepped=False)
        step = self._launched.popleft()
        assert self._executor, "the engine is closed"
        self._executor.forward(step.inputs)
        step.forwarded_s = self.clock()
        self._sample(step)
        self._apply(step)
        return self._report(stepped=True)
