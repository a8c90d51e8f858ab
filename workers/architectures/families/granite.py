"""The dense Granite models: Llama with four multipliers."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.settings import Settings


def granite(config: Settings) -> Architecture:
    model, scale = llama(config), config.real("attention_multiplier", 1.0)
    return replace(
        model,
        layers=tuple(replace(layer, scale=scale) for layer in model.attention_layers),
        embedding_scale=config.real("embedding_multiplier", 1.0),
        update_scale=config.real("residual_multiplier", 1.0),
        logit_scale=1 / config.real("logits_scaling", 1.0),
    )
