"""The stages of scripts/gpu-check. They need no Ray, pydantic, msgspec or native module."""

import gc
import logging
import os
import sys
import traceback
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton
from tokenizers import Tokenizer

from lockstep.kernels.cuda import tuner
from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.device.gpu import GIB, Gpu
from lockstep.kernels.cuda.device.probe import default_step_tokens
from lockstep.kernels.cuda.tuning import stored
from lockstep.protos.config import (
    CacheConfig,
    DeviceConfig,
    GroupConfig,
    ModelConfig,
    SchedulerConfig,
)
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.loading.resolve import resolve_bundle, resolve_model
from lockstep.workers.rank.start import start_engine
from tests.support.cuda import extensions, minifloats, parity, speed
from tests.support.cuda.rank_processes import run_group
from tests.support.engine.runs import run
from tests.support.models import recurrence
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.decoding import load_oracle, oracle_logits
from tests.support.models.shapes import TOY

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_HEADS = {"heads": 32, "kv_heads": 8, "head_dim": 128, "pairs": 64}
# The groups, heads, sizes and taps of Qwen3.5-9B and of Nemotron Nano 2.
RECURRENT_LAYERS = {"delta": (16, 32, 128, 128, 4), "mamba2": (8, 128, 128, 80, 4)}


class Checks:
    """The stages. With `toy` they run the same code at sizes that the interpreter can bear."""

    def __init__(self, toy: bool) -> None:
        self.toy = toy
        self.dtype = torch.bfloat16
        self.faults = 0
        if toy:
            from tests.support.cuda.interpreted_gpu import InterpretedGpu, as_the_card

            self.gpu = InterpretedGpu(total_bytes=GIB // 2)  # its pool is real memory
            self.on_card = partial(as_the_card, self.gpu)
        else:
            self.gpu, self.on_card = Gpu(torch.device("cuda")), nullcontext

    @contextmanager
    def part(self, name: str):
        """A scope whose failure is reported and counted, after which the stage goes on."""
        try:
            yield
        except Exception:
            traceback.print_exc(file=sys.stdout)
            print(f"{name} failed")
            self.faults += 1

    def check(self, check, kernels, *args) -> None:
        with self.part(f"{check.__name__} in {kernels.dtype}"):
            check(kernels, *args)

    def back_end(self, dtype=None, **options) -> CudaKernels:
        return CudaKernels(self.gpu, dtype or self.dtype, **options)

    def checkpoint(self, family="llama") -> Path:
        return tiny_checkpoint(family, **(TOY if self.toy else {}))

    def engine(self, bundle, seqs, cache, **options):
        scheduler = SchedulerConfig(seqs, 8 if self.toy else default_step_tokens())
        with self.on_card():
            config = GroupConfig(1, DeviceConfig("cuda", **options), cache, scheduler)
            return closing(start_engine(bundle, config))

    def tune(self) -> None:
        """Time the matmuls' tiles, and save the fastest for the server."""
        work = tuner.TOY_MLP if self.toy else tuner.TimedMlp()
        ladders = tuner.tune(self.gpu, self.dtype, work, print)
        with TemporaryDirectory() as folder:
            if self.toy:  # The interpreter's timings are not worth keeping.
                os.environ["XDG_CACHE_HOME"] = folder
            print(f"Saved {stored.save_tiles(self.gpu, ladders)}")
            assert stored.load_tiles(self.gpu) == ladders

    def kernels(self) -> None:
        """Every kernel against the reference."""
        cases = [parity.ATTENTION_CASES["grouped"]]
        if not self.toy:
            cases = [*parity.ATTENTION_CASES.values(), (LLAMA_HEADS, 16)]
        for dtype in [self.dtype] if self.toy else [torch.bfloat16, torch.float16, torch.float32]:
            kernels = self.back_end(dtype, attention_backend="triton_attn")
            self.check(parity.check_rowwise, kernels, 40 if self.toy else 4096)
            self.check(parity.check_linear, kernels)
            for case in cases if dtype == self.dtype else cases[:1]:
                self.check(parity.check_attention, kernels, *case)
            self.check(parity.check_page_tables, kernels)
        self.check(parity.check_sampling, kernels, *((8, 40) if self.toy else (24, 128_256)))
        kernels = self.back_end()
        for rule, shape in RECURRENT_LAYERS.items():
            shape = (1, 1, 8, 4, 2) if self.toy else shape
            self.check(recurrence.check_against_the_reference, kernels, rule, shape, 2e-2)
            with self.part(f"the bits of the {rule} rule in any batch"):
                layer = recurrence.random_layer(rule, shape, kernels.device)
                sizes = (8, 4) if self.toy else (40, 40)
                recurrence.check_any_cut_gives_the_same_bits(
                    recurrence.Recurring(kernels, layer), *sizes
                )
        self.check(extensions.check_integers, kernels)
        self.check(extensions.check_quantization, kernels)
        if self.toy:
            self.check(minifloats.check_products, kernels, (1,), [(4, 16, 48)])
        for dtype in [] if self.toy else [torch.bfloat16, torch.float16]:
            counts, shapes = (1, 17, 64, 300, 2200), minifloats.LARGE_SHAPES
            self.check(minifloats.check_products, self.back_end(dtype), counts, shapes, 300)
        self.check(extensions.check_adapters, kernels)
        for integers in [True] if self.toy else [True, False]:
            self.check(extensions.check_experts, kernels, integers)
        self.check(extensions.check_sigmoid_experts, kernels)
        self.check(extensions.check_linear_by_head, kernels)
        for bits in [] if self.toy else [4, 8]:
            self.check(extensions.check_bands, kernels, bits)
            self.check(extensions.check_bands, self.back_end(torch.float16), bits)
            self.check(extensions.check_experts, kernels, bits == 4, 2500)
        if not self.toy:  # with FlashAttention, where it is installed
            self.check(parity.check_attention, kernels, LLAMA_HEADS, 16)
            self.check(parity.check_page_tables, kernels)
        print(kernels.description)

    def models(self) -> None:
        """Small models' logits against transformers."""
        for family in ["llama"] if self.toy else ["llama", "gpt2", "gemma2"]:
            with self.part(family):
                folder, prompt = self.checkpoint(family), list(range(3, 23))
                kernels = self.back_end(torch.float32, enforce_eager=True)
                model = resolve_model(ModelConfig(str(folder)))
                batcher = parity.Batcher(model, kernels, seqs=1, length=32, max_tokens=32)
                tokens, logits = batcher.generate([prompt], 2 if self.toy else 8)
                whole = prompt + [step[0] for step in tokens[:-1]]
                expected = oracle_logits(load_oracle(folder), whole)[len(prompt) - 1 :]
                torch.testing.assert_close(logits[:, 0], expected, rtol=1e-3, atol=1e-3)
                error = (logits[:, 0] - expected).abs().max()
                print(f"{family}: logits differ by {error:.1e} at most")

    def graphs(self) -> None:
        """Padded graphs against eager steps, with and without offloaded weights."""
        model = resolve_model(ModelConfig(str(self.checkpoint())))
        for offload_gb in [1e-5] if self.toy else [0.0, 1e-3]:
            new_kernels = partial(self.back_end, torch.float32, cpu_offload_gb=offload_gb)
            with self.part(f"graphs with --cpu-offload-gb {offload_gb}"):
                graphed = parity.check_graphs(model, new_kernels, 2 if self.toy else 8)
                print(graphed.kernels.description)

    def determinism(self) -> None:
        """The same bits alone and in a batch, under --deterministic."""
        kernels = self.back_end(deterministic=True)
        self.check(parity.check_linear, kernels)
        for bits in [] if self.toy else [0, 4, 8]:
            self.check(extensions.check_fixed_products, kernels, bits)
        small = parity.ATTENTION_CASES["grouped"][0]
        self.check(parity.check_fixed_order, kernels, small if self.toy else LLAMA_HEADS)
        dtype = str(self.dtype).removeprefix("torch.")
        prefix, seqs, tokens = (17, 2, 2) if self.toy else (1100, 12, 24)
        config = ModelConfig(str(self.checkpoint()), dtype=dtype, max_model_len=prefix + 40)
        sampling = TokenSampling(tokens, temperature=0.8, top_p=0.9, ignore_eos=True, logprobs=1)
        shared = tuple(3 + i % 290 for i in range(prefix))
        requests = [
            Submission(i, TokenPrompt(shared + (7 + i,) * (1 + i)), replace(sampling, seed=i))
            for i in range(seqs)
        ]
        cache = CacheConfig(num_gpu_blocks_override=8 if self.toy else 1024)
        with self.engine(resolve_bundle(config), seqs, cache, deterministic=True) as engine:
            together = run(engine, requests)
            salted = [
                replace(r, prompt=replace(r.prompt, cache_salt=str(r.sequence_id)))
                for r in requests
            ]
            alone = [run(engine, [s])[0] for s in salted]
        assert all(outcome.finish == "length" for outcome in together)
        assert together == alone, "tokens or logprobs changed with the batch"

    def groups(self) -> None:
        """Pipeline stages, and with two cards ranks over NCCL, against transformers."""
        # (-tp, -pp, --deterministic). Stages may share a card, but the ranks of one may not.
        layouts = [(1, 1, True), (1, 2, True)]
        if self.toy:
            layouts = [(2, 2, True)]
        elif torch.cuda.device_count() > 1:
            layouts += [(2, 1, False), (2, 2, True)]
        else:
            print("There is one card, so -tp and NCCL are not checked.")
        folder = tiny_checkpoint(**(TOY if self.toy else {}) | {"num_hidden_layers": 2})
        bundle, oracle = resolve_bundle(ModelConfig(str(folder))), load_oracle(folder)
        seqs, tokens, budget = (1, 2, 2) if self.toy else (6, 16, 32)
        sampling = TokenSampling(tokens, ignore_eos=True, logprobs=0)
        requests = [
            Submission(i, TokenPrompt(tuple(range(3, 6 + 20 * i))), sampling) for i in range(seqs)
        ]
        parts = (CacheConfig(num_gpu_blocks_override=128), SchedulerConfig(seqs, budget))
        alike = []
        for ranks, stages, deterministic in layouts:
            device = DeviceConfig("cuda", deterministic=deterministic)
            config = GroupConfig(ranks, device, *parts, pipeline_parallel_size=stages)
            outcomes = run_group(bundle, config, requests, interpret=self.toy)
            for request, outcome in zip(requests, outcomes, strict=True):
                logits = oracle_logits(oracle, [*request.prompt.ids, *outcome.token_ids[:-1]])
                best = logits[-tokens:].log_softmax(-1).amax(-1)
                ours = torch.tensor([entry.logprob for entry in outcome.logprobs])
                torch.testing.assert_close(ours, best, rtol=1e-3, atol=1e-3)
            if deterministic:
                alike.append(outcomes)
                assert outcomes == alike[0], "tokens or logprobs changed with the group's size"
            print(f"-tp {ranks} -pp {stages}{' --deterministic' * deterministic} agrees")

    def throughput(self) -> None:
        """A random model of Llama-3-8B's shape through the engine, against the speed targets."""
        for met, figure in speed.measure(self).verdicts():
            print(f"{'not judged' if self.toy else 'met' if met else 'MISSED'}: {figure}")
            self.faults += not (met or self.toy)

    def answer(self) -> None:
        """A real model's answer against the reference's tokens."""
        bundle = resolve_bundle(ModelConfig(REAL_MODEL, max_model_len=32))
        tokenizer = Tokenizer.from_str(bundle.tokenizer.tokenizer_json)
        question = "The capital of France is"
        request = Submission(
            0, TokenPrompt(tuple(tokenizer.encode(question).ids)), TokenSampling(6)
        )
        cache = CacheConfig(num_gpu_blocks_override=4)
        with self.engine(bundle, 1, cache) as engine:
            [ours] = run(engine, [request])
        print(f"{question}{tokenizer.decode(ours.token_ids)!r}, in {bundle.model.dtype}")
        reference = GroupConfig(1, DeviceConfig("cpu", kernel_backend="reference"), cache)
        with closing(start_engine(bundle, reference)) as engine:
            [expected] = run(engine, [request])
        assert ours == expected, f"the reference says {tokenizer.decode(expected.token_ids)!r}"

    def release(self) -> None:
        gc.collect()
        self.gpu.memory()


class Warnings(logging.Handler):
    """A kernel that fell back to the reference would pass every comparison, so a warning fails."""

    seen = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.seen += record.levelno >= logging.WARNING
        print(record.getMessage())


def passes(stage: str, toy: bool) -> bool:
    """Run one stage, as the only work of this process."""
    logger, warnings = logging.getLogger("lockstep"), Warnings()
    logger.addHandler(warnings)
    logger.setLevel(logging.INFO)
    checks = Checks(toy)
    work = getattr(checks, stage)
    print(f"== {stage}: {work.__doc__}")
    print(f"{checks.gpu.name}, torch {torch.__version__}, Triton {triton.__version__}")
    with checks.part(stage):
        work()
    return not (checks.faults or warnings.seen)
