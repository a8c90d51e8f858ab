"""How layers are divided among page tables, so that windowed ones can give pages back. No torch.

The tables take their pages from one pool. Each has as many layers as the others, so a page that
one table gives back fits any other.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lockstep.workers.architectures.architecture import Architecture, LayerAttention
from lockstep.workers.architectures.recurrent import LayerRecurrence
from lockstep.workers.architectures.shares import split_layers

_MOST_TABLES = 8  # each one adds to what a step packs and sends
_MOST_PADDING = 1.125  # the room in the tables over the layers that fill it


class CachePlace(NamedTuple):
    """A layer's page table, and its shelf: the part of each of that table's pages that it fills."""

    table: int
    shelf: int


def _paged(layers: Sequence[LayerAttention | LayerRecurrence | None]) -> dict[int, LayerAttention]:
    """The layers that have pages of their own, by their index."""
    attending = {i: x for i, x in enumerate(layers) if isinstance(x, LayerAttention)}
    return {i: x for i, x in attending.items() if x.causal and x.cache_of is None}


def cache_owner(layer: object) -> int | None:
    """The earlier layer whose cache this one reads, if it has none of its own."""
    return layer.cache_of if isinstance(layer, LayerAttention) else None


def place_layers(
    layers: Sequence[LayerAttention | LayerRecurrence | None], tables: int
) -> list[CachePlace]:
    """Fill one table after another with a stage's layers, those that see furthest first.

    A layer that reads another's cache has that one's place; such a model has only one stage. The
    place of a layer that reads no pages means nothing.
    """
    paged = _paged(layers)
    order = sorted(paged, key=lambda index: -(paged[index].window or math.inf))
    shelves = -(-len(paged) // tables)
    places = {index: CachePlace(*divmod(turn, shelves)) for turn, index in enumerate(order)}
    owners = (i if (owner := cache_owner(x)) is None else owner for i, x in enumerate(layers))
    return [places.get(owner, CachePlace(0, 0)) for owner in owners]


def table_windows(model: Architecture, stages: int, max_len: int) -> tuple[int | None, ...]:
    """Each table's widest window, or None, in the division that makes a full context smallest."""
    cuts = pairwise(split_layers(len(model.layers), stages))
    shares = [list(_paged(model.layers[a:b]).values()) for a, b in cuts]
    if not any(shares):
        return (None,)
    choices = []
    for tables in range(1, _MOST_TABLES + 1):
        shelves = [-(-len(layers) // tables) for layers in shares]
        if any(n * tables > _MOST_PADDING * len(s) for n, s in zip(shelves, shares, strict=True)):
            continue
        widest = [1] * tables
        for layers in shares:
            for layer, (table, _) in zip(layers, place_layers(layers, tables), strict=True):
                widest[table] = max(widest[table], min(layer.window or max_len, max_len))
        choices.append((sum(shelves) * sum(widest), tables, widest))
    return tuple(window if window < max_len else None for window in min(choices)[-1])
