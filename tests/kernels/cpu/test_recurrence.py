"""The gated delta net and Mamba2 on every instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.recurrence import StateShape
from lockstep.kernels.reference import ReferenceKernels
from tests.support.cpu import specified_recurrence
from tests.support.models.recurrence import (
    Recurring,
    check_any_cut_gives_the_same_bits,
    random_layer,
    random_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN and overflow

RULES = pytest.mark.parametrize("rule", ["delta", "mamba2"])
# Groups, heads, key_dim, value_dim and taps: real heads, then tails in every loop.
SHAPES = [(1, 2, 128, 128, 4), (2, 6, 21, 37, 3), (1, 19, 1, 1, 1), (3, 3, 16, 8, 16)]


@RULES
@pytest.mark.parametrize("shape", SHAPES)
def test_it_matches_the_reference_and_has_the_specified_bits(kernels, rule, shape):
    layer = random_layer(rule, shape)
    x = random_rows(layer, 9)
    [got], [expected] = (Recurring(k, layer)((x, -1, {})) for k in (kernels, ReferenceKernels()))
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    specified = specified_recurrence.recur(x.numpy(), layer)
    np.testing.assert_array_equal(got.numpy().view("i4"), specified.view("i4"))


@RULES
def test_extreme_values_have_the_specified_bits(kernels, rule):
    layer = random_layer(rule, (11, 11, 5, 3, 2))
    x, extremes = random_rows(layer, 6), [0, 1e-44, -1e-30, 20, -20, 90, -90, 3e38, np.inf, -np.inf]
    gates = x[2, sum(layer.widths[:2]) :]
    gates[:] = torch.tensor([*extremes, np.nan] * 2)[: len(gates)]
    [got] = Recurring(kernels, layer)((x, -1, {}))
    np.testing.assert_array_equal(got.numpy(), specified_recurrence.recur(x.numpy(), layer))
    assert got[:, :-3].isfinite().all() and got[2:, -3:].isnan().all()


def test_softplus_is_accurate_where_it_is_tiny():
    x = np.linspace(-80, 80, 4001, dtype=np.float32)
    exact = np.logaddexp(0, x.astype(np.float64))
    np.testing.assert_allclose(specified_recurrence.softplus(x), exact, rtol=5e-7)


@RULES
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_any_cut_batch_or_return_gives_the_same_bits(kernels, rule, shape):
    check_any_cut_gives_the_same_bits(Recurring(kernels, random_layer(rule, shape)), 24, steps=40)


@RULES
def test_the_reference_keeps_its_slots_as_the_kernels_do(rule):
    layer = random_layer(rule, SHAPES[1])
    x, results = random_rows(layer, 8), []
    for run in (Recurring(k, layer) for k in (CpuKernels(3), ReferenceKernels())):
        run((x[:4], -1, {0: 0, 3: 1}), (x[:0], 2, {}))
        run((x[1:4], 0, {0: 0, 1: 2}))
        results.append(run((x[2:], 0, {}), (x[4:], 1, {}), (x[3:], 2, {}), (x[4:], 1, {})))
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ((3, {}), (-1, {}), "a state slot must be from -1 to 2, not 3"),
        ((-1, {1: 3}), (-1, {}), "a state slot must be from -1 to 2, not 3"),
        ((-2, {}), (-1, {}), "must be -1 or more"),
        ((-1, {0: 1, 1: 1}), (-1, {}), "slot 1 is written twice"),
        ((-1, {0: 1}), (-1, {1: 1}), "slot 1 is written twice"),
        ((1, {0: 1}), (1, {}), "slot 1 is read by one sequence and written by another"),
    ],
)
def test_a_step_that_misuses_a_slot_is_refused(first, second, named):
    layer = random_layer("delta", SHAPES[1])
    x = random_rows(layer, 2)
    with pytest.raises(ValueError, match=named):
        Recurring(CpuKernels(1), layer, slots=3)((x, *first), (x, *second))


def test_a_layer_that_does_not_fit_its_states_is_refused():
    layer, kernels = random_layer("mamba2", SHAPES[1]), CpuKernels(1)
    for change in ({"skip": None}, {"log_rate": torch.zeros(5)}, {"filters": layer.filters[1:]}):
        with pytest.raises(ValueError, match=next(iter(change))):
            Recurring(kernels, replace(layer, **change))((random_rows(layer, 1), -1, {}))
    with pytest.raises(ValueError, match="taps must be from 1 to 16"):
        kernels.new_states(1, StateShape(1, 1, 8, 8, 17))
