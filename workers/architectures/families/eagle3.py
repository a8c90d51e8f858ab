"""EAGLE-3 heads, as their authors, SpecForge, ModelOpt and `speculators` save them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.draft_heads import DraftHead
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.mistral import with_window
from lockstep.workers.architectures.families.qwen import qwen3
from lockstep.workers.architectures.settings import Settings

_LAYER_TYPES = {"llama": llama, "qwen3": qwen3}
_TAPS = "eagle_aux_hidden_state_layer_ids"
# `t2d` is the inverse of the vocabulary's map, and the verifier's tensors serve only in training.
_UNUSED = r"t2d|verifier_(lm_head|norm)\.weight|.*rotary_emb\..*"


def is_eagle3(hf_config: Mapping[str, object]) -> bool:
    """Whether a draft's config.json is that of a head, and not of a whole model."""
    keys = ("draft_vocab_size", "speculators_model_type", "eagle_config")
    return any(key in hf_config for key in keys) or "Eagle3" in str(hf_config.get("architectures"))


def eagle3_head(config: Settings, served: Architecture) -> DraftHead:
    """The head of a config.json, or a `ModelError` that says why it cannot draft for this model."""
    layer_config = config
    if "speculators_model_type" in config:
        config.choice("speculators_model_type", {"eagle3": None})
        layer_config = config.section("transformer_layer_config").with_defaults(model_type="qwen3")
    elif "LlamaForCausalLMEagle3" in str(config.values.get("architectures")):
        # SpecForge builds Llama layers even where it keeps the served model's `model_type`.
        layer_config = config.with_values(model_type="llama")
    config = config.with_values(**config.section("eagle_config").values)
    layers = layer_config.choice("model_type", _LAYER_TYPES)(layer_config)
    layers = with_window(layers, layer_config, by_default=lambda _: False)
    if layers.vocab_size != served.vocab_size:
        layer_config.refuse("vocab_size", f"must be the served model's, {served.vocab_size}")
    if config.count("target_hidden_size", layers.hidden_size) != served.hidden_size:
        key = "target_hidden_size" if "target_hidden_size" in config else "hidden_size"
        owner = config if key in config else layer_config
        owner.refuse(key, f"must be the served model's hidden size, {served.hidden_size}")
    vocab_size = config.count("draft_vocab_size", served.vocab_size)
    if vocab_size > served.vocab_size:
        config.refuse("draft_vocab_size", f"must be at most {served.vocab_size}")
    has_taps = config.flag("use_aux_hidden_state", True)
    if not has_taps and layers.hidden_size != served.hidden_size:
        config.refuse("use_aux_hidden_state", "needs a head of the served model's hidden size")
    first, *later = layers.attention_layers
    return DraftHead(
        architecture=replace(
            layers,
            names=replace(layers.names, ignored=_UNUSED, renamed=(("midlayer.", "layers.0."),)),
            vocab_size=vocab_size,
            layers=(replace(first, inputs=2 * layers.hidden_size), *later),
        ),
        layers=range(len(layers.layers)),
        hidden_norm="layers.0.hidden_norm",
        normed_residual=config.flag("norm_before_residual", False),
        normed_output=config.flag("norm_output", config.flag("return_hidden_post_norm", False)),
        taps=_taps(config, len(served.layers)) if has_taps else (),
        tap_norm=_tap_norm(config),
        own_tables=True,
    )


def _taps(config: Settings, count: int) -> tuple[int, ...]:
    taps = config.values.get(_TAPS) or [2, count // 2, count - 3]
    if not isinstance(taps, list) or any(type(n) is not int or not 0 <= n <= count for n in taps):
        config.refuse(_TAPS, f"must list numbers from 0 to {count}, the served model's layers")
    # SpecForge and ModelOpt list the indices of layers, from 0, where others count the layers done.
    # Both kinds occur under `eagle_config`. As in SGLang, a list that starts at 1 is of indices.
    if _TAPS in config.section("eagle_config") and min(taps) == 1 and max(taps) < count:
        taps = [index + 1 for index in taps]
    return tuple(sorted(taps))


def _tap_norm(config: Settings) -> Literal["together", "apart"] | None:
    together, apart = config.flag("norm_before_fc", False), config.flag("fc_norm", False)
    if together and apart:
        config.refuse("fc_norm", "cannot be set beside norm_before_fc")
    return "together" if together else "apart" if apart else None
