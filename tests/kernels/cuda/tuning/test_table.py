"""The tiles that tuning may choose."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton runs only on Linux")

from lockstep.kernels.cuda.checks import matrix_trials
from lockstep.kernels.cuda.layout.products import BANDS, Matmul
from lockstep.kernels.cuda.layout.weights import Matrices
from lockstep.kernels.cuda.triton import grouped, matmul
from lockstep.kernels.cuda.tuning import table
from lockstep.kernels.cuda.tuning.choice import TileChooser
from tests.support.cuda.budgets import limits
from tests.support.cuda.fake_gpu import CUDA, compile_launches, fake_gpu


@pytest.mark.slow
@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("arch", limits.SHARED_MEMORY_KB)
def test_every_candidate_tile_compiles_and_fits_its_card(arch, bits):
    with fake_gpu(divmod(arch, 10)) as gpu:
        x, kind = (
            torch.empty(8, 4096, dtype=torch.bfloat16, device=CUDA),
            table.Kind(bits, "grouped"),
        )
        w = matrix_trials.random_matrices(x, Matrices(x, 4096, bits, 32), 2, 512)
        groups = grouped.sort(torch.zeros(8, 1, dtype=torch.int32, device=CUDA), 2)
        p = Matmul(x, w, x.new_empty(8, 256), groups=groups, activation="silu", gated=True)
        tiling = TileChooser(gpu, fixed_order=False).tiling(p)
        for band in range(len(BANDS)):
            for tile in table.candidates(gpu.capability, kind, band):
                matmul.matmul(p, tile, tiling)
    for binary in compile_launches(gpu.launches, arch):
        assert binary.metadata.shared <= limits.SHARED_MEMORY_KB[arch] << 10, binary.src.constants
