"""Which replies are computed again and where, and what becomes of a group that got one wrong."""

import logging
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from lockstep.cluster.router.decisions.books import Flight, GroupAccount, Ticket, Transcript
from lockstep.cluster.router.decisions.errands import Errand, Errands
from lockstep.cluster.router.decisions.verdicts import (
    PAGE_PURGE,
    WEIGHT_CHECK,
    Case,
    Marks,
    Testimony,
    Verdict,
    agree,
    verdict_of_check,
)
from lockstep.cluster.stats.ledger import Ledger
from lockstep.cluster.views import AuditView
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission

logger = logging.getLogger(__name__)

# An audit that would pass either limit of the backlog, or has waited so long in it, is dropped.
MAX_BACKLOG = 1024
MAX_BACKLOG_TOKENS = 1 << 21
MAX_WAIT_S = 600.0
AUDITS_PER_GROUP = 4  # it runs one at a time, and need not wait for the router between them
_LOOKAHEAD = 64  # audits for which no group is free hold up only those so far behind them
MAX_CASES = 8
UNDECIDED_REST_S = 60.0  # before the same two groups are examined again
# Audits have a slot rebuilt at most so often, since a fault may be one that no rebuild cures.
MAX_REBUILDS = 3
REBUILD_WINDOW_S = 3600.0
_SHOWN_VERDICTS = 8

Fence = Callable[[GroupAccount, str, float], None]  # a group, why it is to be rebuilt, and the time


@dataclass(slots=True, eq=False)
class Audit:
    """One delivered sequence, and the replay that must give its marks."""

    replay: Submission
    marks: Marks
    authors: list[tuple[int, GroupAccount]]  # each with the place of its first mark
    ended_at: float

    @staticmethod
    def of(flight: Flight, transcript: Transcript, now: float) -> "Audit":
        given, marks = flight.submission, tuple(transcript.marks)
        made = flight.output_ids[len(given.output_ids) :]
        # A last mark may have no token: that of a `Scoring`, or of logits that were not finite.
        replayed_ids = (*made, *[0] * (len(marks) - len(made)))
        replay = Submission(
            0, given.prompt, given.task, given.output_ids, given.choice, replayed_ids=replayed_ids
        )
        return Audit(replay, marks, transcript.authors, now)

    @property
    def length(self) -> int:
        """The tokens for which a group must have room."""
        replay = self.replay
        made = min(len(replay.replayed_ids), replay.task.max_tokens)
        return len(replay.prompt.ids) + len(replay.output_ids) + made

    @property
    def queued_tokens(self) -> int:
        return self.length + self.replay.task.option_tokens + self.replay.prompt.picture_tokens

    def fits(self, group: GroupAccount) -> bool:
        has_room = group.capacity.max_sequence_tokens >= self.length
        return has_room and all(group.may_audit(author) for _, author in self.authors)

    def is_outdated(self, groups: Collection[GroupAccount]) -> bool:
        """Whether its author has taken other weights, and no group has those that it had."""
        author = self.authors[0][1]
        is_replaced = author.fenced and any(group.slot == author.slot for group in groups)
        return is_replaced and all(group.fingerprint != author.fingerprint for group in groups)

    def is_by(self, group: GroupAccount) -> bool:
        return any(author is group for _, author in self.authors)


class Auditor:
    """Only `advance` sends anything or calls `fence`. The rest take note, and set `has_news`."""

    def __init__(
        self, fraction: float, seed: int, errands: Errands, fence: Fence, ledger: Ledger
    ) -> None:
        self.has_news = False
        self._fraction = fraction
        # Every so many requests would not do: traffic and routing have periods of their own.
        self._random = random.Random(seed)
        self._errands, self._fence, self._ledger = errands, fence, ledger
        self._chosen: dict[Ticket, list[Flight]] = {}
        self._ended: dict[Hashable, list[Flight]] = {}  # since the last `advance`, by family
        self._backlog: dict[Audit, None] = {}
        self._backlog_tokens = 0
        self._running: dict[Errand, Audit] = {}
        self._cases: list[Case] = []
        self._checks: list[Errand] = []  # of the groups that may have a convicted one's pages
        self._resting: dict[tuple[GroupAccount, GroupAccount], float] = {}  # each until a time
        self._convicted: dict[GroupAccount, str] = {}  # with why, until they may be rebuilt
        self._rebuilds: dict[int, deque[float]] = {}  # the times of the latest, by slot
        self._verdicts: deque[str] = deque(maxlen=_SHOWN_VERDICTS)

    def choose(self, ticket: Ticket, admitted: bool) -> None:
        """Decide whether a new ticket's sequences are to be audited, before any is sent.

        A beam search submits a round for each token, as one family. A round takes the place of
        the one before, so the last is audited, whose logits depend on all the tokens before.
        So is the first, which alone has the prompt's logprobs.
        """
        if admitted:
            before = self._ended.pop(ticket.first.family, None)
            is_chosen = before is not None
            if before and not before[0].ticket.is_later_round:
                self._ended[before[0].ticket] = before
        else:
            is_chosen = self._random.random() < self._fraction
        for flight in ticket.flights.values() if is_chosen else ():
            flight.submission = replace(flight.submission, marked=True)
            flight.transcript = Transcript()

    def note_end(self, flight: Flight) -> None:
        """A chosen sequence has ended, in whatever way. What it delivered will be audited."""
        ticket = flight.ticket
        self._chosen.setdefault(ticket, []).append(flight)
        if not ticket.flights:
            family = ticket if ticket.first.family is None else ticket.first.family
            self._ended.setdefault(family, []).extend(self._chosen.pop(ticket))
            self.has_news = True

    def note_update(self, update: SequenceUpdate) -> None:
        """An update has come that is no client's."""
        self.has_news |= self._errands.take(update)

    def lose_group(self, group: GroupAccount, died: bool) -> bool:
        """Say whether the group had any of the audits' work."""
        return self._errands.lose_group(group, died)

    def advance(
        self, groups: Collection[GroupAccount], targets: Sequence[GroupAccount], now: float
    ) -> None:
        """Act on the news and on time-outs. `targets` are the groups that take errands."""
        self.has_news = False
        self._errands.expire(now)
        ended, self._ended = self._ended, {}
        for flight in (flight for flights in ended.values() for flight in flights):
            if flight.transcript and flight.transcript.marks:
                self._queue(Audit.of(flight, flight.transcript, now))
        for errand in [errand for errand in self._running if errand.done]:
            self._compare(self._running.pop(errand), errand, now)
        self._try_cases(groups, targets, now)
        for check in [check for check in self._checks if check.done]:
            self._checks.remove(check)
            if verdict := verdict_of_check(check):
                self._pronounce(verdict, groups, now)
        for group, reason in list(self._convicted.items()):
            if not group.serving or self._rebuild(group, reason, now):
                del self._convicted[group]
        if self._backlog:
            self._dispatch(groups, targets, now)

    def view(self) -> AuditView:
        """A snapshot."""
        pending = len(self._ended) + len(self._backlog) + len(self._running) + len(self._checks)
        return AuditView(pending, len(self._cases), tuple(self._verdicts))

    def _queue(self, audit: Audit) -> None:
        tokens = self._backlog_tokens + audit.queued_tokens
        if len(self._backlog) >= MAX_BACKLOG or tokens > MAX_BACKLOG_TOKENS:
            self._ledger.count_dropped_audit()
        else:
            self._backlog[audit], self._backlog_tokens = None, tokens

    def _dispatch(
        self, groups: Collection[GroupAccount], targets: Sequence[GroupAccount], now: float
    ) -> None:
        running = Counter(errand.group for errand in self._running)
        free = [group for group in targets if running[group] < AUDITS_PER_GROUP]
        for audit in list(islice(self._backlog, _LOOKAHEAD)):
            # A reply from groups with different fingerprints is one that no group would give.
            is_mixed = len({author.fingerprint for _, author in audit.authors}) > 1
            if is_mixed or audit.is_outdated(groups) or now - audit.ended_at >= MAX_WAIT_S:
                self._ledger.count_dropped_audit()
            elif able := self._able(audit, free, groups):
                group = min(able, key=lambda group: (running[group], group.assigned))
                self._running[self._errands.send(group, audit.replay, now)] = audit
                running[group] += 1
                if running[group] >= AUDITS_PER_GROUP:
                    free.remove(group)
            else:
                continue
            del self._backlog[audit]
            self._backlog_tokens -= audit.queued_tokens

    @staticmethod
    def _able(
        audit: Audit, free: Sequence[GroupAccount], groups: Collection[GroupAccount]
    ) -> list[GroupAccount]:
        """The free groups that may do it. Its authors may only if no other could, busy or not."""
        able = [group for group in free if audit.fits(group)]
        if able and any(audit.fits(group) and not audit.is_by(group) for group in groups):
            return [group for group in able if not audit.is_by(group)]
        return able

    def _compare(self, audit: Audit, errand: Errand, now: float) -> None:
        if errand.may_repeat:
            self._queue(audit)
        elif not errand.marks:
            self._ledger.count_dropped_audit()
        elif agree(audit.marks, errand.marks):
            self._ledger.count_audit(mismatch=False)
        else:
            self._ledger.count_audit(mismatch=True)
            self._open_case(audit, Testimony(errand.group, errand.marks), now)

    def _open_case(self, audit: Audit, found: Testimony, now: float) -> None:
        pairs = enumerate(zip(audit.marks, found.marks, strict=False))
        place = next((place for place, (first, second) in pairs if first != second), 0)
        # A group that takes a reply over computes all its pages afresh, so one author matters.
        author = next(group for first, group in reversed(audit.authors) if first <= place)
        pair = (author, found.group)
        if (
            any(group.at_fault for group in pair)
            or any({case.author, case.auditor} == {*pair} for case in self._cases)
            or pair in self._resting
            or len(self._cases) >= MAX_CASES
        ):
            return
        logger.warning(
            "An audit on g%d differs from a reply of g%d at token %d of %d",
            found.group.slot,
            author.slot,
            place + 1,
            len(audit.marks),
        )
        served = Testimony(author, audit.marks[: place + 1])
        audited = found._replace(marks=found.marks[: place + 1])
        self._cases.append(Case(audit.replay, served, audited, audit.fits, self._errands, now))

    def _try_cases(
        self, groups: Collection[GroupAccount], targets: Sequence[GroupAccount], now: float
    ) -> None:
        def reload(group: GroupAccount) -> bool:
            return self._rebuild(group, "an audit needs a freshly loaded group to decide it", now)

        self._resting = {pair: until for pair, until in self._resting.items() if now < until}
        for case in self._cases:
            for verdict in case.advance(groups, targets, reload, now):
                self._pronounce(verdict, groups, now)
                if verdict.group is None:
                    self._resting[case.author, case.auditor] = now + UNDECIDED_REST_S
        self._cases = [case for case in self._cases if not case.closed]

    def _pronounce(self, verdict: Verdict, groups: Collection[GroupAccount], now: float) -> None:
        group, text = verdict.group, verdict.reason
        if group is not None:
            if group.at_fault:
                return
            group.at_fault = True
            # Its pages would otherwise live on in those that took them, and come back once it is
            # rebuilt. And it may itself have taken them from a group whose weights have changed.
            for other in groups:
                if other.fingerprint == group.fingerprint and not other.at_fault:
                    self._errands.send(other, PAGE_PURGE, now)
                    self._checks.append(self._errands.send(other, WEIGHT_CHECK, now))
            self._convicted[group] = f"it failed an audit: {text}"
            text = f"g{group.slot} (epoch {group.epoch}) is at fault: {text}"
            if group.serving and not self._may_rebuild(group, now):
                text += (
                    f". Audits have had it rebuilt {MAX_REBUILDS} times within an hour, so its "
                    "next rebuild waits, and until then it serves only if no other group can"
                )
        logger.error("The verdict of an audit: %s", text)
        self._verdicts.append(text)
        self._ledger.count_verdict(verdict.kind)

    def _may_rebuild(self, group: GroupAccount, now: float) -> bool:
        times = self._rebuilds.get(group.slot, deque())
        return len(times) < MAX_REBUILDS or now - times[0] >= REBUILD_WINDOW_S

    def _rebuild(self, group: GroupAccount, reason: str, now: float) -> bool:
        if not self._may_rebuild(group, now):
            return False
        self._rebuilds.setdefault(group.slot, deque(maxlen=MAX_REBUILDS)).append(now)
        self._fence(group, reason, now)
        return True
