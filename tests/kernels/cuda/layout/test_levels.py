"""The order of integer weights on the card."""

import pytest
import torch

from lockstep.kernels.cuda.layout.levels import pack_levels, unpack_levels


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("rows", "inputs"), [(0, 64), (1, 1), (3, 64), (5, 201)])
def test_packing_keeps_every_level_in_its_bits(bits, rows, inputs):
    generator = torch.Generator().manual_seed(0)
    levels = torch.randint(2**bits, (inputs, rows), dtype=torch.uint8, generator=generator).T
    words = pack_levels(levels, bits)
    assert words.shape == (rows, -(-inputs // 64) * 2 * bits)
    assert unpack_levels(words, bits, inputs).equal(levels)
