"""Which pages sequences may share."""

from hashlib import sha256
from operator import attrgetter

from lockstep.protos.tokens.sequences import Submission
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.pages import PagePool
from lockstep.workers.engine.step.sequence import Sequence
from lockstep.workers.pages.inventory import table_key

_keyed_by = attrgetter("family", "pinned_tokens", "prompt")


class PrefixCache:
    """Keys full pages by a hash of the prompt's scope and every token that they depend on.

    When it is not `enabled`, pinned pages are still shared by all, and the rest within a family.
    """

    def __init__(self, pool: PagePool, layout: PoolLayout, enabled: bool) -> None:
        self.enabled = enabled
        self._pool = pool
        self._layout = layout
        self._page_size, self._tables = layout.limits.page_size, len(layout.windows)
        # The latest choice whose prompt was hashed, so that its relatives can take its keys.
        self._relative: tuple[Submission, list[bytes]] | None = None

    def find(self, sequence: Sequence, most: int | None = None) -> tuple[int, list[list[int]]]:
        """How many of its pages it can skip, and the cached ones that each table needs for that."""
        count = sequence.first_unscored // self._page_size  # logits need their position computed
        count = count if most is None else min(count, most)
        if sequence.submission.family is not None and not sequence.keys:
            self._share_keys(sequence, count)
        self._extend_keys(sequence, count)
        keys, tables, windows = sequence.keys, self._tables, self._layout.windows
        runs: list[list[int]] = []
        while (table := len(runs)) < tables:
            first = self._layout.first_page(windows[table], count * self._page_size)
            runs.append(self._pool.match(keys[first * tables + table : count * tables : tables]))
            if first + len(runs[-1]) < count:
                # A shorter prefix has its windows elsewhere, so they are looked up again.
                count = first + len(runs[-1])
                runs = [run[:count] for t, run in enumerate(runs) if not windows[t]]
        return count, runs

    def key(self, sequence: Sequence, position: int) -> bytes | None:
        """The key of the page that ends here, if its tokens are known and it may be shared."""
        if position + self._layout.lookahead > len(sequence.tokens):
            return None
        self._extend_keys(sequence, count := position // self._page_size)
        entry = (count - 1) * self._tables
        return sequence.keys[entry] if entry < len(sequence.keys) else None

    def pinned_end(self, sequence: Sequence) -> int:
        """The end of the last page that depends on its system prompt alone."""
        length = max(0, sequence.submission.pinned_tokens - self._layout.lookahead)
        return length - length % self._page_size

    def adopt(self, sequence: Sequence, count: int) -> None:
        """Note that its first `count` pages are published, and pin those of its system prompt."""
        pinned = min(count, self.pinned_end(sequence) // self._page_size)
        for key in sequence.keys[sequence.published * self._tables : pinned * self._tables]:
            self._pool.pin(key)
        sequence.published = count

    def publish(self, sequence: Sequence) -> None:
        """Offer the pages that it has filled, or is planned to fill. A replay offers none."""
        known = len(sequence.tokens) - self._layout.lookahead
        count = min(sequence.planned, known) // self._page_size
        if count <= sequence.published or sequence.replay:
            return
        self._extend_keys(sequence, count)
        keys, tables = sequence.keys, self._tables
        for entry in range(sequence.published * tables, min(count * tables, len(keys))):
            self._pool.publish(sequence.pages[entry], keys[entry])
        self.adopt(sequence, count)

    def _share_keys(self, sequence: Sequence, count: int) -> None:
        own = sequence.submission
        if self._relative and _keyed_by(self._relative[0]) == _keyed_by(own):
            pages = min(count, (len(own.prompt.ids) - self._layout.lookahead) // self._page_size)
            sequence.keys += self._relative[1][: pages * self._tables]
        self._relative = (own, sequence.keys)

    def _extend_keys(self, sequence: Sequence, count: int) -> None:
        submission, keys, size = sequence.submission, sequence.keys, self._page_size
        for index in range(len(keys) // self._tables, count):
            end = (index + 1) * size
            if self.enabled or end <= self.pinned_end(sequence):
                scope = b""
            elif submission.family is not None:
                scope = b"%d" % submission.family
            else:
                return
            parent = keys[-self._tables] if keys else submission.prompt.scope
            tokens = sequence.tokens[end - size : end + self._layout.lookahead]
            pictures = submission.prompt.picture_key(end - size, end + self._layout.lookahead)
            key = sha256(parent + tokens.tobytes() + pictures + scope).digest()
            keys.append(key)
            for table in range(1, self._tables):
                keys.append(table_key(key, table))
