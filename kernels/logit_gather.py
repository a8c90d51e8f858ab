"""Gathers f32 logits between ranks in 16 bits each, in plain PyTorch that a graph can capture.

A logit travels as its distance below the highest of its rank's share, in float16, and that highest
travels in f32. So the top logit is exact and ties with no other, and the likely tokens are the most
precise. Rounding the logits themselves would leave steps of 1/8 near 20 in bfloat16.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.kernels.interface import Exchange

# Each share starts with its highest logit, repeated to fill 16 bytes so that rows stay aligned.
_HEADER = 8


def gather_logits(exchange: Exchange, logits: Tensor, bounds: Sequence[int]) -> None:
    """Fill in every rank's columns. A rank's own are rounded too, so that all have equal bits."""
    places = [bound + _HEADER * rank for rank, bound in enumerate(bounds)]
    packed = logits.new_empty(len(logits), places[-1], dtype=torch.float16)
    shares = [logits[:, start:stop] for start, stop in pairwise(bounds)]
    parts = [packed[:, start:stop] for start, stop in pairwise(places)]
    own, sent = shares[exchange.rank], parts[exchange.rank]
    highest = own.amax(1, keepdim=True)
    sent[:, :_HEADER].copy_(highest.view(torch.float16).repeat(1, _HEADER // 2))
    sent[:, _HEADER:].copy_(own.sub_(highest).clamp_(min=torch.finfo(torch.float16).min))
    exchange.all_gather(packed, places)
    headers = torch.cat([part[:, :2] for part in parts], 1).view(torch.float32)
    for rank, (share, part) in enumerate(zip(shares, parts, strict=True)):
        torch.add(part[:, _HEADER:], headers[:, rank : rank + 1], out=share)
