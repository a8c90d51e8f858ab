"""Logits that were gathered in 16 bits, against the f32 values that they came from."""

import pytest
import torch

from lockstep.kernels.logit_gather import gather_logits
from tests.support.engine.exchange import run_ranks

BOUNDS = (0, 101, 201, 301)


def gathered(logits):
    def work(exchange):
        own = slice(*BOUNDS[exchange.rank : exchange.rank + 2])
        buffer = torch.full_like(logits, torch.nan)
        buffer[:, own] = logits[:, own]
        gather_logits(exchange, buffer, BOUNDS)
        return buffer

    first, *others = run_ranks(len(BOUNDS) - 1, work)
    torch.testing.assert_close(others, [first] * len(others), atol=0, rtol=0, equal_nan=True)
    return first


def random_logits(rows):
    return 4 * torch.randn(rows, BOUNDS[-1], generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize("rows", [0, 1, 50])
@pytest.mark.parametrize("offset", [0, -250, 1e5])
def test_the_error_is_a_small_part_of_the_distance_from_the_top(rows, offset):
    logits = random_logits(rows) + offset
    got, below = gathered(logits), logits.amax(1, keepdim=True) - logits
    assert ((got - logits).abs() <= below * 2**-11 + logits.abs() * 2**-22 + 1e-5).all()
    assert got.amax(1).equal(logits.amax(1)) and got.argmax(1).equal(logits.argmax(1))


@pytest.mark.parametrize("second", [3, 150])
def test_the_top_logit_does_not_tie_with_its_neighbour_in_f32(second):
    logits = random_logits(1)
    logits[0, second] = 20
    logits[0, 160] = logits[0, second].nextafter(torch.tensor(21.0))
    assert gathered(logits).argmax() == 160


def test_a_distance_beyond_float16_stays_finite():
    logits = random_logits(1)
    logits[0, 5] = -1e9
    assert -7e4 < gathered(logits)[0, 5] < -6e4


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(fault):
    logits = random_logits(3)
    logits[1, 250] = fault
    assert gathered(logits).isfinite().all(1).tolist() == [True, False, True]
