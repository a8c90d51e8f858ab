"""Which pages a draft model has filled, and where its recurrent state is."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lockstep.kernels.inputs import StepInputs
from lockstep.workers.engine.step.sequence import Sequence


class DraftPages:
    """A draft model's K and V live under the served model's page numbers, in one whole table."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._filled: dict[int, bytes] = {}  # the key of each page that it has computed whole

    def skip_seen(self, sequence: Sequence) -> int:
        """Pass over shared pages that it has filled, and return the first position left."""
        size = self._page_size
        index = sequence.draft_computed // size
        last = min(len(sequence.keys), (len(sequence.tokens) - 1) // size)
        while index < last and self._filled.get(sequence.pages[index]) == sequence.keys[index]:
            index += 1
        sequence.draft_computed = max(sequence.draft_computed, index * size)
        return sequence.draft_computed

    def mark_seen(self, sequence: Sequence, start: int, stop: int) -> None:
        """Note that it computes these positions."""
        size = self._page_size
        sequence.draft_computed = stop
        for index in range(start // size, -(-stop // size)):
            if index < min(stop // size, len(sequence.keys)):
                self._filled[sequence.pages[index]] = sequence.keys[index]
            else:
                self._filled.pop(sequence.pages[index], None)

    def mark_guessed(self, sequence: Sequence, position: int) -> None:
        """Note that it writes a guess here, over whatever it had computed for an earlier holder."""
        self._filled.pop(sequence.pages[position // self._page_size], None)


class DraftStates:
    """A recurrent draft model's slots, in pairs.

    The first of a sequence's pair has its state after `draft_computed` known tokens. Guesses go on
    from there into the second, so a wrong one leaves nothing to undo. No state is shared.
    """

    def __init__(self, slots: int) -> None:
        self._free = list(reversed(range(0, slots - 1, 2)))
        self._pairs: dict[Sequence, int] = {}

    def hold(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Those that have a pair, or get one from a sequence that has lost its pages."""
        for sequence in [s for s in self._pairs if not s.draft_computed]:
            self._free.append(self._pairs.pop(sequence))
        holders = []
        for sequence in sequences:
            if sequence not in self._pairs and self._free:
                self._pairs[sequence] = self._free.pop()
            if sequence in self._pairs:
                holders.append(sequence)
        return holders

    def add_to(self, inputs: StepInputs, sequences: Iterable[Sequence], guessed: int) -> StepInputs:
        """Name the slots of a batch of known tokens, or of each sequence's `guessed`-th guess."""
        pairs = np.array([self._pairs[sequence] for sequence in sequences], np.int32)
        targets = np.full(len(inputs.token_ids), -1, np.int32)
        targets[inputs.seq_starts[1:] - 1] = pairs + (guessed > 0)
        is_new = inputs.seq_lens == np.diff(inputs.seq_starts)
        sources = np.where(is_new, -1, pairs + (guessed > 1)).astype(np.int32)
        return replace(inputs, state_sources=sources, state_targets=targets)
