"""Rotary position settings, read from configs as both older and current `transformers` write them.

The tables that they describe are made in `workers/models/blocks/rope_tables.py`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from lockstep.kernels.arithmetic import log
from lockstep.workers.architectures.settings import Settings

_BASE_KEYS = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True)
class LinearScaling:
    """Every frequency is divided by `factor`."""

    factor: float


@dataclass(frozen=True)
class Dynamic:
    """The base grows with the context, once that is longer than `trained`."""

    factor: float
    trained: int


@dataclass(frozen=True)
class Llama3:
    """Pairs that turn under `slow` times in `trained` positions are divided by `factor`.

    Those that turn over `fast` times are kept, and those between are blended by their turns.
    """

    factor: float
    trained: int
    slow: float
    fast: float


@dataclass(frozen=True)
class Yarn:
    """As `Llama3`, but blended by pair index. `truncate` rounds the blend's ends outward."""

    factor: float
    trained: int
    slow: float
    fast: float
    truncate: bool


@dataclass(frozen=True)
class LongRope:
    """A divisor for each pair: `short` for a context of up to `trained`, otherwise `long`."""

    trained: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True)
class QueryGrowth:
    """A query is multiplied by `1 + rate * ln(1 + position // trained)`."""

    rate: float
    trained: int


@dataclass(frozen=True)
class Rope:
    """The rotation of each head's first `dim` values."""

    dim: int
    theta: float
    interleaved: bool = False
    scaling: LinearScaling | Dynamic | Llama3 | Yarn | LongRope | None = None
    amplitude: float = 1.0  # multiplies cos and sin
    still_pairs: int = 0  # so many of the slowest pairs do not turn
    axes: tuple[int, ...] = ()  # under M-RoPE, as in `Rotary`

    def context_limit(self, max_positions: int) -> int:
        """The longest context, given that some scalings leave `max_positions` unscaled."""
        match self.scaling:
            case LinearScaling(factor) | Dynamic(factor):
                return int(max_positions * factor)
            case Yarn(factor, trained):
                return int(trained * factor)
        return max_positions


def override_rope(config: Settings, overrides: Settings) -> dict[str, object]:
    """`config` under `overrides`, whichever way each spells RoPE. A new scaling keeps the base."""
    if overrides.values.keys().isdisjoint(("rope_scaling", "rope_parameters", *_BASE_KEYS)):
        return {**config.values, **overrides.values}
    return {**_spelt_apart(config), **_spelt_apart(overrides)}


def _spelt_apart(config: Settings) -> Mapping[str, object]:
    """With the base and the scaling under keys of their own, as `transformers` 4 wrote them."""
    values = dict(config.values)
    nested = config.section("rope_parameters")
    values.pop("rope_parameters", None)
    if "sliding_attention" in nested:  # the plain keys are for layers that see the whole context
        values["rope_parameters"] = {"sliding_attention": nested.values["sliding_attention"]}
    if "sliding_attention" in nested or "full_attention" in nested:
        nested = nested.section("full_attention")
    for section in (nested, config.section("rope_scaling")):
        values |= {key: section.values[key] for key in _BASE_KEYS if key in section}
        if scaling := {k: value for k, value in section.values.items() if k not in _BASE_KEYS}:
            values["rope_scaling"] = scaling
    return values


def rope_settings(config: Settings) -> Settings:
    """One flat object from the three places where a config may keep these settings."""
    outer = (*_BASE_KEYS, "max_position_embeddings")
    settings = config.section("rope_parameters")
    if config.values.get("rope_scaling"):
        # Beside `rope_parameters` it is an override, which replaces the scaling but not the base.
        kept = {key: settings.values[key] for key in outer if key in settings}
        settings = config.section("rope_scaling").with_defaults(**kept)
    settings = settings.with_defaults(
        rope_type=settings.values.get("type"), **{key: config.values.get(key) for key in outer}
    )
    if "original_max_position_embeddings" in config:
        trained = config.count("original_max_position_embeddings")
        return settings.with_values(original_max_position_embeddings=trained)
    return settings


def split_by_window(config: Settings, local_theta: float) -> tuple[Settings, Settings]:
    """The config as layers without a window read their rotation from it, and as those with one do.

    The plain keys are for the first kind. The second has no scaling unless it is given its own.
    """
    by_kind = config.section("rope_parameters").values
    local = config.with_values(
        rope_parameters=by_kind.get("sliding_attention"), rope_scaling=None, rope_theta=local_theta
    )
    return config.with_values(rope_parameters=by_kind.get("full_attention")), local


def with_default_scaling(config: Settings, scaling: Mapping[str, object]) -> Settings:
    """For a family that is scaled unless its config says otherwise, in either spelling."""
    if "rope_parameters" in config or "rope_scaling" in config.values:
        return config
    return config.with_values(rope_parameters=scaling)


def read_rope(config: Settings, head_dim: int) -> Rope:
    """The rotation that a config describes."""
    settings = rope_settings(config)
    if settings.values["rope_type"] == "proportional":
        return _proportional(settings, head_dim)
    dim = int(head_dim * settings.real("partial_rotary_factor", 1.0))
    if dim % 2 or not 2 < dim <= head_dim:
        settings.refuse("partial_rotary_factor", f"cannot rotate {dim} of {head_dim} values")
    rope = Rope(dim, _theta(settings))
    unscaled = None if "factor" in settings else "default"
    return settings.choice("rope_type", _SCALINGS, unscaled)(rope, settings)


def _theta(settings: Settings) -> float:
    if (theta := settings.real("rope_theta", 10_000.0)) <= 1:
        settings.refuse("rope_theta", "must be above 1")
    return theta


def _proportional(settings: Settings, head_dim: int) -> Rope:
    """The pairs and frequencies are those of the whole head, but only the fastest pairs turn."""
    pairs = int(head_dim * settings.real("partial_rotary_factor", 1.0) // 2)
    if head_dim % 2 or not 0 < 2 * pairs <= head_dim:
        settings.refuse("partial_rotary_factor", f"cannot rotate {2 * pairs} of {head_dim} values")
    rope = Rope(head_dim, _theta(settings), still_pairs=head_dim // 2 - pairs)
    return _linear(rope, settings) if "factor" in settings else rope


def _trained(settings: Settings) -> int:
    default = settings.count("max_position_embeddings")
    return settings.count("original_max_position_embeddings", default, least=2)


def _factor(settings: Settings) -> float:
    return settings.real("factor", settings.count("max_position_embeddings") / _trained(settings))


def _linear(rope: Rope, settings: Settings) -> Rope:
    return replace(rope, scaling=LinearScaling(settings.real("factor")))


def _dynamic(rope: Rope, settings: Settings) -> Rope:
    trained = settings.count("max_position_embeddings")
    return replace(rope, scaling=Dynamic(settings.real("factor"), trained))


def _llama3(rope: Rope, settings: Settings) -> Rope:
    slow, fast = settings.real("low_freq_factor"), settings.real("high_freq_factor")
    if fast < slow:
        settings.refuse("high_freq_factor", "must be at least low_freq_factor")
    return replace(rope, scaling=Llama3(settings.real("factor"), _trained(settings), slow, fast))


def _yarn(rope: Rope, settings: Settings) -> Rope:
    factor = _factor(settings)
    growth = 0.1 * log(max(factor, 1.0))
    amplitude = 1 + growth
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        above, below = settings.real("mscale"), settings.real("mscale_all_dim")
        amplitude = (1 + growth * above) / (1 + growth * below)
    # DeepSeek-R1-0528-Qwen3-8B is written for vLLM, which reads this key. `transformers` does not.
    amplitude *= settings.real("attn_factor", 1.0)
    slow, fast = settings.real("beta_slow", 1), settings.real("beta_fast", 32)
    scaling = Yarn(factor, _trained(settings), slow, fast, settings.flag("truncate", True))
    return replace(rope, scaling=scaling, amplitude=settings.real("attention_factor", amplitude))


def _longrope(rope: Rope, settings: Settings) -> Rope:
    trained = _trained(settings)
    amplitude = math.sqrt(1 + log(max(_factor(settings), 1.0)) / log(trained))
    short, long = (settings.reals(key, rope.dim // 2) for key in ("short_factor", "long_factor"))
    scaling = LongRope(trained, short, long)
    return replace(rope, scaling=scaling, amplitude=settings.real("attention_factor", amplitude))


_SCALINGS: dict[str, Callable[[Rope, Settings], Rope]] = {
    "default": lambda rope, settings: rope,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
