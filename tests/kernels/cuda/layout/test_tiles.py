import numpy as np
import pytest

from lockstep.kernels.cuda.layout.tiles import MAX_DECODE_TOKENS, SPAN, WIDE_TILE_TOKENS, Planner
from lockstep.kernels.inputs import StepLimits
from tests.support.cuda.parity import step_inputs


def plan_of(sequences, page_size=16, fixed_order=False, processors=132):
    inputs = step_inputs(sequences)
    planner = Planner(
        StepLimits(8192, 512, 512, 2**17 // page_size, page_size), processors, fixed_order
    )
    seq_of_row = np.repeat(np.arange(len(sequences)), [new for new, _, _ in sequences])
    positions = np.concatenate([np.arange(length - new, length) for new, length, _ in sequences])
    return planner, planner.plan(inputs, seq_of_row, positions), inputs, seq_of_row, positions


def random_batch(rng, page_size):
    """Sequences that leave a few common prefixes at random points, and may join them again."""
    longest = rng.choice([300, 2000, 40_000])
    sequences = []
    for seq in range(rng.choice([1, 3, 9, 40, 150])):
        length = int(rng.integers(longest // 2, longest))
        pages = np.arange(-(-length // page_size)) + rng.choice([0, 0, 0, 10**5])
        fork = rng.integers(len(pages) // 3, len(pages))
        pages[fork : fork + rng.choice([1, 10**5])] += (seq + 2) * 10**5
        sequences.append(
            (
                int(rng.choice([1, 1, 1, 1, 4, 9, 140], p=[0.22] * 4 + [0.06, 0.05, 0.01])),
                length,
                pages,
            )
        )
    return sequences


@pytest.mark.parametrize("fixed_order", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_tiles_cover_each_context_once_in_order_and_fit_the_grid(seed, fixed_order):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([5, 16, 256]))
    planner, plan, inputs, seq_of_row, positions = plan_of(
        random_batch(rng, size), size, fixed_order
    )
    assert sorted(plan.order) == list(range(len(positions)))
    pieces = [[] for _ in plan.order]
    for count, first, seq, start, end, piece in [*plan.narrow.tolist(), *plan.wide.tolist()]:
        assert 0 < count <= WIDE_TILE_TOKENS and start % (SPAN if fixed_order else 64) == 0
        assert not fixed_order or piece < 0 or end - start == SPAN
        for place in range(first, first + count):
            row = plan.order[place]
            stop = min(end, positions[row] + 1)
            pages = inputs.page_table[[seq, seq_of_row[row]], start // size : -(-stop // size)]
            assert (pages[0] == pages[1]).all(), "a row would read another sequence's page"
            pieces[place].append((piece, start, stop))
    parts = np.diff(plan.part_starts)
    for place, own in enumerate(pieces):
        numbers, starts, stops = zip(*sorted(own), strict=True)
        assert (0, *stops) == (*starts, positions[plan.order[place]] + 1)
        split = place < len(parts) and parts[place]
        assert list(numbers) == (list(range(split)) if split else [-1])
    counts = np.diff(inputs.seq_starts)
    prompt_tiles = -(-counts[counts > MAX_DECODE_TOKENS] // WIDE_TILE_TOKENS)
    for padded in (len(parts), len(parts) + 7):
        room = planner.capacity(padded)
        assert len(plan.narrow) <= room.narrow_tiles and parts.sum() <= room.parts
        assert len(plan.wide) <= room.wide_tiles + prompt_tiles.sum()
    room = planner.mixed_capacity(len(positions), likely_decodes=1)
    assert len(plan.narrow) <= room.narrow_tiles and len(plan.wide) <= room.wide_tiles
    assert parts.sum() <= room.parts


@pytest.mark.parametrize("fixed_order", [False, True])
def test_a_shared_prefix_is_read_once(fixed_order):
    sequences = [(1, 2048 + 10, [*range(128), 500 + seq]) for seq in range(64)]
    plan = plan_of(sequences, fixed_order=fixed_order)[1]
    assert (plan.wide[:, 4] - plan.wide[:, 3]).sum() == 2048
    assert (plan.wide[:, 0] == 64).all() and (plan.narrow[:, 3] == 2048).all()


def test_pages_that_were_given_back_are_not_taken_for_a_shared_prefix():
    sequences = [(1, 2048, [0] * 64 + [*range(100 * seq, 100 * seq + 64)]) for seq in range(1, 9)]
    assert not len(plan_of(sequences)[1].wide)


def test_one_long_context_is_split_to_fill_the_card():
    assert 100 <= len(plan_of([(1, 32_000, range(2000))])[1].narrow) <= 133
