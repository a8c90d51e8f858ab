"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which take a picture of any shape whole."""

from dataclasses import replace
from math import isqrt

from lockstep.workers.architectures.architecture import ACTIVATIONS, Architecture, TensorNames
from lockstep.workers.architectures.projections import Projection
from lockstep.workers.architectures.rope import rope_settings
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.architectures.towers.tower import (
    Merger,
    Patches,
    Positions,
    TokenNorm,
    Tower,
    plain_blocks,
)

_DEFAULTS = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_NAMES = TensorNames(
    layers="visual.blocks",
    mixer_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
)
# All three use Qwen2-VL's image processor, whose defaults are CLIP's.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def qwen2_5_vl(config: Settings, model: Architecture) -> Tower:
    vision = config.section("vision_config").with_defaults(
        **_DEFAULTS, depth=32, hidden_size=3584, intermediate_size=3420, patch_size=14
    )
    blocks = replace(
        plain_blocks(vision, _NAMES, "num_heads", "depth", theta=1e4),
        norm="rms",
        activation=vision.choice("hidden_act", ACTIVATIONS, "silu"),
        gated_mlp=True,
    )
    merge, patches = vision.count("spatial_merge_size"), _patches(vision, has_bias=False)
    token_side = merge * patches.size
    whole = vision.indices("fullatt_block_indexes", [7, 15, 23, 31])
    sections = _sections(config, [16, 24, 24])
    axes = tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs))
    if len(axes) != _pairs(model):
        _rope(config).refuse("mrope_section", f"must add up to {_pairs(model)}, a head's pairs")
    matrices = _matrices(vision, model, "visual.merger.mlp.0", "visual.merger.mlp.2")
    return Tower(
        family="qwen2_5_vl",
        token_id=config.count("image_token_id", 151_655, least=0),
        blocks=blocks,
        modules=("visual",),
        patches=patches,
        merge=merge,
        window=vision.count("window_size", 112, least=token_side) // token_side,
        windowed=frozenset(range(len(blocks.layers))) - set(whole),
        merger=Merger("visual.merger.ln_q", matrices=matrices),
        axes=axes,
    )


def qwen3_vl(config: Settings, model: Architecture) -> Tower:
    tower = _qwen3(config, model, [24, 20, 20], 151_655)
    vision = config.section("vision_config").with_defaults(**_DEFAULTS, hidden_size=1152)
    taps, depth = vision.indices("deepstack_visual_indexes", [8, 16, 24]), len(tower.blocks.layers)
    if taps != sorted(set(taps)) or max(taps, default=0) >= depth or len(taps) > len(model.layers):
        vision.refuse(
            "deepstack_visual_indexes",
            f"must rise, stay below {depth}, and be no more than the decoder's layers",
        )

    def merger(at: str) -> Merger:
        matrices = _matrices(vision, model, f"{at}.linear_fc1", f"{at}.linear_fc2")
        return Merger(token_norm=TokenNorm(f"{at}.norm", "layer", 1e-6), matrices=matrices)

    mergers = (merger(f"visual.deepstack_merger_list.{i}") for i in range(len(taps)))
    return replace(tower, deepstack=tuple(zip(taps, mergers, strict=True)))


def qwen3_5(config: Settings, model: Architecture) -> Tower:
    return _qwen3(config, model, [11, 11, 10], 248_056)


def _qwen3(config: Settings, model: Architecture, usual: list[int], token_id: int) -> Tower:
    vision = config.section("vision_config").with_defaults(
        **_DEFAULTS, depth=27, hidden_size=1152, intermediate_size=4304, patch_size=16
    )
    names = replace(_NAMES, mlp_in=("mlp.linear_fc1",), mlp_out="mlp.linear_fc2")
    blocks = replace(
        plain_blocks(vision, names, "num_heads", "depth", theta=1e4),
        activation=vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    side = isqrt(places := vision.count("num_position_embeddings", 2304))
    if side * side != places:
        vision.refuse("num_position_embeddings", "must be a square")
    # The axes take turns, until height and width have had their numbers of pairs.
    sections = _sections(config, usual)
    axes = tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(_pairs(model)))
    matrices = _matrices(vision, model, "visual.merger.linear_fc1", "visual.merger.linear_fc2")
    return Tower(
        family="qwen3_vl",
        token_id=config.count("image_token_id", token_id, least=0),
        blocks=blocks,
        modules=("visual",),
        patches=_patches(vision, has_bias=True),
        positions=Positions("stretched", "visual.pos_embed.weight", side),
        merge=vision.count("spatial_merge_size"),
        merger=Merger("visual.merger.norm", matrices=matrices),
        axes=axes,
    )


def _patches(vision: Settings, has_bias: bool) -> Patches:
    size, frames = vision.count("patch_size"), vision.count("temporal_patch_size")
    return Patches("visual.patch_embed.proj", size, has_bias, (3, frames), _MEAN, _STD)


def _matrices(vision: Settings, model: Architecture, up: str, down: str) -> tuple[Projection, ...]:
    merge = vision.count("spatial_merge_size")
    width = vision.count("hidden_size") * merge * merge
    return Projection(up, width, width, True), Projection(down, model.hidden_size, width, True)


def _rope(config: Settings) -> Settings:
    return rope_settings(config.section("text_config") if "text_config" in config else config)


def _sections(config: Settings, usual: list[int]) -> list[int]:
    """The rotary pairs of time, height and width."""
    sections = _rope(config).indices("mrope_section", usual)
    if len(sections) != len(usual):
        _rope(config).refuse("mrope_section", "must give the pairs of time, height and width")
    return sections


def _pairs(model: Architecture) -> int:
    return max((layer.rope.dim // 2 for layer in model.attention_layers if layer.rope), default=0)
