"""SmolVLM and Gemma 3, whose towers are SigLIP's: one size of picture, with learned positions."""

from dataclasses import replace
from math import isqrt

from lockstep.workers.architectures.architecture import ACTIVATIONS, Architecture, TensorNames
from lockstep.workers.architectures.projections import Projection
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.architectures.towers.tower import (
    Merger,
    Patches,
    Positions,
    TokenNorm,
    Tower,
    plain_blocks,
)

_DEFAULTS = {"image_size": 224, "intermediate_size": 3072, "num_hidden_layers": 12}


def smolvlm(config: Settings, model: Architecture) -> Tower:
    vision = config.section("vision_config").with_defaults(
        **_DEFAULTS, hidden_size=1152, num_attention_heads=16, patch_size=32
    )
    merge = config.count("scale_factor", 2)
    blocks, patches, positions = _siglip(vision, "vision_model")
    if positions.side % merge:
        config.refuse("scale_factor", f"must divide the tower's {positions.side} patches a side")
    inputs = blocks.hidden_size * merge * merge
    projection = Projection("connector.modality_projection.proj", model.hidden_size, inputs)
    return Tower(
        family="smolvlm",
        token_id=config.count("image_token_id", 128_257, least=0),
        blocks=blocks,
        modules=("vision_model", "connector"),
        patches=patches,
        positions=positions,
        merge=merge,
        side=vision.count("image_size"),
        merger=Merger("vision_model.post_layernorm", matrices=(projection,)),
    )


def gemma3(config: Settings, model: Architecture) -> Tower:
    vision = config.section("vision_config").with_defaults(
        **_DEFAULTS, hidden_size=768, num_attention_heads=12, patch_size=16
    )
    blocks, patches, positions = _siglip(vision, "vision_tower")
    across = isqrt(tokens := config.count("mm_tokens_per_image", 256))
    if across * across != tokens or positions.side % across:
        config.refuse("mm_tokens_per_image", f"must be a square that tiles {positions.side} by it")
    at = "multi_modal_projector."
    names = replace(
        blocks.names,
        renamed=(
            ("vision_tower.vision_model.", "vision_tower."),
            (f"{at}mm_input_projection_weight", f"{at}mm_input_projection.weight"),
        ),
        ignored=r"vision_tower\.head\..*",
    )
    projection = Projection(
        f"{at}mm_input_projection", model.hidden_size, blocks.hidden_size, transposed=True
    )
    usual_id = config.count("image_token_id", 262_144, least=0)
    return Tower(
        family="gemma3",
        token_id=config.count("image_token_index", usual_id, least=0),
        blocks=replace(blocks, names=names),
        modules=("vision_tower", "multi_modal_projector"),
        patches=patches,
        positions=positions,
        merge=positions.side // across,
        side=vision.count("image_size"),
        merger=Merger(
            "vision_tower.post_layernorm",
            averages=True,
            token_norm=TokenNorm(f"{at}mm_soft_emb_norm", "rms", blocks.norm_eps, offset=1.0),
            matrices=(projection,),
        ),
        sees_whole="everywhere",
    )


def _siglip(config: Settings, module: str) -> tuple[Architecture, Patches, Positions]:
    names = TensorNames(
        layers=f"{module}.encoder.layers",
        mixer_norm="layer_norm1",
        attention_out="self_attn.out_proj",
        mlp_norm="layer_norm2",
        mlp_in=("mlp.fc1",),
        mlp_out="mlp.fc2",
    )
    blocks = replace(
        plain_blocks(config, names, "num_attention_heads", "num_hidden_layers", theta=None),
        norm_eps=config.real("layer_norm_eps", 1e-6),
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
    )
    size = config.count("patch_size")
    side = config.count("image_size", least=size) // size
    return (
        blocks,
        Patches(f"{module}.embeddings.patch_embedding", size, has_bias=True, filter_shape=(3,)),
        Positions("grid", f"{module}.embeddings.position_embedding.weight", side),
    )
