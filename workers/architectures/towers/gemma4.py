"""Gemma 4's tower, whose layers are like its decoder's and whose pictures keep their shape."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import ACTIVATIONS, Architecture, LayerAttention
from lockstep.workers.architectures.families.gemma import NAMES
from lockstep.workers.architectures.projections import Projection
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.architectures.towers.tower import (
    Merger,
    Patches,
    Positions,
    TokenNorm,
    Tower,
    axial_rope,
)

_NAMES = replace(
    NAMES,
    layers="vision_tower.encoder.layers",
    qkv=tuple(f"{name}.linear" for name in NAMES.qkv),
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    attention_out=f"{NAMES.attention_out}.linear",
    mlp_in=tuple(f"{name}.linear" for name in NAMES.mlp_in),
    mlp_out=f"{NAMES.mlp_out}.linear",
)


def gemma4(config: Settings, model: Architecture) -> Tower:
    vision, text = config.section("vision_config"), config.section("text_config")
    blocks = _blocks(vision)
    hidden, at = blocks.hidden_size, "vision_tower.patch_embedder."
    projection = Projection("embed_vision.embedding_projection", model.hidden_size, hidden)
    size, places = vision.count("patch_size", 16), vision.count("position_embedding_size", 10_240)
    sees_whole = text.values.get("use_bidirectional_attention") == "vision"
    return Tower(
        family="gemma4",
        token_id=config.count("image_token_id", 258_880, least=0),
        blocks=blocks,
        modules=("vision_tower", "embed_vision"),
        patches=Patches(f"{at}input_proj", size, False, (), mean=None, std=None, doubled=True),
        positions=Positions("by_axis", f"{at}position_embedding_table", places),
        merge=vision.count("pooling_kernel_size", 3),
        turns_by_halves=True,
        clipped=vision.flag("use_clipped_linears", False),
        merger=Merger(
            averages=True,
            standardized="vision_tower" if vision.flag("standardize", False) else None,
            # The model multiplies the average by sqrt(hidden), which overflows 16 bits and which
            # this norm feels only through its eps.
            token_norm=TokenNorm(None, "rms", blocks.norm_eps / hidden),
            matrices=(projection,),
        ),
        sees_whole="in windows" if sees_whole else "nowhere",
        stand_in_id=text.count("pad_token_id", 0, least=0),
    )


def _blocks(vision: Settings) -> Architecture:
    vision = vision.with_defaults(num_hidden_layers=16)
    heads = vision.count("num_attention_heads", 12)
    kv_heads = vision.count("num_key_value_heads", 12)
    if heads % kv_heads:
        vision.refuse("num_key_value_heads", "must divide num_attention_heads")
    hidden, head_dim = vision.count("hidden_size", 768), vision.count("head_dim", 64)
    layer = LayerAttention(1.0, axial_rope(vision, head_dim, 100.0), causal=False)
    return Architecture(
        names=_NAMES,
        vocab_size=0,
        max_positions=0,
        embedding_size=hidden,
        hidden_size=hidden,
        mlp_size=vision.count("intermediate_size", 3072),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=(layer,) * vision.layer_count("num_hidden_layers"),
        tied_head=False,
        norm="rms",
        norm_eps=vision.real("rms_norm_eps", 1e-6),
        activation=vision.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        gated_mlp=True,
        value_norm=True,
    )
