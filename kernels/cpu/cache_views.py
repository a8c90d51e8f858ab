"""The views of native caches, whose layout follows the width of the CPU's vectors."""

import torch
from torch import Tensor

from lockstep.kernels.cache_views import as_integers, tail_views
from lockstep.kernels.cpu import _native
from lockstep.kernels.recurrence import StateShape


def native_page_views(cache: _native.KVCache, page_size: int, dtype: torch.dtype) -> list[Tensor]:
    """A page lies as [head][keys, values], with its keys as [tile][dim][position]."""
    pages, page_elements, heads, dim, tile, is_latent = cache.layout()
    memory = torch.from_numpy(cache.memory())
    elements = as_integers(memory[: pages * page_elements * dtype.itemsize], dtype)
    halves = 1 if is_latent else 2
    used = elements.view(pages, page_elements)[:, : heads * halves * page_size * dim]
    keys, *values = torch.unflatten(used, 1, (heads, halves, page_size * dim)).unbind(2)
    return [torch.unflatten(keys, 2, (-1, dim, tile)).transpose(3, 4), *values]


def native_state_views(states: _native.States, shape: StateShape) -> list[Tensor]:
    """A slot's matrices lie as [head][strip][key][column], and their last strip may be padded."""
    slots, slot_floats, columns = states.layout()
    memory = torch.from_numpy(states.memory())
    floats = as_integers(memory[: 4 * slots * slot_floats], torch.float32)
    whole, rest = divmod(shape.value_dim, columns)
    sizes = (shape.groups, shape.heads // shape.groups, whole + (rest > 0), shape.key_dim, columns)
    end, by_slot = torch.Size(sizes).numel(), floats.view(slots, slot_floats)
    # As [slot, group, strip, column, head, key].
    matrices = torch.unflatten(by_slot[:, :end], 1, sizes).permute(0, 1, 3, 5, 2, 4)
    tails = by_slot[:, end : end + (shape.taps - 1) * shape.channels]
    return [
        matrices[:, :, :whole],
        matrices[:, :, whole:, :rest],
        *tail_views(torch.unflatten(tails, 1, (shape.taps - 1, shape.channels)), shape),
    ]
