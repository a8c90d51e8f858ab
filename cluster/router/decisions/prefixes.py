"""What the router knows of each group's cache."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence

from lockstep.protos.tokens.prefixes import CUTS


class PrefixIndex:
    """The prefixes that one group says it holds, and those of the tickets that it has now."""

    def __init__(self) -> None:
        # Each key counts once if the group holds it, and once for each ticket that has it.
        self._counts: Counter[int] = Counter()
        self._held: set[int] = set()

    def __len__(self) -> int:
        return len(self._counts)

    def match(self, keys: Sequence[int]) -> int:
        """How many leading tokens of the prompt with these keys the group has, or soon will."""
        known = self._counts
        if not keys or keys[0] not in known:
            return 0
        # Tails are evicted before heads, which lets this bisect.
        return CUTS[bisect_left(keys, True, key=lambda key: key not in known)]

    def add(self, keys: Sequence[int]) -> None:
        """Note that the group has a ticket with these keys."""
        self._counts.update(keys)

    def remove(self, keys: Sequence[int]) -> None:
        """Note that it has that ticket no more."""
        counts = self._counts
        for key in keys:
            if count := counts.pop(key) - 1:
                counts[key] = count

    def learn(self, changes: Mapping[int, bool]) -> None:
        """Take in what the group reports."""
        held = self._held
        gained = [key for key, is_held in changes.items() if is_held and key not in held]
        lost = [key for key, is_held in changes.items() if not is_held and key in held]
        held.symmetric_difference_update(gained + lost)
        self.add(gained)
        self.remove(lost)
