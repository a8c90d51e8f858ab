"""What a config says of a recurrent layer. No torch."""

import math
from dataclasses import dataclass
from typing import ClassVar

from lockstep.workers.architectures.settings import Settings

_MAX_HEADS = 4096
_MAX_TAPS = 16
_MAX_DIM = 1024
_SILU = dict.fromkeys(("silu", "swish"))


@dataclass(frozen=True, kw_only=True)
class LayerRecurrence:
    """A mixer that keeps a matrix for each head, and no pages."""

    # It rotates nothing, and has no window to give pages back from.
    rope: ClassVar[None] = None
    window: ClassVar[None] = None

    module: str  # below `{layers}.{index}.` in the checkpoint
    groups: int  # of heads that share their queries and keys
    heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution
    conv_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True, kw_only=True)
class LayerDeltaNet(LayerRecurrence):
    """A gated delta net."""

    fused: bool  # two matrices hold the six projections, group after group


@dataclass(frozen=True, kw_only=True)
class LayerMamba2(LayerRecurrence):
    """A Mamba2 mixer."""

    bias: bool  # of its two projections


def read_delta_net(config: Settings, fused: bool) -> LayerDeltaNet:
    """By the keys and the defaults of Qwen's configs."""
    for key in ("hidden_act", "output_gate_type"):
        config.choice(key, _SILU, "silu")
    groups = config.count("linear_num_key_heads", 16)
    heads = _at_most(config, "linear_num_value_heads", 32, _MAX_HEADS)
    if heads % groups:
        config.refuse("linear_num_key_heads", "must divide linear_num_value_heads")
    return LayerDeltaNet(
        module="linear_attn",
        groups=groups,
        heads=heads,
        key_dim=_at_most(config, "linear_key_head_dim", 128, _MAX_DIM),
        value_dim=_at_most(config, "linear_value_head_dim", 128, _MAX_DIM),
        taps=_at_most(config, "linear_conv_kernel_dim", 4, _MAX_TAPS),
        fused=fused,
    )


def read_mamba2(config: Settings) -> LayerMamba2:
    """By the keys and the defaults of Nemotron-H's config, where some have an older name too."""

    def key(older: str, newer: str) -> str:
        return older if older in config else newer

    config.choice("mamba_hidden_act", _SILU, "silu")
    groups_key = key("mamba_n_groups", "n_groups")
    groups = config.count(groups_key, 8)
    heads = _at_most(config, "mamba_num_heads", 128, _MAX_HEADS)
    if heads % groups:
        config.refuse(groups_key, "must divide mamba_num_heads")
    return LayerMamba2(
        module="mixer",
        groups=groups,
        heads=heads,
        key_dim=_at_most(config, "ssm_state_size", 128, _MAX_DIM),
        value_dim=_at_most(config, "mamba_head_dim", 64, _MAX_DIM),
        taps=_at_most(config, key("mamba_d_conv", "conv_kernel"), 4, _MAX_TAPS),
        conv_bias=config.flag(key("mamba_conv_bias", "use_conv_bias"), True),
        step_limits=_step_limits(config, key("mamba_dt_limit", "time_step_limit")),
        bias=config.flag("use_bias", False),
    )


def _at_most(config: Settings, key: str, default: int, most: int) -> int:
    if (value := config.count(key, default)) > most:
        config.refuse(key, f"must be at most {most}")
    return value


def _step_limits(config: Settings, key: str) -> tuple[float, float]:
    given = config.values[key] if key in config else [0.0, math.inf]
    # JSON has no infinity, so `transformers` 5 writes this object in its place.
    infinity = {"__float__": "Infinity"}
    match [math.inf if x == infinity else x for x in given] if isinstance(given, list) else given:
        case [int() | float() as low, int() | float() as high] if 0 <= low < high:
            return float(low), float(high)
    config.refuse(key, "must be two rising numbers, from 0 up")
