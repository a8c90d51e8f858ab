"""A model's tokenizer as plain data, which encodes exactly as `AutoTokenizer` does.

Importing `transformers` takes seconds and loads torch, so the usual checkpoints are read directly.
Whatever that path cannot be sure of is left to `transformers`.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lockstep.protos.errors import ModelError
from lockstep.protos.model import TokenizerSpec
from lockstep.workers.architectures.settings import Settings
from lockstep.workers.loading.source import ModelSource, one_line
from lockstep.workers.loading.tokenizer.classes import AS_SAVED, TokenizerClass, choose_class
from lockstep.workers.loading.tokenizer.tekken import (
    NAMED_TOKENS,
    tekken_chat_template,
    tekken_tokenizer,
)

logger = logging.getLogger(__name__)

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json", "vocab.txt")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(
    source: ModelSource, download_dir: str | None, trust_remote_code: bool
) -> TokenizerSpec:
    """The tokenizer in `source`."""
    config = source.read_json("tokenizer_config.json")
    Settings(config, f"{source.location}: tokenizer_config.json").forbid("split_special_tokens")
    if "auto_map" not in config and not any(map(source.find, VOCABULARY_FILES)):
        raise source.lacks("tokenizer.json or other vocabulary (name a model's with --tokenizer)")
    try:
        kind = spec = None
        if "auto_map" not in config and "fast_tokenizer_files" not in config:
            if (text := source.read_text("tokenizer.json")) is not None:
                tokenizer = Tokenizer.from_str(text)
                kind = choose_class(source.read_json("config.json"), config, tokenizer)
                if kind and not config.get("fix_mistral_regex"):
                    spec = _read_directly(source, config, tokenizer, kind)
            elif source.find("tekken.json"):
                spec = _read_tekken(source, config)
        spec = spec or _ask_transformers(source, download_dir, trust_remote_code, kind is AS_SAVED)
        return replace(spec, class_name=str(config.get("tokenizer_class") or spec.class_name))
    except ModelError:
        raise
    except Exception as error:  # `tokenizers` raises the base class
        reason = one_line(error)
        if "trust_remote_code" in str(error) and not trust_remote_code:
            reason = "its own code needs --trust-remote-code"
        elif source.find("tokenizer.model") and not source.find("tokenizer.json"):
            reason = (
                "its tokenizer.model may be damaged, or need `pip install sentencepiece`; or name "
                f"a model that has a tokenizer.json with --tokenizer. The last error was: {reason}"
            )
        raise ModelError(f"cannot load the tokenizer of {source.location}: {reason}") from error


def _read_directly(
    source: ModelSource, config: dict[str, Any], tokenizer: Tokenizer, kind: TokenizerClass
) -> TokenizerSpec | None:
    """None if the tokenizer's files disagree."""
    if kind.has_late_tokens:
        _add_late_tokens(config.get("added_tokens_decoder", {}), tokenizer)
    added = tokenizer.get_added_tokens_decoder()
    if "added_tokens_decoder" in config:
        if not _describes(config["added_tokens_decoder"], added):
            return None
    else:
        config = config | source.read_json("special_tokens_map.json")
        if not set(source.read_json("added_tokens.json").values()) <= set(added):
            return None
    named, unnamed = _special_tokens(kind, config)
    by_content = {token.content: token for token in added.values()}
    special = {token.content for token in added.values() if token.special}
    if not set(named.values()) <= set(by_content) or not set(unnamed) <= special:
        return None
    if kind.rebuild:
        kind.rebuild(tokenizer, config)
    tokenizer.add_special_tokens([by_content[content] for content in named.values()])
    return _spec(tokenizer, _chat_templates(source, config), named)


def _read_tekken(source: ModelSource, config: Mapping[str, Any]) -> TokenizerSpec:
    tekken = source.read_json("tekken.json")
    try:
        tokenizer = tekken_tokenizer(tekken, config.get("add_bos_token") is not False)
        templates = _chat_templates(source, config) or {"default": tekken_chat_template(tekken)}
    except KeyError as error:
        raise ModelError(f"{source.find('tekken.json')} lacks the key {error}") from error
    named, _ = _special_tokens(TokenizerClass(None, NAMED_TOKENS), config)
    known = {key: text for key, text in named.items() if tokenizer.token_to_id(text) is not None}
    return _spec(tokenizer, templates, known)


def _add_late_tokens(listed: Mapping[str, Mapping[str, Any]], tokenizer: Tokenizer) -> None:
    """Append those that tokenizer.json lacks. `_describes` then checks the ids that they got."""
    late = (listed[key] for key in sorted(listed, key=int) if not tokenizer.id_to_token(int(key)))
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS})
            for token in late
        ]
    )


def _describes(listed: Mapping[str, Mapping[str, object]], added: Mapping[int, AddedToken]) -> bool:
    """Whether tokenizer_config.json and tokenizer.json agree on the added tokens."""
    return set(listed) == set(map(str, added)) and all(
        listed[str(token_id)].get(key) == getattr(token, key)
        for token_id, token in added.items()
        for key in ("content", *_TOKEN_FLAGS)
    )


def _special_tokens(
    kind: TokenizerClass, config: Mapping[str, Any]
) -> tuple[dict[str, str], list[str]]:
    """The tokens that templates know by name, and the other special ones."""
    named = kind.special_tokens | {key: config[key] for key in config if key.endswith("_token")}
    unnamed = config.get("additional_special_tokens") or []
    extra = config.get("extra_special_tokens") or []
    if isinstance(extra, dict):
        named |= extra
    else:
        unnamed = [*unnamed, *extra]
    return (
        {key: _content(token) for key, token in named.items() if isinstance(token, str | dict)},
        [_content(token) for token in unnamed],
    )


def _content(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _chat_templates(source: ModelSource, config: Mapping[str, Any]) -> dict[str, str]:
    if default := source.read_text("chat_template.jinja"):
        tool_use = source.read_text("additional_chat_templates/tool_use.jinja")
        return {"default": default} | ({"tool_use": tool_use} if tool_use else {})
    # A multimodal checkpoint may have only its processor's template.
    saved = config if config.get("chat_template") else source.read_json("chat_template.json")
    return _by_name(saved.get("chat_template"))


def _by_name(templates: str | list[dict[str, str]] | dict[str, str] | None) -> dict[str, str]:
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def _ask_transformers(
    source: ModelSource, download_dir: str | None, trust_remote_code: bool, as_saved: bool
) -> TokenizerSpec:
    logger.info("Loading the tokenizer of %s through transformers", source.location)
    from transformers import AutoTokenizer, TokenizersBackend

    loader: Any = TokenizersBackend if as_saved else AutoTokenizer
    loaded = loader.from_pretrained(
        source.location,
        revision=source.revision,
        cache_dir=download_dir,
        trust_remote_code=trust_remote_code,
    )
    if not hasattr(loaded, "backend_tokenizer"):
        raise ModelError(
            f"{source.location}: {type(loaded).__name__} is not built on the tokenizers library;"
            " name a model that has a tokenizer.json with --tokenizer"
        )
    named = {key: text for key, text in loaded.special_tokens_map.items() if isinstance(text, str)}
    templates = _by_name(loaded.chat_template) or _chat_templates(source, {})
    return _spec(loaded.backend_tokenizer, templates, named)


def _spec(tokenizer: Tokenizer, templates: dict[str, str], named: dict[str, str]) -> TokenizerSpec:
    # Some files were saved with these on, and would cut or pad every prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    eos_token_id = tokenizer.token_to_id(named["eos_token"]) if "eos_token" in named else None
    return TokenizerSpec(tokenizer.to_str(), templates, named, eos_token_id)
