"""Whole models through the back end's own code: graphs, offload, groups and the self-check."""

import logging
import sys
from dataclasses import replace
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lockstep.kernels.cuda import flash, operations
from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.checks import fallbacks
from lockstep.kernels.cuda.checks.selfcheck import Candidate
from lockstep.kernels.cuda.device.errors import (
    GpuMemoryError,
    GpuUnusableError,
    UnsupportedOnCudaError,
)
from lockstep.kernels.cuda.layout import step as step_module
from lockstep.kernels.cuda.layout.padding import StepShape
from lockstep.kernels.cuda.triton import rotary, rowwise, sampling
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import StartupError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.decoder import load_decoder
from lockstep.workers.rank.memory import gpu as gpu_memory
from tests.support.cuda import interpreted_gpu, parity
from tests.support.cuda.flash_stand_in import varlen_fwd
from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card
from tests.support.engine.groups import started_engine
from tests.support.engine.runs import run
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.shapes import TOY

PROMPTS = [list(range(3, 14)), [9, 8], [5]]
SMALL = {"seqs": 4, "length": 32, "max_tokens": 16}
FLASH_CALLS = []


def toy_model():
    return resolve_model(ModelConfig(str(tiny_checkpoint(**TOY))))


def kernels(dtype=torch.float32, **options):
    return CudaKernels(InterpretedGpu(), dtype, **{"attention_backend": "triton_attn"} | options)


def assert_generates_the_references_tokens(back_end, steps=2):
    batcher = parity.Batcher(toy_model(), back_end, **SMALL)
    tokens, logits = batcher.generate(PROMPTS, steps)
    expected = parity.Batcher(toy_model(), ReferenceKernels(), **SMALL).generate(PROMPTS, steps)
    assert tokens == expected[0]
    torch.testing.assert_close(logits, expected[1], rtol=1e-2, atol=1e-2)
    return batcher


def test_the_engine_generates_the_references_tokens(caplog):
    caplog.set_level(logging.INFO)
    folder, gpu = tiny_checkpoint(**TOY | {"num_hidden_layers": 2}), InterpretedGpu()
    sampled = TokenSampling(4, seed=1, temperature=1.0, top_k=20, repetition_penalty=1.2)
    requests = [
        Submission(0, TokenPrompt(tuple(range(3, 23))), TokenSampling(4)),
        Submission(1, TokenPrompt((9, 8)), sampled),
    ]
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 12, "num_gpu_blocks_override": 128}
    with as_the_card(gpu), started_engine(folder, device="cuda", **options) as engine:
        outcomes = run(engine, requests)
    with started_engine(folder, kernel_backend="reference", **options) as engine:
        assert outcomes == run(engine, requests)
    assert [len(outcome.token_ids) for outcome in outcomes] == [4, 4] and gpu.replays > 3
    assert "Triton attention, cuBLAS matmul, CUDA graphs" in caplog.text


@pytest.mark.usefixtures("trusted_kernels")
def test_a_card_that_is_too_small_is_refused_at_start():
    options = {"device": "cuda", "attention_backend": "torch", "max_num_batched_tokens": 2}
    with (
        as_the_card(InterpretedGpu(total_bytes=2**27)),
        pytest.raises(StartupError, match=r"No memory is left.* 0\.12 GiB"),
        started_engine(tiny_checkpoint(**TOY), **options),
    ):
        pass


@pytest.mark.usefixtures("trusted_kernels")
def test_the_profile_counts_a_full_slice_of_logits_and_the_graphs():
    back_end = kernels(attention_backend="torch")
    step = back_end.new_step(parity.StepLimits(8, 2, 8, 1, 16))
    decoder = load_decoder(toy_model(), back_end, step)
    footprint = gpu_memory._measure(back_end, [(decoder, step)], torch.float32)
    assert footprint.step_bytes > decoder.logits.nbytes and footprint.graph_bytes > 0


@pytest.mark.usefixtures("trusted_kernels", "trusted_graphs")
def test_offloaded_weights_are_streamed_inside_graphs_and_tables_stay_on_the_card():
    back_end = kernels(cpu_offload_gb=50_000 / 2**30)
    batcher = assert_generates_the_references_tokens(back_end)
    weights = back_end._weights._weights
    assert back_end.gpu.replays == 2 and weights[0].is_table and weights[0].matrix is not None
    on_host = sum(piece.nbytes for weight in weights for piece in weight.pieces)
    assert on_host == back_end._weights.offloaded_bytes >= 50_000
    assert any(weight.matrix is not None for weight in weights[1:])
    back_end.close()
    assert not batcher.run.graphs


def test_a_large_offloaded_matrix_comes_back_whole():
    back_end, matrix = kernels(cpu_offload_gb=1), torch.randn(1400, 1500).T
    weight = back_end.pack(matrix)
    assert [len(piece) for piece in weight.pieces] == [2**21, 1400 * 1500 - 2**21]
    assert back_end._weights.fetch(weight).equal(matrix)


def test_flash_attention_is_not_offered_a_layer_that_it_would_get_wrong():
    side = parity.Side(kernels(torch.float16), torch.float16, parity.StepLimits(1, 1, 1, 1, 16))
    cache, q = side.kernels.new_kv_cache(1, 16, 1, 64, side.dtype), side.random(1)
    layers = (
        side.attention(2, 1, 64),
        side.attention(2, 1, 64, sinks=True),
        side.attention(2, 1, 512),
    )
    plain, sinks, wide = (flash.why_unfit(side.step, q, layer, cache, q) for layer in layers)
    assert plain is None and "sinks" in sinks and "512" in wide


def test_a_kernel_that_is_wrong_or_does_not_compile_falls_back(monkeypatch, caplog):
    def broken(*args):
        raise RuntimeError("ptxas failed")

    def off_by_one_page(step, q, attention, cache, out):
        rolled = type(cache)(cache.keys.roll(1, 0), cache.values.roll(1, 0))
        fallbacks.attend(step, q, attention, rolled, out)

    monkeypatch.setattr(operations, "_TRITON_ATTENTION", Candidate("Triton", off_by_one_page))
    monkeypatch.setattr(operations, "cublas_matmul", broken)
    for module, name in (
        *((rowwise, "norm"), (rowwise, "lookup"), (rowwise, "activate")),
        *((rotary, "write_kv"), (sampling, "sample")),
    ):
        monkeypatch.setattr(module, name, broken)
    back_end = kernels()
    assert not assert_generates_the_references_tokens(back_end).run.graphs
    assert "Triton attention failed its self-check, so PyTorch replaces it" in caplog.text
    assert "cuBLAS matmul failed its self-check, so Triton replaces it: RuntimeError" in caplog.text
    assert "PyTorch attention, Triton matmul, PyTorch lookup" in back_end.description
    assert back_end.description.endswith("no CUDA graphs")
    with pytest.raises(GpuUnusableError, match="without --deterministic"):
        parity.check_rowwise(kernels(deterministic=True))


@pytest.mark.parametrize("failing_size", [2, 1], ids=["first", "last"])
def test_a_failed_capture_falls_back_to_eager_steps_of_every_size(caplog, failing_size):
    back_end = kernels()
    step = back_end.new_step(parity.StepLimits(2, 2, 2, 1, 16))
    seen = []

    def forward():
        if step.batch.tokens <= failing_size:
            seen.append(step.token_ids[0].item())

    replay = back_end.record(step, forward)
    step.load(parity.step_inputs([(1, 1, [0])], token_ids=[7]))
    replay()
    assert seen[-1] == 7 and "Capturing a CUDA graph failed" in caplog.text
    assert not replay.graphs and "no CUDA graphs" in back_end.description


def package_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal,
    window_size, softcap, block_table, *, out,
):  # fmt: skip
    paging = (cu_seqlens_q, cu_seqlens_k, None, block_table, max_seqlen_q, max_seqlen_k)
    return varlen_fwd(q, k, v, out, *paging, softmax_scale, causal, *window_size, softcap)


def vllm_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, seqused_k, softmax_scale, causal,
    window_size, softcap, block_table, out, fa_version=2,
):  # fmt: skip
    FLASH_CALLS.append((fa_version, max_seqlen_q))
    paging = (cu_seqlens_q, None, seqused_k, block_table, max_seqlen_q, max_seqlen_k)
    return varlen_fwd(q, k, v, out, *paging, softmax_scale, causal, *window_size, softcap)


def install_flash(monkeypatch, varlen):
    module = SimpleNamespace(flash_attn_varlen_func=varlen, FA3_AVAILABLE=True)
    monkeypatch.setattr(flash, "import_module", lambda name: module)


@pytest.mark.parametrize("varlen", [package_varlen, vllm_varlen])
def test_flash_attention_takes_prompts_and_padded_steps(monkeypatch, varlen):
    install_flash(monkeypatch, varlen)
    back_end = kernels(torch.float16, attention_backend="FLASH_ATTN")

    def work(side):
        side.step.shapes = [StepShape(False, False, 4, 4)]
        attention = side.attention(**parity.ATTENTION_CASES["gemma"][0])
        pages = parity.Pages(side, attention, 160, 13)
        a, b = (pages.prefix + pages.take(1) for _ in range(2))
        for batch in (
            [(9, 169, a), (1, 161, b)],
            [(1, 170, a), (1, 162, b), (1, 1, [10])],
            [(3, 165, b)],
        ):
            side.step.load(parity.step_inputs(batch))
            side.kernels.attend(
                side.step, side.buffer(10, 160), attention, pages.cache, out := side.buffer(10, 96)
            )
            out[sum(new for new, _, _ in batch) :] = 0
            yield out

    parity.compare(back_end, parity.StepLimits(10, 4, 4, 11, 16), work)
    parity.check_page_tables(back_end)
    assert ": FlashAttention attention," in back_end.description


def test_flash_attention_is_chosen_only_within_its_limits(monkeypatch):
    install_flash(monkeypatch, vllm_varlen)

    def attend(back_end, page_size, sees_ahead=False):
        limits = parity.StepLimits(9, 1, 1, 2, page_size, pictures=sees_ahead)
        side = parity.Side(back_end, back_end.dtype, limits)
        side.step.rehearse([9], long_prompts=True)
        cache = back_end.new_kv_cache(2, page_size, 1, 16, back_end.dtype)
        attention = replace(side.attention(1, 1, 16), sees_ahead=sees_ahead)
        back_end.attend(side.step, side.buffer(9, 48), attention, cache, side.buffer(9, 16))
        return back_end.description

    auto = partial(kernels, torch.float16, attention_backend=None)
    assert "FlashAttention prefill attention, Triton attention" in attend(auto(), 16)
    assert "Flash" not in attend(auto(), 8)
    assert "Flash" not in auto(deterministic=True).description
    with pytest.raises(UnsupportedOnCudaError, match="--dtype float16"):
        attend(kernels(attention_backend="flash_attn"), 16)
    beside_a_tower = attend(kernels(torch.float16, attention_backend="flash_attn"), 16, True)
    assert "Triton" in beside_a_tower and "Flash" not in beside_a_tower


@pytest.mark.parametrize(
    ("capability", "page_size", "version"), [((8, 0), 16, 2), ((9, 0), 16, 3), ((9, 0), 128, 2)]
)
@pytest.mark.usefixtures("trusted_kernels")
def test_flash_attention_takes_only_long_prompts_in_the_cards_version(
    monkeypatch, capability, page_size, version
):
    install_flash(monkeypatch, vllm_varlen)
    monkeypatch.setattr(step_module, "_LONG_PROMPT_PAIRS", 100)
    gpu = InterpretedGpu(capability=capability)
    back_end = CudaKernels(gpu, torch.bfloat16)
    side = parity.Side(back_end, back_end.dtype, parity.StepLimits(10, 1, 1, 2, page_size))
    cache, attention = (
        back_end.new_kv_cache(2, page_size, 1, 16, side.dtype),
        side.attention(1, 1, 16),
    )
    qkv, out = side.buffer(10, 48), side.buffer(10, 16)
    replay = back_end.record(
        side.step, lambda: back_end.attend(side.step, qkv, attention, cache, out)
    )
    FLASH_CALLS.clear()
    for tokens in (9, 10):
        side.step.load(parity.step_inputs([(tokens, tokens, [0])]))
        replay()
    assert gpu.replays == 1 and [(version, 10)] == FLASH_CALLS


@pytest.mark.usefixtures("trusted_graphs")
def test_when_attention_falls_back_to_flash_attention_decodes_keep_their_graphs(monkeypatch):
    # A graph keeps the stand-in as one launch, since it reads values back.
    install_flash(monkeypatch, wraps(vllm_varlen)(partial(interpreted_gpu._launch, vllm_varlen)))
    broken = Candidate("Triton", mock.Mock(side_effect=RuntimeError("ptxas failed")))
    monkeypatch.setattr(operations, "_TRITON_ATTENTION", broken)
    back_end = kernels(torch.float16, attention_backend=None)
    graphs = assert_generates_the_references_tokens(back_end).run.graphs
    assert sorted(shape.tokens for shape in graphs) == [1, 2, 4] and back_end.gpu.replays == 1


def test_vllms_flash_attention_is_imported_without_the_rest_of_vllm(tmp_path, monkeypatch):
    folder = tmp_path / "vllm/vllm_flash_attn"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").write_text("import one_of_vllms_requirements")
    (folder / "_vllm_fa2_C.py").touch()
    (folder / "flash_attn_interface.py").write_text(
        "from . import _vllm_fa2_C\ndef flash_attn_varlen_func(seqused_k): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        assert "FlashAttention" in kernels(attention_backend="flash_attn").description


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_backend": "xformers"}, "'xformers' is not one of auto, flash_attn"),
        ({"attention_backend": "flash_attn"}, "--no-deps vllm.*vllm_flash_attn: "),
        ({"attention_backend": "flash_attn", "deterministic": True}, "--deterministic"),
        ({"cpu_offload_gb": float("nan")}, "--cpu-offload-gb"),
    ],
)
def test_what_cannot_run_is_refused_by_name(monkeypatch, options, message):
    for package in ("vllm", "vllm_flash_attn"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UnsupportedOnCudaError, match=message):
        kernels(**options)


def test_weights_that_do_not_fit_are_refused_with_the_flag(monkeypatch):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(GpuMemoryError, match=r"weights: of its 1\.00 GiB.*--cpu-offload-gb"):
        kernels().pack(torch.ones(2, 2))
