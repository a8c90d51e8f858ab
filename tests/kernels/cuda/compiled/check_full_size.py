"""Real models' steps on fake CUDA tensors, and the kernels that they launch, compiled."""

import json
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import torch

from lockstep.kernels.cuda import triton as triton_kernels
from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.checks.trials import busy_sampling
from lockstep.kernels.cuda.layout import padding
from lockstep.kernels.extensions import ClampedSwiglu, IntegerMatrix, Routing, SharedOutput
from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import Attention, Norm, Rotary, Rows
from lockstep.protos.config import ModelConfig
from lockstep.workers.group.collectives import TorchExchange
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.decoder import load_decoder
from lockstep.workers.rank.peers import Peers, Stage
from lockstep.workers.rank.runner import ModelRunner
from tests.kernels.cuda.compiled.check_spans import span_launches
from tests.support.cuda.fake_gpu import (
    CUDA,
    EchoingRanks,
    NoBlockingCopies,
    compile_launches,
    fake_gpu,
)
from tests.support.cuda.parity import greedy, step_inputs
from tests.support.marks import slow
from tests.support.models.recurrence import random_layer
from tests.support.models.shapes import SHAPES

SHARED_MEMORY_KB = {80: 163, 86: 99, 90: 227}
LIMITS = StepLimits(
    max_tokens=8192, max_seqs=16, max_logit_rows=16, max_pages_per_seq=512, page_size=16
)
# Several tests share these. The default run compiles the first.
SHARED_TRACES = [("llama-3-8b", {}, 90), ("llama-3-8b", {"deterministic": True}, 90)]
MODELS = [("llama-3-8b", {}), ("llama-3-8b", {"deterministic": True}), ("mixtral-expert", {})]
PAGES = list(range(512))
STEPS = [
    [(8000, 8000, PAGES), (1, 3000, PAGES), (16, 16, [7])],
    [(1, 1, [3])],
    [(1, 2000 + n, PAGES) for n in range(5)],
    [(4, 2000, PAGES)] * 16,  # more drafts than a graph of decodes holds
    [(17, 17, PAGES)],
]


@pytest.fixture(autouse=True)
def few_graphs(monkeypatch):
    """Fake tensors are slow, and graphs of the sizes between these launch the same kernels."""
    monkeypatch.setattr(padding, "_PROMPT_TOKENS", (32, 64, 256, 1024, 8192))


@dataclass
class Trace:
    start_up: list
    serving: list
    waits_in_steps: int
    waits_in_results: int
    replays: int


def dummy_model(name):
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[name] | {"num_hidden_layers": 2}))
        return resolve_model(ModelConfig(folder, load_format="dummy", max_model_len=8192))


@cache
def trace(name, capability, **options):
    model = dummy_model(name)
    with fake_gpu(divmod(capability, 10)) as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, attention_backend="triton_attn", **options)
        step = kernels.new_step(LIMITS)
        decoder = load_decoder(model, kernels, step)
        caches = decoder.new_caches(100_000, torch.bfloat16)
        run = kernels.record(step, lambda: decoder.forward(caches))
        kernels.sample(decoder.logits, busy_sampling(16, model.vocab_size))
        start_up, gpu.launches, waits, pending = gpu.launches, [], gpu.waits(), []
        gpu.calls["CUDAGraph"].reset_mock()
        with NoBlockingCopies():
            for sequences in STEPS:
                step.load(step_inputs(sequences))
                run()
                for inputs in (
                    greedy(len(sequences)),
                    busy_sampling(len(sequences), model.vocab_size),
                ):
                    pending.append(kernels.sample(decoder.logits, inputs))
        in_steps = gpu.waits() - waits
        for samples in pending:
            samples.result()
    replays = gpu.calls["CUDAGraph"].return_value.replay.call_count
    return Trace(start_up, gpu.launches, in_steps, gpu.waits() - waits - in_steps, replays)


@pytest.mark.parametrize(("name", "options", "capability"), SHARED_TRACES, ids=str)
def test_a_step_stays_on_the_card_and_waits_only_for_its_samples(name, options, capability):
    result = trace(name, capability, **options)
    assert (result.waits_in_steps, result.waits_in_results) == (0, 2 * len(STEPS))
    assert result.replays == len(STEPS)


def without_blocking_copies(work):
    with NoBlockingCopies():
        work()


class FakeNccl(TorchExchange):
    """The first of two ranks. It checks what NCCL would."""

    def __init__(self):
        super().__init__(0, 2, EchoingRanks())
        self.calls = 0

    def gather_packed(self, parts, mine):
        assert parts.shape == (2, *mine.shape) and parts.is_contiguous() and parts.device == CUDA
        self.reduce_packed(mine)

    def reduce_packed(self, packed):
        assert packed.is_contiguous() and packed.device == CUDA
        self.calls += 1


@pytest.mark.parametrize("deterministic", [False, slow(True)])
def test_stages_of_two_ranks_wait_only_to_pass_on_their_hidden_vectors(deterministic):
    model, ring, sent = dummy_model("llama-3-8b"), Queue(), []
    pipe, exchange = SimpleNamespace(send=ring.put, receive=ring.get), FakeNccl()
    with fake_gpu() as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, deterministic=deterministic)
        runners = []
        for index in range(2):
            step, peers = kernels.new_step(LIMITS), Peers(exchange, Stage(index, 2, pipe))
            decoder = load_decoder(model, kernels, step, exchange, stage=index, stages=2)
            runners.append(runner := ModelRunner(kernels, decoder, step, 512, kernels.dtype, peers))
            runner._replay = partial(without_blocking_copies, runner._replay)
        gpu.calls["CUDAGraph"].reset_mock()
        waits = gpu.waits()
        for inputs in map(step_inputs, STEPS[1:]):
            runners[0].forward(inputs)
            sent.append(len(ring.queue[0]))
            runners[1].forward(inputs)
    assert sent == [2 * tokens * 4096 * 2 for tokens in (1, 5, 64, 17)]
    assert gpu.waits() == waits and exchange.calls
    assert gpu.calls["CUDAGraph"].return_value.replay.call_count == 2 * len(STEPS[1:])


def test_the_fake_card_notices_each_kind_of_fault():
    with fake_gpu():
        on_card = torch.ones(4, device=CUDA)
        with pytest.raises(RuntimeError):
            on_card.sum().item()
        with pytest.raises(RuntimeError, match="device"):
            on_card + torch.ones(4)
        with pytest.raises(AssertionError, match="blocking"), NoBlockingCopies():
            on_card.cpu()


@pytest.mark.parametrize(
    ("name", "options", "capability"),
    [
        case if case == SHARED_TRACES[0] else slow(*case)
        for case in [(*model, card) for model in MODELS for card in SHARED_MEMORY_KB]
    ],
    ids=str,
)
def test_kernels_compile_at_start_and_fit_shared_memory(name, options, capability):
    result = trace(name, capability, **options)
    # A matmul has many tiles, and `check_budgets.py` covers them.
    start_up, serving = (
        [launch for launch in launches if launch.kernel.__name__ != "_matmul"]
        for launches in (result.start_up, result.serving)
    )
    binaries = {b.hash: b for b in compile_launches(start_up, capability)}
    for binary in binaries.values():
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY_KB[capability] * 1024, binary.name
    late = [b.name for b in compile_launches(serving, capability) if b.hash not in binaries]
    assert not late, "these would be compiled in mid-request"


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.bfloat16, 256), slow(torch.float32, 64)], ids=str
)
def test_other_families_branches_compile_for_the_smallest_card(dtype, head_dim):
    with fake_gpu((8, 6)) as gpu:
        kernels = CudaKernels(gpu, dtype, attention_backend="triton_attn")
        step, x = kernels.new_step(LIMITS), kernels.buffer(8192, 4 * head_dim)
        step.load(step_inputs(STEPS[0]))
        rows, vector = Rows(step, "tokens"), torch.empty(head_dim, device=CUDA)
        rotary = Rotary(*(torch.empty(8192, 16, device=CUDA) for _ in "cs"), interleaved=True)
        norm = Norm("rms", vector, None, 1e-6)
        attention = Attention(2, 1, head_dim, 0.1, 4096, 50.0, rotary, norm, norm)
        kernels.attend(step, x, attention, kernels.new_kv_cache(9, 16, 1, head_dim, dtype), x)
        kernels.norm(rows, x[:, :head_dim], Norm("layer", vector, vector, 1e-5), x)
        kernels.softcap(rows, x, 30.0)
        for activation in ("relu", "relu2", "gelu", "gelu_tanh"):
            weight = kernels.pack(torch.empty(4 * head_dim, 4 * head_dim), activation=activation)
            kernels.linear(rows, x, weight, kernels.buffer(*x.shape))
        kernels.add_positions(step, weight, x)
    for binary in compile_launches(gpu.launches, 86):
        assert binary.metadata.shared <= SHARED_MEMORY_KB[86] * 1024, binary.name


@pytest.mark.parametrize(
    ("dtype", "deterministic"),
    [slow(torch.bfloat16, False), slow(torch.bfloat16, True), slow(torch.float32, False)],
    ids=str,
)
def test_the_widest_heads_with_every_variant_compile_for_the_smallest_card(dtype, deterministic):
    with fake_gpu((8, 6)) as gpu:
        options = {"attention_backend": "triton_attn", "deterministic": deterministic}
        kernels, vector = CudaKernels(gpu, dtype, **options), torch.empty(8192, device=CUDA)
        step, norm = kernels.new_step(LIMITS), Norm("rms", vector[:512], None, 1e-6)
        step.load(step_inputs(STEPS[0]))
        rotary = Rotary(*(torch.empty(8192, 64, device=CUDA) for _ in "cs"), gap=192)
        variants = {"v_norm": norm, "clip": 8.0, "query_scales": vector, "sinks": vector[:8]}
        attention = Attention(8, 1, 512, 1.0, None, None, rotary, norm, norm, **variants)
        cache = kernels.narrow_kv_cache(kernels.new_kv_cache(9, 16, 4, 256, dtype), 1, 512)
        x = kernels.buffer(8192, attention.qkv_width)
        kernels.attend(step, x, attention, cache, x[:, :4096])
    binaries = compile_launches(gpu.launches, 86)
    assert {"_write_kv", "_attend", "_merge_parts"} <= {binary.name for binary in binaries}
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY_KB[86] * 1024, binary.name


@pytest.mark.parametrize("dtype", [slow(torch.bfloat16), slow(torch.float32)], ids=str)
def test_latent_attention_compiles_for_the_smallest_card(dtype):
    with fake_gpu((8, 6)) as gpu:
        kernels = CudaKernels(gpu, dtype, attention_backend="triton_attn")
        step, attention = kernels.new_step(LIMITS), Attention(20, 1, 576, 0.1, latent=512)
        step.load(step_inputs(STEPS[0]))
        x, out = (kernels.buffer(8192, width) for width in (attention.qkv_width, 20 * 512))
        heads = kernels.join_experts([kernels.pack(torch.empty(512, 448)) for _ in range(20)])
        kernels.linear_by_head(Rows(step, "tokens"), out, heads, x[:, :-576], 64)
        kernels.attend(step, x, attention, kernels.new_kv_cache(9, 16, 1, 576, dtype, 512), out)
    binaries = compile_launches(gpu.launches, 86)
    assert {"_linear_by_head", "_write_kv", "_attend"} <= {binary.name for binary in binaries}
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY_KB[86] * 1024, binary.name


@pytest.mark.parametrize(
    ("capability", "pages", "head_dim", "latent"),
    [
        slow(80, torch.float8_e4m3fn, 128, 0),
        slow(86, torch.float8_e5m2, 256, 0),
        slow(86, torch.float8_e4m3fn, 576, 512),
    ],
    ids=str,
)
def test_fp8_pages_compile_for_cards_that_have_no_fp8(capability, pages, head_dim, latent):
    with fake_gpu(divmod(capability, 10)) as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, attention_backend="triton_attn")
        step, attention = kernels.new_step(LIMITS), Attention(4, 1, head_dim, 0.1, latent=latent)
        step.load(step_inputs(STEPS[0]))
        x, cache = kernels.buffer(8192, attention.qkv_width), (9, 16, 1, head_dim, pages, latent)
        out = kernels.buffer(8192, 4 * (latent or head_dim))
        kernels.attend(step, x, attention, kernels.new_kv_cache(*cache), out)
    binaries = compile_launches(gpu.launches, capability)
    assert {"_write_kv", "_attend"} <= {binary.name for binary in binaries}
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY_KB[capability] * 1024, binary.name


@cache
def mixtral_launches():
    """Mixtral's experts, 256 small ones with every option, integer matrices and an adapter."""
    with fake_gpu() as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, attention_backend="triton_attn")
        step, pack = kernels.new_step(LIMITS), kernels.pack
        rows, w = Rows(step, "tokens"), torch.empty(14_336, 4096)
        up = kernels.join_experts([pack(w, activation="silu", gate=w) for _ in range(8)])
        down = kernels.join_experts([pack(w.T) for _ in range(8)])
        levels, scales = torch.empty(4096, 4096, dtype=torch.uint8), torch.empty(4096, 32)
        order = torch.empty(4096, dtype=torch.int32)
        integers = kernels.pack_integers(IntegerMatrix(levels, scales, scales, 4, 128, order))
        table = kernels.pack_integers(IntegerMatrix(levels, scales, scales, 8, 128))
        routes, adapters = kernels.new_routes(8192, 8, 2), kernels.new_adapters(4, 16, 4096, 4096)
        x, out, inner = (kernels.buffer(16_384, width) for width in (4096, 4096, 14_336))
        scores, many_scores = (kernels.buffer(8192, count, torch.float32) for count in (8, 256))
        small, bias = w[:128, :256], kernels.buffer(1, 256, torch.float32)[0]
        biased = [pack(small, w[0, :256], gate=small) for _ in range(256)]
        clamped = kernels.join_experts(biased, ClampedSwiglu(1.702, 7.0))
        many_routes = kernels.new_routes(8192, 256, 2)
        for index, sequences in enumerate(STEPS):
            with NoBlockingCopies() if index else nullcontext():  # The first has the self-check.
                step.load(step_inputs(sequences))
                kernels.route(rows, many_scores, many_routes, Routing(True, bias, 8, 4, bias))
                kernels.expand(rows, x[:, :256], many_routes, clamped, inner[:, :128])
                shared = SharedOutput(x[:, :128], scores[:, :1])
                kernels.combine(rows, inner[:, :256], many_routes, clamped, out[:, :128], shared)
                kernels.route(rows, scores, routes, Routing(True))
                kernels.expand(rows, x, routes, up, inner)
                kernels.combine(rows, inner, routes, down, out)
                kernels.linear(rows, x, integers, out)
                kernels.embed_tokens(step, table, x)
                kernels.adapt(rows, x, adapters, out)
    return gpu.launches


def mixer_launches():
    """The kernels that only latent attention and recurrent layers have."""
    with fake_gpu() as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, attention_backend="triton_attn")
        step, layer = kernels.new_step(LIMITS), random_layer("delta", (2, 4, 128, 128, 4), CUDA)
        step.load(step_inputs(STEPS[1]))
        x, out = kernels.buffer(1, sum(layer.widths)), kernels.buffer(1, 512)
        kernels.recur(step, x, layer, kernels.new_states(1, layer.shape), out)
        heads = kernels.join_experts([kernels.pack(torch.empty(128, 256)) for _ in range(4)])
        kernels.linear_by_head(Rows(step, "tokens"), x[:, :1024], heads, out)
    return gpu.launches


@cache
def picture_launches():
    """What a decoder that takes pictures adds, at the head size of Gemma's."""
    with fake_gpu((8, 6)) as gpu:
        kernels = CudaKernels(gpu, torch.bfloat16, attention_backend="triton_attn")
        step, x = kernels.new_step(replace(LIMITS, pictures=True)), kernels.buffer(8192, 1024)
        step.load(step_inputs(STEPS[0]))
        axes = torch.empty(128, dtype=torch.int32, device=CUDA)
        rotary = Rotary(*(torch.empty(8192, 128, device=CUDA) for _ in "cs"), axes=axes)
        attention = Attention(2, 1, 256, 0.1, 1024, rotary=rotary, sees_ahead=True)
        kernels.attend(step, x, attention, kernels.new_kv_cache(9, 16, 1, 256, x.dtype), x)
        kernels.place_pictures(step, kernels.buffer(9, 1024), x, add=True)
        kernels.clamp(Rows(step, "tokens"), x, -1.0, 1.0, x)
    return gpu.launches


@pytest.mark.slow
def test_the_kernels_for_pictures_compile_for_the_smallest_card():
    for binary in compile_launches(picture_launches(), 86):
        assert binary.metadata.shared <= SHARED_MEMORY_KB[86] * 1024, binary.name


def test_the_traces_reach_every_kernel():
    launched = {
        launch.kernel.__name__
        for name, options, capability in SHARED_TRACES
        for launch in trace(name, capability, **options).start_up
    }
    launched |= {launch.kernel.__name__ for launch in mixtral_launches() + mixer_launches()}
    launched |= {launch.kernel.__name__ for launch in picture_launches() + span_launches()}
    sources = "".join(
        path.read_text() for path in Path(triton_kernels.__file__).parent.glob("*.py")
    )
    assert launched == set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.M))
