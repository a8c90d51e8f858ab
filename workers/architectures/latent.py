"""Latent attention (MLA): what a config says of it. No torch."""

from dataclasses import dataclass, replace

from lockstep.kernels.arithmetic import log, power
from lockstep.workers.architectures.architecture import LayerAttention
from lockstep.workers.architectures.rope import read_rope, rope_settings
from lockstep.workers.architectures.settings import Settings

_MAX_WIDTH = 1024  # of the latent, and of each part of a head


@dataclass(frozen=True, kw_only=True)
class LayerLatentAttention(LayerAttention):
    """Every head's key and value are projections of one latent. All heads share a rotated key."""

    latent: int
    query_rank: int | None  # the width that queries pass through, if any
    plain_dim: int  # the part of a query or key that is not rotated
    rotated_dim: int
    value_dim: int
    norm_eps: float = 1e-6  # `transformers` gives the inner norms this, whatever the model's is


def read_latent_attention(config: Settings) -> LayerLatentAttention:
    """The family gives the defaults."""
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    latent, plain, rotated, value = map(config.count, keys)
    for key in keys:
        if config.count(key) > _MAX_WIDTH:
            config.refuse(key, f"must be at most {_MAX_WIDTH}")
    if rotated % 2 or rotated < 4:
        config.refuse("qk_rope_head_dim", "must be even, and at least 4")
    rope, settings = read_rope(config, rotated), rope_settings(config)
    if rope.dim != rotated or rope.still_pairs:
        settings.refuse("partial_rotary_factor", "must be 1 in latent attention")
    scale = power(plain + rotated, -0.5)
    if rope.scaling and settings.values.get("mscale_all_dim"):
        growth = 1 + 0.1 * settings.real("mscale_all_dim") * log(max(settings.real("factor"), 1.0))
        scale = scale * growth * growth
    return LayerLatentAttention(
        scale,
        replace(rope, interleaved=config.flag("rope_interleave", False)),
        latent=latent,
        query_rank=config.count("q_lora_rank") if "q_lora_rank" in config else None,
        plain_dim=plain,
        rotated_dim=rotated,
        value_dim=value,
    )
