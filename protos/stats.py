"""What the router tells the stats actor. A report may be lost, repeated or late."""

from dataclasses import dataclass, fields
from typing import NamedTuple


class SlotTotals(NamedTuple):
    """One source's counters since it started."""

    slot: str  # "router", or a group's id
    incarnation: int
    values: dict[str, int]


class RequestEvent(NamedTuple):
    """One finished request, for the histograms. A stage that it never reached is None."""

    prompt_tokens: int
    generation_tokens: int
    longest_choice_tokens: int
    max_tokens: int
    choices: int
    e2e_s: float
    queue_s: float
    first_token_s: float | None
    prefill_s: float | None
    decode_s: float | None
    inference_s: float | None
    per_token_s: float | None


class EditionGauge(NamedTuple):
    """One edition of a model, and how many of its groups serve."""

    edition: int
    version: str
    fingerprint: str
    serving_groups: int


@dataclass(frozen=True, slots=True)
class Gauges:
    """One model now. Requests are counted by their choices, as in vLLM."""

    running: int = 0
    waiting: int = 0  # in the router or in a group; not the preempted
    preempted: int = 0
    used_pages: int = 0
    num_pages: int = 0
    on_gpu: bool = False  # where the pages are
    serving_groups: int = 0
    queued_requests: int = 0  # in the router
    queued_tokens: int = 0
    held: int = 0  # 1 while new calls wait at the doors: the model is parked, or being changed
    editions: tuple[EditionGauge, ...] = ()

    def __add__(self, other: "Gauges") -> "Gauges":
        """Both together, as the two editions of a rollout are shown."""
        sums = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        sums["on_gpu"] = self.on_gpu or other.on_gpu
        return Gauges(**sums)

    @property
    def kv_usage(self) -> float:
        """Pages in use, from 0 to 1."""
        return self.used_pages / (self.num_pages or 1)


@dataclass(frozen=True, slots=True)
class StatsReport:
    """All of one model that the stats actor has not yet acknowledged."""

    at_s: float  # on the router's monotonic clock
    router: SlotTotals
    groups: tuple[SlotTotals, ...]  # a slot's incarnations in rising order
    first_event: int  # the number of `events[0]`, counted from the router's start
    events: tuple[RequestEvent, ...]
    gauges: Gauges
