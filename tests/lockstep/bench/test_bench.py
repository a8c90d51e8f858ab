import json

import pytest

from lockstep.bench.offline import limit_on
from lockstep.bench.roofline import ModelCost, limit_tokens_per_s
from lockstep.bench.serving import Load, Trace, summarise
from lockstep.bench.workloads import WORKLOADS, Workload, time_workload
from lockstep.cli.main import main
from lockstep.protos.config import ModelConfig
from lockstep.workers.loading.resolve import resolve_model
from tests.support.models.checkpoints import chat_model, tiny_checkpoint
from tests.support.models.published import PUBLISHED
from tests.support.surface.reports import check_format


def test_the_limits_of_a_known_model():
    """SmolLM2-135M reads 269 MB a step; a token costs 269 MFLOP, or 212 in a prompt."""
    cost = ModelCost.of(resolve_model(ModelConfig(chat_model())), "avx2", pack_weights=False)
    limits = {name: limit_tokens_per_s(w, cost, 35.8e9, 200e9) for name, w in WORKLOADS.items()}
    position = 30 * 4 * 576  # what each token spends on each position that it sees
    expected = {
        "one-stream": 35.8e9 / 269e6,
        "prompt": 200e9 / (212e6 + 256 * position),
        "batch": 200e9 / (269e6 + 192 * position + 212e6 + 64 * position),
        "shared-prefix": 200e9 / (269e6 + 4116 * position),
    }
    assert limits == pytest.approx(expected, rel=0.01)


AWQ = {"hf_overrides": {"quantization_config": {"quant_method": "awq", "group_size": 64}}}


@pytest.mark.parametrize(
    ("options", "isa", "layer_bits", "head_bits", "speedup"),
    [
        ({}, "avx2", 12, 12, 1),
        ({"dtype": "float32"}, "avx2", 32, 32, 1),
        ({"quantization": "int8"}, "portable", 8.5, 8.5, 2),
        ({"quantization": "int8"}, "avx512", 8.5, 8.5, 4),
        ({"quantization": "int4"}, "avx2", 5, 8.5, 4),
        (AWQ, "neon", 4.5, 12, 2),
    ],
)
def test_the_limits_of_each_format(options, isa, layer_bits, head_bits, speedup):
    """SmolLM2-135M has 106 million weights in its layers, and 28 million in its head."""
    model = resolve_model(ModelConfig(chat_model(), **options))
    machine = {"read_bytes_per_s": 1e9, "fma_flops_per_s": 200e9, "isa": isa}
    step_bytes = (106.2e6 * layer_bits + 28.3e6 * head_bits) / 8
    got = [limit_on(machine, model, Workload("w", 1, *size)) for size in ((1, 99), (9999, 1))]
    token_flops = 212.4e6 / speedup + 5000 * 30 * 4 * 576
    assert got == pytest.approx([1e9 / step_bytes, 200e9 / token_flops], rel=0.01)


@pytest.mark.parametrize(
    "unlike",
    [
        {"hf_overrides": {"model_type": "mixtral", "num_experts_per_tok": 2}},
    ],
)
def test_only_a_dense_model_has_a_limit(unlike):
    def limit(**options):
        model = resolve_model(ModelConfig(str(tiny_checkpoint()), **options))
        machine = {"read_bytes_per_s": 1e9, "fma_flops_per_s": 1e9, "isa": "avx2"}
        return limit_on(machine, model, WORKLOADS["batch"])

    assert limit() > 0
    assert limit(**unlike) is None


def test_the_limits_of_a_hybrid_count_each_kind_of_layer(tmp_path):
    """Qwen3.5-0.8B has 752 million weights, and 18 layers with 16 states of 128 by 128."""
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["Qwen/Qwen3.5-0.8B"].config))
    model = resolve_model(ModelConfig(str(tmp_path), load_format="dummy"))
    cost, states = ModelCost.of(model, "avx2", pack_weights=False), 18 * 16 * 128 * 128
    assert cost.layers.weights + cost.head.weights == pytest.approx(752.4e6, rel=1e-3)
    assert cost.attention_flops_per_position == 6 * 4 * 8 * 256
    stream, prompt = (WORKLOADS[name] for name in ("one-stream", "prompt"))
    assert limit_tokens_per_s(stream, cost, 1e9, 1e15) == pytest.approx(
        1e9 / (2 * 752e6 + 4 * states), rel=2e-3
    )
    assert limit_tokens_per_s(prompt, cost, 1e15, 1e9) == pytest.approx(
        1e9 / (2 * 498e6 + 7 * states + 256 * cost.attention_flops_per_position), rel=2e-3
    )


def test_prompts_share_only_their_prefix():
    seen = []

    def generate(prompts, count):
        seen.extend(map(tuple, prompts))
        return len(prompts) * count

    for seed in range(3):
        time_workload(generate, Workload("w", 4, 8, 2, prefix_tokens=5), 1000, seed)
    assert len({prompt[:5] for prompt in seen}) == 1
    assert len(set(seen)) == len(seen)


def test_an_engine_that_stops_early_is_not_timed():
    with pytest.raises(RuntimeError, match="asked for 8 tokens and got 7"):
        time_workload(lambda *_: 7, Workload("w", 4, 8, 2), 1000, 0)


def test_goodput_counts_requests_that_meet_both_objectives():
    traces = [
        Trace([0.5, 0.6, 0.7], tokens=3),
        Trace([1.5, 1.6, 1.7], tokens=3),
        Trace([0.5, 1.5], tokens=3),
        Trace([0.1], error="lost"),
    ]
    result = summarise(traces, 2.0, Load(4, 1, 1, 3, 0, 0, 9, 0, slo_ttft_s=1, slo_tpot_s=0.2))
    assert (result["requests_per_s"], result["goodput_requests_per_s"]) == (1.5, 0.5)
    assert (result["output_tokens_per_s"], result["errors"]) == (4.5, {"lost": 1})
    assert result["latency_s"]["time_to_first_token"]["p50"] == 0.5


def test_an_offline_run_beside_transformers(tmp_path, capsys):
    shape = ["--num-prompts", "2", "--input-len", "8", "--output-len", "4", "--repeats", "2"]
    files = ["--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]
    model = ["--model", str(tiny_checkpoint()), "--device", "cpu"]
    assert main(["bench", *model, "--baseline", "transformers", *shape, *files]) == 0
    check_format(tmp_path / "r.json", "offline")
    (row,) = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert [len(engine["runs"]) for engine in row["engines"].values()] == [2, 2]
    assert row["limit_tokens_per_s"] > 0
    assert "| transformers, " in capsys.readouterr().out
    assert "<svg" in (tmp_path / "r.svg").read_text()
