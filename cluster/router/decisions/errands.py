"""Work that the router asks of a group for itself. No client, queue or gauge knows of it."""

from dataclasses import dataclass, replace
from itertools import count

from lockstep.cluster.router.decisions.books import GroupAccount
from lockstep.cluster.router.decisions.dispatch import Outlet
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission

ERRAND_TIMEOUT_S = 600.0


@dataclass(slots=True, eq=False)
class Errand:
    """One submission to one group, which answers with one update."""

    id: int
    group: GroupAccount
    sent_at: float
    done: bool = False
    update: SequenceUpdate | None = None  # one that is done without it was lost or too late
    may_repeat: bool = False  # its group was taken away, and did not die

    @property
    def marks(self) -> tuple[int, ...]:
        """What a replay found, or nothing if it could not be run."""
        return self.update.marks if self.update else ()


class Errands:
    """Every errand comes to be `done`, whatever becomes of its group."""

    def __init__(self, outlet: Outlet, first_id: int) -> None:
        self._outlet = outlet
        self._ids = count(first_id)
        self._open: dict[int, Errand] = {}  # oldest first

    def send(self, group: GroupAccount, submission: Submission, now: float) -> Errand:
        """An errand for a group that no longer serves is done at once."""
        errand = Errand(next(self._ids), group, now, done=not group.serving)
        if group.serving:
            self._open[errand.id] = errand
            self._outlet.submit(group.slot, [replace(submission, sequence_id=errand.id)])
        return errand

    def take(self, update: SequenceUpdate) -> bool:
        """Say whether an update was an errand's."""
        if (errand := self._open.pop(update.sequence_id, None)) is not None:
            errand.done, errand.update = True, update
        return errand is not None

    def cancel(self, errand: Errand) -> None:
        errand.done = True
        if self._open.pop(errand.id, None) and errand.group.serving:
            self._outlet.abort(errand.group.slot, (errand.id,))

    def lose_group(self, group: GroupAccount, died: bool) -> bool:
        """End a fenced group's errands, and say whether it had any. One may have killed it."""
        lost = [errand for errand in self._open.values() if errand.group is group]
        for errand in lost:
            errand.may_repeat = not died
            self.cancel(errand)
        return bool(lost)

    def expire(self, now: float) -> None:
        latest = now - ERRAND_TIMEOUT_S
        while self._open and (oldest := next(iter(self._open.values()))).sent_at <= latest:
            self.cancel(oldest)
