"""What a family says about its experts: their routing, their shapes and their names. No torch."""

from dataclasses import dataclass, replace

from lockstep.workers.architectures.settings import Settings

_MAX_EXPERTS = 1024
_MAX_GROUPS = 64


@dataclass(frozen=True)
class MixtureNames:
    """Module names in the checkpoint. None means that there is no such module."""

    block: str = "mlp."  # This comes after `{layers}.{index}.`, and before all of the rest.
    stacked_block: str | None = None  # `block` where the experts are stacked, if that differs
    router: str = "gate"
    expert_scales: str | None = None  # a vector that multiplies each expert's share

    # Below `experts.{index}.`: the gate, which only a gated MLP has, then up and down.
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # How the tensors that stack every expert, such as `experts.gate_up_proj`, are laid out.
    transposed: bool = False  # [experts, inputs, outputs]
    either_way: bool = False  # some checkpoints are transposed, which only their shapes tell
    interleaved: bool = False  # The gate's outputs and up's alternate.

    shared: str = "shared_experts"  # holds the modules of `expert`
    shared_gate: str | None = None  # The sigmoid of its one output multiplies the shared expert's.
    latent_in: str = "fc1_latent_proj"
    latent_out: str = "fc2_latent_proj"


@dataclass(frozen=True)
class BesideDense:
    """The norms of experts that run beside a layer's dense MLP, from the same residual stream."""

    router_scale: str = "router.scale"  # with 1 / sqrt(hidden), the weight of the router's norm
    norm: str = "pre_feedforward_layernorm_2"
    out_norm: str = "post_feedforward_layernorm_2"
    dense_out_norm: str = "post_feedforward_layernorm_1"


@dataclass(frozen=True)
class Mixture:
    """MLPs, of which each token picks a few. They are gated and activated as the dense ones are."""

    experts: int
    picks: int
    size: int
    renormalize: bool  # the picked experts' shares add up to 1, before any scale
    dense_layers: frozenset[int] = frozenset()
    names: MixtureNames = MixtureNames()

    # A share is a sigmoid and not a softmax, and the router's correction bias sways the choice.
    sigmoid: bool = False
    groups: int = 1  # The experts form so many runs, and a token picks within its best few.
    kept_groups: int = 1
    scale: float = 1.0  # multiplies every share

    bias: bool = False  # of the router and the experts
    clamp: tuple[float, float] | None = None  # `alpha` and `limit` of a `ClampedSwiglu`
    shared_size: int = 0  # of an MLP that every token also passes through
    latent_size: int | None = None  # the experts' width, if the stream is projected down for them
    beside_dense: BesideDense | None = None


def read_mixture(
    config: Settings,
    experts: int | None,
    size: int,
    renormalize: bool,
    picks_key: str = "num_experts_per_tok",
) -> Mixture:
    """`experts` is the default. Configs name their number in three ways."""
    key = next((k for k in ("n_routed_experts", "num_experts") if k in config), "num_local_experts")
    experts, picks = config.count(key, experts), config.count(picks_key)
    if experts > _MAX_EXPERTS:
        config.refuse(key, f"must be at most {_MAX_EXPERTS}")
    if picks > experts:
        config.refuse(picks_key, f"must be at most {key}")
    return Mixture(experts, picks, size, renormalize)


def read_sigmoid_mixture(config: Settings, experts: int | None = None) -> Mixture:
    """DeepSeek-V3's routing. The family gives the defaults, and any shared expert."""
    config.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    config.choice("topk_method", {"noaux_tc": None}, "noaux_tc")
    size = config.count("moe_intermediate_size")
    mixture = read_mixture(config, experts, size, config.flag("norm_topk_prob", False))
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    if groups > _MAX_GROUPS:
        config.refuse("n_group", f"must be at most {_MAX_GROUPS}")
    if groups > 1 and (mixture.experts % groups or mixture.experts < 2 * groups):
        config.refuse("n_group", "must divide the experts into equal groups of two or more")
    if kept > groups or kept * (mixture.experts // groups) < mixture.picks:
        config.refuse("topk_group", "must be at most n_group, and hold num_experts_per_tok experts")
    scale = config.real("routed_scaling_factor")
    return replace(mixture, sigmoid=True, groups=groups, kept_groups=kept, scale=scale)
