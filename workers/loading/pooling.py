"""What the files of sentence-transformers and the user's options say of how a model pools.

It is put into the model's config, so that it reaches every rank and counts in the version.
"""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError, ModelError
from lockstep.workers.architectures.families import ENCODERS
from lockstep.workers.architectures.families.poolers import decoder_pools
from lockstep.workers.architectures.pooling import SECTION
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.source import ModelSource, one_line

_MAX_MODULES = 32
# Older files have a flag for each pool. This is the order in which they are laid side by side.
_FLAGS = {
    "cls_token": "first",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt",
    "weightedmean_tokens": "weighted_mean",
    "lasttoken": "last",
}
_MODES = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
_POOLING_TYPES = {"CLS": "first", "LAST": "last", "MEAN": "mean"}
_OVERRIDES = ("pooling_type", "seq_pooling_type", "use_activation", "normalize", "dimensions")
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


def pooling_beside(
    source: ModelSource, config: ModelConfig, hf_config: Mapping[str, object]
) -> dict[str, object]:
    """The keys to add to the config of a model that pools. One that generates gets none."""
    settings = Settings(hf_config)
    must = str(hf_config.get("model_type")) in ENCODERS or decoder_pools(settings)
    modules = [] if config.runner == "generate" else _modules(source)
    pools = must or bool(modules) or config.runner == "pooling"
    if must and config.runner == "generate":
        raise ConfigError(f"runner='generate', but {config.model} only embeds or classifies")
    if config.pooler_config and not pools:
        raise ConfigError(f"pooler_config needs runner='pooling', since {config.model} generates")
    if not pools:
        return {}
    said = _read_modules(source, modules) if modules else {}
    if "max_length" not in said:
        longest = source.read_json("tokenizer_config.json").get("model_max_length")
        said |= {"max_length": longest} if isinstance(longest, int) and longest > 0 else {}
    if "classifier_from_token" in settings:
        said["token_gap"] = _token_gap(source, settings)
    older = settings.section("sentence_transformers").with_defaults(
        activation_fn=hf_config.get("sbert_ce_default_activation_function")
    )
    said = _score_activation(older) | said | _overrides(config.pooler_config or {})
    return {SECTION: said}


def _file(source: ModelSource, name: str) -> Settings:
    return Settings(source.read_json(name), name)


def _modules(source: ModelSource) -> list[Settings]:
    if (text := source.read_text("modules.json")) is None:
        return []
    try:
        listed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"modules.json is not valid JSON: {error}") from error
    is_list = isinstance(listed, list) and 0 < len(listed) <= _MAX_MODULES
    if not (is_list and all(isinstance(entry, dict) for entry in listed)):
        raise ModelError(f"modules.json must hold a list of 1 to {_MAX_MODULES} objects")
    return [Settings(entry, f"modules.json: module {i}") for i, entry in enumerate(listed)]


def _read_modules(source: ModelSource, modules: list[Settings]) -> dict[str, Any]:
    """The transformer, then a pool and any dense layers and norms, or else a score of logits."""
    first, *others = modules
    if _kind(first) != "Transformer":
        first.refuse("type", "is not supported: the first module must be a Transformer")
    if _folder(first):
        first.refuse("path", "must be empty: give that folder as the model instead")
    said, kinds = _text_options(source), [_kind(module) for module in others]
    for index, (module, kind) in enumerate(zip(others, kinds, strict=True)):
        folder = _folder(module)
        if kind == "Normalize" and index == len(others) - 1 and "modes" in said:
            said["activates"] = True
            continue
        own = _file(source, f"{folder}/config.json")
        if kind == "Pooling" and index == 0:
            said |= {"modes": _modes(own), "pools_prompt": own.flag("include_prompt", True)}
            source.require(f"{folder}/config.json")
        elif kind == "LogitScore" and len(others) == 1:
            false_id = own.count("false_token_id", least=0) if "false_token_id" in own else None
            said["token_gap"] = [own.count("true_token_id", least=0), false_id]
        elif kind == "Dense" and "modes" in said:
            said.setdefault("stages", []).append(_dense(own, folder))
        elif kind == "LayerNorm" and "modes" in said:
            said.setdefault("stages", []).append({"name": f"{folder}/norm", "eps": 1e-5})
        elif kind != "Dropout":
            module.refuse(
                "type",
                "is not supported here: a Transformer may be followed by a LogitScore, or by a "
                "Pooling, any Dense and LayerNorm, and a Normalize",
            )
    return said


def _kind(module: Settings) -> str:
    package, _, name = str(module.values.get("type")).rpartition(".")
    if package.partition(".")[0] != "sentence_transformers":
        module.refuse("type", "is not a module of sentence-transformers, and its code is not run")
    return name


def _folder(module: Settings) -> str:
    folder = module.values.get("path") or ""
    path = PurePosixPath(str(folder))
    if not isinstance(folder, str) or path.is_absolute() or ".." in path.parts or "\0" in folder:
        module.refuse("path", "must be a folder within the model")
    return "/".join(path.parts)


def _text_options(source: ModelSource) -> dict[str, Any]:
    model = _file(source, "config_sentence_transformers.json")
    transformer = _file(source, "sentence_bert_config.json")
    prompts = model.section("prompts").values
    if not all(isinstance(text, str | None) for text in prompts.values()):
        model.refuse("prompts", "may hold only strings")
    said: dict[str, Any] = {
        "prompts": {name: text or "" for name, text in prompts.items()},
        "lower_case": transformer.flag("do_lower_case", False),
        "scores": model.values.get("model_type") == "CrossEncoder",
        **_score_activation(model),
    }
    if "default_prompt_name" in model:
        said["default_prompt"] = model.choice("default_prompt_name", {n: n for n in prompts})
    if "truncate_dim" in model:
        said["dimensions"] = model.count("truncate_dim")
    if "max_seq_length" in transformer:
        said["max_length"] = transformer.count("max_seq_length")
    if "message" in transformer.section("modality_config"):
        arguments = transformer.section("processing_kwargs").section("chat_template")
        said["template_arguments"] = dict(arguments.values)
    return said


def _modes(pooling: Settings) -> list[str]:
    if isinstance(pooling.values.get("pooling_mode"), str):
        return [pooling.choice("pooling_mode", _MODES)]
    if "pooling_mode" in pooling:
        return pooling.choices("pooling_mode", _MODES, [])
    flagged = [mode for key, mode in _FLAGS.items() if pooling.flag(f"pooling_mode_{key}", False)]
    return flagged or ["mean"]


def _dense(dense: Settings, folder: str) -> dict[str, object]:
    dense.forbid("use_residual")
    dense.choice("module_input_name", {"sentence_embedding": None}, "sentence_embedding")
    named = _class_name(dense, "activation_function")
    return {
        "name": f"{folder}/linear",
        "outputs": dense.count("out_features"),
        "has_bias": dense.flag("bias", True),
        "activation": named.choice("activation_function", _ACTIVATIONS, "Tanh"),
    }


def _score_activation(settings: Settings) -> dict[str, Any]:
    if "activation_fn" not in settings:
        return {}
    kinds = {"Identity": False, "Sigmoid": True, "Softmax": True}
    return {"activates": _class_name(settings, "activation_fn").choice("activation_fn", kinds)}


def _class_name(settings: Settings, key: str) -> Settings:
    """With the path of a class of torch's shortened to its name."""
    path = settings.values.get(key)
    is_torchs = isinstance(path, str) and path.startswith("torch.")
    return settings.with_values(**{key: str(path).rpartition(".")[2]}) if is_torchs else settings


def _token_gap(source: ModelSource, settings: Settings) -> list[int]:
    """vLLM's way to make a reranker of a language model: the words for no and for yes."""
    from tokenizers import Tokenizer

    path = source.require("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises the base class
        raise ModelError(f"cannot read {path}: {one_line(error)}") from error
    words = settings.values["classifier_from_token"]
    ids = [tokenizer.token_to_id(str(word)) for word in words] if isinstance(words, list) else []
    if len(ids) != 2 or None in ids:
        settings.refuse("classifier_from_token", 'must be two tokens, such as ["no", "yes"]')
    return [token for token in reversed(ids) if token is not None]


def _overrides(given: Mapping[str, object]) -> dict[str, Any]:
    settings = Settings(given, "pooler_config")
    said: dict[str, Any] = {}
    try:
        for key in filter(settings.__contains__, given):
            if key not in _OVERRIDES:
                settings.refuse(key, f"is not supported; the keys are {', '.join(_OVERRIDES)}")
            if key.endswith("pooling_type"):
                said["modes"] = [settings.choice(key, _POOLING_TYPES)]
            elif key == "dimensions":
                said[key] = settings.count(key)
            else:
                said["activates"] = settings.flag(key, True)
    except ModelError as error:
        raise ConfigError(str(error)) from None
    return said
