"""Whether a model can run with a group's options. docs/combinations.md lists the refusals.

This needs no torch and no rank, so a cluster asks before it places any group.
"""

from lockstep.protos.config import GroupConfig
from lockstep.protos.errors import ConfigError, StartupError
from lockstep.protos.model import ModelBundle
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.shares import split_heads, split_layers

_NOT_IN_THE_REFERENCE = ("deterministic", "cpu_offload_gb", "attention_backend")


def check_fit(bundle: ModelBundle, config: GroupConfig) -> None:
    """Refuse, by its name, an option that cannot be honoured."""
    model, stages = describe(bundle.model.hf_config), config.pipeline_parallel_size
    split_heads(model.heads, model.kv_heads, config.tensor_parallel_size)
    split_layers(len(model.layers), stages)
    model.check_stages(stages)
    if bundle.draft_head and stages > 1:
        raise ConfigError(
            f"speculative_config: {bundle.draft_head} cannot run with pipeline_parallel_size="
            f"{stages}, since a head reads the embedding and hidden states of other stages. "
            "Use tensor_parallel_size, or speculate with ngram or a draft model."
        )
    if config.cache.has_tiers and model.takes_whole_prompts:
        raise ConfigError(
            "kv_offloading_size and kv_cache_dir cannot be honoured: this model computes each "
            "input whole, and caches no prefix"
        )
    for option in _NOT_IN_THE_REFERENCE if config.device.kernel_backend == "reference" else ():
        if getattr(config.device, option) not in (None, 0, "auto"):
            raise StartupError(f"{option} cannot be honoured with kernel_backend='reference'")
