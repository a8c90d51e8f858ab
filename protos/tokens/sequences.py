"""The token-level interface between the request layer and whatever generates tokens."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from lockstep.protos.config import LogprobsMode
from lockstep.protos.errors import LockstepError
from lockstep.protos.tenants import DEFAULT_TENANT, Tenant
from lockstep.protos.text.sampling import COPIED, DEFAULTS
from lockstep.protos.tokens.prompts import TokenPrompt

_GRAMMAR_CHARS_PER_TOKEN = 4  # as many take about the memory of one token id

_CopiedOptions: Any = make_dataclass(
    "_CopiedOptions",
    [(name, Any, DEFAULTS[name]) for name in COPIED],
    frozen=True,
    slots=True,
    kw_only=True,
)


@dataclass(frozen=True, slots=True)
class TokenSampling(_CopiedOptions):  # type: ignore[misc]
    """The task of generating tokens, under validated rules. The engine trusts every field.

    The request layer works out the fields below. The rest, such as `top_p`, are those that
    `SamplingParams` declares as `copied`.
    """

    max_tokens: int  # counts `Submission.output_ids`; `task_for` makes a `Scoring` of 0
    seed: int = 0  # 0 <= seed < 2**64
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    min_tokens: int = 0  # until then EOS and stop tokens are banned, under `ignore_eos` too
    stop_token_ids: tuple[int, ...] = ()  # besides the model's EOS ids
    logprobs: int | None = None  # how many of the top tokens to report
    prompt_logprobs: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    grammar: str | None = None  # in llguidance's serialized form
    logprob_token_ids: tuple[int, ...] = ()  # ascending; reported instead of the top tokens
    # A thought is the start of a reply, from `thought_opening` to one of `thought_endings`. Once it
    # has `thought_tokens` tokens, one of `thought_closings` is forced.
    thought_tokens: int | None = None
    thought_opening: str = ""  # empty if the prompt has opened the thought
    thought_endings: tuple[str, ...] = ()
    thought_closings: tuple[tuple[int, ...], ...] = ()
    logprobs_mode: LogprobsMode = "raw_logprobs"

    @property
    def option_tokens(self) -> int:
        """The memory that its lists and its grammar take, counted in a prompt's tokens."""
        return (
            len(self.stop_token_ids)
            + len(self.logprob_token_ids)
            + len(self.allowed_token_ids or ())
            + 2 * len(self.logit_bias)
            + sum(map(len, self.bad_words))
            + len(self.grammar or "") // _GRAMMAR_CHARS_PER_TOKEN
        )


@dataclass(frozen=True, slots=True)
class Scoring:
    """The task of computing a prompt and no more. Its one update has any logprobs asked for."""

    max_tokens: ClassVar[int] = 0
    prompt_logprobs: int | None = None
    option_tokens: int = field(default=0, compare=False)  # of options that its request holds unused
    logprobs_mode: LogprobsMode = "raw_logprobs"


@dataclass(frozen=True, slots=True)
class Pooling:
    """The one task of a model that pools. Its one update has the prompt's vector or scores."""

    max_tokens: ClassVar[int] = 0
    prompt_logprobs: ClassVar[None] = None
    option_tokens: ClassVar[int] = 0
    first_pooled: int = 0  # the tokens before this one are left out of the pool
    second_text: int = 0  # where the tokens of type 1 begin, if there are any


@dataclass(frozen=True, slots=True)
class WeightCheck:
    """The task of comparing every rank's weights with their checksums. It has an empty prompt.

    Its one update finishes with "stop", or else with a `ModelError` that says what has changed.
    """

    max_tokens: ClassVar[int] = 0
    prompt_logprobs: ClassVar[None] = None
    option_tokens: ClassVar[int] = 0


@dataclass(frozen=True, slots=True)
class PagePurge:
    """The task of dropping every cached page, the tiers' too, and of moving none for a while.

    It has an empty prompt, and its one update finishes with "stop".
    """

    max_tokens: ClassVar[int] = 0
    prompt_logprobs: ClassVar[None] = None
    option_tokens: ClassVar[int] = 0


# The scheduler and the router read only what every task has: `max_tokens`, `prompt_logprobs` and
# `option_tokens`.
Task = TokenSampling | Scoring | Pooling | WeightCheck | PagePurge


def task_for(sampling: TokenSampling) -> Task:
    """To generate under these rules, or only to score the prompt if they allow no token."""
    if sampling.max_tokens:
        return sampling
    return Scoring(sampling.prompt_logprobs, sampling.option_tokens, sampling.logprobs_mode)


@dataclass(frozen=True, slots=True)
class Submission:
    """One sequence and its task. It holds all that is needed to carry on with it on any group."""

    sequence_id: int  # unique for the life of the submitter
    prompt: TokenPrompt
    task: Task
    output_ids: tuple[int, ...] = ()
    choice: int = 0
    attempt: int = 0
    # Submissions with the same family (a request's choices and beams) go to one group and
    # share their prompt's pages, even with prefix caching off. None has no relatives.
    family: int | None = None
    priority: int = 0  # lower runs first
    pinned_tokens: int = 0  # leading tokens whose pages are never evicted
    call_id: str = ""  # the same for all the prompts of a call that has several
    marked: bool = False  # it will be audited, so its updates carry `marks`
    # An audit's replay: these tokens follow `output_ids` as known, and each of their positions is
    # sampled again. It uses no cached page, and its one update has only `marks`.
    replayed_ids: tuple[int, ...] = ()
    source: str = ""  # the address of another group that is likely to have its pages
    tenant: Tenant = field(default=DEFAULT_TENANT, compare=False)  # no group is told of it

    @property
    def caller(self) -> str | int:
        """Equal for the sequences that take turns as one: a call's, or else a request's."""
        return self.call_id or (~self.sequence_id if self.family is None else self.family)


class TokenLogprobs(NamedTuple):
    """The distribution at one position: the model's own, unless `logprobs_mode` says otherwise."""

    logprob: float
    rank: int  # 1 for the most likely token
    top_ids: tuple[int, ...]  # most likely first, or else the task's `logprob_token_ids`
    top_logprobs: tuple[float, ...]


Finish = Literal["stop", "length", "error"]
# The last mark of a sequence that ended because its logits were not finite.
NOT_FINITE_MARK = 0


@dataclass(slots=True)
class SequenceUpdate:
    """What one step added to one sequence. Durations are totals for the attempt."""

    sequence_id: int
    attempt: int
    token_ids: tuple[int, ...]  # with "stop", the last is the EOS or stop token
    finish: Finish | None = None
    logprobs: tuple[TokenLogprobs, ...] | None = None
    # For prompt positions 1 onward, whole, in the first update of a sequence with no output yet.
    prompt_logprobs: tuple[TokenLogprobs, ...] | None = None
    error: LockstepError | None = None  # with "error"
    cached_tokens: int = 0  # prompt tokens found in the cache when first scheduled
    queue_s: float = 0.0
    scheduler_s: float = 0.0
    forward_s: float = 0.0
    execute_s: float = 0.0
    # For each new token, a 32-bit checksum of it and its logprobs. A `Scoring` has one mark.
    marks: tuple[int, ...] = ()
    pooled: bytes | None = None  # a `Pooling`'s result, as little-endian float32


@dataclass(frozen=True, slots=True)
class GroupCapacity:
    """What a started group can hold."""

    num_pages: int
    page_size: int
    max_num_seqs: int
    max_sequence_tokens: int  # prompt and output together: the model's limit or the pool's
    has_tower: bool = False  # whether it can read pictures


class GroupLoad(NamedTuple):
    """A group's gauges now, and its work counters since it started.

    Both ends make one at every step, and a frozen dataclass of this size is slow to make.
    """

    running: int = 0
    waiting: int = 0
    preempted: int = 0  # not counted in `waiting`
    used_pages: int = 0
    steps: int = 0
    computed_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    audit_tokens: int = 0  # they are among `computed_tokens` too
    encoded_pictures: int = 0
    pages_to_memory: int = 0
    pages_to_folder: int = 0
    unsaved_pages: int = 0  # they were evicted first, or a tier could not take them
    pages_from_memory: int = 0
    pages_from_folder: int = 0
    pages_from_groups: int = 0
    missing_pages: int = 0  # these four were to be loaded
    late_pages: int = 0
    damaged_pages: int = 0
    foreign_pages: int = 0


_LOAD_FIELDS = GroupLoad._fields
PAGE_COUNTERS = _LOAD_FIELDS[
    _LOAD_FIELDS.index("pages_to_memory") : _LOAD_FIELDS.index("foreign_pages") + 1
]


class HeldPrefixes(NamedTuple):
    """What has changed in a group's pool and host memory, in the keys of `prefixes.py`."""

    address: str  # at which other groups can fetch those pages
    changes: dict[int, bool]  # whether each of these keys is now held


@dataclass(frozen=True, slots=True)
class StepReport:
    """One engine step's results. One with no updates follows aborts, so gauges stay true."""

    updates: tuple[SequenceUpdate, ...]
    load: GroupLoad
    prefixes: HeldPrefixes | None = None


UpdateSink = Callable[[SequenceUpdate], None]


class TokenBackend(Protocol):
    """An engine thread or the router. Every call, and every sink, runs on one event loop."""

    @property
    def max_sequence_tokens(self) -> int:
        """The longest sequence that can be served."""

    def submit(
        self, submissions: Sequence[Submission], sink: UpdateSink, *, admitted: bool = False
    ) -> Awaitable[None] | None:
        """Take all of one request's submissions, or raise `QueueFullError` or `UnavailableError`.

        The sink gets each position once and in order, whatever is preempted or dies, and then
        one finish. `admitted` marks further work of a running request, which is never refused.
        A back end in another process returns its answer, which raises any refusal when awaited.
        """

    def abort(self, sequence_ids: Sequence[int]) -> None:
        """Free these sequences. Their sink is not called again; unknown ids are ignored."""
