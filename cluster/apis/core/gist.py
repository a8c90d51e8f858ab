"""What a whole reply says, in the same terms for every API."""

from collections.abc import Sequence
from typing import NamedTuple


class Gist(NamedTuple):
    """All that a batch job needs to read in a reply."""

    texts: Sequence[str | None]  # of each choice; None for one that only calls tools
    finish_reasons: Sequence[str]  # likewise, in the words of `ChoiceDelta`
    prompt_tokens: int
    completion_tokens: int
    has_more: bool  # whether the reply holds more than its first text, such as calls or logprobs
