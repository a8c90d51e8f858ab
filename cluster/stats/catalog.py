"""Every counter and histogram, and the keys under which their totals are kept."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lockstep.protos import errors

# Sums are kept as whole billionths: floats added in another order could make one seem to fall.
SUM_SCALE = 10**9


class Counter(NamedTuple):
    """A counter, perhaps with one label. With no `label_values`, it has those that have counted."""

    name: str
    help: str
    label: str | None = None
    label_values: tuple[str, ...] = ()

    def key(self, label_value: str) -> str:
        """The key of one labelled series. An unlabelled counter's key is its name."""
        return f"{self.name}/{label_value}"

    def values_in(self, totals: Iterable[str]) -> Sequence[str]:
        """The label's values, given the keys of some totals."""
        if self.label is None or self.label_values:
            return self.label_values
        start = self.key("")
        return sorted(key.removeprefix(start) for key in totals if key.startswith(start))


class Histogram(NamedTuple):
    """A histogram. Its totals are a sum, and a count for each bucket on its own."""

    name: str
    help: str
    bounds: tuple[float, ...]

    @property
    def sum_key(self) -> str:
        """The key of the sum."""
        return f"{self.name}/sum"

    def bucket_key(self, bucket: int) -> str:
        """The key of a bucket. The one past the last bound is +Inf."""
        return f"{self.name}/{bucket}"

    def key_for(self, value: float) -> str:
        """The key of the bucket that a value falls in."""
        return self.bucket_key(bisect_left(self.bounds, value))


REFUSAL_REASONS: dict[type[errors.LockstepError], str] = {
    errors.InvalidRequestError: "invalid",
    errors.UnknownModelError: "unknown_model",
    errors.DuplicateRequestError: "duplicate",
    errors.QueueFullError: "queue_full",
    errors.TenantLimitError: "tenant_limit",
    errors.UnavailableError: "unavailable",
}

PROMPT_TOKENS = Counter("prompt_tokens", "Prompt tokens of clients' requests, each counted once.")
GENERATION_TOKENS = Counter("generation_tokens", "Tokens generated for clients.")
FINISHED = Counter(
    "request_success",
    "Finished choices.",
    "finished_reason",
    ("stop", "length", "abort", "error"),
)
REFUSED = Counter(
    "request_refused", "Requests not admitted.", "reason", (*REFUSAL_REASONS.values(), "other")
)
EMPTY = Counter("empty_replies", "Choices that stopped before any text.")
BLANK = Counter("blank_replies", "Choices that ran to their length with no visible text.")
GROUP_FAILURES = Counter("group_failures", "Groups that died or were fenced.")
FAILOVERS = Counter("request_failovers", "Requests that were on a group when it failed.")
CULPRITS = Counter("request_culprits", "Requests found to stop groups.")
DROPPED_EVENTS = Counter("dropped_request_events", "Requests missing from the histograms.")
AUDITS = Counter("audits", "Replies that were computed again and compared.")
AUDIT_MISMATCHES = Counter("audit_mismatches", "Audits that differed from their reply.")
DROPPED_AUDITS = Counter("audits_dropped", "Replies chosen for an audit that was never done.")
AUDIT_VERDICTS = Counter(
    "audit_verdicts",
    "Groups found at fault after a mismatch, and mismatches left undecided.",
    "verdict",
    ("weights", "inconsistent", "outvoted", "undecided"),
)

# Each request's `usage`, counted when it ends, by the field of `Usage` that holds it.
TENANT_USAGE = {
    "prompt_tokens": Counter("tenant_prompt_tokens", "Prompt tokens, by tenant.", "tenant"),
    "completion_tokens": Counter("tenant_generation_tokens", "Reply tokens, by tenant.", "tenant"),
    "cached_tokens": Counter("tenant_cached_tokens", "Cached prompt tokens, by tenant.", "tenant"),
}
TENANT_REQUESTS = Counter("tenant_requests", "Requests that have ended, by tenant.", "tenant")
TENANT_REFUSED = Counter("tenant_refused", "Requests told to come back later, by tenant.", "tenant")

# The leaders' work, by the field of `GroupLoad` that counts it.
WORK = {
    "steps": Counter("engine_steps", "Engine steps."),
    "computed_tokens": Counter("computed_tokens", "Tokens run through the model, for any reason."),
    "recomputed_tokens": Counter("recomputed_tokens", "Tokens run through the model again."),
    "preemptions": Counter("num_preemptions", "Sequences that gave up their pages."),
    "prefix_query_tokens": Counter("prefix_cache_queries", "Tokens sought in the prefix cache."),
    "prefix_hit_tokens": Counter("prefix_cache_hits", "Tokens found in the prefix cache."),
    "draft_tokens": Counter("spec_decode_num_draft_tokens", "Tokens drafted."),
    "accepted_draft_tokens": Counter("spec_decode_num_accepted_tokens", "Drafted tokens kept."),
    "audit_tokens": Counter("audit_tokens", "Tokens run through the model for audits."),
    "encoded_pictures": Counter("encoded_pictures", "Pictures and crops run through the tower."),
}

SAVED_PAGES = Counter("kv_pages_saved", "Pages copied out of a pool.", "tier", ("memory", "folder"))
UNSAVED_PAGES = Counter("kv_pages_unsaved", "Pages evicted first, or that a tier could not take.")
LOADED_PAGES = Counter(
    "kv_pages_loaded", "Pages copied into a pool.", "source", ("memory", "folder", "groups")
)
FAILED_PAGES = Counter(
    "kv_pages_not_loaded",
    "Pages that were to be copied into a pool, and were computed again.",
    "reason",
    ("missing", "late", "damaged", "foreign"),
)
# The key of each of `GroupLoad`'s counters.
WORK_KEYS = {
    **{field: counter.name for field, counter in WORK.items()},
    **{f"pages_to_{tier}": SAVED_PAGES.key(tier) for tier in SAVED_PAGES.label_values},
    "unsaved_pages": UNSAVED_PAGES.name,
    **{f"pages_from_{source}": LOADED_PAGES.key(source) for source in LOADED_PAGES.label_values},
    **{f"{reason}_pages": FAILED_PAGES.key(reason) for reason in FAILED_PAGES.label_values},
}

COUNTERS = (
    PROMPT_TOKENS,
    GENERATION_TOKENS,
    FINISHED,
    REFUSED,
    EMPTY,
    BLANK,
    GROUP_FAILURES,
    FAILOVERS,
    CULPRITS,
    DROPPED_EVENTS,
    AUDITS,
    AUDIT_MISMATCHES,
    DROPPED_AUDITS,
    AUDIT_VERDICTS,
    *TENANT_USAGE.values(),
    TENANT_REQUESTS,
    TENANT_REFUSED,
    *WORK.values(),
    SAVED_PAGES,
    UNSAVED_PAGES,
    LOADED_PAGES,
    FAILED_PAGES,
)

# vLLM's bounds, so that series from both can be added, and finer ones below them.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5),
    *(10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
_PER_TOKEN_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0),
    *(2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0),
)
_REQUEST_S = (
    *(0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0),
    *(50.0, 60.0, 120.0, 240.0, 480.0, 960.0, 1920.0, 7680.0),
)
_TOKENS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))

INTER_TOKEN = Histogram("inter_token_latency_seconds", "Time between tokens.", _PER_TOKEN_S)

# One observation per request, by the field of `RequestEvent` that holds it.
PER_REQUEST = {
    "prompt_tokens": Histogram("request_prompt_tokens", "Prompt length.", _TOKENS),
    "generation_tokens": Histogram("request_generation_tokens", "Tokens generated.", _TOKENS),
    "longest_choice_tokens": Histogram(
        "request_max_num_generation_tokens", "Tokens in the longest choice.", _TOKENS
    ),
    "max_tokens": Histogram("request_params_max_tokens", "Tokens allowed to a choice.", _TOKENS),
    "choices": Histogram("request_params_n", "Choices asked for.", _TOKENS[:5]),
    "e2e_s": Histogram("e2e_request_latency_seconds", "Arrival to finish.", _REQUEST_S),
    "queue_s": Histogram("request_queue_time_seconds", "Wait before the first step.", _REQUEST_S),
    "first_token_s": Histogram(
        "time_to_first_token_seconds", "Arrival to first token.", _FIRST_TOKEN_S
    ),
    "prefill_s": Histogram(
        "request_prefill_time_seconds", "First step to first token.", _REQUEST_S
    ),
    "decode_s": Histogram("request_decode_time_seconds", "First token to last.", _REQUEST_S),
    "inference_s": Histogram(
        "request_inference_time_seconds", "First step to last token.", _REQUEST_S
    ),
    "per_token_s": Histogram(
        "request_time_per_output_token_seconds", "Mean time between tokens.", _PER_TOKEN_S
    ),
}

HISTOGRAMS = (INTER_TOKEN, *PER_REQUEST.values())
