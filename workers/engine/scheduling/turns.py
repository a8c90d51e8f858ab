"""A queue in which calls take turns. The router's queue is one too."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, TypeVar

# A call is entitled to one of so many equal shares of a group, and borrows whatever more it uses.
SHARES = 16

T = TypeVar("T")
# How urgent its items are (the lowest goes first), and which call they belong to.
LineName = tuple[Any, Hashable]


@dataclass(slots=True, eq=False)
class _Line(Generic[T]):
    turn: int
    yields: bool
    sizes: OrderedDict[T, int] = field(default_factory=OrderedDict)  # of its items, in order
    entries: tuple[tuple[Any, ...], ...] = ()  # its place in each of the queue's orders


class Turns(Generic[T]):
    """Each call has a line for each urgency, and only the first item of a line competes.

    Lines go by urgency and then by turn. One that `yields` goes after the others of its urgency,
    and is never the `oldest` or the `shortest`.
    """

    def __init__(self) -> None:
        self.numbers = count()  # turns are drawn from these, so no two lines have the same one
        self._lines: dict[LineName, _Line[T]] = {}
        # Sorted lists of entries, each of which ends with a line's first item.
        self._by_rank: list[tuple[Any, ...]] = []
        self._by_turn: list[tuple[Any, ...]] = []
        self._by_size: list[tuple[Any, ...]] = []
        self._orders = (self._by_rank, self._by_turn, self._by_size)

    def __iter__(self) -> Iterator[T]:
        """The first item of each line, best first."""
        return (entry[-1] for entry in self._by_rank)

    def best(self) -> T:
        """The item whose turn it is."""
        item: T = self._by_rank[0][-1]
        return item

    def best_at(self, urgency: Any) -> T | None:
        """The item whose turn it is among those of one urgency."""
        place = bisect_left(self._by_rank, (urgency,))
        entry = self._by_rank[place] if place < len(self._by_rank) else None
        return entry[-1] if entry is not None and entry[0] == urgency else None

    def oldest(self) -> T | None:
        """The item whose turn it would be if all were equally urgent."""
        return self._by_turn[0][-1] if self._by_turn else None

    def shortest(self) -> T | None:
        """The smallest of the lines' first items."""
        return self._by_size[0][-1] if self._by_size else None

    def first_in(self, name: LineName) -> T | None:
        """The first item of a line, if it has any."""
        return next(iter(line.sizes)) if (line := self._lines.get(name)) else None

    def push(
        self, name: LineName, item: T, size: int, *, yields: bool = False, turn: int | None = None
    ) -> None:
        """Add an item to the end of its line, or put one back at the front with its old `turn`."""
        if (line := self._lines.get(name)) is None:
            line = self._lines[name] = _Line(next(self.numbers), yields)
        line.sizes[item] = size
        if turn is not None:
            line.sizes.move_to_end(item, last=False)
            line.turn = min(line.turn, turn)
        if turn is not None or not line.entries:
            self._sort(name, line)

    def remove(self, name: LineName, item: T) -> None:
        """Take an item out. Its line keeps its turn."""
        line = self._lines[name]
        del line.sizes[item]
        if line.entries[0][-1] is item:
            self._sort(name, line)

    def end_turn(self, name: LineName) -> None:
        """Send a line, if there is one, behind the others."""
        if line := self._lines.get(name):
            line.turn = next(self.numbers)
            self._sort(name, line)

    def set_yields(self, name: LineName, yields: bool) -> None:
        """Say whether a line, if there is one, lets the others of its urgency go first."""
        if (line := self._lines.get(name)) and line.yields != yields:
            line.yields = yields
            self._sort(name, line)

    def _sort(self, name: LineName, line: _Line[T]) -> None:
        for order, entry in zip(self._orders, line.entries, strict=False):
            del order[bisect_left(order, entry[:-1])]
        if not line.sizes:
            del self._lines[name]
            return
        item, size = next(iter(line.sizes.items()))
        line.entries = ((name[0], line.yields, line.turn, item),)
        if not line.yields:
            line.entries += ((line.turn, item), (size, line.turn, item))
        for order, entry in zip(self._orders, line.entries, strict=False):
            insort(order, entry)
