"""A submission's state inside the engine."""

import math
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from lockstep.protos.tokens.sequences import Submission, TokenLogprobs, TokenSampling
from lockstep.workers.engine.sampling.grammar import Grammar
from lockstep.workers.engine.sampling.rules import FixedRules, Rules
from lockstep.workers.engine.sampling.thoughts import BoundedThought
from lockstep.workers.engine.step.marks import Marker, Replay


@dataclass(slots=True, eq=False)
class Sequence:
    """One attempt at one sequence. All of it can be rebuilt from the submission."""

    submission: Submission
    tokens: "array[int]"  # the prompt, then the output
    max_len: int  # it ends with "length" at this many tokens
    arrived_s: float
    line: tuple[int, Hashable]  # its priority and its call, whose sequences take turns as one
    done: bool = False

    # These are set only if its task is to generate.
    sampling: TokenSampling | None = None
    stop_ids: frozenset[int] = frozenset()
    random_key: int = 0
    grammar: Grammar | BoundedThought | None = None
    fixed_rules: FixedRules | None = None
    rules: Rules | None = None  # built for its first token

    # Audits' part. A replay has both.
    marker: Marker | None = None
    replay: Replay | None = None

    # The scheduler's part. It moves when a step is planned, ahead of the step's results.
    number: int = 0  # rises with its arrival
    # (priority, whether its place is borrowed, number), set as it starts; the lowest goes first
    rank: tuple[float, bool, int] = (0, False, 0)
    unscored: int = 0  # prompt tokens that still need a logprob, and replayed ones a mark
    pending_row: int | None = None  # the logit row from which its next token is being sampled
    most_computed: int | None = None  # the furthest it got before a preemption
    refusals: int = 0  # steps for which it has outranked a running sequence and lacked pages
    adapter_slot: int = -1
    pictures_end: int = 0  # the position after its last picture
    tower_tokens: int = 0  # the work that its pictures still need, as of its latest turn

    # The cache manager's part.
    planned: int = 0  # positions whose K and V are in its pages once every plan so far has run
    computed: int = 0  # those of them whose steps have been applied
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)  # of its leading full pages, in their order
    published: int = 0  # leading pages of each table that were offered to the cache
    draft_computed: int = 0  # `computed`, for the draft model
    loads: int = 0  # how many it has waited for, since it last held pages
    # How many of its pages a load has found, in the pool or outside. None if no load has looked.
    pages_elsewhere: int | None = None

    # Speculation's part.
    acceptance: float | None = None
    on_trial: bool = False  # its latest draft was not expected to pay

    # What its updates report.
    prompt_logprobs: list[TokenLogprobs] | None = None  # until the first update takes them
    cached_tokens: int = 0
    queue_s: float = 0.0
    scheduler_s: float = 0.0
    forward_s: float = 0.0
    execute_s: float = 0.0
    timed_until_s: float = -math.inf  # when its latest step was applied

    @property
    def first_unscored(self) -> int:
        """The first position whose logits are still wanted."""
        return len(self.tokens) - 1 - self.unscored
