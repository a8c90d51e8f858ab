"""Turns the token ids of OpenAI's models back into the texts that a client made them from."""

from collections.abc import Sequence

from lockstep.cluster.requests.bounds import limits
from lockstep.protos.errors import ConfigError
from lockstep.protos.reading.checks import check_token_ids, invalid
from lockstep.protos.text.pooling import PoolingInput, TextPair


class TiktokenIds:
    """The operator names the encoding, since nothing in a request says whose ids it has.

    Any thread may use it.
    """

    def __init__(self, name: str) -> None:
        try:
            import tiktoken
        except ImportError:
            raise ConfigError("tiktoken_encoding needs a package: pip install tiktoken") from None
        if name not in (known := tiktoken.list_encoding_names()):
            raise ConfigError(f"tiktoken_encoding={name!r:.80} is not one of {', '.join(known)}")
        try:
            self._encoding = tiktoken.get_encoding(name)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"tiktoken_encoding: tiktoken cannot load {name} ({error!s:.200}). On a host with "
                "no way out, set TIKTOKEN_CACHE_DIR to a folder that it has filled elsewhere."
            ) from None

    def as_texts(self, inputs: Sequence[PoolingInput]) -> list[PoolingInput]:
        """The same inputs, with its text in place of each list of ids."""
        texts, chars = list(inputs), 0
        for number, given in enumerate(inputs):
            if not isinstance(given, str | TextPair):
                texts[number] = text = self._text(f"inputs[{number}]", given)
                if (chars := chars + len(text)) > limits.MAX_POOLED_CHARS:
                    problem = f"spell more than the limit of {limits.MAX_POOLED_CHARS} characters"
                    raise invalid("inputs", problem)
        return texts

    def _text(self, name: str, given: object) -> str:
        encoding, most = self._encoding, limits.MAX_TIKTOKEN_CHARS
        if not (ids := check_token_ids(name, given, most)):
            raise invalid(name, "must be text, or at least one token id")
        try:
            text: str = encoding.decode(ids)
        except KeyError:  # The encoding has no such id, so the comparison below fails.
            text = ""
        if len(text) > most:
            raise invalid(name, f"spells {len(text)} characters; the limit for ids is {most}")
        # A text has only one spelling in ids, and another tokenizer's ids seldom happen to be it.
        if encoding.encode_ordinary(text) != ids:
            problem = f"has token ids that {encoding.name} gives for no text"
            raise invalid(name, f"{problem}, and this server reads all ids so; send text")
        return text
