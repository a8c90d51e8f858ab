"""How many pages the pool has, and how many of them a sequence needs."""

from bisect import bisect_right
from dataclasses import dataclass

from lockstep.kernels.inputs import StepLimits


@dataclass(frozen=True)
class PoolLayout:
    """Users and the router count pages of all layers. The pool's pages are those of one table."""

    limits: StepLimits
    num_pages: int  # of all layers
    table_pages: int  # how many pages of one table fit in the same memory
    windows: tuple[int | None, ...]  # of each table, widest first; None keeps every page
    depth: int  # the most steps that are planned and not yet computed
    # Slots for the state of recurrent layers, if there are any. Replays use one more, the last.
    state_slots: int = 0
    # A page also depends on so many tokens after its end: 1 where a draft head keeps K and V in it.
    lookahead: int = 0
    # Whether `num_pages` limits a sequence even if its windows would let a longer one fit.
    caps_sequences: bool = True
    overdraft: int = 0  # how far a sequence may go past a step's tokens, to end a picture

    @property
    def step_reach(self) -> int:
        """The most tokens that one sequence has in one step."""
        return self.limits.max_tokens + self.overdraft

    @property
    def pool_pages(self) -> int:
        """A lone sequence of `num_pages` always fits, even where the tables have padding."""
        longest = min(self.num_pages, self.limits.max_pages_per_seq)
        return max(self.table_pages, self.most_pages(longest))

    @property
    def longest_pages(self) -> int:
        """The length in pages of the longest sequence, which fits if it is alone."""
        counts = range(1, self.limits.max_pages_per_seq + 1)
        if self.caps_sequences:
            return min(self.num_pages, len(counts))
        return bisect_right(counts, self.pool_pages, key=self.most_pages)

    def first_page(self, window: int | None, computed: int) -> int:
        """The first page that a table keeps once so many positions are computed."""
        return max(0, computed - window) // self.limits.page_size if window else 0

    def most_pages(self, count: int) -> int:
        """The most of the pool's pages that a sequence of `count` pages holds at once."""
        ahead, size = self.depth * self.step_reach, self.limits.page_size
        spans = (-(-(window + ahead) // size) + 1 if window else count for window in self.windows)
        return sum(min(span, count) for span in spans)
