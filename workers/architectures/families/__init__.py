"""The supported families. Each turns a config.json into an `Architecture`. No torch."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from lockstep.protos.config import DraftHeadKind
from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.architecture import Architecture
from lockstep.workers.architectures.draft_heads import DraftHead
from lockstep.workers.architectures.families import (
    bert,
    deepseek,
    eagle3,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    modernbert,
    nemotron,
    olmo,
    opt,
    phi3,
    qwen,
    qwen3_5,
    qwen_vl,
    smollm3,
    smolvlm,
)
from lockstep.workers.architectures.families.poolers import decoder_pools, pooling_decoder
from lockstep.workers.architectures.quantization import read_stored_formats
from lockstep.workers.architectures.settings import Settings

# By `model_type`.
FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified": gemma4.gemma4_unified,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "glm": glm.glm,
    "glm4": glm.glm4,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "idefics3": smolvlm.smolvlm,
    "llama": llama.llama,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mistral3": mistral.mistral3,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron.nemotron_h,
    "olmo": olmo.olmo,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "opt": opt.opt,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": qwen_vl.qwen2_5_vl,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe_text,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_vl": qwen_vl.qwen3_vl,
    "qwen3_vl_moe": qwen_vl.qwen3_vl_moe,
    "smollm3": smollm3.smollm3,
    "smolvlm": smolvlm.smolvlm,
}

# These only pool.
ENCODERS: dict[str, Callable[[Settings], Architecture]] = {
    "bert": bert.bert,
    "camembert": bert.roberta,
    "distilbert": bert.distilbert,
    "gte": bert.gte,
    "modernbert": modernbert.modernbert,
    "mpnet": bert.mpnet,
    "nomic_bert": bert.nomic_bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
}

# The MTP heads that checkpoints ship, by `model_type`. Each is made from its model's description.
MTP_HEADS: dict[str, Callable[[Settings, Architecture], DraftHead]] = {
    "deepseek_v3": deepseek.mtp,
    "glm4_moe": deepseek.mtp,
    "glm4_moe_lite": deepseek.mtp,
    "nemotron_h": nemotron.mtp,
    "qwen3_5": qwen3_5.mtp,
    "qwen3_5_moe": qwen3_5.mtp,
    "qwen3_5_moe_text": qwen3_5.mtp,
    "qwen3_5_text": qwen3_5.mtp,
    "qwen3_next": qwen3_5.mtp,
}


def describe(hf_config: Mapping[str, object]) -> Architecture:
    """The architecture of a config.json, or a `ModelError` that says what is unsupported."""
    config = Settings(hf_config)
    family = config.choice("model_type", FAMILIES | ENCODERS)
    text = config.section("text_config")
    if config.flag("is_causal", True) and not text.flag("is_causal", True):
        text.refuse("is_causal", "is supported only if the outer config says so too")
    if hf_config["model_type"] in ENCODERS or not decoder_pools(config):
        return _with_formats(family(config), config)
    return _with_formats(pooling_decoder(family, config), config)


def describe_head(
    kind: DraftHeadKind, hf_config: Mapping[str, object], served: Architecture
) -> DraftHead:
    """The draft head in a checkpoint, or a `ModelError` that says why it cannot serve."""
    config = Settings(hf_config)
    if kind == "eagle3":
        head = eagle3.eagle3_head(config, served)
        return replace(head, architecture=_with_formats(head.architecture, config))
    model = describe(hf_config)
    if (describe_mtp := MTP_HEADS.get(str(hf_config["model_type"]))) is None:
        config.refuse("model_type", f"has no MTP head; those that do are {', '.join(MTP_HEADS)}")
    if (model.hidden_size, model.vocab_size) != (served.hidden_size, served.vocab_size):
        raise ModelError(
            f"its hidden size and vocabulary are {model.hidden_size} and {model.vocab_size}, but "
            f"the served model's are {served.hidden_size} and {served.vocab_size}"
        )
    return describe_mtp(config, model)


def _with_formats(model: Architecture, config: Settings) -> Architecture:
    integers, minifloats = read_stored_formats(config)
    return replace(model, integers=integers, minifloats=minifloats)
