"""The models behind the golden hashes. Every value in their files is made from integers.

A change to a case changes its hash, which needs a new version of the arithmetic. So these configs
are not shared with other tests, and new ground gets a new case.
"""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig
from lockstep.workers.architectures.families import describe
from lockstep.workers.loading.checkpoint import DummyCheckpoint
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.models.blocks.layers import Rank
from lockstep.workers.models.builder import Builder
from tests.support.models.minifloats import LAYOUTS, stored_module
from tests.support.models.quantized import CONFIGS, stored_tensors

VOCAB_SIZE = 301
LENGTH = 140  # This is more than one span of attention.

# No width is a whole number of 16 lanes or of groups, so every loop has a tail.
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 72, "num_hidden_layers": 2, "eos_token_id": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 160}
_LLAMA = _SIZES | {"num_key_value_heads": 2, "head_dim": 24, "intermediate_size": 88}
_WINDOW = {"sliding_window": 21}
_QWEN = _LLAMA | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
_DELTA_NET = _LLAMA | {"full_attention_interval": 2, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 21, "linear_value_head_dim": 37}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 56}
_MAMBA2 = {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*E", "n_groups": 2}
_MAMBA2 |= {"mamba_num_heads": 6, "mamba_head_dim": 11, "ssm_state_size": 21}
_NEMOTRON_EXPERTS = {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 56}
_GEMMA = _LLAMA | _WINDOW | {"query_pre_attn_scalar": 48}
_TRAINED = {"original_max_position_embeddings": 40}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0} | _TRAINED
_GEMMA4 = _LLAMA | _WINDOW | {"global_head_dim": 40, "final_logit_softcapping": 4.0}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_SHARING = {
    "num_hidden_layers": 4,
    "layer_types": _ALTERNATING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
_GEMMA4_EXPERTS |= {"moe_intermediate_size": 40, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS |= {"num_kv_shared_layers": 0}
_SIGMOID = {"n_routed_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_SIGMOID |= {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
_LATENT = _SIZES | _SIGMOID | {"intermediate_size": 88, "q_lora_rank": 36, "kv_lora_rank": 44}
_LATENT |= {"qk_rope_head_dim": 10, "qk_nope_head_dim": 14, "v_head_dim": 18}
_LINEARS = re.compile(r"(layers\..*(?:_proj|w[123]))\.weight")

FAMILIES = {
    "llama": _LLAMA | {"attention_bias": True},
    "gpt2": {"vocab_size": VOCAB_SIZE, "n_embd": 72, "n_head": 4, "n_layer": 2, "n_inner": 88},
    "opt": _SIZES | {"ffn_dim": 88},
    "mistral": _LLAMA | _WINDOW,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "phi3": _LLAMA | {"partial_rotary_factor": 0.75},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "nemotron_h": _LLAMA | _MAMBA2 | _NEMOTRON_EXPERTS,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "glm": _LLAMA,
    "glm4": _LLAMA,
    "glm4_moe": _LLAMA | _SIGMOID | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _LATENT | {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "gemma4_text": _GEMMA4 | _GEMMA4_SHARING,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": _LLAMA | _WINDOW | {"num_local_experts": 5, "swiglu_limit": 0.5},
    "granite": _LLAMA
    | {"attention_multiplier": 0.3, "embedding_multiplier": 1.7}
    | {"residual_multiplier": 0.22, "logits_scaling": 0.7},
    "ministral": _LLAMA | _ALTERNATING,
    "ministral3": _LLAMA | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "olmo": _LLAMA | {"clip_qkv": 1.5},
    "olmo2": _LLAMA,
    "olmo3": _LLAMA | _ALTERNATING | {"rope_scaling": _YARN},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2},
}
WIDTHS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "int4": {"dtype": "float16", "quantization": "int4"},
}
ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "llama3": _TRAINED | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _TRAINED | {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False},
    "longrope": _TRAINED
    | {"short_factor": [1.0] * 12, "long_factor": [1 + i / 2 for i in range(12)]},
}


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    options: dict = field(default_factory=dict)  # These go to `ModelConfig`.
    settings: dict = field(default_factory=dict)  # These go to config.json.
    kv_dtype: torch.dtype = torch.float16
    stored: torch.dtype = torch.float32
    adapted: bool = False
    minifloats: str | None = None  # one of `LAYOUTS`


def _cases():
    for family in FAMILIES:
        for width, options in WIDTHS.items():
            kv_dtype = torch.float32 if width == "float32" else torch.float16
            yield f"{family} {width}", Case(family, options, kv_dtype=kv_dtype)
    for name, config in CONFIGS.items():
        yield f"llama {name}", Case(settings={"quantization_config": config})
    yield "mixtral awq", Case("mixtral", settings={"quantization_config": CONFIGS["awq"]})
    for name in LAYOUTS:
        yield f"llama {name}", Case(minifloats=name)
    for name in ("fp8-block-e8m0", "ct-mxfp4"):
        yield f"mixtral {name}", Case("mixtral", minifloats=name)
    for kind, rope in ROPES.items():
        scaling = {"rope_scaling": rope | {"rope_type": kind}, "rope_theta": 5e3}
        shorter = {"max_position_embeddings": 50} if kind == "dynamic" else {}
        yield f"rope {kind}", Case(settings=scaling | shorter, kv_dtype=torch.float32)
    for width in ("float32", "int4"):
        yield f"lora {width}", Case(options=WIDTHS[width], adapted=True)
    post_norm = {"do_layer_norm_before": False, "word_embed_proj_dim": 40}
    yield "opt post-norm gelu", Case("opt", settings=post_norm | {"activation_function": "gelu"})
    # Only heads as wide as real ones reach the widest loops of attention and of the rotation.
    yield "glm heads of 128", Case("glm", settings={"head_dim": 128})
    yield "llama heads of 64", Case(settings={"head_dim": 64}, kv_dtype=torch.float32)
    yield "gemma4 without sharing", Case("gemma4_text", settings=_GEMMA4_EXPERTS)
    yield "gemma4 heads of 512", Case("gemma4_unified_text", settings={"global_head_dim": 512})
    published = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    yield "deepseek_v3 latent of 512", Case("deepseek_v3", settings=published)
    yield "bfloat16 cache", Case(kv_dtype=torch.bfloat16)
    yield "stored as float64", Case(options=WIDTHS["float16"], stored=torch.float64)
    yield "stored as bfloat16", Case(options=WIDTHS["float16"], stored=torch.bfloat16)
    yield "dummy", Case(options=WIDTHS["bfloat16"] | {"load_format": "dummy"})


CASES = dict(_cases())


def draws(name, shape, below):
    """Integers from 0 up to `below`, which depend on the name alone."""
    stream = hashlib.shake_128(name.encode()).digest(4 * math.prod(shape))
    return (np.frombuffer(stream, "<u4").astype(np.int64) % below).reshape(shape)


def values(name, shape, dtype=torch.float32):
    """Values within ±1/2, many of them far smaller. They fill the mantissa of an f32."""
    fractions = (draws(name, shape, 2**32) - 2**31) / 2**32
    exact = fractions / (1 << draws(f"{name} size", shape, 4))
    return torch.from_numpy(exact if dtype == torch.float64 else exact.astype(np.float32)).to(dtype)


def write_model(case, folder):
    """Write the case's checkpoint, and any adapter of it in the subfolder `adapter`."""
    config = {"model_type": case.family} | FAMILIES[case.family] | case.settings
    integers, layout = config.pop("quantization_config", None), LAYOUTS.get(case.minifloats)
    (folder / "config.json").write_text(json.dumps(config))
    shapes, tensors = _shapes(folder, json.dumps(config)), {}
    for name, shape in shapes.items():
        if integers and (module := _LINEARS.fullmatch(name)):
            for suffix, tensor in _integer_module(name, shape, integers).items():
                tensors.setdefault(f"{module[1]}.{suffix}", tensor.contiguous())
        elif layout and (module := _LINEARS.fullmatch(name)):
            for suffix, tensor in stored_module(name, shape, layout)[1].items():
                tensors[f"{module[1]}.{suffix}"] = tensor.contiguous()
        else:
            tensors[name] = _float_tensor(name, shape, case.stored)
    save_file(tensors, folder / "model.safetensors")
    if stored := layout.config if layout else integers:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
    if case.adapted:
        _write_adapter(shapes, folder / "adapter")


def write_tokenizer(folder):
    vocabulary = {f"t{i}": i for i in range(VOCAB_SIZE)}
    Tokenizer(models.WordLevel(vocabulary, "t0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@cache
def _float_tensor(name, shape, dtype):
    is_norm = len(shape) == 1 and name.endswith(("weight", "layer_scalar"))
    return values(name, shape, dtype) + is_norm


class _Asked(DummyCheckpoint):
    def __init__(self):
        self.shapes = {}

    def read(self, name, shape, part, dtype):
        self.shapes[name] = shape
        return torch.zeros(shape, dtype=dtype)[part]


_shapes_by_config = {}


def _shapes(folder, config):
    """The tensors that the loader asks of the model in `folder`, whose config.json is `config`."""
    if config not in _shapes_by_config:
        model = resolve_model(ModelConfig(str(folder), load_format="dummy", max_model_len=8))
        architecture, asked = describe(model.hf_config), _Asked()
        builder = Builder(model, architecture, asked, Rank(ReferenceKernels(), None))
        builder.build(range(len(architecture.layers)), 1)
        _shapes_by_config[config] = asked.shapes
    return _shapes_by_config[config]


def _integer_module(name, shape, config):
    scheme = config["config_groups"]["group_0"]["weights"] if "format" in config else config
    bits, (outputs, inputs) = scheme.get("bits") or scheme["num_bits"], shape
    groups = np.arange(inputs) // (max(scheme["group_size"] or 0, 0) or inputs)
    if scheme.get("desc_act") or scheme.get("actorder"):
        groups = groups[draws("order", (inputs,), 2**32).argsort(kind="stable")]
    by_group = (outputs, int(groups.max()) + 1)
    zeros = np.full(by_group, 2 ** (bits - 1))
    if not (scheme.get("symmetric") or scheme.get("sym")):
        zeros += draws(f"{name} zeros", by_group, 5) - 2
    scales = ((1024 + draws(f"{name} scales", by_group, 1024)) / 2 ** (12 + bits)).astype("f2")
    arrays = draws(name, shape, 2**bits), scales, zeros, groups.astype(np.int32)
    return stored_tensors(config, bits, *map(torch.from_numpy, arrays))


def _write_adapter(shapes, folder):
    rank, tensors = 5, {}
    for name, shape in shapes.items():
        if module := _LINEARS.fullmatch(name):
            for side, size in {"A": (rank, shape[1]), "B": (shape[0], rank)}.items():
                key = f"base_model.model.model.{module[1]}.lora_{side}.weight"
                tensors[key] = values(key, size)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1.3, "use_rslora": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))
