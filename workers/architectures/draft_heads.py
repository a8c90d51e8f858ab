"""Draft heads, which guess a model's next tokens from its hidden states. No torch.

At position `i` a head reads the model's hidden state there and the embedding of token `i + 1`, and
gives the logits of token `i + 2`. For a further guess its own output stands for the hidden state.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from lockstep.workers.architectures.architecture import Architecture

# DeepSeek's and GLM's checkpoints hold a second copy of each table, and `transformers` saves
# shared experts even where they have no size.
_UNUSED = ("embed_tokens", r"shared_head\.head", "shared_experts", "rotary_emb")


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """Some layers of a decoder, and how they get their input. The strings are tensors' names."""

    architecture: Architecture  # its `vocab_size` counts the tokens that the head can guess
    layers: range
    hidden_norm: str
    # MTP: the layers start from `joiner([embedding_norm(embedding), hidden_norm(hidden)])`.
    # EAGLE-3 has neither: the first attention reads the two normed halves side by side.
    embedding_norm: str | None = None
    joiner: str | None = None
    normed_residual: bool = False  # with no joiner, the layers start from `hidden_norm(hidden)`
    normed_output: bool = True  # a further guess reads its output after the final norm

    # The hidden state is the model's after its final norm, or else `fc` of its residual stream
    # after each of so many layers. Those may first be normed, as one vector or each alone.
    taps: tuple[int, ...] = ()
    tap_norm: Literal["together", "apart"] | None = None
    own_tables: bool = False  # it may have its own embedding and its own matrix for logits


def mtp_head(
    model: Architecture,
    layers: range,
    at: str,
    *,
    embedding_norm: str,
    hidden_norm: str,
    joiner: str,
    final_norm: str,
) -> DraftHead:
    """A head that lies in its model's checkpoint, under `at`, and shares that model's tables."""
    others = rf"(?!{re.escape(at)}).*|.*\.({'|'.join(_UNUSED)})\..*"
    names = replace(model.names, ignored=others, final_norm=final_norm)
    return DraftHead(
        architecture=replace(model, names=names),
        layers=layers,
        hidden_norm=hidden_norm,
        embedding_norm=embedding_norm,
        joiner=joiner,
    )
