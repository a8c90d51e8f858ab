"""What the back end launches and exchanges in the steps of a full-size model, on fake tensors."""

import json
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.checks.trials import busy_sampling
from lockstep.kernels.inputs import StepLimits
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.workers.group.collectives import TorchExchange
from lockstep.workers.loading.checkpoint import DummyCheckpoint
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models import decoder as decoders
from tests.support.cuda.fake_gpu import EchoingRanks, fake_gpu
from tests.support.cuda.parity import greedy, step_inputs
from tests.support.models.minifloats import LAYOUTS
from tests.support.models.shapes import SHAPES

LIMITS = StepLimits(
    max_tokens=2048, max_seqs=64, max_logit_rows=64, max_pages_per_seq=128, page_size=16
)


def _decodes(count):
    return [(1, 1000, range(64 * seq, 64 * seq + 64)) for seq in range(count)]


# Each step's sequences, as (new tokens, length, pages). Between them they reach every tile.
STEPS = {
    "1 decode": _decodes(1),
    "24 decodes": _decodes(24),
    "64 decodes": _decodes(64),
    "63 decodes and a prompt": [*_decodes(63), (193, 193, range(5000, 5013))],
    "a long prompt": [(2048, 2048, range(128))],
}


@dataclass(frozen=True)
class Case:
    """A model, and how it is served."""

    shape: str
    ranks: int = 1
    awq: bool = False  # a 4-bit checkpoint with groups of 128
    quantization: str | None = None  # at load
    minifloats: str | None = None  # one of the `LAYOUTS` of a checkpoint in FP8 or FP4
    deterministic: bool = False
    lora: bool = False


@dataclass
class Work:
    """Counts of what the host asks of a card."""

    launches: int = 0  # of kernels and copies, outside any graph
    graphs: int = 0
    exchanges: int = 0
    sent_bytes: int = 0  # by one rank of a ring

    def plus(self, other, times=1):
        return Work(*(a + times * b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass
class StepTrace:
    tokens: int  # with padding
    has_prompt: bool
    served: Work  # the forward pass as the engine runs it
    inside: Work  # what that pass is made of, for all the model's layers
    layer: Work
    kernels: list  # its Triton launches, and those that sample its logits


@dataclass
class Trace:
    hidden_size: int
    start_up: list  # Triton launches
    steps: dict = field(default_factory=dict)


class _Counter(TorchDispatchMode):
    """Counts torch's operations on the card, as the fake card counts Triton's."""

    def __init__(self, gpu, work):
        super().__init__()
        self._gpu, self._work = gpu, work

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        idle = operation.is_view or "empty" in str(operation) or "_unsafe_view" in str(operation)
        self._work.launches += not idle and getattr(result, "is_cuda", False)
        return result

    def now(self):
        replays = self._gpu.calls["CUDAGraph"].return_value.replay.call_count
        return self._work.plus(Work(len(self._gpu.launches), replays))


class _CountedExchange(TorchExchange):
    """The first rank of a ring."""

    def __init__(self, size, work):
        super().__init__(0, size, EchoingRanks())
        self._work = work

    def gather_packed(self, parts, mine):
        self._count((self.size - 1) * mine.nbytes)

    def reduce_packed(self, packed):
        self._count(all_reduce_bytes(packed.nbytes, self.size))

    def _count(self, sent_bytes):
        self._work.launches += 1
        self._work.exchanges += 1
        self._work.sent_bytes += sent_bytes


def all_reduce_bytes(nbytes, ranks):
    """What each rank of a ring sends to reduce so many bytes."""
    return 2 * (ranks - 1) * nbytes // ranks


class _AwqCheckpoint(DummyCheckpoint):
    """Every matrix of a layer but its router is stored as integers."""

    def stores(self, name):
        return name.endswith("qweight") and "layers." in name and not name.endswith(".gate.qweight")

    def read(self, name, shape, part, dtype):
        if not name.endswith(("qweight", "qzeros", "scales")):
            return super().read(name, shape, part, dtype)
        values = np.ones(shape, np.float32) if dtype.is_floating_point else np.zeros(shape, "i4")
        return SimpleNamespace(numpy=lambda: values[part])


def _three_layers(case):
    settings = SHAPES[case.shape] | {"num_hidden_layers": 3}
    if case.minifloats:
        settings["quantization_config"] = LAYOUTS[case.minifloats].config
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = ModelConfig(folder, load_format="dummy", max_model_len=2048)
        lora = LoraConfig() if case.lora else None
        model = resolve_model(replace(config, quantization=case.quantization, lora=lora))
    if not case.awq:
        return model
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    return replace(model, hf_config={**model.hf_config, "quantization_config": awq})


def trace(case, capability, limits=LIMITS, **options):
    """Start three layers of the model on a card such as 80, and run the steps within `limits`."""
    model, shape, work = _three_layers(case), SHAPES[case.shape], Work()
    checkpoint = _AwqCheckpoint() if case.awq else DummyCheckpoint()
    with (
        fake_gpu(divmod(capability, 10)) as gpu,
        mock.patch.object(decoders, "open_checkpoint", return_value=checkpoint),
        mock.patch("lockstep.kernels.cuda.tuning.choice.load_tiles", return_value={}),
    ):
        options |= {"attention_backend": "triton_attn", "deterministic": case.deterministic}
        kernels = CudaKernels(gpu, torch.bfloat16, **options)
        step = kernels.new_step(limits)
        decoder = decoders.load_decoder(model, kernels, step, _CountedExchange(case.ranks, work))
        caches = decoder.new_caches(8192, torch.bfloat16, state_slots=limits.max_seqs)
        run = kernels.record(step, lambda: decoder.forward(caches))
        kernels.sample(decoder.logits, busy_sampling(limits.max_logit_rows, model.vocab_size))
        result = Trace(shape["hidden_size"], list(gpu.launches))
        for name, sequences, inputs in _steps(case, limits):
            step.load(inputs)
            first, marks = len(gpu.launches), {}
            with _Counter(gpu, work) as counter:
                before = counter.now()
                run()
                served = counter.now()
                decoder.forward(caches, lambda part, _, m=marks: m.update({part: counter.now()}))
                all_three = counter.now().plus(served, -1)
            for settings in greedy(len(sequences)), busy_sampling(len(sequences), model.vocab_size):
                kernels.sample(decoder.logits, settings)
            # The first layer sorts rows for all, and the last works on the logit rows alone.
            ends = {part.split()[-1]: mark for part, mark in marks.items()}
            layer = ends["1"].plus(ends["0"], -1)
            result.steps[name] = StepTrace(
                tokens=step.batch.tokens,
                has_prompt=any(new > 1 for new, _, _ in sequences),
                served=served.plus(before, -1),
                inside=all_three.plus(layer, shape["num_hidden_layers"] - 3),
                layer=layer,
                kernels=gpu.launches[first:],
            )
    return result


def _steps(case, limits):
    for name, sequences in STEPS.items():
        inputs = step_inputs([(new, length, list(pages)) for new, length, pages in sequences])
        if len(inputs.token_ids) > limits.max_tokens or len(sequences) > limits.max_seqs:
            continue
        if case.lora:
            slots = np.arange(len(sequences), dtype=np.int32) % LoraConfig().max_loras
            yield f"{name}, adapted", sequences, replace(inputs, adapter_slots=slots)
            inputs = replace(inputs, adapter_slots=np.full_like(slots, -1))
        yield name, sequences, inputs
