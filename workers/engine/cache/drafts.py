"""Which pages a draft model has filled."""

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
