"""The router's own books, kept until the stats actor acknowledges them."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import add
from typing import NamedTuple

from lockstep.cluster.stats import catalog
from lockstep.protos.errors import LockstepError, QueueFullError
from lockstep.protos.stats import Gauges, RequestEvent, SlotTotals, StatsReport
from lockstep.protos.text.requests import RequestRecord
from lockstep.protos.tokens.sequences import GroupLoad

MAX_EVENTS = 65_536
MAX_EVENTS_PER_REPORT = 8192
MAX_EPOCHS_PER_SLOT = 16

_GAP_BOUNDS = catalog.INTER_TOKEN.bounds


class Entries(NamedTuple):
    """What a door in another process has counted since it last told the router."""

    counts: Mapping[str, int]
    generated: int
    gap_sum_s: float
    gaps: Sequence[int]
    events: Sequence[RequestEvent]


class Ledger:
    """A `RequestObserver`. Nothing here waits or fails, and all of it is bounded."""

    def __init__(self, incarnation: int) -> None:
        self._incarnation = incarnation
        self._counts: Counter[str] = Counter()
        # These three change with every token, so they skip the dictionary.
        self._generated = 0
        self._gap_sum_s = 0.0
        self._gaps = [0] * (len(_GAP_BOUNDS) + 1)
        self._events: deque[RequestEvent] = deque()
        self._first_event = 0
        self._loads: dict[int, dict[int, GroupLoad]] = {}  # by slot, then by epoch

    def count_prompt(self, tokens: int) -> None:
        self._counts[catalog.PROMPT_TOKENS.name] += tokens

    def count_generated(self, tokens: int, gap_s: float | None) -> None:
        self._generated += tokens
        if gap_s is not None and tokens:
            self._gap_sum_s += gap_s
            self._gaps[bisect_left(_GAP_BOUNDS, gap_s / tokens)] += tokens

    def finish(self, record: RequestRecord) -> None:
        counts = self._counts
        for reason in record.finish_reasons:
            counts[catalog.FINISHED.key("stop" if reason == "tool_calls" else reason)] += 1
        counts[catalog.EMPTY.name] += record.empty_choices
        counts[catalog.BLANK.name] += record.blank_choices
        counts[catalog.TENANT_REQUESTS.key(record.tenant)] += 1
        for field, counter in catalog.TENANT_USAGE.items():
            counts[counter.key(record.tenant)] += getattr(record.usage, field)
        if len(self._events) < MAX_EVENTS:
            self._events.append(_event(record))
        else:
            counts[catalog.DROPPED_EVENTS.name] += 1

    def count_refusal(self, error: LockstepError, tenant: str = "") -> None:
        """A request that was not admitted."""
        self._counts[catalog.REFUSED.key(catalog.REFUSAL_REASONS.get(type(error), "other"))] += 1
        if isinstance(error, QueueFullError) and tenant:
            self._counts[catalog.TENANT_REFUSED.key(tenant)] += 1

    def count_failover(self, requests: int) -> None:
        """A group failed, with this many requests on it."""
        self._counts[catalog.GROUP_FAILURES.name] += 1
        self._counts[catalog.FAILOVERS.name] += requests

    def count_culprit(self) -> None:
        """A request was found to stop groups."""
        self._counts[catalog.CULPRITS.name] += 1

    def count_audit(self, mismatch: bool) -> None:
        """A reply was compared with its replay."""
        self._counts[catalog.AUDITS.name] += 1
        self._counts[catalog.AUDIT_MISMATCHES.name] += mismatch

    def count_dropped_audit(self) -> None:
        self._counts[catalog.DROPPED_AUDITS.name] += 1

    def count_verdict(self, verdict: str) -> None:
        self._counts[catalog.AUDIT_VERDICTS.key(verdict)] += 1

    def note_load(self, slot: int, epoch: int, load: GroupLoad) -> None:
        """A leader's totals. A dead leader's last are kept until they are acknowledged."""
        epochs = self._loads.setdefault(slot, {})
        epochs[epoch] = load
        if len(epochs) > MAX_EPOCHS_PER_SLOT:
            del epochs[min(epochs)]

    def take(self) -> Entries | None:
        """Empty a door's ledger, for the router's to `absorb`."""
        if not (self._counts or self._generated):
            return None
        counts, events = dict(self._counts), tuple(self._events)
        entries = Entries(counts, self._generated, self._gap_sum_s, self._gaps, events)
        self._counts.clear()
        self._events.clear()
        self._generated, self._gap_sum_s, self._gaps = 0, 0.0, [0] * len(self._gaps)
        return entries

    def absorb(self, entries: Entries) -> None:
        self._counts.update(entries.counts)
        self._generated += entries.generated
        self._gap_sum_s += entries.gap_sum_s
        self._gaps = list(map(add, self._gaps, entries.gaps))
        kept = entries.events[: MAX_EVENTS - len(self._events)]
        self._events += kept
        if dropped := len(entries.events) - len(kept):
            self._counts[catalog.DROPPED_EVENTS.name] += dropped

    def report(self, gauges: Gauges, now: float) -> StatsReport:
        """What to send. Sending it any number of times counts it once."""
        values = dict(self._counts)
        values[catalog.GENERATION_TOKENS.name] = self._generated
        values[catalog.INTER_TOKEN.sum_key] = round(self._gap_sum_s * catalog.SUM_SCALE)
        values.update((catalog.INTER_TOKEN.bucket_key(i), n) for i, n in enumerate(self._gaps) if n)
        return StatsReport(
            at_s=now,
            router=SlotTotals("router", self._incarnation, values),
            groups=tuple(
                _work(slot, epoch, load)
                for slot, epochs in self._loads.items()
                for epoch, load in epochs.items()
            ),
            first_event=self._first_event,
            events=tuple(islice(self._events, MAX_EVENTS_PER_REPORT)),
            gauges=gauges,
        )

    def acknowledge(self, report: StatsReport) -> None:
        """Let go of what a report held, now that it is checkpointed."""
        while self._first_event < report.first_event + len(report.events):
            self._events.popleft()
            self._first_event += 1
        safe = {(totals.slot, totals.incarnation): totals for totals in report.groups}
        for slot, epochs in self._loads.items():
            for epoch, load in list(epochs.items()):
                totals = _work(slot, epoch, load)
                if safe.get((totals.slot, epoch)) == totals:
                    del epochs[epoch]


def _work(slot: int, epoch: int, load: GroupLoad) -> SlotTotals:
    values = {key: getattr(load, field) for field, key in catalog.WORK_KEYS.items()}
    return SlotTotals(f"g{slot}", epoch, values)


def _event(record: RequestRecord) -> RequestEvent:
    times, tokens = record.metrics, record.usage.completion_tokens
    decode_s = times.last_token_time - times.first_token_time
    gaps = tokens / (len(record.finish_reasons) or 1) - 1  # choices decode side by side
    return RequestEvent(
        prompt_tokens=record.usage.prompt_tokens,
        generation_tokens=tokens,
        longest_choice_tokens=record.longest_choice_tokens,
        max_tokens=record.max_tokens,
        choices=len(record.finish_reasons),
        e2e_s=times.finished_time - times.arrival_time,
        queue_s=times.time_in_queue,
        first_token_s=times.first_token_time - times.arrival_time if tokens else None,
        prefill_s=times.first_token_time - times.first_scheduled_time if tokens else None,
        decode_s=decode_s if tokens else None,
        inference_s=times.last_token_time - times.first_scheduled_time if tokens else None,
        per_token_s=decode_s / gaps if gaps > 0 else None,
    )
