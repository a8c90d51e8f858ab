"""The tokenizer, and the exact bytes that each token adds to a text."""

import json
import re
from collections.abc import Sequence

from tokenizers import Encoding, Tokenizer

from lockstep.protos.model import BYTE_OF_CHAR, TokenizerSpec

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONG_TEXT_CHARS = 4096


class Vocabulary:
    """Safe to share between threads: the tokenizer's settings never change after this."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self._tokenizer = Tokenizer.from_str(spec.tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.added_ids = {text: i for i, text in self.added_tokens.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        # The text of each token seen so far that is whole UTF-8. Filled by `token_bytes`.
        self.whole_text: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}
        self._decoders = _decoder_types(self._tokenizer)
        self._anchor: list[int] = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_chars = len(self.decode(self._anchor))
        bos_id = self._tokenizer.token_to_id(spec.special_tokens.get("bos_token", ""))
        sample = self._tokenizer.encode("a")
        # What the tokenizer puts before any text: as a rule a BOS, or nothing.
        self.added_start: list[int] = sample.ids[: (*sample.sequence_ids, 0).index(0)]
        adds_bos = sample.ids[:1] == [bos_id]
        self._doubled_bos = [bos_id, bos_id] if adds_bos else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of `text`. A BOS is added only if the text does not start with one."""
        if len(text) < _LONG_TEXT_CHARS:
            encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        else:  # the batch form releases the GIL
            [encoding] = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        ids: list[int] = encoding.ids
        return ids[1:] if add_special_tokens and ids[:2] == self._doubled_bos else ids

    def encode_all(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool
    ) -> list[Encoding]:
        """Texts or pairs, just as the tokenizer gives them. The GIL is released meanwhile."""
        encode = self._tokenizer.encode_batch_fast
        return list(encode(texts, add_special_tokens=add_special_tokens))

    def owners(self, text: str | tuple[str, str], add_special_tokens: bool) -> list[int | None]:
        """For each token, which text of a pair it comes from, or None if the tokenizer added it."""
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.sequence_ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of a whole sequence, special tokens included."""
        if len(token_ids) < _LONG_TEXT_CHARS:
            return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))
        return str(self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    def token_bytes(self, token_id: int) -> bytes:
        """What this token adds in the middle of a text. Padding ids add nothing."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._spell(token_id)
            if _is_utf8(data):
                self.whole_text[token_id] = data.decode()
            self._bytes[token_id] = data
        return data

    def token_text(self, token_id: int) -> str:
        """`token_bytes` as text, with U+FFFD for a part of a character."""
        return self.whole_text.get(token_id) or self.token_bytes(token_id).decode(errors="replace")

    def token_str(self, token_id: int) -> str:
        """The token as the vocabulary spells it, such as `Ġthe`. A padding id is empty."""
        return self._tokenizer.id_to_token(token_id) or ""

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoders:
            if not all(char in BYTE_OF_CHAR for char in token):
                return token.encode()
            data = bytes(BYTE_OF_CHAR[char] for char in token)
            return token.encode() if token_id in self.added_tokens and not _is_utf8(data) else data
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # SentencePiece strips the space from a text's first token, so decode it in second place.
        return self.decode([*self._anchor, token_id])[self._anchor_chars :].encode()


def _decoder_types(tokenizer: Tokenizer) -> set[str]:
    if tokenizer.decoder is None:
        return set()
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data
