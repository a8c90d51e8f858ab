"""The one owner of the slots in which the ranks keep encoded pictures."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from lockstep.kernels.inputs import Int32s


@dataclass(slots=True)
class _Entry:
    slots: Int32s  # one for each token
    used_in: int  # the latest plan that wanted it


class EncodedPictures:
    """Gives up the least recently used picture first. Time is the number of the plan."""

    def __init__(self, slots: int) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        # Slots are taken from the end, so that a small load touches little memory.
        self._free = np.arange(slots, dtype=np.int32)[::-1].copy()
        self.free_slots = slots

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def use(self, key: Hashable, plan: int) -> Int32s:
        """The slots of a picture that is here."""
        self._entries.move_to_end(key)
        entry = self._entries[key]
        entry.used_in = plan
        return entry.slots

    def take(self, count: int, kept_since: int) -> Int32s | None:
        """Slots for a new picture, if there are enough beside those used since that plan."""
        victims, found = [], self.free_slots
        for key, entry in self._entries.items():
            if found >= count or entry.used_in >= kept_since:
                break
            victims.append(key)
            found += len(entry.slots)
        if found < count:
            return None
        for key in victims:
            self.give_back(self._entries.pop(key).slots)
        self.free_slots -= count
        return self._free[self.free_slots : self.free_slots + count].copy()

    def give_back(self, slots: Int32s) -> None:
        self._free[self.free_slots : self.free_slots + len(slots)] = slots
        self.free_slots += len(slots)

    def add(self, key: Hashable, slots: Int32s, plan: int) -> None:
        """Note that this plan finishes filling slots from `take`."""
        self._entries[key] = _Entry(slots, plan)
