"""Divides a rank's memory for caches between slots of recurrent state and KV pages."""

from typing import NamedTuple

from lockstep.protos.errors import StartupError
from lockstep.workers.engine.cache.states import KEPT_SHARE

# A sequence's own, the saved state that it starts from, one that it saves, and one for a newcomer.
FEWEST_SLOTS = 4
# More than so many for each seat, and so many besides, would keep states whose pages are gone.
_SLOTS_PER_SEAT, _EXTRA_SLOTS = 4, 256
_MIB = 2**20


class SlotDemand(NamedTuple):
    """What a rank's models need for recurrent state."""

    slot_bytes: int  # 0 on a rank with no recurrent layer
    max_seqs: int
    replay_slots: int  # those that only audits use
    for_pages_bytes: int  # what must be left for pages

    @property
    def most_slots(self) -> int:
        return _SLOTS_PER_SEAT * self.max_seqs + _EXTRA_SLOTS

    def bytes_for(self, slots: int) -> int:
        return (slots + self.replay_slots) * self.slot_bytes

    def fit(self, pool_bytes: int, most_bytes: int, advice: str) -> int:
        """The slots in half of `pool_bytes`, if pages can spare that of `most_bytes`."""
        if not self.slot_bytes:
            return self.most_slots
        if self.bytes_for(FEWEST_SLOTS) > most_bytes:
            raise StartupError(
                f"The model's recurrent state needs {FEWEST_SLOTS + self.replay_slots} slots of "
                f"{self.slot_bytes / _MIB:.1f} MiB on each rank, but "
                f"{max(0, most_bytes) / _MIB:.1f} MiB is left. {advice}"
            )
        slots = min(pool_bytes // 2, most_bytes - self.for_pages_bytes) // self.slot_bytes
        return max(FEWEST_SLOTS, min(slots - self.replay_slots, self.most_slots))


def seats_for(slots: int, max_seqs: int) -> int:
    """How many sequences may run, beside the slots that are kept for saved states."""
    return min(max_seqs, slots - slots // KEPT_SHARE)
