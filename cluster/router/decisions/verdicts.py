"""Finds out which group is at fault when an audit disagrees with a reply.

A sound group always gives the same marks, and two broken ones do not break alike. So a group is
convicted only if its weights have changed, if it contradicts itself, or if two others agree.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal, NamedTuple

from lockstep.cluster.router.decisions.books import GroupAccount
from lockstep.cluster.router.decisions.errands import Errand, Errands
from lockstep.protos.errors import ModelError
from lockstep.protos.prompts import TokenPrompt
from lockstep.protos.sequences import NOT_FINITE_MARK, Submission, WeightCheck

MAX_WITNESSES = 3
CASE_TIMEOUT_S = 1800.0  # long enough for a large model to load again

Marks = tuple[int, ...]
_WEIGHT_CHECK = Submission(0, TokenPrompt(()), WeightCheck())


def agree(first: Marks, second: Marks) -> bool:
    """Values that are not finite may reach earlier rows of a step, so where they begin may vary."""
    return first == second or first[-1] == second[-1] == NOT_FINITE_MARK


class Testimony(NamedTuple):
    """What one group gave for a request."""

    group: GroupAccount
    marks: Marks


class Verdict(NamedTuple):
    """One finding. Its reason holds nothing of the request, and so may be logged."""

    kind: Literal["weights", "inconsistent", "outvoted", "undecided"]
    group: GroupAccount | None
    reason: str


class Case:
    """One mismatch, from the examination of both groups until it is `closed`.

    The marks of `served` and `audited` end at the first position at which they differ.
    """

    def __init__(
        self,
        replay: Submission,
        served: Testimony,
        audited: Testimony,
        errands: Errands,
        now: float,
    ) -> None:
        self.author, self.auditor = served.group, audited.group
        self.closed = False
        self._replay = replace(replay, replayed_ids=replay.replayed_ids[: len(served.marks)])
        self._errands = errands
        self._deadline = now + CASE_TIMEOUT_S
        self._said = {self.author: [served.marks]}
        self._said.setdefault(self.auditor, []).append(audited.marks)
        self._exams = {
            group: (errands.send(group, _WEIGHT_CHECK, now), errands.send(group, self._replay, now))
            for group in self._said
        }
        self._has_convicted = False
        self._witnesses: list[Errand] = []  # only the last may be under way
        self._awaits_witness = False

    def advance(
        self, groups: Collection[GroupAccount], reload: Callable[[GroupAccount], bool], now: float
    ) -> list[Verdict]:
        """Go on as far as the answers allow. `reload` has a group built afresh, or refuses to."""
        verdicts = [verdict for group in list(self._exams) if (verdict := self._examine(group))]
        self._has_convicted |= bool(verdicts)
        if self._exams or (self._awaits_witness and not self._witnesses[-1].done):
            return verdicts
        if self._awaits_witness:
            self._awaits_witness = False
            verdicts = self._hear(self._witnesses[-1])
        # Another case may have convicted one of the two, which explains this mismatch as well.
        if verdicts or self._has_convicted or self.author.at_fault or self.auditor.at_fault:
            self.closed = True
        elif not self._seek_witness(groups, reload, now):
            self.closed = True
            names = f"g{self.author.slot} and g{self.auditor.slot}"
            return [Verdict("undecided", None, f"{names} disagree, and no group could decide")]
        return verdicts

    def _examine(self, group: GroupAccount) -> Verdict | None:
        check, rerun = self._exams[group]
        if not check.done:
            return None
        verdict, (first, *later) = None, self._said[group]
        if check.update and isinstance(check.update.error, ModelError):
            verdict = Verdict("weights", group, str(check.update.error))
        elif not all(agree(first, marks) for marks in (*later, rerun.marks) if marks):
            reason = "it gave two results for one request, as it would with a corrupt KV page"
            verdict = Verdict("inconsistent", group, reason)
        elif not rerun.done:
            return None
        self._errands.cancel(rerun)
        del self._exams[group]
        return verdict

    def _hear(self, witness: Errand) -> list[Verdict]:
        if not (marks := witness.marks):
            return []
        backers = [group for group, said in self._said.items() if said[0] == marks]
        self._said[witness.group] = [marks]
        # Any fault can overflow, so groups that agree on that prove nothing.
        if not backers or marks[-1] == NOT_FINITE_MARK:
            return []
        reason = "two other groups agree on a result that differs from its own"
        dissenters = (group for group, said in self._said.items() if said[0] != marks)
        return [Verdict("outvoted", group, reason) for group in dissenters]

    def _seek_witness(
        self, groups: Collection[GroupAccount], reload: Callable[[GroupAccount], bool], now: float
    ) -> bool:
        """Ask a group that has not spoken, or wait for a fresh one. Say whether there is hope."""
        if len(self._witnesses) >= MAX_WITNESSES or now >= self._deadline:
            return False
        parties = (self.author, self.auditor)
        heard, slots = {*parties, *(w.group for w in self._witnesses)}, {g.slot for g in parties}
        if unheard := [g for g in groups if g not in heard and g.may_audit(self.author)]:
            # A group that was built again in the place of either may have the same bad hardware.
            witness = min(unheard, key=lambda group: (group.slot in slots, group.assigned))
            self._witnesses.append(self._errands.send(witness, self._replay, now))
            self._awaits_witness = True
            return True
        if all(group.serving for group in parties):
            return reload(self.auditor)
        return not slots <= {group.slot for group in groups if group.serving}
