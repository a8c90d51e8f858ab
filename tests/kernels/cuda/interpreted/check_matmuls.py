"""The matmul's tiles: their results, their self-check, and tuning."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from lockstep.kernels.cuda import operations, tuner
from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.layout.products import BANDS, DEQUANTIZE, Tile, Tiling, plain_tile
from lockstep.kernels.cuda.triton import grouped, matmul, unpacking
from lockstep.kernels.cuda.tuning import stored, table
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.integers import dequantize, quantize
from tests.support.cuda import extensions, parity
from tests.support.cuda.interpreted_gpu import InterpretedGpu

REPLACED = "Triton tiled matmul failed its self-check, so one plain tile replaces it"


@pytest.fixture(autouse=True)
def no_tuned_tiles(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def kernels(dtype=torch.float16, **options):
    return CudaKernels(InterpretedGpu(), dtype, attention_backend="triton_attn", **options)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_level_less_every_zero_point_is_exact_and_scaled_with_one_rounding(dtype, bits):
    w = extensions.integer_matrix(0, 2**bits + 1, 256, bits, 32)
    w.levels[:] = torch.randperm(256, generator=torch.Generator().manual_seed(0)) % 2**bits
    w.zeros[:] = torch.arange(2**bits + 1)[:, None]
    w.scales[:] = w.scales.to(dtype)
    back_end, out = kernels(dtype), torch.empty(w.levels.shape, dtype=dtype)
    unpacking.dequantize(back_end._weights.matrices(back_end.pack_integers(w)), 0, out)
    assert out.equal(dequantize(w).to(dtype))


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_a_card_rounds_weights_to_the_hosts_levels(quantization):
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    back_end = kernels(torch.float32)
    theirs = back_end.pack(weight, quantization=quantization)
    ours = back_end.pack_integers(quantize(weight, quantization, weight.device))
    assert theirs.matrix.equal(ours.matrix) and theirs.quantized.scales.equal(ours.quantized.scales)


def test_each_band_has_its_tile_and_the_last_goes_through_cublas_in_pieces(monkeypatch):
    monkeypatch.setattr(operations, "_DEQUANTIZED_VALUES", 1)
    with mock.patch.object(matmul, "matmul", wraps=matmul.matmul) as launches:
        extensions.check_bands(kernels(torch.bfloat16), 4, (16, 17, 33, 65, 513), 100, 130)
    served = [
        c.args for c in launches.call_args_list if len(c.args[0].out) in (16, 17, 33, 65, 513)
    ]
    assert [tile.rows for _, tile, _ in served] == [16, 32, 64, 64]


def test_a_split_matmul_is_right_and_leaves_no_arrivals():
    back_end = CudaKernels(InterpretedGpu(processors=108), torch.float16)
    with mock.patch.object(matmul, "_matmul", mock.MagicMock(wraps=matmul._matmul)) as kernel:
        kernel.__getitem__.side_effect = kernel._mock_wraps.__getitem__
        extensions.check_bands(back_end, 8, (3, 3), inputs=800, outputs=10)
    assert kernel.__getitem__.call_args.args == ((1, 3),)
    assert not back_end._tiles._arrivals.any()


def test_no_split_is_empty_or_more_than_the_kernel_adds():
    tiling = Tiling((), False, 132, torch.empty(0))
    for turns in range(1, 120):
        for tiles in (1, 64, 100, 300, 5000):
            splits = tiling.splits(Tile(16, 64, 64, 4, 3, 4), tiles, 64 * turns)
            assert 1 <= splits <= 8 and (splits - 1) * math.ceil(turns / splits) < turns


@pytest.mark.parametrize("bits", [0, 4])
def test_fixed_order_gives_the_same_bits_with_any_rows_and_share(bits):
    back_end = kernels(torch.bfloat16, deterministic=True)
    extensions.check_fixed_products(back_end, bits, (1, 17, 65), inputs=260, outputs=20)


def test_the_grid_holds_any_grouping_and_no_tile_that_none_could_need():
    rng = np.random.default_rng(0)
    for rows, groups, height in ((8, 128, 16), (512, 128, 16), (600, 8, 128)):
        room = matmul.row_tiles(rows, mock.Mock(counts=range(groups)), height)
        for spread in (0.1, 1, 100):
            sizes = rng.multinomial(rows, rng.dirichlet([spread] * groups))
            assert np.ceil(sizes / height).sum() <= room
        lone = min(groups, rows) - 1  # The most tiles come from groups of one row.
        assert room == lone + math.ceil((rows - lone) / height)


def plant(monkeypatch, fault):
    """Let `fault(p, tile, tiling)` spoil the result of any tile but the plain one."""
    right = matmul.matmul

    def wrong(p, tile, tiling):
        right(p, tile, tiling)
        if tile != plain_tile(p):
            fault(p, tile, tiling)

    monkeypatch.setattr(matmul, "matmul", wrong)


def corner_of_a_full_tile(p, tile, tiling):
    if tile.rows == 32 and len(p.out) >= tile.rows and p.height >= tile.columns:
        p.out[tile.rows - 1, tile.columns // 2 - 1] += 1


def split_tile(p, tile, tiling):
    if tiling.splits(tile, 1, p.w.inputs) > 1:
        p.out[0, 0] += 1


@pytest.mark.parametrize(
    ("fault", "inputs", "outputs"), [(corner_of_a_full_tile, 64, 64), (split_tile, 512, 8)]
)
def test_a_fault_that_one_row_would_not_meet_falls_back(
    monkeypatch, caplog, fault, inputs, outputs
):
    plant(monkeypatch, fault)
    extensions.check_bands(back_end := kernels(), 8, (1,), inputs, outputs)
    assert REPLACED in caplog.text and "one plain tile" in back_end.description


def test_a_fault_in_an_experts_second_tile_falls_back(monkeypatch, caplog):
    def fault(p, tile, tiling):
        for members, count in zip(p.groups.members, p.groups.counts, strict=True):
            p.out[members[tile.rows : count].long()] = 0

    plant(monkeypatch, fault)
    extensions.check_experts(kernels(), integers=False, rows=2)
    assert REPLACED in caplog.text


def test_a_tile_that_only_sums_in_another_order_falls_back_under_deterministic(monkeypatch, caplog):
    right = matmul.matmul

    def split(p, tile, tiling):
        if tile != plain_tile(p):
            tile, tiling = tile._replace(depth=64, fill=9), replace(tiling, processors=9)
        right(p, tile, tiling)

    monkeypatch.setattr(matmul, "matmul", split)
    extensions.check_bands(kernels(torch.bfloat16), 4, (1,), 256, 8)
    assert REPLACED not in caplog.text
    extensions.check_fixed_products(kernels(torch.bfloat16, deterministic=True), 4, (1, 2), 256, 8)
    assert REPLACED in caplog.text


def test_each_forward_pass_sorts_its_rows_once_for_all_its_adapters():
    with mock.patch.object(grouped, "sort", wraps=grouped.sort) as sort:
        side = parity.Side(k := kernels(torch.float32), torch.float32, StepLimits(2, 2, 2, 1, 16))
    inputs = parity.step_inputs([(1, 1, [0]), (1, 1, [1])])
    side.step.load(replace(inputs, adapter_slots=np.array([1, 0], np.int32)))
    matrices = [k.new_adapters(2, 8, 16, 16) for _ in range(3)]
    for _ in range(2):
        for adapters in matrices:
            k.adapt(side.tokens, side.buffer(2, 16), adapters, side.buffer(2, 16))
    assert sum(len(call.args[0]) == 2 for call in sort.call_args_list) == 2


def test_tuning_keeps_the_fastest_tiles_and_a_back_end_then_uses_them(monkeypatch):
    gpu, kind = InterpretedGpu(), table.Kind(4, "single")
    offered = [table.candidates(gpu.capability, kind, band) for band in range(len(BANDS))]
    times_s = {offered[0][1]: 0.5, offered[1][1]: 0.99, DEQUANTIZE: 0.1}
    monkeypatch.setattr(tuner, "_seconds", lambda *args: times_s.get(args[3], 1.0))
    work = replace(tuner.TOY_MLP, kinds=[kind])
    ladders = tuner.tune(gpu, torch.float16, work, print)
    assert ladders == {kind: (offered[0][1], offered[1][0], offered[2][0], DEQUANTIZE, DEQUANTIZE)}
    stored.save_tiles(gpu, ladders)
    with mock.patch.object(matmul, "matmul", wraps=matmul.matmul) as launches:
        extensions.check_bands(kernels(), 4, (1,), 64, 8)
    assert launches.call_args.args[1].stages == offered[0][1].stages != offered[0][0].stages


def test_tuning_gives_no_time_to_a_tile_that_falls_back(monkeypatch):
    plant(monkeypatch, lambda p, tile, tiling: tile.stages == 3 and p.out.zero_())
    gpu, kind, lines = InterpretedGpu(), table.Kind(4, "grouped"), []
    work = replace(tuner.TOY_MLP, kinds=[kind], rows=[1])
    [ladder] = tuner.tune(gpu, torch.float16, work, lines.append).values()
    assert ladder[0].stages != 3 and lines[0].endswith("untuned inf") and gpu.replays
