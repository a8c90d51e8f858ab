import numpy as np
import pytest

from lockstep.kernels.cuda.layout.padding import StepShape, smallest_holding, step_shapes
from lockstep.kernels.inputs import StepLimits


def shapes_of(tokens, seqs=256, adapters=False):
    limits = StepLimits(tokens, min(seqs, tokens), min(max(seqs, 64), tokens), 512, 16)
    return step_shapes(limits, prompts=True, adapters=adapters), limits


@pytest.mark.parametrize(("budget", "seqs"), [(8192, 256), (2048, 1024), (1000, 7), (3, 1), (5, 5)])
def test_every_step_has_a_shape_that_wastes_little(budget, seqs):
    (shapes, limits), rng = shapes_of(budget, seqs, adapters=True), np.random.default_rng(0)
    assert shapes == sorted(set(shapes))
    for tokens in range(1, budget + 1):
        logit_rows = int(rng.integers(min(tokens, limits.max_logit_rows) + 1))
        step = StepShape(rng.random() < 0.5, tokens > 8 and rng.random() < 0.5, tokens, logit_rows)
        shape = smallest_holding(shapes, step)
        assert shape.adapted == step.adapted and shape.prompts >= step.prompts
        assert tokens <= shape.tokens <= min(max(tokens + 31, tokens * 9 / 8), budget)
        assert logit_rows <= shape.logit_rows <= limits.max_logit_rows


@pytest.mark.parametrize(("decodes", "prompt", "logit_rows"), [(0, 200, 32), (64, 100, 96)])
def test_a_short_prompt_does_not_pay_for_every_logit_row(decodes, prompt, logit_rows):
    step = StepShape(False, True, decodes + prompt, decodes + 1)
    assert smallest_holding(shapes_of(2048)[0], step).logit_rows == logit_rows


def test_the_number_of_graphs_is_bounded_whatever_the_budget():
    shapes = shapes_of(2**20, 2**14, adapters=True)[0]
    assert len(shapes) < 2 * 120
    assert smallest_holding(shapes, StepShape(False, True, 8193, 1)) is None
