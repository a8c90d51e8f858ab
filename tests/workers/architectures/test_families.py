"""Every family and RoPE scaling against `transformers`, on random checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import LoraConfig, ModelConfig
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.families import FAMILIES, describe
from lockstep.workers.loading.adapters import find_adapter
from lockstep.workers.loading.resolve import resolve_model
from tests.support.engine.exchange import run_ranks
from tests.support.manual import examples
from tests.support.models.adapters import make_adapter
from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import (
    Driver,
    decoder_logits,
    load_oracle,
    oracle_logits,
    random_tokens,
)
from tests.support.models.hybrids import HYBRIDS
from tests.support.models.minifloats import minifloat_checkpoint
from tests.support.models.published import TOWERED
from tests.support.models.quantized import quantize_checkpoint
from tests.support.models.shapes import DEEPSEEK, SIGMOID_EXPERTS

LENGTH = 72  # past every window and original length below
WINDOW = {"sliding_window": 20}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
GEMMA = WINDOW | {"query_pre_attn_scalar": 48}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
TRAINED = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = ALTERNATING | {"global_head_dim": 64, "final_logit_softcapping": 4.0}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": ALTERNATING["layer_types"] * 3,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 96, "hidden_size_per_layer_input": 0}
BIASES = {"attention_bias": True, "mlp_bias": True}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.3}


def longrope(pairs):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + i / 20 for i in range(pairs)],
        "long_factor": [1 + i / 2 for i in range(pairs)],
    }


def scaled(**rope):
    return "llama", {"max_position_embeddings": 128, "rope_parameters": {"rope_theta": 5e3} | rope}


CASES = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", BIASES | {"tie_word_embeddings": True}),
    "llama-wide-heads": ("llama", {"head_dim": 48, "num_key_value_heads": 1}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 96}),
    "opt-galactica": ("opt", {"enable_bias": False, "activation_function": "gelu"}),
    "mistral": ("mistral", WINDOW),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "phi3": ("phi3", WINDOW),
    "phi3-longrope": ("phi3", TRAINED | {"rope_parameters": longrope(16)}),
    "phi4-mini": (
        "phi3",
        TRAINED | {"rope_parameters": longrope(12), "partial_rotary_factor": 0.75},
    ),
    "qwen2": ("qwen2", WINDOW),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", QWEN_WINDOW),
    "qwen3-moe": ("qwen3_moe", QWEN_WINDOW | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    **HYBRIDS,
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "glm4-moe": ("glm4_moe", SIGMOID_EXPERTS | {"use_qk_norm": True, "attention_bias": True}),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        DEEPSEEK | {"n_group": 1, "topk_group": 1, "attention_bias": True, "rms_norm_eps": 0.1},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "deepseek-v3-plain": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"first_k_dense_replace": 0, "n_shared_experts": 0, "kv_lora_rank": 21},
    ),
    "gemma4-e2b": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-12b": ("gemma4_unified_text", GEMMA4_LARGE | {"global_head_dim": 512}),
    "gemma4-26b": ("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS),
    "gpt-oss": ("gpt_oss", WINDOW | {"num_local_experts": 5, "swiglu_limit": 1.5}),
    "granite": ("granite", GRANITE | {"logits_scaling": 2.0}),
    "ministral": ("ministral", ALTERNATING),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"rope_theta": 5e3, "llama_4_scaling_beta": 0.3}},
    ),
    "olmo": ("olmo", {"clip_qkv": 1.5}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", ALTERNATING | {"rope_scaling": YARN}),
    "smollm3": ("smollm3", WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
    "smollm3-listed-windows": ("smollm3", ALTERNATING),
    "qwen3-next-dense": ("qwen3_next", HYBRIDS["qwen3.5"][1] | {"num_experts": 0}),
    "linear": scaled(rope_type="linear", factor=4.0),
    "dynamic": (
        "llama",
        {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "llama3": scaled(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED
    ),
    "yarn": scaled(**YARN),
    "yarn-tuned": scaled(**YARN, beta_fast=4.0, mscale=2.0, mscale_all_dim=1.0, truncate=False),
}


def checkpoint(case):
    family, overrides = CASES[case]
    return tiny_checkpoint(family, **overrides)


def our_logits(folder, length=LENGTH, ranks=1, **config):
    model = resolve_model(ModelConfig(str(folder), max_model_len=length, **config))
    return decoder_logits(model, lambda: CpuKernels(1), random_tokens(length, VOCAB_SIZE), ranks)


def assert_matches_transformers(logits, folder, atol=2e-4):
    expected = oracle_logits(load_oracle(folder), random_tokens(len(logits), VOCAB_SIZE))
    # The chunked recurrences of `transformers` subtract large sums of decays, which loses digits.
    # test_hybrids.py holds these models closer, with slow decays and token by token.
    atol = 1e-3 if describe(read_config(folder)).is_recurrent else atol
    torch.testing.assert_close(logits, expected, atol=atol, rtol=0)


def with_config(folder, copy, config):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_every_family_has_a_case():
    assert {family for family, _ in CASES.values()} | TOWERED == set(FAMILIES)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")  # no shared expert
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_on_one_rank_and_two(case):
    logits = our_logits(checkpoint(case))
    assert_matches_transformers(logits, checkpoint(case))
    assert torch.equal(our_logits(checkpoint(case), ranks=2), logits)


@pytest.mark.parametrize("case", ["phi3-longrope", "dynamic"])
def test_a_context_within_the_trained_length_is_not_stretched(case):
    assert_matches_transformers(our_logits(checkpoint(case), length=32), checkpoint(case))


def as_transformers_4_wrote(config):
    old = {key: config[key] for key in config.keys() - {"rope_parameters", "layer_types", "dtype"}}
    old["torch_dtype"] = config["dtype"]
    rope = dict(config["rope_parameters"])
    if config["model_type"] in ("ministral", "olmo3", "smollm3"):  # these had it from the start
        old["layer_types"] = config["layer_types"]
    if "sliding_attention" in rope:
        old["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        old["sliding_window_pattern"] = GEMMA3["sliding_window_pattern"]
        rope = dict(rope["full_attention"])
    old |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    return old | {"rope_scaling": None if rope["type"] == "default" else rope}


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.startswith(("gpt2", "opt", "gemma4", "nemotron"))]
)
def test_older_configs_describe_the_same_model(case):
    config = read_config(checkpoint(case))
    assert describe(as_transformers_4_wrote(config)) == describe(config)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - TOWERED))
def test_absent_keys_default_as_in_transformers(family):
    from transformers import AutoConfig

    # With its own defaults, glm4_moe would rotate 21 values of each head.
    heads = {"num_attention_heads": 32} if family == "glm4_moe" else {}
    full = json.loads(AutoConfig.for_model(family, **heads).to_json_string(use_diff=False))
    sizes = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "ffn_dim", "n_embd")
    counts = ("num_hidden_layers", "num_attention_heads", "n_layer", "n_head")
    assert describe({key: full[key] for key in sizes + counts if key in full}) == describe(full)


@pytest.mark.parametrize(
    ("case", "key", "alias", "value"),
    [
        ("nemotron-h", "layers_block_type", "layer_types", ["mamba", "attention"]),
        ("nemotron-h-moe", "n_routed_experts", "num_local_experts", 5),
        ("deepseek-v3", "n_routed_experts", "num_local_experts", 9),
        ("glm4-moe", "n_routed_experts", "num_local_experts", 9),
        ("glm4-moe-lite", "n_routed_experts", "num_local_experts", 9),
        ("deepseek-v3", "num_nextn_predict_layers", "num_mtp_layers", 2),
        ("gpt-oss", "num_local_experts", "num_experts", 9),
    ],
)
def test_a_key_may_have_the_other_name_that_transformers_takes(case, key, alias, value):
    config = read_config(checkpoint(case))
    bare = {name: config[name] for name in config.keys() - {key, alias}}
    assert describe(bare | {alias: value}) == describe(bare | {key: value}) != describe(config)


def test_gemma4_follows_a_null_per_layer_config_and_an_outer_tie():
    text = read_config(checkpoint("gemma4-e2b"))
    text |= {"per_layer_config": None, "tie_word_embeddings": False}
    model = describe({"model_type": "gemma4", "text_config": text})
    assert model.tied_head and {layer.head_dim for layer in model.layers} == {text["head_dim"]}


def test_the_manuals_example_of_a_new_family_works(monkeypatch):
    [example] = [x for x in examples("docs/architecture.md") if x.language == "python"]
    exec(example.text, defined := {})
    monkeypatch.setitem(FAMILIES, "ernie4_5", defined["ernie4_5"])
    assert_matches_transformers(our_logits(folder := tiny_checkpoint("ernie4_5")), folder)
    test_absent_keys_default_as_in_transformers("ernie4_5")


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi3_takes_the_first_names_of_longrope(name):
    config = read_config(checkpoint("phi3-longrope"))
    old = as_transformers_4_wrote(config)
    old["rope_scaling"]["type"] = name
    assert describe(old) == describe(config)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("case", ["linear", "gemma3"])
@pytest.mark.parametrize(
    ("overrides", "theta", "scaling"),
    [
        ({"rope_scaling": YARN}, None, YARN),
        ({"rope_parameters": YARN}, None, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 77}}, 77, YARN),
        ({"rope_scaling": YARN, "rope_theta": 77}, 77, YARN),
        ({"rope_theta": 77}, 77, None),
        ({"rope_parameters": {"rope_theta": 77}}, 77, None),
        ({"rope_scaling": None}, None, {"rope_type": "default"}),
    ],
)
def test_a_rope_override_replaces_its_like_in_either_spelling(
    overrides, theta, scaling, case, older, tmp_path
):
    config = read_config(checkpoint(case))
    old = as_transformers_4_wrote(config)
    (tmp_path / "config.json").write_text(json.dumps(old if older else config))
    model = resolve_model(ModelConfig(str(tmp_path), load_format="dummy", hf_overrides=overrides))
    old |= {
        "rope_theta": theta or old["rope_theta"],
        "rope_scaling": scaling or old["rope_scaling"],
    }
    assert describe(model.hf_config) == describe(old) != describe(config)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("case", ["gpt2", "opt"])
def test_a_family_that_rotates_nothing_refuses_a_scaling(case, key):
    with pytest.raises(ModelError, match=r"rope_scaling=.* is not supported"):
        resolve_model(ModelConfig(str(checkpoint(case)), hf_overrides={key: YARN}))


def test_yarn_takes_the_attn_factor_of_deepseeks_qwen3():
    scaling = YARN | {"attn_factor": 0.8782488562869419}
    model = describe(read_config(checkpoint("llama")) | {"rope_scaling": scaling})
    assert model.layers[0].rope.amplitude == pytest.approx(1)


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe"])
def test_experts_may_be_stacked_in_one_tensor(case, tmp_path):
    folder = with_config(checkpoint(case), tmp_path, read_config(checkpoint(case)))
    stacked = load_oracle(folder).state_dict()
    assert stacked.keys() != load_file(folder / "model.safetensors").keys()
    save_file({name: t.clone() for name, t in stacked.items()}, folder / "model.safetensors")
    assert torch.equal(our_logits(folder, ranks=3), our_logits(checkpoint(case)))


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_experts_give_the_same_bits_in_any_batch(quantization):
    folder = checkpoint("qwen3-moe")
    model = resolve_model(ModelConfig(str(folder), max_model_len=LENGTH, quantization=quantization))
    driver = Driver(model, CpuKernels(2), length=LENGTH)
    singly = torch.cat([driver.feed([token]) for token in random_tokens(LENGTH, VOCAB_SIZE)])
    assert torch.equal(our_logits(folder, ranks=2, quantization=quantization), singly)


def test_a_saved_head_that_differs_is_not_tied(tmp_path):
    config = read_config(checkpoint("llama")) | {"tie_word_embeddings": True}
    folder = with_config(checkpoint("llama"), tmp_path, config)
    assert_matches_transformers(our_logits(folder), folder)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3_with_a_vision_tower_runs_its_text_model(prefix, tmp_path):
    text = checkpoint("gemma3")
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": read_config(text),
    }
    weights = with_config(text, tmp_path, config) / "model.safetensors"
    tensors = load_file(text / weights.name)
    tensors = {prefix + name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(tensors | {"vision_tower.patch.weight": torch.ones(2)}, weights)
    assert torch.equal(our_logits(tmp_path), our_logits(text))


def test_gemma3_and_its_adapters_load_as_transformers_and_peft_save_them(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    text, folder = checkpoint("gemma3"), tmp_path / "model"
    config = Gemma3Config(
        text_config=read_config(text), vision_config=vision, mm_tokens_per_image=4
    )
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(load_oracle(text).model.state_dict())
    whole.save_pretrained(shutil.copytree(text, folder))
    assert_matches_transformers(our_logits(folder), folder)

    make_adapter(folder, tmp_path / "adapter", target_modules=["q_proj"])
    files = find_adapter(
        str(tmp_path / "adapter"), resolve_model(ModelConfig(str(folder), lora=LoraConfig()))
    )
    assert any("vision_tower" in name for name in load_file(files.weights))
    assert set(files.modules) == {f"layers.{i}.self_attn.q_proj" for i in range(3)}


@pytest.mark.parametrize("case", ["gemma4-e2b", "gemma4-12b", "olmo2"])
def test_an_adapter_on_every_matrix_matches_peft_on_one_rank_and_four(case, tmp_path):
    theirs, tokens = make_adapter(checkpoint(case), tmp_path), random_tokens(30, VOCAB_SIZE)
    model = resolve_model(ModelConfig(str(checkpoint(case)), lora=LoraConfig(), max_model_len=30))

    def work(exchange):
        driver = Driver(model, CpuKernels(1), exchange, length=30)
        driver.decoder.load_adapter(0, find_adapter(str(tmp_path), model).adapter)
        return driver.feed(tokens, logit_rows=[3, 29], adapter_slot=0)

    torch.testing.assert_close(
        work(None), oracle_logits(theirs, tokens)[[3, 29]], atol=5e-4, rtol=0
    )
    assert torch.equal(run_ranks(4, work)[0], work(None))


@pytest.mark.parametrize("case", ["gemma4-e2b", "gemma4-12b", "olmo2"])
@pytest.mark.parametrize("layout", ["awq", "fp8-block"])
def test_shared_and_gathered_matrices_may_be_quantized(case, layout, tmp_path):
    if layout == "awq":
        packed, plain = quantize_checkpoint(checkpoint(case), layout, tmp_path)
    else:
        packed, plain = minifloat_checkpoint(checkpoint(case), tmp_path, layout)
    model = resolve_model(ModelConfig(str(packed), max_model_len=30))
    tokens, kernels = random_tokens(30, VOCAB_SIZE), lambda: ReferenceKernels(fixed_order=False)
    assert_matches_transformers(decoder_logits(model, kernels, tokens, ranks=2), plain)


def test_gemma4_is_stretched_only_in_ways_that_keep_its_pairs(tmp_path):
    folder = checkpoint("gemma4-26b")
    with pytest.raises(ModelError, match=r"rope_type='yarn' .*'proportional'"):
        our_logits(folder, hf_overrides={"rope_scaling": YARN})
    for scaling in ({"rope_type": "proportional", "factor": 2.0}, {"rope_type": "default"}):
        config = read_config(folder)
        config["rope_parameters"]["full_attention"] |= scaling
        logits = our_logits(folder, hf_overrides={"rope_scaling": scaling})
        copy = with_config(folder, tmp_path / scaling["rope_type"], config)
        assert_matches_transformers(logits, copy)


def test_mistral3_keeps_a_head_of_its_own_that_the_config_does_not_mention(tmp_path):
    text = read_config(folder := tiny_checkpoint("mistral"))
    assert not text.pop("tie_word_embeddings")
    with_config(folder, tmp_path, {"model_type": "mistral3", "text_config": text})
    assert torch.equal(our_logits(tmp_path), our_logits(folder))


def test_gemma4_leaves_its_towers_and_the_keys_and_values_of_sharing_layers_unread(tmp_path):
    text = checkpoint("gemma4-e2b")
    config = {"model_type": "gemma4", "text_config": read_config(text)}
    weights = with_config(text, tmp_path, config) / "model.safetensors"
    stored = load_file(text / weights.name)
    tensors = {name.replace("model.", "model.language_model.", 1): t for name, t in stored.items()}
    unused = [
        f"language_model.layers.3.self_attn.{name}" for name in ("k_proj", "k_norm", "v_proj")
    ]
    tensors |= {f"model.{name}.weight": torch.ones(2) for name in (*unused, "audio_tower.out")}
    save_file(tensors, weights)
    assert torch.equal(our_logits(tmp_path), our_logits(text))


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("gemma4-e2b", {"num_kv_shared_layers": 5}, "num_kv_shared_layers=5 must leave"),
        ("gemma4-e2b", {"num_kv_shared_layers": 99}, "num_kv_shared_layers=99 must leave"),
        ("gemma4-e2b", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-e2b", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config: 1="),
        ("gemma4-e2b", {"per_layer_config": {"1": {"num_key_value_heads": 4}}}, "1: num_key"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("granite", {"logits_scaling": 0}, "logits_scaling=0"),
        (
            "llama",
            {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}},
            "mistral4",
        ),
        ("llama", {"model_type": "mamba"}, f"model_type='mamba' .* {', '.join(FAMILIES)}, bert"),
    ],
)
def test_a_familys_own_settings_are_refused_by_name(case, change, named):
    with pytest.raises(ModelError, match=named):
        describe(read_config(checkpoint(case)) | change)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "model_type='mamba' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForTokenClassification"]}, "ForTokenClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"is_causal": "no"}, "is_causal='no'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
        ({"text_config": {"is_causal": False}}, "text_config: is_causal=False"),
        ({"hidden_size": "192"}, "hidden_size='192'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads=4"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope_type='mrope'"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_type is missing"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling: factor is missing"),
        ({"rope_scaling": longrope(3)}, "short_factor.* a list of 16"),
        ({"rope_scaling": "yarn"}, "rope_scaling='yarn'"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        describe(read_config(checkpoint("llama")) | change)
