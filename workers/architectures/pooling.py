"""How a model that does not generate turns an input's rows into a vector or scores. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from lockstep.kernels.interface import Activation
    from lockstep.kernels.spans import PoolMode

# The key of config.json under which `loading/pooling.py` leaves what other files and options say.
SECTION = "lockstep_pooling"


@dataclass(frozen=True)
class Dense:
    """A matrix of the head."""

    name: str
    outputs: int
    has_bias: bool = True
    activation: "Activation | Literal['tanh'] | None" = None


@dataclass(frozen=True)
class HeadNorm:
    """A layer norm of the head."""

    name: str
    eps: float
    has_bias: bool = True


@dataclass(frozen=True)
class TokenGap:
    """The logit that a language model gives to one token, less that of another if there is one."""

    true_id: int
    false_id: int | None


HeadStage = Dense | HeadNorm | TokenGap


@dataclass(frozen=True)
class Pooler:
    """The part that the ranks compute: the pools side by side, and then each stage in turn."""

    modes: tuple["PoolMode", ...]
    stages: tuple[HeadStage, ...] = ()
    folders: tuple[str, ...] = ()  # each has weights of its own, whose names begin with its name

    @property
    def reads_one_row(self) -> bool:
        return self.modes in (("first",), ("last",))

    @property
    def modules(self) -> list[str]:
        return [stage.name for stage in self.stages if not isinstance(stage, TokenGap)]

    def width(self, hidden_size: int) -> int:
        """The number of values that it gives."""
        width = len(self.modes) * hidden_size
        for stage in self.stages:
            if not isinstance(stage, HeadNorm):
                width = stage.outputs if isinstance(stage, Dense) else 1
        return width


@dataclass(frozen=True)
class Pooling:
    """A pooler, and what the request layer does before it and after it."""

    pooler: Pooler
    labels: tuple[str, ...] = ()  # none in an embedder
    # What `use_activation` applies, and whether that happens for a request that does not say.
    activation: Literal["normalize", "sigmoid", "softmax"] = "normalize"
    activates: bool = False
    dimensions: int | None = None
    max_length: int | None = None  # the default of `max_model_len`
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # the name of one
    pools_prompt: bool = True
    lower_case: bool = False
    # Set if inputs go through the chat template, to that template's further arguments.
    template_arguments: Mapping[str, object] | None = None
    pad_id: int | None = None  # a decoder's classifier reads the last token that is not this one
