"""Every Triton kernel against the reference."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.layout.padding import StepShape
from lockstep.kernels.cuda.layout.step import CudaCache
from lockstep.kernels.cuda.triton.attention import attend
from lockstep.kernels.extensions import Routing
from lockstep.kernels.inputs import StepLimits
from tests.support.cuda import extensions, parity
from tests.support.cuda.interpreted_gpu import InterpretedGpu
from tests.support.fp8_pages import FP8_TYPES, check_rounding
from tests.support.marks import slow

each_dtype = pytest.mark.parametrize("dtype", [slow(torch.float32), torch.bfloat16], ids=str)


@cache
def kernels(dtype=torch.float32, deterministic=False):
    return CudaKernels(
        InterpretedGpu(), dtype, attention_backend="triton_attn", deterministic=deterministic
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_lookups_norms_and_softcap(dtype):
    parity.check_rowwise(kernels(dtype))


@each_dtype
@pytest.mark.parametrize("deterministic", [False, True])
def test_matmul_and_activations(dtype, deterministic):
    parity.check_linear(kernels(dtype, deterministic))


@each_dtype
def test_integer_weights(dtype):
    extensions.check_integers(kernels(dtype))
    extensions.check_quantization(kernels(dtype), width=71)


@pytest.mark.parametrize(
    ("dtype", "integers", "offload_bytes"), [(torch.float16, False, 0), (torch.float32, True, 9000)]
)
def test_experts(dtype, integers, offload_bytes):
    back_end = CudaKernels(InterpretedGpu(), dtype, cpu_offload_gb=offload_bytes / 2**30)
    extensions.check_experts(back_end, integers)
    store = back_end._weights
    on_host = sum(piece.nbytes for weight in store._weights for piece in weight.pieces)
    assert on_host == store.offloaded_bytes >= offload_bytes


def test_a_matrix_for_each_head():
    extensions.check_linear_by_head(kernels(torch.bfloat16))


def test_experts_in_groups_with_biases_and_a_clamp():
    extensions.check_sigmoid_experts(kernels(torch.float16))


@pytest.mark.parametrize("routing", [Routing(True), Routing(True, torch.zeros(6), 3, 2)])
def test_a_row_of_nan_scores_still_picks_distinct_experts(routing):
    side = parity.Side(kernels(), torch.float32, StepLimits(1, 1, 1, 1, 16))
    side.step.load(parity.step_inputs([(1, 1, [0])]))
    routes = side.kernels.new_routes(1, 6, 3)
    side.kernels.route(side.tokens, side.buffer(1, 6).fill_(torch.nan), routes, routing)
    assert routes.ids.tolist() == [[0, 1, 2]]


@each_dtype
def test_adapters(dtype):
    extensions.check_adapters(kernels(dtype))


def test_matmul_covers_a_last_band_that_is_not_full():
    parity.check_linear(kernels(torch.float16, True), rows=17 * 64 + 1, outputs=65, inputs=8)


@pytest.mark.parametrize(
    ("case", "dtype", "deterministic"),
    [
        ("grouped", torch.bfloat16, False),
        ("gemma", torch.float32, False),
        ("plain", torch.float16, False),
        slow("grouped", torch.float32, True),
        ("gemma", torch.float16, True),
        ("variants", torch.float32, False),
        ("latent", torch.float16, False),
        slow("latent", torch.float32, True),
    ],
)
def test_attention(case, dtype, deterministic):
    parity.check_attention(kernels(dtype, deterministic), *parity.ATTENTION_CASES[case])


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"attention_backend": "torch"}])
def test_each_layer_reads_its_own_table_and_no_page_that_was_given_back(options):
    parity.check_page_tables(CudaKernels(InterpretedGpu(), torch.bfloat16, **options))


def test_a_graph_of_256_decodes_launches_few_attention_blocks_that_may_be_empty(monkeypatch):
    grids, gpu = [], InterpretedGpu(processors=132)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *a, grid, **k: grids.append(grid))
    side = parity.Side(
        CudaKernels(gpu, torch.bfloat16), torch.bfloat16, StepLimits(256, 256, 256, 512, 16)
    )
    side.step.rehearse([1], StepShape(False, False, 256, 256))
    q, cache = torch.empty(256, 32, 128), side.kernels.new_kv_cache(1, 16, 8, 128, side.dtype)
    attend(side.step, q.bfloat16(), side.attention(32, 8, 128), cache, q.flatten(1))
    assert len(grids) == 3 and 0 <= sum(map(np.prod, grids)) - 256 * 8 < 1000


def test_the_stand_in_divides_as_a_card_does_for_the_back_end_alone():
    x = torch.arange(1.0, 100.0)
    on_card = eval("x / 15", {"__name__": "lockstep.kernels.cuda.linear", "x": x})
    assert on_card.equal(x * (1 / 15)) and not on_card.equal(x / 15)


@pytest.mark.parametrize("window", [slow(None), 700])
def test_fixed_order_gives_the_same_bits_however_rows_are_batched(window):
    settings = parity.ATTENTION_CASES["grouped"][0] | {"window": window, "sinks": bool(window)}
    parity.check_fixed_order(kernels(torch.float32, True), settings)


def test_pages_beyond_two_to_the_31_values_are_addressed(tmp_path):
    side = parity.Side(kernels(torch.float16), torch.float16, StepLimits(2, 1, 1, 1, 16))
    attention = side.attention(**parity.ATTENTION_CASES["grouped"][0])
    shape = (2**31 // (16 * 32) + 9, 16, 1, 32)
    # Sparse files, of which one page is ever touched.
    pools = [np.memmap(tmp_path / name, np.float16, "w+", shape=shape) for name in "kv"]
    qkv, outs = side.buffer(2, 6 * 32), []
    for cache_, page in (
        (CudaCache(*map(torch.from_numpy, pools)), shape[0] - 1),
        (side.kernels.new_kv_cache(1, 16, 1, 32, torch.float16), 0),
    ):
        side.step.load(parity.step_inputs([(2, 2, [page])]))
        outs.append(side.buffer(2, 4 * 32))
        side.kernels.attend(side.step, qkv, attention, cache_, outs[-1])
        assert cache_.values[page, :2].flatten(1).equal(qkv[:, -32:])
    assert outs[0].equal(outs[1])


@pytest.mark.parametrize(("rows", "vocab"), [(32, 301), (12, 9000), (8, 2)])
def test_sampling(rows, vocab):
    parity.check_sampling(kernels(), rows, vocab)


@pytest.mark.parametrize(
    ("spread", "top_k", "top_p", "most_passes"),
    [(3.0, 50, 1, 1), (5.0, 0, 0.9, 1), (5.0, 50, 0.9, 2), (1.0, 0, 0.9, 4), (0.0, 9, 1, 0)],
)
def test_a_cut_off_takes_few_passes(monkeypatch, spread, top_k, top_p, most_passes):
    rng, blocks = np.random.default_rng(0), 6
    logits = torch.from_numpy(rng.normal(0, spread, (1, blocks * 4096)).astype(np.float32))
    settings = {"temperature": np.float32([1]), "uniform": np.array([0.7])}
    inputs = replace(
        parity.greedy(1), top_k=np.int32([top_k]), top_p=np.float32([top_p]), **settings
    )
    parity.assert_same_samples(kernels(), logits, inputs)
    load, loaded = InterpreterBuilder.create_masked_load, []

    def counted(self, pointers, *args, **options):
        loaded.append(pointers.data.size)
        return load(self, pointers, *args, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    kernels().sample(logits, inputs)
    # The first pass reads the raw and the edited logits, and the draw reads them once more.
    assert 3 <= sum(loaded) // logits.numel() <= 3 + most_passes


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_cut_offs_among_ties_and_crowded_lanes(seed):
    rng, vocab = np.random.default_rng(seed), 5 * 4096
    logits = rng.normal(0, 1, (4, vocab)).astype(np.float32)
    logits[0] = logits[0].round(1)
    logits[1, ::4096] += 9  # the best tokens all fall to one lane
    logits[2, :3] = -3e38, -1e20, 5
    logits[3, 7::4096] = 6
    inputs = replace(
        parity.greedy(4),
        temperature=np.float32([1, 1e30, 1e30, 1]),
        top_k=np.int32([rng.integers(1, vocab), 4, 9999, 4]),
        top_p=np.float32([0.5, 1, 1, 0.9]),
        uniform=rng.random(4),
    )
    parity.assert_same_samples(kernels(), torch.from_numpy(logits), inputs)


def test_each_mode_of_logprobs():
    parity.check_score_modes(kernels())


@pytest.mark.parametrize("page_type", FP8_TYPES, ids=str)
def test_a_value_in_fp8_pages_becomes_the_nearest_that_the_type_has(page_type, trusted_kernels):
    check_rounding(CudaKernels(InterpretedGpu(), torch.float32), page_type)


@pytest.mark.parametrize(
    ("case", "page_type"), [("latent", FP8_TYPES[0]), slow("plain", FP8_TYPES[1])], ids=str
)
def test_attention_over_fp8_pages(case, page_type):
    back_end = kernels(torch.bfloat16, deterministic=case == "plain")
    parity.check_attention(back_end, *parity.ATTENTION_CASES[case], prefix=64, page_type=page_type)


@pytest.mark.parametrize(("uniform", "token"), [(0, 1), (1 - 2**-50, 4499)])
def test_the_extreme_uniforms_pick_kept_tokens(uniform, token):
    logits = torch.zeros(1, 5000)
    logits[0, 0] = logits[0, 4500:] = -3
    inputs = replace(
        parity.greedy(1),
        temperature=np.ones(1, np.float32),
        top_k=np.array([10], np.int32),
        uniform=np.array([uniform], np.float64),
    )
    assert parity.assert_same_samples(kernels(), logits, inputs).token_ids.tolist() == [token]
