from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.workers.architectures.architecture import LayerAttention
from lockstep.workers.architectures.page_tables import place_layers, table_windows
from lockstep.workers.architectures.shares import split_layers


def model_of(windows):
    return SimpleNamespace(layers=tuple(LayerAttention(1.0, window=window) for window in windows))


def gemma3(layers):
    return [1024 if (index + 1) % 6 else None for index in range(layers)]


@pytest.mark.parametrize(
    ("windows", "max_len", "expected"),
    [
        ([None] * 32, 8192, (None,)),
        ([4096] * 32, 8192, (4096,)),
        ([4096] * 32, 4096, (None,)),
        (gemma3(48), 1024, (None,)),
        ([4096, None] * 13, 8192, (None, 4096)),
        (gemma3(26), 32_768, (None, *[1024] * 6)),
        (gemma3(34), 131_072, (None, *[1024] * 6)),
        (gemma3(48), 131_072, (None, *[1024] * 5)),
        (gemma3(62), 131_072, (None, *[1024] * 5)),
    ],
)
def test_the_tables_of_published_shapes(windows, max_len, expected):
    assert table_windows(model_of(windows), 1, max_len) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([None, 5, 5, 40, 200]), min_size=4, max_size=40), st.integers(1, 4))
def test_every_layer_has_a_place_of_its_own_that_keeps_what_it_sees(layer_windows, stages):
    model = model_of(layer_windows)
    kept = [window or 100 for window in table_windows(model, stages, 100)]
    assert kept == sorted(kept, reverse=True)
    for first, end in pairwise(split_layers(len(layer_windows), stages)):
        places = place_layers(model.layers[first:end], len(kept))
        assert len(set(places)) == len(places)
        assert len({place.shelf for place in places}) * len(kept) <= 1.125 * len(places)
        for window, place in zip(layer_windows[first:end], places, strict=True):
            assert kept[place.table] >= min(window or 100, 100)
