"""Choose an operation's kernel: the first that agrees with the reference on a small input.

The check runs when an operation first meets a shape, which is in the passes that measure memory
and capture graphs. So it tests the very kernels that this model compiles, and all before serving.
"""

import logging
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.kernels.cuda.device.errors import GpuUnusableError, UnsupportedOnCudaError

logger = logging.getLogger(__name__)

Run = Callable[..., Any]
Trial = Callable[..., list[Tensor]]  # It takes a `Run`, and then the arguments of a real call.

# A few roundings of values near 1. A wrong index or mask is off by about 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# In FP8 pages, values that differ in their last bits may round to neighbours.
TOLERANCE |= {torch.float8_e4m3fn: 0.125, torch.float8_e5m2: 0.25}


@dataclass(frozen=True)
class Candidate:
    """One way to run an operation."""

    name: str
    run: Run
    # In a graph it serves steps with up to this many new tokens a sequence. 0: it reads the host.
    graph_tokens: int = sys.maxsize
    why_unfit: Callable[..., str | None] = lambda *args: None
    demanded: bool = False  # by the user, so being unfit is an error
    # Whether a call with these arguments may take another candidate even so.
    is_excused: Callable[..., bool] = lambda *args: False


class Operation:
    """An operation and its candidates, best first. The last is the reference."""

    def __init__(
        self,
        name: str,
        candidates: Sequence[Candidate],
        trial: Trial,
        tolerance: float,
        *,
        may_fall_back: bool,
    ) -> None:
        self.name = name
        self._candidates = candidates
        self._trial = trial
        self._tolerance = tolerance
        self._may_fall_back = may_fall_back
        self._chosen: dict[Hashable, Candidate] = {}

    def __call__(self, shape: Hashable, *args: Any) -> Any:
        """Run it. `shape` tells apart the calls that need different compiled kernels."""
        if (chosen := self._chosen.get(shape)) is None:
            chosen = self._chosen[shape] = self._choose(args)
        return chosen.run(*args)

    @property
    def in_use(self) -> list[Candidate]:
        """The candidates chosen so far, or before any call the one that will be tried first."""
        chosen = self._chosen.values()
        return [c for c in self._candidates if c in chosen] or [self._candidates[0]]

    def _choose(self, args: Sequence[Any]) -> Candidate:
        *tuned, reference = self._candidates
        for candidate, successor in zip(tuned, self._candidates[1:], strict=True):
            label = f"{candidate.name} {self.name}"
            if reason := candidate.why_unfit(*args):
                if candidate.demanded and not candidate.is_excused(*args):
                    raise UnsupportedOnCudaError(f"{label} was asked for, but {reason}")
                logger.info("%s is not used: %s", label, reason)
            elif (fault := self._fault(candidate, args)) is None:
                return candidate
            elif self._may_fall_back:
                logger.warning(
                    "%s failed its self-check, so %s replaces it: %s", label, successor.name, fault
                )
            else:
                raise GpuUnusableError(
                    f"{label} failed its self-check, and no other kernel keeps one order of "
                    f"summation. Start without --deterministic to use another. The fault: {fault}"
                )
        return reference

    def _fault(self, candidate: Candidate, args: Sequence[Any]) -> str | None:
        """How a candidate fails its trial, if it does."""
        expected = self._trial(self._candidates[-1].run, *args)
        try:
            for got, want in zip(self._trial(candidate.run, *args), expected, strict=True):
                margin = 0.0
                if want.is_floating_point():
                    margin = max(self._tolerance, TOLERANCE[want.dtype])
                    got, want = got.float(), want.float()  # torch compares FP8 only bit for bit
                torch.testing.assert_close(got, want, rtol=margin, atol=margin)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None
