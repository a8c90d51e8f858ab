"""What a family says about a model: its shapes, its options and its tensors' names. No torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from lockstep.protos.config import DType
from lockstep.protos.errors import ConfigError
from lockstep.workers.architectures.layer_inputs import LayerInputs
from lockstep.workers.architectures.minifloats import MinifloatFormat
from lockstep.workers.architectures.mixture import Mixture
from lockstep.workers.architectures.pooling import Pooling
from lockstep.workers.architectures.quantization import IntegerFormat
from lockstep.workers.architectures.recurrent import LayerRecurrence
from lockstep.workers.architectures.rope import QueryGrowth, Rope
from lockstep.workers.architectures.settings import Settings

if TYPE_CHECKING:
    from lockstep.kernels.interface import Activation

ACTIVATIONS: dict[str, "Activation"] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class TensorNames:
    """Module names in the checkpoint, by default Llama's. None means there is no such module."""

    # Stripped from each name in the checkpoint, in turn, where present.
    prefixes: tuple[str, ...] = ("model.",)
    renamed: tuple[tuple[str, str], ...] = ()  # then, other starts of names, each with ours
    # A regular expression for tensors that carry nothing that we need.
    ignored: str = r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]

    embedding: str = "embed_tokens"
    positions: str | None = None
    token_types: str | None = None
    # It acts on the stream itself, and a first layer that norms before its mixer then does not.
    embedding_norm: str | None = None
    distance_bias: str | None = None  # MPNet's table, which all layers share
    project_in: str | None = None
    project_out: str | None = None
    final_norm: str | None = "norm"
    head: str = "lm_head"

    # The rest are below `{layers}.{index}.`
    layers: str = "layers"
    mixer_norm: str | None = "input_layernorm"
    # One name alone, here and in `mlp_in`, holds the parts one after another.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    q_norm: str | None = None
    k_norm: str | None = None
    sinks: str | None = None  # a tensor: each head's score for attending to nothing
    attention_out: str = "self_attn.o_proj"
    mixer_out_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    gate_is_last: bool = False  # where one name holds the gate and the other half
    mlp_out: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    layer_scale: str | None = None  # a tensor of one value, which multiplies the layer's output


@dataclass(frozen=True)
class LayerAttention:
    """The part of attention that may differ from layer to layer."""

    scale: float
    rope: Rope | None = None
    window: int | None = None
    head_dim: int | None = None  # None, here and in `kv_heads`, means the model's
    kv_heads: int | None = None
    # Q's module holds each head's query and then its gate, whose sigmoid scales the head's output.
    gated: bool = False
    values_from_keys: bool = False  # K's module gives V as well
    cache_of: int | None = None  # the earlier layer whose keys and values it reads, having none
    query_growth: QueryGrowth | None = None
    inputs: int | None = None  # what Q, K and V read, if it is wider than the residual stream
    causal: bool = True  # if not, it sees a whole sequence at once and keeps no pages
    sees_ahead: bool = False  # a picture's rows see each other both ways
    heads_parts: int = 1  # its heads can be attended in so many calls, one after another


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A stack of transformer layers, which generates unless it has a `pooling`."""

    names: TensorNames
    vocab_size: int
    max_positions: int
    embedding_size: int  # differs from `hidden_size` only with `names.project_in`
    hidden_size: int
    mlp_size: int
    mlp_sizes: tuple[int, ...] = ()  # each layer's, where they differ
    heads: int
    kv_heads: int
    head_dim: int
    # Each layer's mixer. A layer has a mixer, an MLP or both.
    layers: tuple[LayerAttention | LayerRecurrence | None, ...]
    without_mlp: frozenset[int] = frozenset()

    tied_head: bool
    embedding_scale: float = 1.0
    position_offset: int = 0  # unused rows at the start of `names.positions`
    token_types: int = 0  # the rows of `names.token_types`
    layer_inputs: LayerInputs | None = None
    update_scale: float = 1.0  # multiplies what a mixer or an MLP adds to the residual stream
    logit_scale: float = 1.0

    norm: Literal["rms", "layer"]
    norm_eps: float
    norm_offset: float = 0.0  # added to every norm's weight
    norm_weights: bool = True  # without them, the checkpoint has nothing under the norms' names
    norm_bias: bool = True  # of a layer norm
    post_norm: bool = False  # `x = norm(x + f(x))` instead of `x = x + f(norm(x))`

    activation: "Activation"
    gated_mlp: bool
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    mlp_out_bias: bool = False  # on the last matrix, even without `mlp_bias`
    qkv_clip: float | None = None
    norms_span_heads: bool = False  # Q's and K's norms take all the heads together
    value_norm: bool = False  # each head of V gets a norm that has no weight
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    pooling: Pooling | None = None
    mixture: Mixture | None = None
    integers: IntegerFormat | None = None  # of a quantized checkpoint
    unstated_dtype: DType = "float32"  # the weights' type where config.json names none
    minifloats: MinifloatFormat | None = None  # of one in FP8 or FP4

    @property
    def attention_layers(self) -> tuple[LayerAttention, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, LayerAttention))

    @property
    def is_causal(self) -> bool:
        """An encoder is not, and has no pages."""
        return all(layer.causal for layer in self.attention_layers)

    @property
    def takes_whole_prompts(self) -> bool:
        """Whether all of a prompt must be in one step, so that none of it can be cached."""
        if self.pooling is None:
            return False
        return not self.is_causal or self.pooling.pooler.modes != ("last",)

    @property
    def output_size(self) -> int:
        """The values that a logit row gives."""
        return self.pooling.pooler.width(self.hidden_size) if self.pooling else self.vocab_size

    @property
    def is_recurrent(self) -> bool:
        """Whether a sequence needs a state slot as well as pages."""
        return any(isinstance(layer, LayerRecurrence) for layer in self.layers)

    def check_stages(self, stages: int) -> None:
        """Refuse a pipeline if a layer needs more of the earlier ones than the residual stream."""
        needs = {
            "share KV caches (num_kv_shared_layers)": any(
                layer.cache_of is not None for layer in self.attention_layers
            ),
            "have embeddings of their own (hidden_size_per_layer_input)": self.layer_inputs,
        }
        if stages > 1 and any(needs.values()):
            raise ConfigError(
                f"pipeline_parallel_size={stages} cannot divide a model whose layers "
                f"{' and '.join(filter(needs.get, needs))}; use tensor_parallel_size"
            )

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers


def without_towers(model: Architecture, *towers: str) -> Architecture:
    """The text model in a multimodal checkpoint, whose modules named `towers` are left unread."""
    prefixes = ("model.", "language_model.", "model.")
    ignored = rf"{model.names.ignored}|({'|'.join(towers)})\..*"
    return replace(model, names=replace(model.names, prefixes=prefixes, ignored=ignored))


def sliding_layers(config: Settings, default: list[bool]) -> list[bool]:
    """Whether each layer has a window: by `layer_types`, or `default` in an older config."""
    if "layer_types" not in config:
        return default
    kinds = config.values["layer_types"]
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != len(default):
        config.refuse("layer_types", f"must be a list of {len(default)}, one for each layer")
    if any(kind not in known for kind in kinds):
        config.refuse("layer_types", f"may hold only {' and '.join(known)}")
    return [kind == "sliding_attention" for kind in kinds]


def split_hidden(config: Settings, hidden_key: str, heads_key: str) -> int:
    """The size of a head, for a config that does not state it."""
    head_dim, rest = divmod(config.count(hidden_key), config.count(heads_key))
    if rest:
        config.refuse(heads_key, f"must divide {hidden_key}")
    return head_dim
