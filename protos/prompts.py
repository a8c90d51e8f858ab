"""A prompt as the groups get it, and the one definition of when two prompts are the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise

from lockstep.protos.model import Adapter


@dataclass(frozen=True, slots=True)
class TokenPrompt:
    """Two prompts, or two prefixes, are the same if they have the same `scope` and the same ids.

    Equality and `hash` follow that rule, and so do the router's keys and the engine's.
    """

    ids: tuple[int, ...]
    fingerprint: str = field(default="", compare=False)
    cache_salt: str = field(default="", compare=False)
    adapter: Adapter | None = field(default=None, compare=False)
    # This digest of the three fields above is the root of every chain of prefix keys.
    scope: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        adapter = self.adapter.digest if self.adapter else ""
        object.__setattr__(self, "scope", _scope(self.fingerprint, self.cache_salt, adapter))

    def quick_keys(self, cuts: Sequence[int]) -> list[int]:
        """A key for the prefix that ends at each cut but the first, which is 0.

        They are cheap and may collide, so they suit a guess, and must never pick pages.
        """
        key, ids, keys = hash(self.scope), self.ids, []
        for start, end in pairwise(cuts):
            key = hash((key, ids[start:end]))
            keys.append(key)
        return keys


@lru_cache(1024)
def _scope(*parts: str) -> bytes:
    # Each part is hashed alone, so that no salt can spell out another part or a page's key.
    digests = (sha256(part.encode(errors="surrogatepass")).digest() for part in parts)
    return sha256(b"scope" + b"".join(digests)).digest()
