"""Every kind of model on two ranks, and pipelines. The ranks are threads, each with its graphs."""

from functools import partial

import pytest
import torch

from lockstep.kernels.cuda.backend import CudaKernels
from lockstep.kernels.cuda.layout import padding
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig, SpeculativeConfig
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.architectures.families import FAMILIES
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.resolve import resolve_model
from tests.support.cuda.interpreted_gpu import CapturedExchange, SharedGpu, as_the_card
from tests.support.cuda.parity import Batcher
from tests.support.engine.exchange import run_ranks
from tests.support.engine.groups import bundle_of, started_engine, thread_seats
from tests.support.engine.runs import run
from tests.support.marks import slow
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.hybrids import NEMOTRON_EXPERTS, QWEN_EXPERTS
from tests.support.models.minifloats import minifloat_checkpoint
from tests.support.models.published import TOWERED
from tests.support.models.quantized import quantize_checkpoint
from tests.support.models.shapes import TOY

WINDOW = {"sliding_window": 2}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 0}
DELTA_NET = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_key_heads": 1}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
GEMMA4 = WINDOW | {"global_head_dim": 32, "attention_k_eq_v": True, "num_hidden_layers": 2}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2}
SIGMOID = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
SIGMOID |= {"moe_intermediate_size": 32, "first_k_dense_replace": 0}
LATENT = SIGMOID | {"num_key_value_heads": 2, "q_lora_rank": 24, "kv_lora_rank": 20}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}
SETTINGS = {
    "llama": {},
    "gpt2": {"n_inner": 64},
    "opt": {"ffn_dim": 64, "do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "mistral": WINDOW,
    "mixtral": {"num_local_experts": 3},
    "phi3": WINDOW | {"partial_rotary_factor": 0.5},
    "qwen2": QWEN_WINDOW,
    "qwen3": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS,
    "nemotron_h": NEMOTRON_EXPERTS
    | {"hybrid_override_pattern": "ME*-", "mamba_num_heads": 2, "n_groups": 2}
    | {"mamba_head_dim": 8, "ssm_state_size": 8},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOW,
    "glm": {},
    "glm4": {},
    "glm4_moe": SIGMOID,
    "glm4_moe_lite": LATENT | {"q_lora_rank": None, "mlp_layer_types": ["sparse"]},
    "deepseek_v3": LATENT,
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "use_double_wide_mlp": True}
    | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4_unified_text": GEMMA4,
    "gpt_oss": WINDOW | {"num_local_experts": 5, "swiglu_limit": 0.5},
    "granite": {"residual_multiplier": 0.3, "logits_scaling": 2.0, "mlp_bias": True},
    "ministral": WINDOW,
    "ministral3": {"rope_parameters": YARN | {"rope_theta": 5e3, "llama_4_scaling_beta": 0.3}},
    "olmo": {"clip_qkv": 0.5},
    "olmo2": {},
    "olmo3": WINDOW,
    "smollm3": {"no_rope_layer_interval": 1},
}
# Between them these have each kind of position, norm and MLP.
UNLIKE = {"opt", "qwen3_moe", "gemma2", "glm4", "gemma4_text", "deepseek_v3", "qwen3_5_text"}
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 3, "num_gpu_blocks_override": 128}


@pytest.fixture(autouse=True)
def first_choices_stand(trusted_kernels, monkeypatch):
    """The self-check would take most of the time, and here the reference checks the results."""
    monkeypatch.setattr(padding, "_DECODE_TOKENS", (1, 512))  # each graph costs two passes


def toy(family, **settings):
    return tiny_checkpoint(family, **TOY | SETTINGS[family] | settings)


def assert_two_ranks_match_the_reference(folder, quantization=None, dtype="auto", atol=1e-4):
    """On a prompt, and then on one token, each from a graph."""
    config = ModelConfig(str(folder), quantization=quantization, dtype=dtype)
    model, gpu = resolve_model(config), SharedGpu()

    def logits(kernels, exchange=None):
        batcher = Batcher(model, kernels, seqs=1, length=16, max_tokens=3, exchange=exchange)
        return [batcher.feed([ids], [n]).clone() for ids, n in (([9, 200, 7], 3), ([300], 4))]

    def work(link):
        return logits(CudaKernels(gpu, torch.float32), CapturedExchange(link))

    torch.testing.assert_close(
        run_ranks(2, work), [logits(ReferenceKernels())] * 2, atol=atol, rtol=0
    )
    assert gpu.replays == 2 * 2


@pytest.mark.parametrize(
    "family",
    [name if name in UNLIKE else slow(name) for name in sorted(FAMILIES.keys() - TOWERED)],
)
@pytest.mark.usefixtures("trusted_graphs")
def test_every_family(family):
    assert_two_ranks_match_the_reference(toy(family))


@pytest.mark.slow
def test_experts_beside_a_dense_mlp():
    experts = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
    folder = tiny_checkpoint(
        "gemma4_text",
        **TOY | GEMMA4 | experts | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0},
    )
    assert_two_ranks_match_the_reference(folder)


@pytest.mark.parametrize(
    ("family", "layout"),
    [slow("llama", "gptq8-act-order"), ("mistral", "w8a8"), ("mixtral", "awq")],
)
@pytest.mark.usefixtures("trusted_graphs")
def test_quantized_checkpoints(family, layout, tmp_path):
    assert_two_ranks_match_the_reference(quantize_checkpoint(toy(family), layout, tmp_path)[0])


@pytest.mark.parametrize(
    ("family", "layout"), [slow("llama", "fp8-block-e8m0"), ("mixtral", "modelopt-nvfp4")]
)
@pytest.mark.usefixtures("trusted_graphs")
def test_checkpoints_in_fp8_and_fp4(family, layout, tmp_path):
    assert_two_ranks_match_the_reference(minifloat_checkpoint(toy(family), tmp_path, layout)[0])


@pytest.mark.parametrize(("family", "quantization"), [("llama", "int8"), slow("mixtral", "int4")])
@pytest.mark.usefixtures("trusted_graphs")
def test_quantization_at_load(family, quantization):
    # With heads as wide as a group, no matrix is too narrow to be divided by its inputs.
    folder = toy(family, head_dim=32, tie_word_embeddings=family == "llama")
    assert_two_ranks_match_the_reference(folder, quantization)


@pytest.mark.usefixtures("trusted_graphs")
def test_padded_act_order_shares_and_logits_in_16_bits(tmp_path, monkeypatch):
    """Only the logits are gathered. They are rounded in a graph, with the rest in f32."""
    folder = toy("llama", head_dim=64, num_attention_heads=2, intermediate_size=192)
    packed, _ = quantize_checkpoint(folder, "gptq4-act-order", tmp_path)
    gathered, gather = set(), CapturedExchange.gather_packed
    monkeypatch.setattr(
        CapturedExchange,
        "gather_packed",
        lambda *args: (gathered.add(args[2].dtype), gather(*args)),
    )
    assert_two_ranks_match_the_reference(packed, dtype="float16", atol=1e-2)
    assert gathered == {torch.float16}


def captured_seats(config):
    return [(CapturedExchange(link), stage) for link, stage in thread_seats(config)]


def run_on_cuda(folder, requests, *sizes, **options):
    gpu, options = SharedGpu(), SMALL | options | {"device": "cuda", "seats": captured_seats}
    with as_the_card(gpu), started_engine(folder, *sizes, **options) as engine:
        outcomes = run(engine, requests)
    assert gpu.replays
    return outcomes, engine.load


def assert_close_to_the_reference(outcomes, folder, requests, **options):
    with started_engine(folder, kernel_backend="reference", **options) as engine:
        expected = run(engine, requests)
    for got, want in zip(outcomes, expected, strict=True):
        assert (got.token_ids, got.finish) == (want.token_ids, "length")
        logprobs = pytest.approx([entry.logprob for entry in want.logprobs], abs=1e-4)
        assert [entry.logprob for entry in got.logprobs] == logprobs


def requests_with(adapter=None):
    """Three sequences, so that stages pad their batches. The first comes in chunks."""
    sampling = TokenSampling(2, ignore_eos=True, logprobs=0)
    return [
        Submission(0, TokenPrompt((9, 200, 7, 5), adapter=adapter), sampling),
        Submission(1, TokenPrompt((250,)), sampling),
        Submission(2, TokenPrompt((250,), adapter=adapter), sampling),
    ]


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_stages_with_an_adapter(ranks, tmp_path):
    folder, lora = toy("llama", num_hidden_layers=2), LoraConfig(1, 4)
    make_adapter(folder, tmp_path)
    found = find_adapter(str(tmp_path), bundle_of(folder, lora=lora).model)
    requests = requests_with(found.adapter)
    outcomes, _ = run_on_cuda(folder, requests, ranks, stages=2, lora=lora)
    assert outcomes[1] != outcomes[2]
    assert_close_to_the_reference(outcomes, folder, requests, lora=lora)


@pytest.mark.usefixtures("trusted_graphs")
def test_deterministic_ranks_and_stages_give_one_ranks_bits_while_they_speculate():
    folder = toy("llama", num_hidden_layers=2, dtype="float16")
    sampling = TokenSampling(4, logprobs=0, allowed_token_ids=(7,))
    generate = partial(
        run_on_cuda, folder, [Submission(0, TokenPrompt((7, 7)), sampling)], deterministic=True
    )
    outcomes, load = generate(2, SpeculativeConfig(), stages=2, max_num_seqs=2)
    assert outcomes == generate(max_num_seqs=1)[0] and load.accepted_draft_tokens
