"""Small random checkpoints that take pictures, and what `transformers` makes of them."""

import json
import random
import shutil
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from lockstep.protos.pictures import Picture, PictureSpan
from lockstep.protos.tokens.prompts import TokenPrompt
from tests.support.models.checkpoints import VOCAB_SIZE, initialised, tiny_checkpoint
from tests.support.models.hybrids import QWEN_EXPERTS

PICTURE_ID = VOCAB_SIZE - 1
_FOLDER = TemporaryDirectory(prefix="lockstep-towers-")


@dataclass(frozen=True)
class Case:
    model_type: str
    text: dict
    vision: dict
    processor: str  # its module in `transformers`, and its class
    settings: dict
    sizes: tuple  # the height and width of two pictures
    outer: dict = field(default_factory=dict)


def _text(**settings):
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 5}
    return sizes | heads | tokens | settings


def _mrope(section, **rest):
    return {"rope_type": "default", "rope_theta": 50.0, "mrope_section": section} | rest


_SIGLIP = {"hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 3, "patch_size": 2, "image_size": 16}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_QWEN = {"hidden_size": 36, "intermediate_size": 52, "depth": 3, "num_heads": 3, "patch_size": 2}
_QWEN |= {"out_hidden_size": 48}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_QWEN_PROCESSOR = (
    "qwen2_vl.Qwen2VL",
    {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 64 * 16}},
    ((20, 28), (12, 8)),  # one for each track
)
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [0, 1]}
_DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
_DELTA_NET |= {"rope_parameters": _mrope([3, 3, 2], partial_rotary_factor=0.5)}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_WINDOWS |= {"sliding_window": 12}
_GEMMA4 = _WINDOWS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_GEMMA4_TOWER = {"hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 8}
_GEMMA4_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "patch_size": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 40}
_GEMMA4_PROCESSOR = ("gemma4.Gemma4", {"patch_size": 2, "max_soft_tokens": 70}, ((24, 30), (18, 6)))
_SMOL_SETTINGS = _COLOURS | {"do_image_splitting": False, "max_image_size": {"longest_edge": 16}}
_SQUARES = ((16, 16), (16, 16))

CASES = {
    "idefics3": Case("idefics3", _text(), _SIGLIP, "idefics3.Idefics3", _SMOL_SETTINGS, _SQUARES),
    "smolvlm": Case(
        "smolvlm",
        _text(),
        _SIGLIP | {"image_size": 17},  # As in SmolVLM-Instruct, some pixels are over.
        "smolvlm.SmolVLM",
        _SMOL_SETTINGS | {"max_image_size": {"longest_edge": 17}},
        ((17, 17), (17, 17)),
        {"scale_factor": 4},
    ),
    "gemma3": Case(
        "gemma3",
        _text(**_WINDOWS, query_pre_attn_scalar=16),
        _SIGLIP | {"vision_use_head": False},
        "gemma3.Gemma3",
        _COLOURS,
        _SQUARES,
        {"mm_tokens_per_image": 16},
    ),
    "qwen2_5_vl": Case(
        "qwen2_5_vl",
        _text(hidden_size=64, rope_parameters=_mrope([2, 3, 3])),
        _QWEN | {"out_hidden_size": 64, "window_size": 12, "fullatt_block_indexes": [1]},
        *_QWEN_PROCESSOR,
    ),
    "qwen3_vl": Case(
        "qwen3_vl", _text(rope_parameters=_mrope([4, 2, 2])), _DEEPSTACK, *_QWEN_PROCESSOR
    ),
    "qwen3_vl_moe": Case(
        "qwen3_vl_moe",
        _text(rope_parameters=_mrope([4, 2, 2]), num_hidden_layers=2)
        | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        _DEEPSTACK,
        *_QWEN_PROCESSOR,
    ),
    "qwen3_5": Case("qwen3_5", _text(**_DELTA_NET), _QWEN3, *_QWEN_PROCESSOR),
    "qwen3_5_moe": Case(
        "qwen3_5_moe", _text(**_DELTA_NET | QWEN_EXPERTS), _QWEN3, *_QWEN_PROCESSOR
    ),
    "gemma4": Case(
        "gemma4",
        _text(**_GEMMA4, use_bidirectional_attention="vision"),
        _GEMMA4_TOWER | {"standardize": True},
        *_GEMMA4_PROCESSOR,
    ),
    "gemma4 as E2B": Case(
        "gemma4",
        _text(**_GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2})
        | {"vocab_size_per_layer_input": VOCAB_SIZE},
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        *_GEMMA4_PROCESSOR,
    ),
}


@cache
def oracle(name):
    """The case's model in `transformers`."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    case, generator = CASES[name], torch.Generator().manual_seed(0)
    parts = deepcopy({"text_config": case.text, "vision_config": case.vision})
    config = AutoConfig.for_model(case.model_type, **parts, **case.outer, image_token_id=PICTURE_ID)
    model = initialised(AutoModelForImageTextToText, config).eval().requires_grad_(False)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(parameter + 0.2 * noise if parameter.dim() == 1 else 0.15 * noise)
    for key, buffer in model.named_buffers():
        # Some bounds stay infinite, and Q's and K's inputs share theirs.
        if key.endswith(("_min", "_max")) and not key.endswith("v_proj.output_max"):
            bound = 1.0 if key.endswith(("q_proj.input_min", "k_proj.input_min")) else 0.0
            bound = bound or 1 + len(key) % 3 * key.count("output") / 4 + key.count("v_proj") / 2
            buffer.fill_(-bound if key.endswith("_min") else bound)
        if key.endswith(("std_bias", "std_scale")):
            buffer.copy_(torch.randn(buffer.shape, generator=generator))
    return model


@cache
def vision_checkpoint(name):
    """The folder of that model, which tests share."""
    folder = Path(_FOLDER.name, name.replace(" ", "-"))
    oracle(name).save_pretrained(folder)
    for file in tiny_checkpoint().glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(CASES[name].settings))
    return folder


def random_picture(height, width, seed=0):
    return Picture.of(height, width, random.Random(seed).randbytes(3 * height * width))


def prompt_of(vision, *parts, **fields):
    """Each part is a picture, or a number of tokens of text."""
    ids, spans, text = [], [], random.Random(0)
    for part in parts:
        if isinstance(part, Picture):
            spans.append(PictureSpan(len(ids), vision.tokens(part.height, part.width), part))
            ids += [vision.token_id] * spans[-1].length
        else:
            ids += text.choices(range(6, PICTURE_ID), k=part)
    return TokenPrompt(tuple(ids), pictures=tuple(spans), **fields)


def oracle_logprobs(name, prompt, output_ids=()):
    """At every position, with the pixels prepared by the family's own processor."""
    from PIL import Image

    case = CASES[name]
    module, prefix = case.processor.split(".")
    found = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    processor = getattr(found, f"{prefix}ImageProcessorPil")(**deepcopy(case.settings))
    pictures = [span.picture for span in prompt.pictures]
    images = [Image.frombytes("RGB", (p.width, p.height), p.pixels) for p in pictures]
    nested = [images] if module in ("idefics3", "smolvlm") else images
    inputs = dict(processor(nested, do_resize=False, return_tensors="pt"))
    for unread in ("num_crops", "num_soft_tokens_per_image"):
        inputs.pop(unread, None)
    ids = torch.tensor([[*prompt.ids, *output_ids]])
    if module != "idefics3" and module != "smolvlm":
        key = "token_type_ids" if module == "gemma3" else "mm_token_type_ids"
        inputs[key] = (ids == PICTURE_ID).long()
    logits = oracle(name)(input_ids=ids, **inputs, use_cache=False).logits
    return np.asarray(logits[0].log_softmax(-1))
