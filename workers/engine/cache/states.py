"""Who holds which slots of recurrent state, and which states are saved for others to start from."""

from dataclasses import dataclass, field, replace

import numpy as np

from lockstep.kernels.inputs import StepInputs
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.pages import PagePool
from lockstep.workers.engine.cache.prefix import PrefixCache
from lockstep.workers.engine.step.plan import Plan
from lockstep.workers.engine.step.sequence import Sequence

# One slot in so many is kept for the states that outlast their sequences, and may be pinned.
KEPT_SHARE = 4
# A chat template may end a prompt with a few tokens that it leaves out of the next turn's.
_REWRITTEN_TOKENS = 8
# Further back in a prompt, states are saved at distances that start here and grow by this factor.
_FIRST_STRIDE, _STRIDE_FACTOR = 64, 4


@dataclass(slots=True)
class _Holding:
    """One sequence's slots. `own`, `source` and each of the `unsettled` is one reference."""

    own: int  # no other sequence reads or writes it
    source: int  # has its state after the planned positions; -1 before the first
    wanted: list[int]  # the positions of its prompt at which to save a state
    # The states after draft tokens and after tokens that are still being sampled, by position.
    unsettled: dict[int, int] = field(default_factory=dict)
    latest_key: bytes | None = None  # of the state that it saved at its latest full page


class StateSlots:
    """The cache manager's part for a model with recurrent layers.

    A state is saved only at the end of a page, under that page's key, and is never written again.
    Saving takes no copy: the step writes that position's state into a slot of its own. A sequence
    needs one slot to run. Every other use, for a saved state or a draft, is left out if slots are
    short.

    Steps run in the order of their plans, so a slot may be used again as soon as the plan that
    last reads it is sealed.
    """

    def __init__(self, layout: PoolLayout, prefixes: PrefixCache) -> None:
        self.pool = PagePool(layout.state_slots, "state slots", pin_share=KEPT_SHARE)
        self._prefixes = prefixes
        self._size = layout.limits.page_size
        self._replay_slot = layout.state_slots
        self._holdings: dict[Sequence, _Holding] = {}
        self._temporary: set[bytes] = set()  # states to drop once their sequence saves its next
        # The rest is about the plan that is being made.
        self._reads: dict[Sequence, int] = {}
        self._writes: dict[Sequence, dict[int, int]] = {}  # by position
        self._passed: dict[bytes, tuple[Sequence, int]] = {}  # the ends of pages that it computes
        self._new_saves: set[int] = set()
        self._kept: list[int] = []  # references that last until it is sealed

    @property
    def spare(self) -> int:
        """How many slots may go to saved states. One is left for a newcomer."""
        return max(0, self.pool.available - 1)

    @property
    def spare_briefly(self) -> int:
        """How many may go to drafts and to the states at sequences' latest pages.

        These are taken anew every few steps, so without a limit they would evict all other states.
        """
        unkept = self.pool.num_pages - self.pool.num_pages // KEPT_SHARE
        return max(0, min(self.spare, unkept - self.pool.used - len(self._temporary)))

    def last_saved(self, sequence: Sequence, count: int) -> int:
        """The most of its first `count` pages after which a state is saved, or can be."""
        while count:
            key = self._prefixes.key(sequence, count * self._size)
            if key in self.pool or (key in self._passed and self.spare):
                break
            count -= 1
        return count

    def can_admit(self, sequence: Sequence, start: int) -> bool:
        """Whether it could have a slot of its own, beside the state that is saved at `start`."""
        key = self._prefixes.key(sequence, start) if start else None
        saved = self.pool.match([key]) if key else []
        return self.pool.available_beside(saved) > 0

    def admit(self, sequence: Sequence, start: int, shared: int) -> None:
        """Start it from the state at `start`. It has `shared` positions in common with another."""
        source = -1
        if start and (key := self._prefixes.key(sequence, start)):
            if key not in self.pool:
                self._save(*self._passed[key])
            [source] = self.pool.match([key])
            self.pool.share([source])
            self._keep(sequence, start, key)
        wanted = sorted({shared, *self._saved_positions(sequence)})
        self._holdings[sequence] = _Holding(self.pool.allocate(), source, wanted)

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether this plan writes the state that it starts from, so that only the next can."""
        return self._holdings[sequence].source in self._new_saves

    def advance(self, sequence: Sequence, start: int, stop: int) -> None:
        """Note that the plan computes these positions, and choose the states to save."""
        holding, size = self._holdings[sequence], self._size
        self._reads[sequence], self._writes[sequence] = holding.source, {stop: holding.own}
        if holding.source not in (-1, holding.own):
            self._kept.append(holding.source)
        holding.source = holding.own
        if (last := stop - stop % size) <= start:
            return
        for position in range(last, start, -size):
            if key := self._prefixes.key(sequence, position):
                self._passed[key] = (sequence, position)
        for position in holding.wanted:
            if start < position <= stop and (key := self._prefixes.key(sequence, position)):
                if key not in self.pool and self.spare:
                    self._save(sequence, position)
                self._keep(sequence, position, key)
        if self._prefixes.enabled and last not in holding.wanted:
            if not self.spare_briefly:
                self._drop_latest(holding)
            if self.spare_briefly:
                holding.unsettled[last] = self._write(sequence, last)

    def reserve_draft(self, sequence: Sequence, count: int) -> None:
        """Take a slot for the state after each draft token, since any may be the last one kept."""
        for position in range(sequence.planned + 1, sequence.planned + count + 1):
            self._holdings[sequence].unsettled[position] = self.pool.allocate()

    def seal(self, plan: Plan, inputs: StepInputs) -> StepInputs:
        """End the making of a plan, and tell the model which slots it reads and writes."""
        sources = np.empty(len(plan), np.int32)
        targets = np.full(len(inputs.token_ids), -1, np.int32)
        for index, (work, first_row) in enumerate(zip(plan, inputs.seq_starts, strict=False)):
            sequence = work.sequence
            if sequence.replay:
                sources[index] = self._replay_slot if work.start else -1
                writes = {work.stop: self._replay_slot}
            else:
                sources[index], writes = self._reads[sequence], self._writes[sequence]
                if unsettled := self._holdings[sequence].unsettled:
                    self._drop_after(unsettled, work.stop + len(work.draft))
                    writes |= {at: slot for at, slot in unsettled.items() if at > work.stop}
            for position, slot in writes.items():
                targets[first_row + position - work.start - 1] = slot
        self.pool.release(self._kept)
        for notes in (self._reads, self._writes, self._passed, self._new_saves, self._kept):
            notes.clear()
        return replace(inputs, state_sources=sources, state_targets=targets)

    def roll_back(self, sequence: Sequence) -> None:
        """Go on from the state after its planned positions, and drop those of a missed draft."""
        holding = self._holdings[sequence]
        self._drop_after(holding.unsettled, sequence.planned)
        if (slot := holding.unsettled.get(sequence.planned)) is not None:
            self._go_on_from(holding, slot)

    def settle(self, sequence: Sequence) -> None:
        """Once its latest full page has a key, offer the state there in place of the last."""
        if not ((holding := self._holdings.get(sequence)) and holding.unsettled):
            return
        for position in sorted(holding.unsettled):
            if position > sequence.planned:
                break
            if position % self._size == 0 and self._prefixes.enabled:
                if (key := self._prefixes.key(sequence, position)) is None:
                    continue
                if key not in self.pool:
                    self._replace_latest(sequence, holding, key)
                    self.pool.publish(holding.unsettled[position], key)
            self.pool.release([holding.unsettled.pop(position)])

    def release(self, sequence: Sequence) -> None:
        """Free its slots. What it has saved stays cached."""
        self.settle(sequence)
        if (holding := self._holdings.pop(sequence, None)) is None:
            return
        self.pool.release({holding.own, holding.source} - {-1})
        self.pool.release(holding.unsettled.values())
        self._refresh(sequence, holding)
        if holding.latest_key:
            self._temporary.discard(holding.latest_key)
            self.pool.refresh(holding.latest_key)

    def _saved_positions(self, sequence: Sequence) -> list[int]:
        """The ends of pages where others may part from its prompt, most of them near its end."""
        length = len(sequence.submission.prompt.ids)
        positions = [self._prefixes.pinned_end(sequence), length - 1]
        if self._prefixes.enabled:
            positions.append(length - _REWRITTEN_TOKENS)
            stride = _FIRST_STRIDE
            while 2 * stride <= length:
                positions.append((length // stride - 1) * stride)
                stride *= _STRIDE_FACTOR
        return [position - position % self._size for position in positions]

    def _save(self, sequence: Sequence, position: int) -> None:
        key = self._prefixes.key(sequence, position)
        assert key
        # The plan may write this position already, as the sequence's latest full page.
        slot = self._holdings[sequence].unsettled.pop(position, None)
        slot = self._write(sequence, position) if slot is None else slot
        self.pool.publish(slot, key)
        self._new_saves.add(slot)
        self._kept.append(slot)

    def _write(self, sequence: Sequence, position: int) -> int:
        """A new slot, into which the plan writes the sequence's state at this position."""
        self._writes[sequence][position] = slot = self.pool.allocate()
        if position == sequence.planned:
            self._go_on_from(self._holdings[sequence], slot)
        return slot

    def _go_on_from(self, holding: _Holding, slot: int) -> None:
        self.pool.share([slot])
        if holding.source != holding.own:
            self.pool.release([holding.source])
        holding.source = slot

    def _keep(self, sequence: Sequence, position: int, key: bytes) -> None:
        """Let a saved state outlast the sequence that saved it, and pin a system prompt's."""
        self._temporary.discard(key)
        if position == self._prefixes.pinned_end(sequence):
            self.pool.pin(key)

    def _drop_latest(self, holding: _Holding) -> None:
        if holding.latest_key and holding.latest_key in self._temporary:
            self._temporary.remove(holding.latest_key)
            self.pool.forget([holding.latest_key])
        holding.latest_key = None

    def _replace_latest(self, sequence: Sequence, holding: _Holding, key: bytes) -> None:
        self._drop_latest(holding)
        holding.latest_key = key
        self._temporary.add(key)
        self._refresh(sequence, holding)

    def _refresh(self, sequence: Sequence, holding: _Holding) -> None:
        """A template that rewrites this reply needs the state before it, however long it takes."""
        near = len(sequence.submission.prompt.ids) - _REWRITTEN_TOKENS - self._size
        for position in holding.wanted:
            if position > max(0, near) and (key := self._prefixes.key(sequence, position)):
                self.pool.refresh(key)

    def _drop_after(self, unsettled: dict[int, int], position: int) -> None:
        self.pool.release([unsettled.pop(at) for at in list(unsettled) if at > position])
