"""Marks: a checksum of all that the model gave at one position, which is what audits compare."""

import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from lockstep.protos.tokens.sequences import TokenLogprobs

# A sure token's logprob rounds to zero whatever the logits are, but the runner-up's does not.
MARKED_LOGPROBS = 2


@dataclass(slots=True)
class Marker:
    """Makes one sequence's marks. The first also covers the logprobs of its prompt."""

    top: int  # how many of the likeliest tokens a mark covers
    _prompt_checksum: int = 0

    def note_prompt(self, scores: Iterable[TokenLogprobs]) -> None:
        """Take in the next of the prompt's logprobs."""
        for score in scores:
            self._prompt_checksum = zlib.crc32(_packed(0, score), self._prompt_checksum)

    def mark(self, token: int = 0, score: TokenLogprobs | None = None) -> int:
        """The next mark, which is never `NOT_FINITE_MARK`. A `Scoring` has one, of no token."""
        checksum, self._prompt_checksum = self._prompt_checksum, 0
        return zlib.crc32(_packed(token, score) if score else b"", checksum) or 1


@dataclass(slots=True)
class Replay:
    """The progress of a sequence that samples a known reply again."""

    start: int  # the position of the reply's first token
    seen: "array[int]"  # the tokens before the next position to be sampled, which its rules read
    marks: list[int] = field(default_factory=list)


def _packed(token: int, score: TokenLogprobs) -> "array[float]":
    return array("d", [token, score.logprob, score.rank, *score.top_ids, *score.top_logprobs])
