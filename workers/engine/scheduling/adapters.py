"""Which LoRA adapter is in which of the model's slots."""

from collections import OrderedDict
from collections.abc import Iterable

from lockstep.protos.model import Adapter
from lockstep.workers.engine.step.sequence import Sequence


class AdapterSlots:
    """An adapter stays in its slot until another needs it and no running sequence does."""

    def __init__(self, count: int) -> None:
        # The digest in each slot, least recently used first.
        self._digests: OrderedDict[int, str | None] = OrderedDict.fromkeys(range(count))

    @property
    def has_empty_slot(self) -> bool:
        return None in self._digests.values()

    def slot_of(self, adapter: Adapter) -> int | None:
        """Its slot, if it is loaded."""
        return next((s for s, digest in self._digests.items() if digest == adapter.digest), None)

    def find(self, adapter: Adapter) -> int | None:
        """Its slot, if it is loaded. That counts as a use."""
        if (slot := self.slot_of(adapter)) is not None:
            self._digests.move_to_end(slot)
        return slot

    def vacancy(self, running: Iterable[Sequence]) -> int | None:
        """The slot to load into, if any may be."""
        busy = {sequence.adapter_slot for sequence in running}
        return next((slot for slot in self._digests if slot not in busy), None)

    def fill(self, slot: int, adapter: Adapter | None) -> None:
        """Note what a slot now holds. None is nothing usable."""
        self._digests[slot] = adapter.digest if adapter else None
        self._digests.move_to_end(slot, last=adapter is not None)
