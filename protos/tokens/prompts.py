"""A prompt as the groups get it, and the one definition of when two prompts are the same."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from operator import attrgetter

from lockstep.protos.model import Adapter
from lockstep.protos.pictures import PictureSpan

# Pixels count toward a queue's limit on tokens at this rate, so that the default holds 2 GiB.
_PIXEL_BYTES_PER_TOKEN = 128
_start, _end = attrgetter("start"), attrgetter("end")


@dataclass(frozen=True, slots=True)
class TokenPrompt:
    """Two prompts, or two prefixes, are the same if they have the same `scope`, ids and pictures.

    Equality and `hash` follow that rule, and so do the router's keys and the engine's. A picture
    belongs to every prefix that holds its first position.
    """

    ids: tuple[int, ...]
    fingerprint: str = field(default="", compare=False)
    cache_salt: str = field(default="", compare=False)
    adapter: Adapter | None = field(default=None, compare=False)
    pictures: tuple[PictureSpan, ...] = ()  # in order, and none overlaps another
    # This digest of the fingerprint, the salt and the adapter is the root of every chain of keys.
    scope: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        adapter = self.adapter.digest if self.adapter else ""
        object.__setattr__(self, "scope", _scope(self.fingerprint, self.cache_salt, adapter))

    @property
    def picture_tokens(self) -> int:
        """The memory that its pixels take, counted in a prompt's tokens."""
        return sum(len(span.picture.pixels) for span in self.pictures) // _PIXEL_BYTES_PER_TOKEN

    def pictures_in(self, start: int, end: int) -> tuple[PictureSpan, ...]:
        """The spans that have a position from `start` up to `end`."""
        spans = self.pictures
        return spans[bisect_right(spans, start, key=_end) : bisect_left(spans, end, key=_start)]

    def picture_key(self, start: int, end: int) -> bytes:
        """What the pictures add to the key of these positions. It is empty if none begins there."""
        if not self.pictures:
            return b""
        return b"".join(
            b"picture at %d " % span.start + span.picture.digest
            for span in self.pictures_in(start, end)
            if span.start >= start
        )

    def quick_keys(self, cuts: Sequence[int]) -> list[int]:
        """A key for the prefix that ends at each cut but the first, which is 0.

        They are cheap and may collide, so they suit a guess, and must never pick pages. Only
        integers are hashed, since Python gives bytes another hash in each process.
        """
        key, ids, keys = int.from_bytes(self.scope), self.ids, []
        for start, end in pairwise(cuts):
            key = hash((key, ids[start:end], int.from_bytes(self.picture_key(start, end))))
            keys.append(key)
        return keys


@lru_cache(1024)
def _scope(*parts: str) -> bytes:
    # Each part is hashed alone, so that no salt can spell out another part or a page's key.
    digests = (sha256(part.encode(errors="surrogatepass")).digest() for part in parts)
    return sha256(b"scope" + b"".join(digests)).digest()
