"""A picture that is ready for the tower, and the mark that holds its place in a prompt's text."""

import re
import secrets
from dataclasses import dataclass

from lockstep.protos.pictures import Picture

# No client can spell this, so no client's text is ever taken for a picture. It is one word, which
# a template's filters leave whole, and it is gone before anything is tokenized.
_SECRET = f"zqp{secrets.randbits(96)}"
UNNUMBERED_MARK = f"{_SECRET}qz"
MARK = re.compile(rf"{_SECRET}n(\d{{1,9}})qz", re.IGNORECASE)


def mark(index: int) -> str:
    """That of a request's picture with this index."""
    return f"{_SECRET}n{index}qz"


@dataclass(frozen=True, slots=True)
class Shown:
    """One of a request's pictures."""

    tiles: tuple[Picture, ...]
    text: str  # as `Layout` has it

    @property
    def size_bytes(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


@dataclass(frozen=True, slots=True)
class Pictures:
    """All of a request's pictures, in the order of their marks."""

    shown: tuple[Shown, ...] = ()
    notices: tuple[str, ...] = ()
    cost: int = 0  # of writing their tokens into a prompt, in characters to tokenize


NO_PICTURES = Pictures()
