from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lockstep.kernels.inputs import PictureField, StepLimits, text_rows
from lockstep.kernels.interface import Attention, Rotary
from lockstep.kernels.reference import ReferenceKernels
from tests.support.cpu.steps import nans, randn, step_inputs, token_rows

LENGTH = 700
PICTURES = [(3, 9), (120, 400), (510, 515)]  # two cross the end of a span


def picture_rows():
    rows = text_rows(np.arange(LENGTH))
    rows[:, PictureField.TIME :] //= np.array([1, 2, 5], np.int32)
    for start, end in PICTURES:
        rows[start:end, PictureField.HORIZON] = end - 1
        rows[start:end, PictureField.SLOT] = np.arange(end - start)[::-1]
    return rows


def loaded(kernels, first, end, rows):
    step = kernels.new_step(StepLimits(LENGTH, 1, 1, 44, 16, pictures=True))
    step.load(replace(step_inputs([(first, end, range(44))]), pictures=rows[first:end]))
    return step


@pytest.mark.parametrize(("window", "sees_ahead"), [(None, True), (50, True), (None, False)])
def test_attention_with_axes_and_horizons_has_the_same_bits_in_any_chunks(
    kernels, window, sees_ahead
):
    angles, axes = randn(LENGTH, 6, seed=1), torch.tensor([0, 1, 2, 2, 0, 1], dtype=torch.int32)
    rotary = Rotary(angles.cos(), angles.sin(), axes=axes)
    layer = Attention(4, 2, 16, 0.3, window, rotary=rotary, sees_ahead=sees_ahead)

    def attend(kernels, *chunks):
        cache, out = kernels.new_kv_cache(44, 16, 2, 16, torch.float32), nans(LENGTH, 64)
        for first, end in chunks:
            step, qkv = loaded(kernels, first, end, picture_rows()), randn(LENGTH, layer.qkv_width)
            kernels.attend(step, qkv[first:end], layer, cache, out[first:end])
        return out

    whole = attend(kernels, (0, LENGTH))
    assert_close(whole, attend(ReferenceKernels(), (0, LENGTH)), atol=1e-5, rtol=0)
    # The last two start within a picture, as after a cached prefix.
    chunks = [(0, 2), (2, 400), (400, 510), (510, 515), (515, LENGTH), (256, 400), (511, 515)]
    assert torch.equal(attend(kernels, *chunks), whole)
    assert torch.equal(attend(kernels, (0, LENGTH), (513, 515)), whole)


@pytest.mark.parametrize("add", [False, True])
def test_only_the_rows_of_pictures_are_placed(kernels, add):
    results = []
    for each in (kernels, ReferenceKernels()):
        results.append(randn(LENGTH, 21))
        step = loaded(each, 0, LENGTH, picture_rows())
        each.place_pictures(step, randn(280, 42, seed=1)[:, 21:], results[-1], add)
    assert torch.equal(*results)
    assert (results[0] != randn(LENGTH, 21)).all(1).sum() == sum(b - a for a, b in PICTURES)


def test_a_clamp_keeps_nan(kernels):
    x = torch.tensor([[-3, 0.5, 3, torch.nan, torch.inf]])
    kernels.clamp(token_rows(kernels, 1), x, -1, 2, out := nans(1, 5))
    assert_close(out, x.clamp(-1, 2), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("field", "value", "fault"),
    [
        ("SLOT", -2, "slot"),
        ("SLOT", 6, "slot"),
        ("HORIZON", 9, "horizon"),
        ("HORIZON", 1, "horizon"),
    ]
    + [("WIDTH", value, "axis") for value in (-1, 3)],
)
def test_a_row_that_points_outside_is_refused(kernels, field, value, fault):
    rows = picture_rows()
    rows[2, PictureField[field]] = value
    with pytest.raises(ValueError, match=fault):
        kernels.place_pictures(loaded(kernels, 0, 9, rows), randn(6, 4), randn(9, 4))
