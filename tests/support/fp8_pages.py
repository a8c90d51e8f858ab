"""Sends chosen values through a back end's FP8 pages, and out again."""

import torch

from lockstep.kernels.inputs import StepInputs, StepLimits
from lockstep.kernels.interface import Attention
from tests.support.cpu.steps import ints

FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]
_WIDTH = 128


def hard_values(dtype):
    """Every finite value, each tie between two with the floats beside it, and some beyond them."""
    exact = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    exact = exact[exact.isfinite()]
    ties = (exact[1:] + exact[:-1]) / 2
    near = [ties.nextafter(torch.tensor(side)) for side in (0.0, torch.inf)]
    beyond = torch.tensor([1e-30, 1.1 * exact[-1], 1e30, torch.inf])
    values = torch.cat([exact, ties, *near, beyond])
    values = torch.cat([values, -values, torch.tensor([torch.nan])])
    return torch.cat([values, torch.zeros(-len(values) % _WIDTH)]).view(-1, _WIDTH)


def check_rounding(kernels, dtype):
    """A sequence's first token attends only to itself, so its output is its cached value."""
    values = hard_values(dtype)
    rows, largest = len(values), torch.finfo(dtype).max
    step = kernels.new_step(StepLimits(rows, rows, rows, 1, 16))
    fields = ([0] * rows, range(rows + 1), [1] * rows, [[page] for page in range(rows)], [])
    step.load(StepInputs(*map(ints, fields)))
    qkv, out = kernels.buffer(rows, 3 * _WIDTH).zero_(), kernels.buffer(rows, _WIDTH)
    given = qkv[:, 2 * _WIDTH :].copy_(values).float().cpu().clone()
    cache = kernels.new_kv_cache(rows, 16, 1, _WIDTH, dtype)
    kernels.attend(step, qkv, Attention(1, 1, _WIDTH, 1.0), cache, out)
    expected = given.clamp(-largest, largest).to(dtype).float()
    torch.testing.assert_close(out.float().cpu(), expected, rtol=0, atol=0, equal_nan=True)
