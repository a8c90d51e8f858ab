"""A model's tokenizer as plain data."""

from lockstep.protos.model import TokenizerSpec
from lockstep.workers.loading.source import Source


def load_tokenizer(
    source: Source, download_dir: str | None, trust_remote_code: bool
) -> TokenizerSpec:
    from tokenizers import Tokenizer

    config = source.read_json("tokenizer_config.json")
    text = source.require("tokenizer.json").read_text(encoding="utf-8")
    special = {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str)}
    template = source.read_text("chat_template.jinja") or config.get("chat_template")
    eos = Tokenizer.from_str(text).token_to_id(special.get("eos_token", "<|endoftext|>"))
    return TokenizerSpec(text, {"default": template} if template else {}, special, eos)
