"""What a family says about its vision tower, and what pictures change in its decoder. No torch."""

from dataclasses import dataclass, replace
from typing import Literal

from lockstep.kernels.arithmetic import power
from lockstep.protos.errors import ConfigError
from lockstep.protos.pictures import TowerFamily
from lockstep.workers.architectures.architecture import (
    Architecture,
    LayerAttention,
    TensorNames,
    split_hidden,
)
from lockstep.workers.architectures.projections import Projection
from lockstep.workers.architectures.rope import Rope
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.architectures.shares import split_layers


@dataclass(frozen=True)
class Patches:
    """The matrix that embeds a patch, and the pixels that it expects."""

    name: str
    size: int
    has_bias: bool
    # The sizes ahead of [size, size] in a convolution's filter: the colours, then any frames.
    # Without them it is a plain matrix, whose inputs are a patch's pixels with the colours last.
    filter_shape: tuple[int, ...]
    # The image processor's defaults. Without them it does not normalize unless it is told to.
    mean: tuple[float, ...] | None = (0.5,) * 3
    std: tuple[float, ...] | None = (0.5,) * 3
    doubled: bool = False  # the tower itself then maps `x` to `2 * x - 1`


@dataclass(frozen=True)
class Positions:
    """Learned vectors that are added to the patches."""

    # "grid" has one for each place in a square, and "stretched" interpolates that square to fit.
    # "by_axis" has a table for x and one for y.
    kind: Literal["grid", "stretched", "by_axis"]
    tensor: str
    side: int


@dataclass(frozen=True)
class TokenNorm:
    """A norm of a merged token. Without a name it has no weight."""

    name: str | None
    kind: Literal["rms", "layer"]
    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Merger:
    """From a square of patches to a vector of the decoder's width, in the order of these fields."""

    patch_norm: str | None = None
    averages: bool = False  # or else the patches are laid side by side
    standardized: str | None = None  # the module of Gemma 4's `std_bias` and `std_scale`
    token_norm: TokenNorm | None = None
    matrices: tuple[Projection, ...] = ()  # with GELU between them


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A vision transformer and its projector."""

    family: TowerFamily
    token_id: int
    blocks: Architecture  # only its layers are used
    modules: tuple[str, ...]  # the checkpoint's modules that it is made of
    patches: Patches
    positions: Positions | None = None
    merge: int
    side: int | None = None
    # The layers in `windowed` see only within squares of `window` tokens a side.
    window: int = 0
    windowed: frozenset[int] = frozenset()
    # Each half of a head turns within itself, the first by x. Otherwise y has the first pairs.
    turns_by_halves: bool = False
    clipped: bool = False  # each matrix of a layer has bounds for its inputs and its outputs
    merger: Merger
    # Each of these reads the stream after one layer. The nth is added after the decoder's nth.
    deepstack: tuple[tuple[int, Merger], ...] = ()

    # The rest is about the decoder.
    axes: tuple[int, ...] = ()  # M-RoPE's, for each rotary pair
    sees_whole: Literal["nowhere", "in windows", "everywhere"] = "nowhere"  # a token, its picture
    stand_in_id: int = 0  # the token that a picture's rows have for per-layer embeddings

    @property
    def token_patches(self) -> int:
        return self.merge * self.merge

    @property
    def width(self) -> int:
        """Of the decoder."""
        return self.merger.matrices[-1].outputs

    def check_stages(self, layers: int, stages: int) -> None:
        """Refuse a pipeline whose first stage, which has the tower, lacks a layer that reads it."""
        if (first := split_layers(layers, stages)[1]) < len(self.deepstack):
            raise ConfigError(
                f"pipeline_parallel_size={stages} leaves the first stage {first} layers, and "
                f"pictures enter the first {len(self.deepstack)} (deepstack_visual_indexes); use "
                "fewer stages, or --language-model-only"
            )

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that a picture makes."""
        side = self.patches.size * self.merge
        return height // side, width // side


def plain_blocks(
    config: Settings, names: TensorNames, heads_key: str, layers_key: str, theta: float | None
) -> Architecture:
    """Layers with biases and layer norms. With `theta`, half of the pairs turn by each axis."""
    heads, hidden = config.count(heads_key), config.count("hidden_size")
    head_dim = split_hidden(config, "hidden_size", heads_key)
    layer = LayerAttention(power(head_dim, -0.5), axial_rope(config, head_dim, theta), causal=False)
    return Architecture(
        names=names,
        vocab_size=0,
        max_positions=0,
        embedding_size=hidden,
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        layers=(layer,) * config.layer_count(layers_key),
        tied_head=False,
        norm="layer",
        norm_eps=1e-6,
        activation="gelu_tanh",
        gated_mlp=False,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def axial_rope(config: Settings, head_dim: int, theta: float | None) -> Rope | None:
    """The rotation of one axis, which has half of a head."""
    if theta is None:
        return None
    if head_dim % 4:
        config.refuse("hidden_size", f"gives heads of {head_dim}, which two axes cannot divide")
    return Rope(head_dim // 2, config.section("rope_parameters").real("rope_theta", theta))


def taking_pictures(model: Architecture, tower: Tower) -> Architecture:
    """The decoder as it is beside its tower. On text it computes what it does alone."""

    def amended(layer: LayerAttention) -> LayerAttention:
        whole = tower.sees_whole == "everywhere" or (
            tower.sees_whole == "in windows" and layer.window is not None
        )
        rope = layer.rope and replace(layer.rope, axes=tower.axes)
        return replace(layer, rope=rope, sees_ahead=whole)

    layers = (amended(x) if isinstance(x, LayerAttention) else x for x in model.layers)
    return replace(model, layers=tuple(layers))
