"""The sum of every source's totals. No report can lower it, or be counted twice."""

import json
from collections import Counter
from typing import Any

from lockstep.cluster.stats import catalog
from lockstep.protos.stats import RequestEvent, SlotTotals, StatsReport

CHECKPOINT_VERSION = 1


class Aggregator:
    """Its state is the sums, and the newest incarnation's highest totals for each slot."""

    def __init__(self, checkpoint: bytes | None = None) -> None:
        self.totals: Counter[str] = Counter()
        self._highest: dict[str, SlotTotals] = {}
        self._next_event = 0  # of the newest router
        if checkpoint is not None:
            self._restore(json.loads(checkpoint))

    def add(self, report: StatsReport) -> None:
        """Count what is new in a report."""
        router = self._highest.get(report.router.slot)
        if router is None or report.router.incarnation > router.incarnation:
            self._next_event = 0
        elif report.router.incarnation < router.incarnation:
            return
        for totals in (report.router, *report.groups):
            self._add_totals(totals)
        for event in report.events[max(0, self._next_event - report.first_event) :]:
            self._observe(event)
        self._next_event = max(self._next_event, report.first_event + len(report.events))

    def checkpoint(self) -> bytes:
        """The whole state. The bytes change only when it does."""
        state = {
            "version": CHECKPOINT_VERSION,
            "totals": self.totals,
            "highest": list(self._highest.values()),
            "next_event": self._next_event,
        }
        return json.dumps(state).encode()

    def _restore(self, state: dict[str, Any]) -> None:
        if state["version"] != CHECKPOINT_VERSION:
            raise ValueError(f"a stats checkpoint of version {state['version']} cannot be read")
        self.totals.update(state["totals"])
        self._highest = {source[0]: SlotTotals(*source) for source in state["highest"]}
        self._next_event = state["next_event"]

    def _add_totals(self, totals: SlotTotals) -> None:
        highest = self._highest.get(totals.slot)
        if highest is None or totals.incarnation > highest.incarnation:
            # What the last incarnation counted stays in the sums; the rest of it can go.
            highest = self._highest[totals.slot] = SlotTotals(totals.slot, totals.incarnation, {})
        elif totals.incarnation < highest.incarnation:
            return
        for key, value in totals.values.items():
            if (rise := value - highest.values.get(key, 0)) > 0:
                highest.values[key] = value
                self.totals[key] += rise

    def _observe(self, event: RequestEvent) -> None:
        for field, histogram in catalog.PER_REQUEST.items():
            if (value := getattr(event, field)) is not None:
                self.totals[histogram.key_for(value)] += 1
                self.totals[histogram.sum_key] += round(value * catalog.SUM_SCALE)
