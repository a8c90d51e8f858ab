"""A random checkpoint of any family in any format, with its draft heads and adapters.

The loader says which tensors each needs, so none takes `transformers` or more than a moment.
"""

import json
import math
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest import mock

import torch
from safetensors.torch import save_file

from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.reference import ReferenceKernels
from lockstep.protos.config import ModelConfig, SpeculativeConfig
from lockstep.workers.architectures.families import MTP_HEADS, describe
from lockstep.workers.loading.adapters import layer_matrices
from lockstep.workers.loading.checkpoint import DummyCheckpoint
from lockstep.workers.loading.draft_heads import resolve_head
from lockstep.workers.loading.resolve import resolve_model
from lockstep.workers.loading.vision import tower_layout
from lockstep.workers.models.decoder import load_decoder
from lockstep.workers.models.head_builder import load_draft_head
from tests.support import pictures
from tests.support.cpu import golden_models
from tests.support.models.minifloats import LAYOUTS, minifloat_checkpoint
from tests.support.models.quantized import CONFIGS, quantize_checkpoint

CONTEXT = 512
_ROOT = TemporaryDirectory(prefix="lockstep-together-")
_TOKENIZER = pictures.picture_tokenizer()
_LINEARS = r".*(layers?|blocks)\.\d+\..*([._]proj|w[123]|dense|query|key|value|W\w+|fc\d*)"

# Stored integers are packed eight to a word, so every matrix's sides must be multiples of eight.
_SIZES = {"vocab_size": _TOKENIZER.get_vocab_size(), "max_position_embeddings": CONTEXT}
_SIZES |= {"vocab_size_per_layer_input": _SIZES["vocab_size"], "eos_token_id": 0}
_SIZES |= {"q_lora_rank": 40, "kv_lora_rank": 48, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
_SIZES |= {"v_head_dim": 20, "linear_value_head_dim": 22, "hidden_size_per_layer_input": 24}
_SIZES |= {"mamba_num_heads": 8, "mamba_head_dim": 11, "ssm_state_size": 20}


def _text(family, **settings):
    golden = golden_models.FAMILIES[family]
    resized = {key: _SIZES[key] for key in golden.keys() & _SIZES.keys() if golden[key]}
    for key in golden.keys() & {"rope_scaling", "rope_parameters"}:
        resized[key] = golden[key] | {"factor": 16.0}  # which stretches it over the context
    return {"model_type": family, "eos_token_id": 0} | golden | resized | settings


def _seeing(family, processor, text, tower, **settings):
    token = _TOKENIZER.token_to_id(pictures.FAMILIES[processor].token)
    parts = {"text_config": text, "vision_config": _TOWER | tower, "image_token_id": token}
    return {"model_type": family, "eos_token_id": 0, "processor": processor, **parts, **settings}


def _encoder(family, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 88, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "vocab_size": _SIZES["vocab_size"]}
    return {"model_type": family, "max_position_embeddings": CONTEXT + 2, **sizes, **settings}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": sections}}


_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "depth": 2}
_TOWER |= {"num_attention_heads": 4, "num_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_QWEN3_TOWER = {"patch_size": 16, "num_position_embeddings": 25, "deepstack_visual_indexes": [0]}
_GEMMA4_TOWER = {"patch_size": 4, "position_embedding_size": 64}
_WHOLE = {"use_sliding_window": False}
_RANKS = {"architectures": ["ForSequenceClassification"], "num_labels": 1}

FAMILIES = {family: _text(family) for family in golden_models.FAMILIES} | {
    "gpt2": _text("gpt2", n_positions=CONTEXT),
    "nemotron_h": _text("nemotron_h", num_nextn_predict_layers=1),
    "smolvlm": _seeing("smolvlm", "smolvlm", _text("llama"), {"patch_size": 8, "image_size": 32}),
    "qwen2_5_vl": _seeing(
        "qwen2_5_vl",
        "qwen2_5_vl",
        _text("qwen2", **_mrope(4, 4, 4)),
        {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _seeing(
        "qwen3_vl", "qwen3_vl", _text("qwen3", **_WHOLE, **_mrope(4, 4, 4)), _QWEN3_TOWER
    ),
    "qwen3_5": _seeing("qwen3_5", "qwen3_vl", _text("qwen3_5_text"), _QWEN3_TOWER),
    "gemma3": _seeing(
        "gemma3",
        "gemma3",
        _text("gemma3_text"),
        {"patch_size": 8, "image_size": 48},
        mm_tokens_per_image=9,
    ),
    "gemma4": _seeing(
        "gemma4",
        "gemma4",
        _text("gemma4_unified_text", use_bidirectional_attention="vision")
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
        _GEMMA4_TOWER,
    ),
    "gemma4 with shared caches": _seeing("gemma4", "gemma4", _text("gemma4_text"), _GEMMA4_TOWER),
    "bert": _encoder("bert"),
    "mpnet": _encoder("mpnet"),
    "xlm-roberta reranker": _encoder("xlm-roberta", **_RANKS),
    "modernbert": _encoder("modernbert", local_attention=20),
    "qwen3 by its last token": _text("qwen3", **_RANKS),
    "qwen3_5 by its last token": _text("qwen3_5_text", **_RANKS),
    "mistral by its mean": _text("mistral", architectures=["MistralModel"]),
}


@cache
def architecture_of(family):
    return describe(FAMILIES[family])


def has_mtp(family):
    return FAMILIES[family]["model_type"] in MTP_HEADS and not architecture_of(family).pooling


def takes_pictures(family):
    return "processor" in FAMILIES[family]


@cache
def checkpoint(family, stored=None, seed=0):
    """A folder. `stored` names a layout of integers or minifloats, and None is floats."""
    if stored in CONFIGS:
        return quantize_checkpoint(checkpoint(family, None, seed), stored, _folder(), _LINEARS)[0]
    if stored in LAYOUTS:
        return minifloat_checkpoint(checkpoint(family, None, seed), _folder(), {_LINEARS: stored})[
            0
        ]
    folder = _folder(**{"config.json": FAMILIES[family]})
    if takes_pictures(family):
        settings = pictures.FAMILIES[FAMILIES[family]["processor"]].settings
        if family == "smolvlm":  # This tokenizer spells out the mark before each tile.
            settings = settings | {"size": {"longest_edge": 64}}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    shapes = _shapes(folder, SpeculativeConfig("mtp") if has_mtp(family) else None)
    save_file(_random(shapes[0] | shapes[1], seed), folder / "model.safetensors")
    return folder


@cache
def eagle3_head(family):
    width, depth = architecture_of(family).hidden_size, len(architecture_of(family).layers)
    config = _text("llama", hidden_size=width, num_hidden_layers=1, attention_bias=False)
    config |= {"draft_vocab_size": config["vocab_size"]}
    config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, depth]}
    folder = _folder(**{"config.json": config})
    if not architecture_of(family).pooling:
        _, shapes = _shapes(checkpoint(family), SpeculativeConfig("eagle3", str(folder)))
        save_file(_random(shapes, 0), folder / "model.safetensors")
    return folder


@cache
def adapter(family, seed):
    """Of every matrix that can have one."""
    rank, shapes = 3 + seed, {}
    for name, matrix in layer_matrices(architecture_of(family)).items():
        shapes[f"{name}.lora_A.weight"] = rank, matrix.inputs
        shapes[f"{name}.lora_B.weight"] = matrix.outputs, rank
    folder = _folder(**{"adapter_config.json": {"peft_type": "LORA", "r": rank, "lora_alpha": 1}})
    save_file(_random(shapes, seed), folder / "adapter_model.safetensors")
    return folder


@cache
def tokenizer(family):
    """A folder of its own, in which no family's config asks for a class of `transformers`."""
    processor = pictures.FAMILIES.get(FAMILIES[family].get("processor"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    config["chat_template"] = pictures.picture_template(processor.written if processor else "")
    folder = _folder(**{"tokenizer_config.json": config, "config.json": {"model_type": "llama"}})
    _TOKENIZER.save(str(folder / "tokenizer.json"))
    return folder


def _folder(**documents):
    folder = Path(mkdtemp(dir=_ROOT.name))
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def _shapes(folder, speculative):
    """The tensors that the loader asks of a model, and those that it asks of a draft head."""
    asked = [{}]

    def read(_, name, shape, part, dtype):
        asked[-1][name] = shape
        return torch.zeros(shape, dtype=dtype)[part]

    model = resolve_model(ModelConfig(str(folder), load_format="dummy", max_model_len=8))
    kernels = ReferenceKernels()
    step = kernels.new_step(StepLimits(1, 1, 1, 1, 1))
    with mock.patch.object(DummyCheckpoint, "read", read):
        served = load_decoder(model, kernels, step, tower=tower_layout(model, 1))
        asked.append({})
        if speculative:
            kind, head = resolve_head(model, speculative)
            load_draft_head(head, kind, served, step)
    return asked


def _random(shapes, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            tensors[name] = noise / math.sqrt(math.prod(shape[1:]))
        else:
            tensors[name] = 0.2 * noise + name.endswith(("weight", "layer_scalar"))
    return tensors
