"""SmolLM3: Llama, in which every fourth layer rotates nothing."""

from dataclasses import replace

from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.families.llama import llama
from lockstep.workers.architectures.families.mistral import with_window
from lockstep.workers.architectures.settings import Settings


def smollm3(config: Settings) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    model, every = llama(config), config.count("no_rope_layer_interval", 4)
    count = len(model.layers)
    turns = config.values.get("no_rope_layers") or [(i + 1) % every > 0 for i in range(count)]
    if not isinstance(turns, list) or len(turns) < count or any(x not in (0, 1) for x in turns):
        config.refuse("no_rope_layers", f"must hold a 0 or a 1 for each of {count} layers")
    # In spite of the key's name, a 1 means that the layer rotates.
    layers = (
        x if turns[i] else replace(x, rope=None) for i, x in enumerate(model.attention_layers)
    )
    model = replace(model, layers=tuple(layers))
    slides = config.flag("use_sliding_window", False)
    return with_window(model, config, lambda layer: slides and not turns[layer])
