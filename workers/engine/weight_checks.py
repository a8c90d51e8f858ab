"""Carries out `WeightCheck` tasks a part at a time, with steps between the parts."""

from collections.abc import Callable

from lockstep.protos.errors import ModelError
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission

# Checks one part on every rank. It gives what is wrong there, and whether any rank has more parts.
PartChecker = Callable[[int], tuple[str | None, bool]]


class WeightChecks:
    """Each submission gets a whole pass that begins after it has arrived."""

    def __init__(self) -> None:
        self.pending: dict[int, tuple[Submission, int]] = {}  # by id, each with its next part

    def add(self, submission: Submission) -> None:
        self.pending[submission.sequence_id] = (submission, 0)

    def advance(self, check_part: PartChecker) -> list[SequenceUpdate]:
        """Check one part for the oldest submission, and give its update if that ends it."""
        submission, part = next(iter(self.pending.values()))
        fault, has_more = check_part(part)
        if has_more and not fault:
            self.pending[submission.sequence_id] = (submission, part + 1)
            return []
        del self.pending[submission.sequence_id]
        update = SequenceUpdate(submission.sequence_id, submission.attempt, (), "stop")
        if fault:
            update.finish, update.error = "error", ModelError(fault)
        return [update]
