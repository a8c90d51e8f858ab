from itertools import pairwise, product

import pytest

from lockstep.protos.errors import ConfigError
from lockstep.workers.architectures.shares import head_runs, split_columns, split_heads


@pytest.mark.parametrize("total", [9, 301, 576, 1536, 11_008, 50_257])
def test_column_shares_cover_the_width_evenly(total):
    for ranks in range(1, 9):
        bounds = split_columns(total, ranks)
        widths = [b - a for a, b in pairwise(bounds)]
        assert (bounds[0], bounds[-1], len(widths)) == (0, total, ranks)
        assert min(widths) > 0 and max(widths) <= 1.07 * total / ranks + 1


def test_every_head_is_run_once_against_its_own_kv_head():
    for kv_heads, group in product(range(1, 9), range(1, 8)):
        heads = kv_heads * group
        for ranks in range(1, heads + 1):
            shares = [range(a, b) for a, b in pairwise(split_heads(heads, kv_heads, ranks))]
            assert len(shares) == ranks and all(shares)
            pairs = [
                (head, run.kv_heads[i // (len(run.heads) // len(run.kv_heads))])
                for share in shares
                for run in head_runs(share, group)
                for i, head in enumerate(run.heads)
            ]
            assert pairs == [(head, head // group) for head in range(heads)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "bounds"),
    [
        (9, 3, 2, (0, 5, 9)),
        (9, 3, 3, (0, 3, 6, 9)),
        (9, 3, 4, (0, 2, 3, 6, 9)),
        (32, 8, 3, (0, 12, 24, 32)),
        (45, 5, 3, (0, 15, 30, 45)),
        (14, 2, 4, (0, 4, 7, 11, 14)),
    ],
)
def test_a_kv_head_is_copied_only_to_lighten_the_busiest_rank(heads, kv_heads, ranks, bounds):
    assert split_heads(heads, kv_heads, ranks) == bounds


def test_more_ranks_than_heads_is_refused():
    with pytest.raises(ConfigError, match=r"tensor_parallel_size=10 .* 9 attention heads"):
        split_heads(9, 3, 10)
