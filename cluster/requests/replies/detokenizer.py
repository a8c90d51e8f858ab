"""Tokens to text, one at a time, in constant time each."""

import codecs
from collections.abc import Sequence

from lockstep.cluster.requests.prompts.vocabulary import Vocabulary


class Detokenizer:
    """Holds back the bytes of a character until it is whole; one never completed is dropped."""

    __slots__ = ("_after_added", "_hidden", "_joins_added", "_partial", "_vocabulary", "_whole")

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int],
        hidden_ids: frozenset[int],
        spaces_between_special_tokens: bool = True,
    ) -> None:
        self._vocabulary = vocabulary
        self._whole = vocabulary.whole_text
        self._hidden = hidden_ids
        self._joins_added = not spaces_between_special_tokens
        self._after_added = False
        self._partial = b""
        # A prompt of token ids may end inside a character, which the reply then completes.
        self._decode(b"".join(map(vocabulary.token_bytes, prompt_ids[-3:])))

    @property
    def in_character(self) -> bool:
        """Whether bytes are held back."""
        return bool(self._partial)

    def step(self, token_id: int) -> str:
        """The text that this token completes."""
        if token_id in self._hidden:
            return ""
        if self._joins_added:
            added = self._vocabulary.added_tokens.get(token_id)
            after_added, self._after_added = self._after_added, added is not None
            # Only a space that the decoder put in goes: Gemma's added "▁▁" is two spaces of text.
            if added and after_added and self._vocabulary.token_text(token_id) == f" {added}":
                return added
        if not self._partial and (text := self._whole.get(token_id)) is not None:
            return text
        return self._decode(self._partial + self._vocabulary.token_bytes(token_id))

    def _decode(self, data: bytes) -> str:
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text
