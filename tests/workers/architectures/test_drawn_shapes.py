"""Families against `transformers`, at sizes and with options that nobody chose."""

import pytest
import torch

from tests.support.marks import slow
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.drawn import DRAWN_ATOL, DRAWN_FAMILIES, drawn_settings
from tests.workers.architectures.test_families import assert_matches_transformers, our_logits


@pytest.mark.parametrize("family", DRAWN_FAMILIES)
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
def test_logits_match_transformers_on_one_rank_and_two(family, seed):
    print(settings := drawn_settings(family, seed))
    folder = tiny_checkpoint(family, **settings)
    assert_matches_transformers(logits := our_logits(folder), folder, DRAWN_ATOL)
    assert torch.equal(our_logits(folder, ranks=2), logits)
