"""Makes a family's description that of an embedder, a classifier or a reranker."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from lockstep.workers.architectures.architecture import Architecture, LayerAttention
from lockstep.workers.architectures.pooling import (
    SECTION,
    Dense,
    HeadNorm,
    HeadStage,
    Pooler,
    Pooling,
    TokenGap,
)
from lockstep.workers.architectures.settings import Settings

if TYPE_CHECKING:
    from lockstep.kernels.spans import PoolMode

GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
CLASSIFYING = ("ForSequenceClassification", "ForRewardModel")
_EMBEDDING = ("Model", "ForMaskedLM", "ForPreTraining", *GENERATING)
MAX_LABELS = 65_536


def class_of(config: Settings) -> str:
    """The class that the checkpoint was saved from, or nothing if it does not say."""
    classes = config.values.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def decoder_pools(config: Settings) -> bool:
    """A classifier or an embedder shares its `model_type` with the model that generates."""
    name = class_of(config)
    has_other_head = bool(name) and not name.endswith(GENERATING)
    return SECTION in config or has_other_head or not config.flag("is_causal", True)


def label_names(config: Settings) -> tuple[str, ...]:
    """A classifier's labels, in the order of its outputs."""
    names = config.section("id2label").values
    default = 1 if class_of(config).endswith("ForRewardModel") else 2
    count = config.count("num_labels", len(names) or default)
    if count > MAX_LABELS:
        config.refuse("num_labels", f"must be at most {MAX_LABELS}")
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def pooling_decoder(family: Callable[[Settings], Architecture], config: Settings) -> Architecture:
    """A decoder without its language head. Its config may have it see both ways."""
    as_causal = config.with_values(use_bidirectional_attention=False)
    model = family(as_causal if _is_gemmas_encoder(config) else config)
    if model.names.project_out:
        config.refuse("word_embed_proj_dim", "is not supported in a model that pools")
    if _is_gemmas_encoder(config) or not config.flag("is_causal", True):
        model = _bidirectional(model, config)
    head: tuple[HeadStage, ...] = (Dense("score", len(label_names(config)), has_bias=False),)
    if class_of(config).endswith("ForRewardModel"):
        head = (Dense("score.0", model.hidden_size, activation="relu"), Dense("score.2", 1))
    return with_pooling(model, config, Pooler(("last",), head))


def with_pooling(model: Architecture, config: Settings, classifier: Pooler) -> Architecture:
    """`classifier` is the head that the family has if the checkpoint is one for classification."""
    name, files = class_of(config), config.section(SECTION)
    classifies = name.endswith(CLASSIFYING)
    if name and not (classifies or name.endswith(_EMBEDDING)):
        config.refuse("architectures", "is not a model that generates, embeds or classifies text")
    said: dict[str, Any] = dict(files.values)
    if "token_gap" in files:
        if model.logit_softcap or model.logit_scale != 1 or not model.is_causal:
            config.refuse("model_type", "cannot score by the logits of tokens")
        pooling = _classifying(Pooler(("last",), (TokenGap(*said["token_gap"]),)), ("yes",), config)
    elif classifies and "modes" not in files:
        pad_id = config.values.get("pad_token_id") if classifier.modes == ("last",) else None
        pooling = _classifying(classifier, label_names(config), config)
        pooling = replace(pooling, pad_id=pad_id if isinstance(pad_id, int) else None)
    else:
        pooling = _embedding(model, config)
    pooling = replace(
        pooling,
        activates=files.flag("activates", pooling.activates),
        dimensions=said.get("dimensions"),
        max_length=said.get("max_length"),
        prompts=said.get("prompts", {}),
        default_prompt=said.get("default_prompt"),
        pools_prompt=files.flag("pools_prompt", True),
        lower_case=files.flag("lower_case", False),
        template_arguments=said.get("template_arguments"),
    )
    width = pooling.pooler.width(model.hidden_size)
    if pooling.dimensions and (pooling.labels or pooling.dimensions > width):
        files.refuse("dimensions", f"must be at most {width}, and is only for an embedder")
    unused = "|".join(map(re.escape, (model.names.head, "score", "classifier", "pre_classifier")))
    names = replace(model.names, ignored=rf"{model.names.ignored}|({unused})\..*")
    return replace(model, names=names, pooling=pooling, logit_scale=1.0, logit_softcap=None)


def _embedding(model: Architecture, config: Settings) -> Pooling:
    """Where no file says otherwise, it pools as sentence-transformers then does."""
    said: dict[str, Any] = dict(config.section(SECTION).values)
    is_generator = class_of(config).endswith(GENERATING) and model.is_causal
    usual: PoolMode = "last" if is_generator else "mean"
    stages = tuple(
        Dense(**stage) if "outputs" in stage else HeadNorm(**stage)
        for stage in said.get("stages", ())
    )
    folders = tuple(stage.name.rpartition("/")[0] for stage in stages)
    pooler = Pooler(tuple(said.get("modes", [usual])), stages, folders)
    if said.get("scores") and pooler.width(model.hidden_size) <= MAX_LABELS:
        count = pooler.width(model.hidden_size)
        return _classifying(pooler, tuple(f"LABEL_{index}" for index in range(count)), config)
    return Pooling(pooler)


def _classifying(pooler: Pooler, labels: tuple[str, ...], config: Settings) -> Pooling:
    problem = config.values.get("problem_type")
    is_softmax = len(labels) > 1 and problem != "multi_label_classification"
    activation: Literal["sigmoid", "softmax"] = "softmax" if is_softmax else "sigmoid"
    # Training a reranker of one label leaves "regression" in its config, and it is squashed anyway.
    is_raw = class_of(config).endswith("ForRewardModel") or (is_softmax and problem == "regression")
    return Pooling(pooler, labels, activation, activates=not is_raw)


def _is_gemmas_encoder(config: Settings) -> bool:
    return config.values.get("use_bidirectional_attention") is True


def _bidirectional(model: Architecture, config: Settings) -> Architecture:
    layers = model.attention_layers
    is_plain = all(x.cache_of is None and x.query_growth is None for x in layers)
    if len(layers) < len(model.layers) or model.names.sinks or not is_plain:
        config.refuse("model_type", "cannot be made to attend both ways")
    # Gemma's window is its whole width, and the others' is how far it reaches on one side.
    halves = _is_gemmas_encoder(config)

    def both_ways(layer: LayerAttention) -> LayerAttention:
        window = layer.window and (layer.window // 2 if halves else layer.window) + 1
        return replace(layer, causal=False, window=window)

    return replace(model, layers=tuple(map(both_ways, layers)))
