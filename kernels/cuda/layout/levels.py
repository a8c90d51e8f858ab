"""How integer weights lie on the card: as its matrix instructions want them in registers.

Four threads share a row of such an instruction's first operand, and take its inputs two at a time
in turn. So a row is cut into units of eight 32-bit words, two for each thread. Within a word the
two inputs of a pair are 16 bits apart, so one shift and one mask leave them where two 16-bit floats
have their mantissas. No value then moves between threads.

    input = [unit, word of the thread (2), place (16 / bits), thread (4), half (2)]
    bit   = [unit, thread (4), word of the thread (2), half (2), place (16 / bits), bits]
"""

import torch
from torch import Tensor

PADDED_INPUTS = 64  # Rows are padded with zeros to a multiple of this.


def pack_levels(levels: Tensor, bits: int) -> Tensor:
    """int32 words, on the device of the uint8 `levels` [rows, inputs]."""
    rows, inputs = levels.shape
    padded = torch.nn.functional.pad(levels, (0, -inputs % PADDED_INPUTS))
    words = padded.shape[1] * bits // 32
    places = padded.reshape(rows * words // 8, 2, 16 // bits, 4, 2).permute(0, 3, 1, 4, 2)
    if bits == 4:
        low, high = torch.unflatten(places, 4, (2, 2)).unbind(5)
        places = torch.add(low, high, alpha=16)
    return places.reshape(rows * words * 4).view(torch.int32).view(rows, words)


def unpack_levels(words: Tensor, bits: int, inputs: int) -> Tensor:
    """The uint8 levels [rows, inputs] that `pack_levels` was given."""
    places = torch.unflatten(words.view(torch.uint8), 1, (-1, 4, 2, 2, 2))
    if bits == 4:
        places = torch.stack([places & 15, places >> 4], -1).flatten(5)
    return places.permute(0, 1, 3, 5, 2, 4).flatten(1)[:, :inputs]
