"""The queue of sequences that have no seat."""

import sys

from lockstep.workers.engine.scheduling.places import Places
from lockstep.workers.engine.scheduling.turns import Turns
from lockstep.workers.engine.step.sequence import Sequence

OVERDUE_S = 30.0
# Up to this many of a request's choices start in one turn, while their prompt's pages are at hand.
_CHOICES_PER_TURN = 8


class WaitingQueue:
    """Serves by priority, and then each call in turn. A call that must borrow goes last.

    So that none starves, the oldest sequence gets every other turn once it is overdue.
    """

    def __init__(self, places: Places) -> None:
        self.sequences: set[Sequence] = set()
        self.preempted: set[Sequence] = set()  # those that have lost their pages
        self._places = places
        self._turns: Turns[Sequence] = Turns()
        self._oldest_is_next = True
        self.best = self._turns.best

    def push(self, sequence: Sequence, *, is_new: bool = False, has_run: bool = True) -> None:
        """Add a sequence. One that was running or loading goes back to the turn of its arrival."""
        if is_new:
            sequence.number = next(self._turns.numbers)
        self.sequences.add(sequence)
        self._turns.push(
            sequence.line,
            sequence,
            len(sequence.tokens) if is_new or not has_run else sys.maxsize,
            yields=self._places.must_borrow(sequence),
            turn=None if is_new else sequence.number,
        )

    def shortest(self) -> Sequence | None:
        """The shortest that has never run, among the next of each call that need not borrow."""
        sequence = self._turns.shortest()
        has_run = sequence and (sequence.pages or sequence in self.preempted)
        return None if has_run else sequence

    def peek(self, now_s: float) -> Sequence:
        """The sequence whose turn it is."""
        oldest = self._turns.oldest()
        if self._oldest_is_next and oldest and now_s - oldest.arrived_s >= OVERDUE_S:
            return oldest
        return self.best()

    def note_turn(self, sequence: Sequence) -> bool:
        """Note that what `peek` gave will start, and say whether only its age gave it the turn."""
        self._oldest_is_next = sequence is self.best()
        return not self._oldest_is_next

    def remove(self, sequence: Sequence, *, starts: bool = False) -> None:
        """Remove any waiting sequence. If it `starts`, its call has had a turn."""
        self.sequences.remove(sequence)
        self.preempted.discard(sequence)
        self._turns.remove(sequence.line, sequence)
        if starts and (follower := self._turns.first_in(sequence.line)):
            if follower in self.preempted:
                return
            family, after = sequence.submission.family, follower.submission
            if family is None or after.family != family or after.choice >= _CHOICES_PER_TURN:
                self._turns.end_turn(sequence.line)

    def note_change(self, sequence: Sequence) -> None:
        """Note that a sequence has started, ended or made way, which may move its call.

        A preempted one keeps its call in front, or newcomers would evict what it has computed.
        """
        if first := self._turns.first_in(sequence.line):
            yields = self._places.must_borrow(sequence) and first not in self.preempted
            self._turns.set_yields(sequence.line, yields)
