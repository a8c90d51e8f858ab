"""The logprobs that the samplers do not give: of named tokens, and of very many likely ones.

A token's logprob is the likeliest token's, less the gap between their logits. So the sampler is
asked only for that one, and the other rows of the step pay nothing for a long list.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.inputs import PendingSamples, Samples, SamplingInputs, ScoreMode

# A sampler gives every row room for the longest list, and on CUDA reads a row once for each entry.
MAX_SAMPLER_LOGPROBS = 1024


class LogprobLists:
    """One step's lists. They are made after sampling, which processes the rows that ask for it."""

    def __init__(self, logits: Tensor, inputs: SamplingInputs) -> None:
        self.sampler_inputs = self._inputs = inputs
        self._logits = logits
        self._rows: list[int] = []
        counts = inputs.num_logprobs
        if inputs.named_ids or counts.max(initial=0) > MAX_SAMPLER_LOGPROBS:
            long_rows = np.flatnonzero(counts > MAX_SAMPLER_LOGPROBS).tolist()
            self._rows = sorted({*long_rows, *(inputs.named_ids or ())})
            counts = counts.copy()
            counts[self._rows] = 1
            self.sampler_inputs = replace(inputs, num_logprobs=counts)

    def added_to(self, sampled: PendingSamples) -> PendingSamples:
        """What the sampler gave for `sampler_inputs`, with `Samples.listed` filled."""
        return _Pending(sampled, {r: self._list(r) for r in self._rows}) if self._rows else sampled

    def _list(self, row: int) -> "_List":
        inputs, logits = self._inputs, self._logits[row]
        if named := (inputs.named_ids or {}).get(row):
            ids = torch.tensor(named, device=logits.device)
        else:
            ids = logits.argsort(descending=True, stable=True)[: inputs.num_logprobs[row]]
        if inputs.modes is not None and int(inputs.modes[row]) & ScoreMode.LOGITS:
            return _List(ids, logits[ids], are_gaps=False)
        return _List(ids, logits[ids] - logits.max(), are_gaps=True)


@dataclass(frozen=True)
class _List:
    ids: Tensor
    values: Tensor
    are_gaps: bool  # or else they are the logits that were asked for


@dataclass(frozen=True)
class _Pending:
    sampled: PendingSamples
    rows: dict[int, _List]

    def result(self) -> Samples:
        samples, listed = self.sampled.result(), {}
        for row, own in self.rows.items():
            base = samples.top_logprobs[row, 0] if own.are_gaps else np.float32(0)
            listed[row] = own.ids.cpu().numpy(), own.values.cpu().numpy() + base
        return replace(samples, listed=listed)
