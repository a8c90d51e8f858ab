"""What the common tokenizer classes of `transformers` do to a tokenizer.json.

A named class keeps the file's vocabulary, merges and post-processor, and replaces the rest.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks with their letters.
_QWEN3_5_WORDS = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)


@dataclass(frozen=True)
class TokenizerClass:
    """`special_tokens` are its defaults. Without `rebuild`, the file is used as it is."""

    rebuild: Callable[[Any, Mapping[str, Any]], None] | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    # Its checkpoints list their last few tokens in tokenizer_config.json alone.
    has_late_tokens: bool = False


def _reset_bpe(bpe: Any, *, byte_fallback: bool) -> None:
    bpe.dropout = bpe.unk_token = None
    bpe.continuing_subword_prefix = bpe.end_of_word_suffix = None if byte_fallback else ""
    bpe.fuse_unk = bpe.byte_fallback = byte_fallback
    bpe.ignore_merges = False


def _gpt2(tokenizer: Any, config: Mapping[str, Any]) -> None:
    _reset_bpe(tokenizer.model, byte_fallback=False)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _qwen(words: str, tokenizer: Any, config: Mapping[str, Any]) -> None:
    _gpt2(tokenizer, config)
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=False)
    to_words = pre_tokenizers.Split(Regex(words), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])


def _llama(tokenizer: Any, config: Mapping[str, Any]) -> None:
    _reset_bpe(tokenizer.model, byte_fallback=True)
    prefix_space = config.get("add_prefix_space") is not False
    scheme = "never" if not prefix_space else "always" if config.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    strip = [decoders.Strip(" ", left=1)] if prefix_space else []
    tokenizer.decoder = decoders.Sequence([*_piece_decoders(), *strip])


def _gemma(tokenizer: Any, config: Mapping[str, Any]) -> None:
    _reset_bpe(tokenizer.model, byte_fallback=True)
    unknown = config.get("unk_token", "<unk>")
    tokenizer.model.unk_token = unknown["content"] if isinstance(unknown, dict) else unknown
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(_piece_decoders())


def _bert(tokenizer: Any, config: Mapping[str, Any]) -> None:
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()


def _piece_decoders() -> list[Any]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _tokens(**contents: str) -> dict[str, str]:
    return {f"{role}_token": content for role, content in contents.items()}


_END = "<|endoftext|>"
_QWEN_TOKENS = _tokens(eos=_END, pad=_END, unk=_END)
AS_SAVED = TokenizerClass()
_BERT = TokenizerClass(
    _bert, _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
)
_CLASSES = {
    "TokenizersBackend": AS_SAVED,
    "PreTrainedTokenizer": AS_SAVED,
    "GPT2Tokenizer": TokenizerClass(_gpt2, _tokens(bos=_END, eos=_END, unk=_END)),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, _QWEN_WORDS), _QWEN_TOKENS),
    "Qwen3_5Tokenizer": TokenizerClass(
        partial(_qwen, _QWEN3_5_WORDS), _QWEN_TOKENS, has_late_tokens=True
    ),
    "LlamaTokenizer": TokenizerClass(_llama, _tokens(bos="<s>", eos="</s>", unk="<unk>")),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
}
# For these model types `AutoTokenizer` pays no heed to the class that the checkpoint declares.
_ALWAYS_AS_SAVED = (
    *("glm", "glm4", "granite", "olmo2", "olmo3", "phi3"),
    *("glm4_moe", "glm4_moe_lite"),
    *("ministral", "ministral3", "mistral", "mistral3", "mixtral", "smolvlm"),
)
# For these it does. Any other type is left to `transformers`, so that a new family is never wrong.
_AS_DECLARED = (
    *(None, "deepseek_v3", "gemma2", "gemma3", "gemma3_text", "gpt2", "llama", "opt"),
    *("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text", "gpt_oss", "smollm3"),
    *("nemotron_h", "qwen2", "qwen3", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
    *("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
)
# These get Qwen3.5's class, though their checkpoints declare Qwen2's.
_ALWAYS_QWEN3_5 = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def choose_class(
    hf_config: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Tokenizer
) -> TokenizerClass | None:
    """The class that `AutoTokenizer` would use, or None when that is not certain."""
    model_type = hf_config.get("model_type")
    if model_type in _ALWAYS_AS_SAVED:
        return AS_SAVED
    if model_type in ("bert", "distilbert", "nomic_bert"):
        named = str(config.get("tokenizer_class", "BertTokenizer")).removesuffix("Fast")
        is_usual = isinstance(tokenizer.model, models.WordPiece) and tokenizer.post_processor
        return _BERT if is_usual and named in ("BertTokenizer", "DistilBertTokenizer") else None
    if model_type not in _AS_DECLARED + _ALWAYS_QWEN3_5:
        return None
    default = "GPT2Tokenizer" if model_type in ("gpt2", "opt") else ""
    declared = config.get("tokenizer_class") or hf_config.get("tokenizer_class") or default
    name = str(declared).removesuffix("Fast")
    if model_type in _ALWAYS_QWEN3_5:
        name = "Qwen3_5Tokenizer"
    kind = _CLASSES.get(name)
    if model_type == "qwen2" and name != "Qwen2Tokenizer":
        return None
    if name == "LlamaTokenizer" and isinstance(tokenizer.decoder, decoders.ByteLevel):
        return AS_SAVED  # DeepSeek's, from which earlier `transformers` 5 drops every space
    if kind and kind.rebuild:
        # Checkpoints that declare the wrong kind of class are treated case by case.
        byte_level = name in ("GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
        if not isinstance(tokenizer.model, models.BPE):
            return None
        if isinstance(tokenizer.decoder, decoders.ByteLevel) != byte_level:
            return None
    return kind
