"""Tells the router which prefixes this group holds, in the router's own keys."""

from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace

from lockstep.protos.tokens.prefixes import CUTS, MAX_KEYS_PER_GROUP, prefix_keys
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.step.sequence import Sequence


class Holdings:
    """Each of the router's keys is tied to the page in which its prefix ends, and goes with it."""

    def __init__(self, layout: PoolLayout, holds: Callable[[bytes], bool]) -> None:
        self.news: dict[int, bool] = {}  # whether each key that has changed is now held
        self._size, self._tables = layout.limits.page_size, len(layout.windows)
        self._holds = holds
        self._tied: OrderedDict[bytes, list[int]] = OrderedDict()  # by the page's key
        self._ties: Counter[int] = Counter()  # pages that differ only after a cut share its key

    def note(self, sequence: Sequence) -> None:
        """Take in the pages that a sequence leaves in the cache."""
        size, tables = self._size, self._tables
        length = min(sequence.published, len(sequence.keys) // tables) * size
        cuts = CUTS[1 : bisect_right(CUTS, length)]
        pages = [sequence.keys[(cut - 1) // size * tables] for cut in cuts]
        if all(page in self._tied for page in pages):
            return
        prompt = replace(sequence.submission.prompt, ids=tuple(sequence.tokens[:length]))
        # Tails go first when there are too many, as pages do.
        for page, key in reversed(list(zip(pages, prefix_keys(prompt), strict=True))):
            if self._holds(page):
                tied = self._tied.setdefault(page, [])
                self._tied.move_to_end(page)
                if key not in tied:
                    tied.append(key)
                    self._ties[key] += 1
                    self.news[key] = True
        while len(self._ties) > MAX_KEYS_PER_GROUP:
            self._untie(next(iter(self._tied)))

    def check(self, page: bytes) -> None:
        """A page has left the pool or host memory, and may still be in the other."""
        if page in self._tied and not self._holds(page):
            self._untie(page)

    def _untie(self, page: bytes) -> None:
        for key in self._tied.pop(page):
            self._ties[key] -= 1
            if not self._ties[key]:
                del self._ties[key]
                self.news[key] = False
