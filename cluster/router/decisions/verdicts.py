"""Finds out which group is at fault when an audit disagrees with a reply.

A sound group always gives the same marks, and two broken ones do not break alike. So a group is
convicted only if its weights have changed, if it contradicts itself, or if two others agree.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal, NamedTuple

from lockstep.cluster.router.decisions.books import GroupAccount
from lockstep.cluster.router.decisions.errands import Errand, Errands
from lockstep.protos.errors import ModelError
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import NOT_FINITE_MARK, PagePurge, Submission, WeightCheck

MAX_WITNESSES = 3
CASE_TIMEOUT_S = 1800.0  # long enough for a large model to load again
RETRY_S = 2.0  # between two tries of an errand that was refused or came too late
_AHEAD_OF_AUDITS = -1  # a priority

Marks = tuple[int, ...]
WEIGHT_CHECK = Submission(0, TokenPrompt(()), WeightCheck())
# No checksum shows that a page was computed wrongly, so a group that is in doubt drops them all.
PAGE_PURGE = Submission(0, TokenPrompt(()), PagePurge())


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


def verdict_of_check(check: Errand) -> Verdict | None:
    """What a `WEIGHT_CHECK` has found, if anything."""
    error = check.update.error if check.update else None
    return Verdict("weights", check.group, str(error)) if isinstance(error, ModelError) else None


class Case:
    """One mismatch, from the examination of both groups until it is `closed`.

    The marks of `served` and `audited` end at the first position at which they differ. `fits`
    says whether a group could replay the request, and ought to give the same marks.
    """

    def __init__(
        self,
        replay: Submission,
        served: Testimony,
        audited: Testimony,
        fits: Callable[[GroupAccount], bool],
        errands: Errands,
        now: float,
    ) -> None:
        self.author, self.auditor = served.group, audited.group
        self.closed = False
        disputed_ids = replay.replayed_ids[: len(served.marks)]
        self._replay = replace(replay, replayed_ids=disputed_ids, priority=_AHEAD_OF_AUDITS)
        self._fits, self._errands = fits, errands
        self._deadline = now + CASE_TIMEOUT_S
        self._said = {self.author: [served.marks]}
        self._said.setdefault(self.auditor, []).append(audited.marks)
        for group in self._said:
            errands.send(group, PAGE_PURGE, now)
        self._exams = {
            group: (errands.send(group, WEIGHT_CHECK, now), errands.send(group, self._replay, now))
            for group in self._said
        }
        self._has_convicted = False
        self._delayed: set[GroupAccount] = set()  # their exams had to be sent again
        self._witness: Errand | None = None  # under way
        self._asked: Counter[GroupAccount] = Counter()  # how often, as a witness
        self._next_ask_at = now

    def advance(
        self,
        groups: Collection[GroupAccount],
        targets: Collection[GroupAccount],
        reload: Callable[[GroupAccount], bool],
        now: float,
    ) -> list[Verdict]:
        """Go on as far as the answers allow. `reload` has a group built afresh, or refuses to."""
        verdicts = [found for group in list(self._exams) if (found := self._examine(group, now))]
        if (witness := self._witness) and witness.done:
            self._witness = None
            verdicts += self._hear(witness)
        self._has_convicted |= bool(verdicts)
        # A vote need not wait for a delayed exam, while the group at fault goes on serving.
        if self._witness or self._exams.keys() - self._delayed:
            return verdicts
        # Another case may have convicted one of the two, which explains this mismatch as well.
        if self._has_convicted or self.author.at_fault or self.auditor.at_fault:
            self._close()
        elif not self._seek_witness(groups, targets, reload, now):
            self._close()
            names = f"g{self.author.slot} and g{self.auditor.slot}"
            return [Verdict("undecided", None, f"{names} disagree, and no group could decide")]
        return verdicts

    def _close(self) -> None:
        self.closed = True
        for exam in self._exams.values():
            for errand in exam:
                self._errands.cancel(errand)

    def _examine(self, group: GroupAccount, now: float) -> Verdict | None:
        check, rerun = self._exams[group]
        if not check.done:
            return None
        verdict, (first, *later) = None, self._said[group]
        if changed := verdict_of_check(check):
            verdict = changed
        elif not all(agree(first, marks) for marks in (*later, rerun.marks) if marks):
            reason = "it gave two results for one request, as it would with a corrupt KV page"
            verdict = Verdict("inconsistent", group, reason)
        elif not rerun.done:
            return None
        elif group.serving and not (check.update and rerun.marks):  # silence clears no group
            self._delayed.add(group)
            if max(check.sent_at, rerun.sent_at) + RETRY_S <= now < self._deadline:
                self._exams[group] = (
                    check if check.update else self._errands.send(group, WEIGHT_CHECK, now),
                    rerun if rerun.marks else self._errands.send(group, self._replay, now),
                )
            return None
        self._errands.cancel(rerun)
        del self._exams[group]
        return verdict

    def _hear(self, witness: Errand) -> list[Verdict]:
        if not (marks := witness.marks):
            self._next_ask_at = witness.sent_at + RETRY_S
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
        self,
        groups: Collection[GroupAccount],
        targets: Collection[GroupAccount],
        reload: Callable[[GroupAccount], bool],
        now: float,
    ) -> bool:
        """Ask a group that has not spoken, or wait for a fresh one. Say whether there is hope."""
        # A lost witness counts too, or a replay that kills groups would be sent to every one.
        spent = sum(group in self._said or not group.serving for group in self._asked)
        if spent >= MAX_WITNESSES or now >= self._deadline:
            return False
        parties = (self.author, self.auditor)
        slots = {group.slot for group in parties}
        if unheard := [g for g in groups if g not in self._said and self._fits(g)]:
            # A group that was built again in the place of either may have the same bad hardware.
            unheard = [g for g in unheard if g.slot not in slots] or unheard
            if now >= self._next_ask_at and (free := [g for g in unheard if g in targets]):
                witness = min(free, key=lambda group: (self._asked[group], group.assigned))
                self._asked[witness] += 1
                self._witness = self._errands.send(witness, self._replay, now)
            return True
        if self._exams:
            return True
        if all(group.serving for group in parties):
            is_needed = not any(g.is_staying and g is not self.auditor for g in groups)
            return is_needed or reload(self.auditor)
        return not slots <= {group.slot for group in groups if group.serving}
