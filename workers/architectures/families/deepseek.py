"""DeepSeek-V3 and GLM-4's mixtures: sigmoid routing and shared experts after a few dense layers.

All but `glm4_moe` have latent attention.
"""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.draft_heads import DraftHead, mtp_head
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.latent import read_latent_attention
from lockstep.workers.architectures.mixture import read_sigmoid_mixture
from lockstep.workers.architectures.settings import Settings

_MAX_FURTHER_LAYERS = 64


def deepseek_v3(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=4096,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
        routed_scaling_factor=2.5,
        n_group=8,
        topk_group=4,
    )
    dense = range(config.count("first_k_dense_replace", 3, least=0))
    return _with_experts(_latent(config), config, 256, dense)


def glm4_moe(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=131_072,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        num_experts_per_tok=8,
        moe_intermediate_size=1408,
        routed_scaling_factor=1.0,
    )
    model = replace(llama(config), attention_out_bias=False)
    if config.flag("use_qk_norm", False):
        names = replace(model.names, q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
        model = replace(model, names=names)
    dense = range(config.count("first_k_dense_replace", 1, least=0))
    return _with_experts(model, config, 128, dense)


def glm4_moe_lite(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=202_752,
        rms_norm_eps=1e-5,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        num_experts_per_tok=4,
        moe_intermediate_size=1536,
        routed_scaling_factor=1.8,
    )
    model = _latent(config)
    count, known = len(model.layers), ("dense", "sparse")
    kinds = config.values.get("mlp_layer_types") or ["dense", *["sparse"] * (count - 1)]
    if not isinstance(kinds, list) or len(kinds) != count or any(x not in known for x in kinds):
        config.refuse("mlp_layer_types", f"must be a list of {count}, each dense or sparse")
    dense = [i for i, kind in enumerate(kinds) if kind == "dense"]
    return _with_experts(model, config, 64, dense)


def mtp(config: Settings, model: Architecture) -> DraftHead:
    """One more layer like the model's last, numbered on from it."""
    if not _further_layers(config):
        config.refuse("num_nextn_predict_layers", "says that this checkpoint has no MTP head")
    count, mixture = len(model.layers), model.mixture
    if mixture and config.count("first_k_dense_replace", 0, least=0) > count:
        mixture = replace(mixture, dense_layers=frozenset({count}))
    at = f"layers.{count}."
    return mtp_head(
        replace(model, layers=(*model.layers, model.layers[-1]), mixture=mixture),
        range(count, count + 1),
        at,
        embedding_norm=f"{at}enorm",
        hidden_norm=f"{at}hnorm",
        joiner=f"{at}eh_proj",
        final_norm=f"{at}shared_head.norm",
    )


def _latent(config: Settings) -> Architecture:
    config = config.with_defaults(kv_lora_rank=512, qk_rope_head_dim=64, rope_interleave=True)
    layer = read_latent_attention(config)
    model = llama(config.with_values(head_dim=layer.rotated_dim, num_key_value_heads=None))
    head_dim = layer.plain_dim + layer.rotated_dim
    return replace(model, head_dim=head_dim, layers=(layer,) * len(model.layers))


def _further_layers(config: Settings) -> int:
    """How many layers predict further tokens. They are numbered on from the model's own."""
    key = "num_nextn_predict_layers"
    config = config.with_alias(key, "num_mtp_layers")
    if (count := config.count(key, 1, least=0)) > _MAX_FURTHER_LAYERS:
        config.refuse(key, f"must be at most {_MAX_FURTHER_LAYERS}")
    return count


def _with_experts(
    model: Architecture, config: Settings, experts: int, dense: range | list[int]
) -> Architecture:
    """`experts` is their default number, and the layers in `dense` have none."""
    if config.count("moe_layer_freq", 1) != 1:
        config.refuse("moe_layer_freq", "is not supported")
    config, count = config.with_defaults(norm_topk_prob=True), len(model.layers)
    mixture = read_sigmoid_mixture(config, experts)
    mixture = replace(
        mixture,
        shared_size=mixture.size * config.count("n_shared_experts", 1, least=0),
        dense_layers=frozenset(dense[:count]),
    )
    further = range(count, count + _further_layers(config))
    ignored = [model.names.ignored, *(rf"layers\.{index}\..*" for index in further)]
    if not mixture.shared_size:  # `transformers` saves matrices with nothing in them.
        ignored.append(r".*\.shared_experts\..*")
    return replace(model, mixture=mixture, names=replace(model.names, ignored="|".join(ignored)))
