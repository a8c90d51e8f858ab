"""What start-up finds: a host that cannot build kernels, and planted faults."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from lockstep.kernels.cuda import operations
from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.checks.selfcheck import Candidate, Operation
from lockstep.kernels.cuda.device import first_launch
from lockstep.kernels.cuda.device.errors import GpuUnusableError
from lockstep.kernels.cuda.device.gpu import Gpu, Memory
from lockstep.kernels.cuda.layout import step as step_layout
from lockstep.kernels.cuda.layout.tiles import TILE_FIELDS, WIDE_TILE_TOKENS
from lockstep.kernels.cuda.triton import attention, sampling
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.workers.loading.resolve import resolve_model
from tests.support.cuda import interpreted_gpu, parity, stages
from tests.support.cuda.interpreted_gpu import CapturedExchange, InterpretedGpu, SharedGpu
from tests.support.cuda.speed import Speeds
from tests.support.engine.exchange import run_ranks
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.shapes import TOY

# A planted fault that merely raised an error would be replaced too, and prove nothing.
WRONG_VALUES = "replaces it: AssertionError: Tensor-likes are not"


def toy_model(**options):
    return resolve_model(ModelConfig(str(tiny_checkpoint(**TOY)), **options))


@pytest.mark.parametrize(
    ("compiler", "has_headers", "remedy"),
    [
        ("no-such-cc", True, "no-such-cc was not found"),
        ("sh", False, "-dev`"),
        ("sh", True, "libcuda"),
    ],
)
def test_a_host_that_cannot_build_kernels_is_refused_with_the_remedy(
    monkeypatch, tmp_path, compiler, has_headers, remedy
):
    first_launch.check_first_launch(torch.device("cpu"))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(first_launch.sysconfig, "get_path", lambda name: str(tmp_path))
    if has_headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(first_launch._add_one, "run", mock.Mock(side_effect=OSError("no build")))
    with pytest.raises(GpuUnusableError, match=f"OSError: no build.*{remedy}"):
        first_launch.check_first_launch(torch.device("cpu"))


@pytest.mark.parametrize("version", ["2.9.0", "3.2.0", "3.4.0+git1a2b3c"])
def test_a_triton_that_cannot_compile_attention_is_named(monkeypatch, caplog, version):
    for new_enough in ("3.5.0", "3.10.1", "4.0.0rc1"):
        monkeypatch.setattr(first_launch.triton, "__version__", new_enough)
        first_launch.check_first_launch(torch.device("cpu"))
    assert not caplog.text
    monkeypatch.setattr(first_launch.triton, "__version__", version)
    first_launch.check_first_launch(torch.device("cpu"))
    assert f"this is {version}. Install torch 2.9 or newer" in caplog.text
    caplog.clear()


def test_the_description_names_any_operation_that_falls_back():
    def all_operations():
        ops = operations.Operations(torch.float32, "triton_attn", deterministic=False)
        return ops, {name: op for name, op in vars(ops).items() if isinstance(op, Operation)}

    for name in all_operations()[1]:
        ops, by_name = all_operations()
        usual, failed = ops.describe(), by_name[name]
        failed._chosen["a shape"] = last = failed._candidates[-1]
        assert f"{last.name} {failed.name}" in ops.describe() != usual


def test_memory_is_measured_when_a_failed_capture_makes_torch_assert():
    calls = {"mem_get_info": lambda device: (5, 9), "memory_reserved": lambda device: 2}
    gpu, asserts = InterpretedGpu(), mock.Mock(side_effect=RuntimeError("captures_underway"))
    gpu._free_at_start = 8
    with mock.patch.multiple(torch.cuda, empty_cache=asserts, **calls):
        assert Gpu.memory(gpu) == Memory(9, 5, 3)


def short_full_tiles(step):
    tiles = step.wide_tiles.view(-1, TILE_FIELDS)
    tiles[tiles[:, 0] == WIDE_TILE_TOKENS, 0] -= 1


def short_shared_prefix(step):
    tiles = step.wide_tiles.view(-1, TILE_FIELDS)
    tiles[tiles[:, 5] >= 0, 4] -= 16


def unmerged_row(step):
    step.counts[2] -= 1


def prefix_read_through_the_longest_row(step):
    tiles = step.wide_tiles.view(-1, TILE_FIELDS)
    tiles[tiles[:, 5] >= 0, 2] = 0


@pytest.mark.parametrize(
    ("fault", "window"),
    [
        (short_full_tiles, None),
        (short_shared_prefix, None),
        (unmerged_row, None),
        (prefix_read_through_the_longest_row, 4096),
    ],
)
def test_attention_with_a_fault_that_only_large_steps_reach_falls_back(
    monkeypatch, caplog, fault, window
):
    def faulty(step, *args):
        fault(step)
        attention.attend(step, *args)

    monkeypatch.setattr(operations, "_TRITON_ATTENTION", Candidate("Triton", faulty))
    kernels = CudaKernels(InterpretedGpu(), torch.bfloat16, attention_backend="triton_attn")
    side = parity.Side(kernels, kernels.dtype, parity.StepLimits(1, 1, 1, 1, 16))
    side.step.rehearse([1])
    layer, cache = (
        side.attention(1, 1, 16, window=window),
        kernels.new_kv_cache(1, 16, 1, 16, side.dtype),
    )
    kernels.attend(side.step, side.buffer(1, 48), layer, cache, side.buffer(1, 16))
    assert "PyTorch attention" in kernels.description and WRONG_VALUES in caplog.text


def test_a_sampler_whose_large_top_k_is_a_little_off_falls_back(monkeypatch, caplog):
    def faulty(gpu, raw, inputs, sample=sampling.sample):
        top_k = inputs.top_k.copy()
        top_k[top_k > 100] += 8
        return sample(gpu, raw, replace(inputs, top_k=top_k))

    monkeypatch.setattr(sampling, "sample", faulty)
    kernels = CudaKernels(InterpretedGpu(), torch.bfloat16)
    kernels.sample(torch.zeros(1, 5000), parity.greedy(1))
    assert "PyTorch sampling" in kernels.description and WRONG_VALUES in caplog.text


class LossyGpu(SharedGpu):
    """Its second graph loses each launch of one kernel."""

    def __init__(self, kernel):
        super().__init__()
        self._kernel, self._captured = kernel, 0

    def capture(self, forward, pool):
        self._captured += 1

        def lossy():
            forward()
            calls = interpreted_gpu._capturing.calls
            if self._captured == 2:
                calls[:] = [call for call in calls if kernel_name(call) != self._kernel]

        return super().capture(lossy, pool)


def kernel_name(call):
    args = getattr(call, "args", ())
    return getattr(getattr(args[0], "fn", None), "__name__", None) if args else None


def logits_of(kernels, exchange=None):
    batcher = parity.Batcher(
        toy_model(), kernels, seqs=2, length=16, max_tokens=3, exchange=exchange
    )
    return batcher.generate([[9, 200], [7]], 2)[1], batcher


@pytest.mark.parametrize("kernel", ["_attend", "_write_kv", "_activate"])
def test_a_graph_that_loses_a_launch_falls_back(trusted_kernels, caplog, kernel):
    logits, batcher = logits_of(CudaKernels(LossyGpu(kernel), torch.float32))
    assert "A CUDA graph failed its self-check at 2 tokens" in caplog.text
    assert batcher.kernels.description.endswith("no CUDA graphs")
    torch.testing.assert_close(logits, logits_of(ReferenceKernels())[0], atol=1e-4, rtol=0)


def test_a_graph_that_bakes_in_its_batch_falls_back(trusted_kernels, caplog):
    kernels = CudaKernels(InterpretedGpu(), torch.float32)
    step, out = kernels.new_step(parity.StepLimits(2, 2, 2, 1, 16)), kernels.buffer(2, 4)
    replay = kernels.record(step, lambda: out.fill_(len(step.batch.inputs.token_ids)))
    assert "failed its self-check" in caplog.text and not replay.graphs


class GraphlessGpu(SharedGpu):
    def capture(self, forward, pool):
        raise RuntimeError("no graphs here")


def kernels_on(gpu):
    return CudaKernels(gpu, torch.float32)


def kernels_with_a_failed_norm():
    kernels = kernels_on(SharedGpu())
    kernels._ops.norm._fault = lambda *_: "planted"
    return kernels


@pytest.mark.parametrize(
    "faulty",
    [
        lambda: kernels_on(LossyGpu("_attend")),
        lambda: kernels_on(GraphlessGpu()),
        kernels_with_a_failed_norm,
    ],
    ids=["replay", "capture", "kernel"],
)
def test_no_rank_keeps_its_graphs_when_one_falls_back(trusted_kernels, faulty):
    """NCCL forbids a collective that one rank replays and another launches."""

    def work(link):
        kernels = faulty() if link.rank else kernels_on(SharedGpu())
        logits, batcher = logits_of(kernels, CapturedExchange(link))
        return logits, len(batcher.run.graphs)

    expected = [(logits_of(ReferenceKernels())[0], 0)] * 2
    torch.testing.assert_close(run_ranks(2, work), expected, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("trusted_graphs")
def test_no_rank_replays_a_long_prompt_when_one_has_another_kernel_for_it(
    trusted_kernels, monkeypatch
):
    monkeypatch.setattr(step_layout, "MAX_DECODE_TOKENS", 1)
    monkeypatch.setattr(step_layout, "_LONG_PROMPT_PAIRS", 4)

    def work(link):
        kernels = kernels_on(SharedGpu())
        if link.rank:
            other = Candidate("FlashAttention", attention.attend)
            kernels._ops.prefill = Operation("prefill", [other], None, 0, may_fall_back=True)
        logits_of(kernels, CapturedExchange(link))
        return kernels.gpu.replays

    assert run_ranks(2, work) == [1, 1]  # the decode step's


def test_the_reference_is_exact_where_the_environment_has_turned_on_tf32():
    torch.set_float32_matmul_precision("high")
    kernels_on(InterpretedGpu())
    assert not torch.backends.cuda.matmul.allow_tf32


class CountingGpu(SharedGpu):
    """It notes the launches of each graph that it replays."""

    def capture(self, forward, pool):
        launches = []

        def counted():
            forward()
            launches.extend(interpreted_gpu._capturing.calls)

        replay = super().capture(counted, pool)

        def noted():
            self.launches = len(launches)
            replay()

        return noted


@pytest.mark.usefixtures("trusted_graphs")
def test_lora_that_is_on_and_unused_costs_no_launch(trusted_kernels):
    def launches(model, *slots):
        kernels = CudaKernels(CountingGpu(), torch.float32)
        batcher = parity.Batcher(model, kernels, seqs=1, length=16, max_tokens=1)
        for slot in slots:
            inputs = parity.step_inputs([(1, 1, [0])])
            batcher.step.load(replace(inputs, adapter_slots=inputs.seq_lens * slot))
            batcher.run()
            yield kernels.gpu.launches

    [off], (unused, used) = (
        launches(toy_model(), -1),
        launches(toy_model(lora=LoraConfig(1, 4)), -1, 0),
    )
    assert off == unused < used


def test_a_failed_check_hides_no_later_one_of_its_stage(monkeypatch):
    checks, ran = stages.Checks(toy=True), []

    def failing(kernels, *args):
        ran.append(args)
        raise AssertionError

    for module in (stages.parity, stages.extensions):
        for name in [name for name in vars(module) if name.startswith("check_")]:
            monkeypatch.setattr(module, name, failing)
    checks.kernels()
    assert checks.faults == len(ran) > 5


@pytest.mark.parametrize(
    ("change", "met"),
    [
        ({}, [True, True, True]),
        ({"copy_bytes_per_s": 1700e9}, [False, True, True]),
        ({"one_stream_in_4_bits": 219}, [True, False, True]),
        ({"deterministic_batch": 4200}, [True, True, False]),
    ],
)
def test_each_speed_target_can_be_missed(change, met):
    speeds = replace(Speeds(100, 221, 5000, 4300, 15 * 10**9, 1650e9), **change)
    assert [verdict for verdict, _ in speeds.verdicts()] == met
