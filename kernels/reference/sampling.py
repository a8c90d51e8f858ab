"""Sampling in plain PyTorch, one row at a time. `SamplingInputs` states the rules."""

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.inputs import RowStatus, Samples, SamplingInputs, ScoreMode


def edited_logits(raw: Tensor, inputs: SamplingInputs, row: int) -> Tensor:
    """One row after its mask and edits."""
    x = raw.clone()
    if inputs.masks is not None and inputs.masks.index[row] >= 0:
        words = inputs.masks.bits[inputs.masks.index[row]]
        allowed = np.unpackbits(words.view(np.uint8), bitorder="little")[: len(x)]
        x[torch.from_numpy(allowed == 0)] = -torch.inf
    if (edits := inputs.edits) is not None:
        own = slice(edits.starts[row], edits.starts[row + 1])
        ids, bias, repetition, penalty = (
            torch.tensor(column[own])
            for column in (edits.token_ids, edits.bias, edits.repetition, edits.penalty)
        )
        y = x[ids] + bias
        x[ids] = torch.where(y > 0, y / repetition, y * repetition) - penalty
    return x


def kept_weights(x: Tensor, inputs: SamplingInputs, row: int) -> Tensor:
    """Unnormalised probabilities after temperature, min-p, top-k and top-p."""
    weights = torch.exp((x.double() - x.max()) / float(inputs.temperature[row]))
    weights[weights < float(inputs.min_p[row])] = 0
    if 0 < inputs.top_k[row] < len(x):
        weights[x < x.topk(int(inputs.top_k[row])).values[-1]] = 0
    if inputs.top_p[row] < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        last = torch.searchsorted(mass, mass[-1] * float(inputs.top_p[row]))
        weights[weights < ordered[last]] = 0
    return weights


def processed_logits(raw: Tensor, inputs: SamplingInputs, row: int, shifted: bool) -> Tensor:
    """One row as `ScoreMode.PROCESSED` leaves it."""
    x, temperature = edited_logits(raw, inputs, row), float(inputs.temperature[row])
    if temperature == 0:
        return x
    top_k = int(inputs.top_k[row])
    least = x.topk(top_k).values[-1] if 0 < top_k < len(x) else -torch.inf
    # A token whose weight only underflows has not been cut.
    cuts_by_weight = inputs.min_p[row] > 0 or inputs.top_p[row] < 1
    kept = kept_weights(x, inputs, row) > 0 if cuts_by_weight else x >= least
    scaled = ((x - x.max() if shifted else x) / temperature).clamp(max=torch.finfo(x.dtype).max)
    return scaled.where(kept, -torch.inf)


def pick(raw: Tensor, inputs: SamplingInputs, row: int) -> tuple[int, RowStatus]:
    """One row's token."""
    if not raw.isfinite().all():
        return 0, RowStatus.NOT_FINITE
    if inputs.forced_ids[row] >= 0:
        return int(inputs.forced_ids[row]), RowStatus.OK
    x = edited_logits(raw, inputs, row)
    if x.max() == -torch.inf:
        return 0, RowStatus.NOTHING_ALLOWED
    if inputs.temperature[row] == 0:
        return int(x.argmax()), RowStatus.OK
    mass = kept_weights(x, inputs, row).cumsum(0)
    point = mass[-1] * float(inputs.uniform[row])
    return int(torch.searchsorted(mass, point, right=True)), RowStatus.OK


def sample_rows(logits: Tensor, inputs: SamplingInputs) -> Samples:
    """Pick from, and score, the leading rows of `logits`."""
    rows, width = len(inputs.temperature), int(inputs.num_logprobs.max(initial=0))
    out = Samples(
        token_ids=np.zeros(rows, np.int32),
        status=np.zeros(rows, np.int32),
        logprobs=np.zeros(rows, np.float32),
        ranks=np.zeros(rows, np.int32),
        top_ids=np.zeros((rows, width), np.int32),
        top_logprobs=np.zeros((rows, width), np.float32),
    )
    for row, raw in enumerate(logits[:rows].float().cpu()):
        token, status = pick(raw, inputs, row)
        out.token_ids[row], out.status[row] = token, status
        if status == RowStatus.OK and (count := int(inputs.num_logprobs[row])) >= 0:
            mode = 0 if inputs.modes is None else int(inputs.modes[row])
            if mode & ScoreMode.PROCESSED and inputs.forced_ids[row] < 0:
                raw = processed_logits(raw, inputs, row, not mode & ScoreMode.LOGITS)
                logits[row] = raw
            logprobs = raw if mode & ScoreMode.LOGITS else raw.log_softmax(0)
            top = raw.sort(descending=True, stable=True).indices[:count]
            out.logprobs[row], out.ranks[row] = float(logprobs[token]), 1 + (raw > raw[token]).sum()
            out.top_ids[row, : len(top)] = top.numpy()
            out.top_logprobs[row, : len(top)] = logprobs[top].numpy()
    return out
