"""One attempt to fill pages from records: what the engine gives it, and what it has done."""

import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from lockstep.workers.pages.form import STATE, Form, Name


@dataclass(eq=False)
class Load:
    """A plan for filling one sequence's prefix, shared by the engine's thread and a copying one.

    Lengths here count pages. Once `stop` has returned, nothing more is written.
    """

    keys: list[bytes]  # of each page that the sequence could skip
    start: int  # how many of them the pool lets it skip already
    held: list[range]  # by table, the pages that the pool has
    held_states: Container[int]  # the lengths at which the pool has a state
    first_page: Callable[[int, int], int]  # that a table needs, for a prefix of some length
    spare_pages: list[int]  # these two are the load's own, to fill as it sees fit
    spare_slot: int | None
    source: str  # the address of a group that may have the records, or ""

    # The copying thread sets the rest.
    end: int | None = None  # the length that it is after, once it has chosen one
    # No prefix can pass this page, since no source has it. It is `len(keys)` if none is lacking.
    gap: int = 0
    pages: dict[tuple[int, int], int] = field(default_factory=dict)  # by index and table
    unwritten: dict[Name, int] = field(default_factory=dict)  # each with its page's index
    neighbour_s: float | None = None  # what it took, if all of it came from another group
    has_begun: bool = False
    is_done: bool = False
    is_stopped: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def stop(self) -> None:
        """This waits for at most the batch that is being written."""
        with self.lock:
            self.is_stopped = True

    def names(self, form: Form) -> list[Name]:
        """Every record that it might want."""
        first = min(held.stop if not held.start else 0 for held in self.held)
        names = [Name(key, kind) for kind in form.paged_kinds for key in self.keys[first:]]
        if STATE in form.tables:
            names += [Name(key, STATE) for key in self.keys[self.start :]]
        return names

    def choose(self, form: Form, has: Callable[[Name], bool]) -> None:
        """Aim for the longest prefix that the records at hand would let the sequence skip."""
        end, tables = self._longest(form, has), range(len(self.held))
        wanted = [
            (index, table)
            for table in (tables if end > self.start else ())
            for index in range(self.first_page(table, end), end)
            if index not in self.held[table]
        ]
        if len(wanted) > len(self.spare_pages):
            end, wanted = self.start, []
        unwritten = {
            Name(self.keys[index], kind): index
            for kind in form.paged_kinds
            for index, table in wanted
            if table in form.tables[kind]
        }
        if STATE in form.tables and end > self.start and end not in self.held_states:
            unwritten[Name(self.keys[end - 1], STATE)] = end - 1
        with self.lock:
            if not self.is_stopped:
                self.pages = dict(zip(wanted, self.spare_pages, strict=False))
                self.end, self.unwritten = end, unwritten

    def places(self, name: Name) -> list[int]:
        """Where a record goes: its page in each table, or -1 where the table needs none."""
        if name.kind == STATE:
            assert self.spare_slot is not None
            return [self.spare_slot]
        return [self.pages.get((self.unwritten[name], t), -1) for t in range(len(self.held))]

    def filled_pages(self, form: Form) -> Iterator[tuple[bytes, int, int]]:
        """The key, the table and the number of each page that is whole."""
        for (index, table), page in self.pages.items():
            kinds = (kind for kind in form.paged_kinds if table in form.tables[kind])
            if not any(Name(self.keys[index], kind) in self.unwritten for kind in kinds):
                yield self.keys[index], table, page

    def filled_state(self) -> bytes | None:
        """The key of the state that is now in the spare slot."""
        if self.spare_slot is None or self.end in (None, self.start):
            return None
        assert self.end
        key = self.keys[self.end - 1]
        return None if self.end in self.held_states or Name(key, STATE) in self.unwritten else key

    def _longest(self, form: Form, has: Callable[[Name], bool]) -> int:
        def lacks(index: int, table: int) -> bool:
            kinds = (kind for kind in form.paged_kinds if table in form.tables[kind])
            is_held = index in self.held[table]
            return not (is_held or all(has(Name(self.keys[index], kind)) for kind in kinds))

        end, tables = len(self.keys), range(len(self.held))
        # A table that needs every page ends the search at its first gap, usually at once.
        for table in (table for table in tables if not self.first_page(table, end)):
            end = next((index for index in range(end) if lacks(index, table)), end)
        self.gap = end
        while end > self.start:
            is_stateless = STATE in form.tables and end not in self.held_states
            if is_stateless and not has(Name(self.keys[end - 1], STATE)):
                end -= 1
                continue
            needed = ((i, t) for t in tables for i in reversed(range(self.first_page(t, end), end)))
            gap = next((index for index, table in needed if lacks(index, table)), None)
            if gap is None:
                return end
            end = gap
        return self.start
