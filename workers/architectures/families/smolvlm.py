"""The text model of SmolVLM and Idefics3, which is a Llama."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture, without_towers
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.settings import Settings

# A nested config leaves out whatever equals Llama's defaults.
_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32_000,
}


def smolvlm(config: Settings) -> Architecture:
    text = config.section("text_config").with_defaults(**_DEFAULTS)
    family = text.choice("model_type", {"llama": llama}, "llama")
    model = family(text.with_values(tie_word_embeddings=config.flag("tie_word_embeddings", False)))
    model = without_towers(model, "vision_model", "connector")
    return replace(model, names=replace(model.names, prefixes=("model.", "text_model.")))
