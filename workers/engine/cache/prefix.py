"""Which pages sequences may share."""

from hashlib import sha256

from lockstep.workers.engine.cache.pages import PagePool
from lockstep.workers.engine.step.sequence import Sequence


class PrefixCache:
    """Keys full pages by a hash of the prompt's scope and every token up to their end.

    When it is not `enabled`, pinned pages are still shared by all, and the rest within a family.
    """

    def __init__(self, pool: PagePool, page_size: int, enabled: bool) -> None:
        self.enabled = enabled
        self._pool = pool
        self._page_size = page_size

    def find(self, sequence: Sequence) -> list[int]:
        """The cached pages with which it can start. Logits need their position computed."""
        count = sequence.first_unscored // self._page_size
        self._extend_keys(sequence, count)
        return self._pool.match(sequence.keys[:count])

    def publish(self, sequence: Sequence) -> None:
        """Offer the pages that it has filled, or fills in the step being planned."""
        count = min(sequence.computed, len(sequence.tokens)) // self._page_size
        if count <= sequence.published:
            return
        self._extend_keys(sequence, count)
        pinned = sequence.submission.pinned_tokens // self._page_size
        for index in range(sequence.published, min(count, len(sequence.keys))):
            self._pool.publish(sequence.pages[index], sequence.keys[index])
            if index < pinned:
                self._pool.pin(sequence.keys[index])
        sequence.published = count

    def _extend_keys(self, sequence: Sequence, count: int) -> None:
        submission, keys, size = sequence.submission, sequence.keys, self._page_size
        for index in range(len(keys), count):
            end = (index + 1) * size
            if self.enabled or end <= submission.pinned_tokens:
                scope = b""
            elif submission.family is not None:
                scope = b"%d" % submission.family
            else:
                return
            parent = keys[-1] if keys else submission.prompt.scope
            keys.append(
                sha256(parent + sequence.tokens[end - size : end].tobytes() + scope).digest()
            )
