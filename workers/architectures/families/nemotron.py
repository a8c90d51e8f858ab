"""Nemotron-H, whose layers each hold one thing: Mamba2, attention, an MLP or experts."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
)
from lockstep.workers.architectures.draft_heads import DraftHead, mtp_head
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.mixture import Mixture, MixtureNames, read_sigmoid_mixture
from lockstep.workers.architectures.recurrent import LayerRecurrence, read_mamba2
from lockstep.workers.architectures.settings import Settings

DEFAULTS = {
    "head_dim": 128,
    "intermediate_size": 21_504,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 7688,
    "norm_topk_prob": True,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 8,
    "routed_scaling_factor": 1.0,
}
NAMES = TensorNames(
    prefixes=("backbone.", "model."),
    ignored=r"mtp\..*",
    embedding="embeddings",
    final_norm="norm_f",
    mixer_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    attention_out="mixer.o_proj",
    mlp_norm="norm",
    mlp_in=("mixer.up_proj",),
    mlp_out="mixer.down_proj",
)
# Each name of a kind of layer, and the sign that stands for it in `hybrid_override_pattern`.
_SIGNS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"}
_SIGNS |= {"mlp": "-", "moe": "E"}


def nemotron_h(config: Settings) -> Architecture:
    config = config.with_defaults(**DEFAULTS).with_alias("layers_block_type", "layer_types")
    config.forbid("attention_bias", "sliding_window", "rope_scaling")
    pattern = _pattern(config)
    model = llama(config.with_values(num_hidden_layers=len(pattern)))
    mixers: dict[str, LayerAttention | LayerRecurrence] = {
        "M": read_mamba2(config),
        "*": replace(model.attention_layers[0], rope=None),
    }
    return replace(
        model,
        names=NAMES,
        layers=tuple(map(mixers.get, pattern)),
        without_mlp=frozenset(i for i, sign in enumerate(pattern) if sign in mixers),
        norm_eps=config.real("layer_norm_epsilon", 1e-5),
        activation=config.choice("mlp_hidden_act", ACTIVATIONS, "relu2"),
        gated_mlp=False,
        mixture=_mixture(config, pattern) if "E" in pattern else None,
    )


def mtp(config: Settings, model: Architecture) -> DraftHead:
    """A few layers with a pattern of their own: in published models, attention and then experts."""
    if not config.count("num_nextn_predict_layers", 0, least=0):
        config.refuse("num_nextn_predict_layers", "says that this checkpoint has no MTP head")
    key = "mtp_layers_block_type"
    if "mtp_hybrid_override_pattern" in config and key not in config:
        key = "mtp_hybrid_override_pattern"
        pattern = str(config.values[key])
    else:
        pattern = "".join(config.choices(key, _SIGNS, ["attention", "moe"]))
    if "*" not in pattern or set(pattern) - set("*-E"):
        config.refuse(key, "must hold attention, and besides that only MLPs and experts")
    block = nemotron_h(
        config.with_values(
            hybrid_override_pattern=pattern, layers_block_type=None, num_hidden_layers=None
        )
    )
    return mtp_head(
        replace(
            model,
            names=replace(model.names, layers="mtp.layers"),
            layers=block.layers,
            without_mlp=block.without_mlp,
            mixture=block.mixture,
        ),
        range(len(pattern)),
        "mtp.",
        embedding_norm="mtp.layers.0.enorm",
        hidden_norm="mtp.layers.0.hnorm",
        joiner="mtp.layers.0.eh_proj",
        final_norm=f"mtp.layers.{len(pattern) - 1}.final_layernorm",
    )


def _pattern(config: Settings) -> str:
    """A sign for each layer. A lower `num_hidden_layers` keeps the first of them."""
    key = "hybrid_override_pattern"
    if key in config and "layers_block_type" not in config:
        pattern = config.values[key]
        if not isinstance(pattern, str) or not pattern or set(pattern) - set(_SIGNS.values()):
            config.refuse(key, "must be a string of M, *, - and E")
    else:
        usual = ["mamba", "moe", "attention", "mlp"]
        pattern = "".join(config.choices("layers_block_type", _SIGNS, usual))
    return pattern[: config.count("num_hidden_layers", len(pattern))]


def _mixture(config: Settings, pattern: str) -> Mixture:
    return replace(
        read_sigmoid_mixture(config, experts=8),
        names=MixtureNames(block="mixer."),
        dense_layers=frozenset(i for i, sign in enumerate(pattern) if sign != "E"),
        shared_size=config.count("moe_shared_expert_intermediate_size", 7688),
        latent_size=config.count("moe_latent_size") if "moe_latent_size" in config else None,
    )
