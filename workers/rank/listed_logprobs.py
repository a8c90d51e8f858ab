"""The logprobs that the samplers do not give: of named tokens, and of very many likely ones.

A token's logprob is the likeliest token's, less the gap between their logits. So the sampler is
asked only for that one, and the other rows of the step pay nothing for a long list.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.inputs import PendingSamples, Samples, SamplingInputs

# A sampler gives every row room for the longest list, and on CUDA reads a row once for each entry.
MAX_SAMPLER_LOGPROBS = 1024


class LogprobLists:
    """One step's lists. They are made before sampling, which may overwrite the logits."""

    def __init__(self, logits: Tensor, inputs: SamplingInputs) -> None:
        self.sampler_inputs = inputs
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}  # each one's ids, and their gaps
        counts = inputs.num_logprobs
        if not inputs.named_ids and counts.max(initial=0) <= MAX_SAMPLER_LOGPROBS:
            return
        ids = {
            row: logits[row].argsort(descending=True, stable=True)[: counts[row]]
            for row in np.flatnonzero(counts > MAX_SAMPLER_LOGPROBS).tolist()
        }
        for row, named in (inputs.named_ids or {}).items():
            ids[row] = torch.tensor(named, device=logits.device)
        self._rows = {row: (own, logits[row, own] - logits[row].max()) for row, own in ids.items()}
        counts = counts.copy()
        counts[list(ids)] = 1
        self.sampler_inputs = replace(inputs, num_logprobs=counts)

    def added_to(self, sampled: PendingSamples) -> PendingSamples:
        """What the sampler gave for `sampler_inputs`, with `Samples.listed` filled."""
        return _Pending(sampled, self._rows) if self._rows else sampled


@dataclass(frozen=True)
class _Pending:
    sampled: PendingSamples
    rows: dict[int, tuple[Tensor, Tensor]]

    def result(self) -> Samples:
        samples = self.sampled.result()
        listed = {
            row: (ids.cpu().numpy(), gaps.cpu().numpy() + samples.top_logprobs[row, 0])
            for row, (ids, gaps) in self.rows.items()
        }
        return replace(samples, listed=listed)
