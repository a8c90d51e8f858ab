"""What the router keeps of a request: enough to continue it on any group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lockstep.protos.sequences import Submission, UpdateSink

if TYPE_CHECKING:
    from lockstep.cluster.router.decisions.groups import GroupAccount

# What takes about as much of the router's memory as one token of a waiting prompt.
GRAMMAR_CHARS_PER_TOKEN = 4
TOKENS_PER_FURTHER_CHOICE = 32


class Flight:
    """One unfinished sequence, and the tokens delivered for it."""

    __slots__ = ("attempt", "id", "job", "output_ids", "submission")

    def __init__(self, submission: Submission, job: "Job", first_id: int) -> None:
        self.id = first_id + submission.sequence_id  # as the groups know it
        self.submission = submission
        self.job = job
        self.attempt = submission.attempt  # output of any other is dropped
        self.output_ids = list(submission.output_ids)

    def continuation(self) -> Submission:
        """The submission that carries on from the last delivered token."""
        return replace(
            self.submission,
            sequence_id=self.id,
            output_ids=tuple(self.output_ids),
            attempt=self.attempt,
        )

    def outgrows(self, limit: int) -> bool:
        """Whether it has reached `limit` tokens, and was admitted to have more."""
        room = limit - len(self.submission.prompt_ids)
        return len(self.output_ids) >= room and self.submission.sampling.max_tokens > room


class Job:
    """The sequences of one `submit`. They wait, move and fail together."""

    __slots__ = (
        "arrived_at",
        "deaths",
        "first",
        "flights",
        "group",
        "prefix_keys",
        "resumed",
        "sink",
        "started",
        "trials",
        "waited_s",
    )

    def __init__(
        self, submissions: Sequence[Submission], sink: UpdateSink, first_id: int, now: float
    ) -> None:
        self.first = submissions[0]  # has the prompt, priority, salt and family of them all
        flights = (Flight(submission, self, first_id) for submission in submissions)
        self.flights = {flight.id: flight for flight in flights}
        self.sink = sink
        self.group: GroupAccount | None = None
        self.started = False  # its group has sent something for it
        self.resumed = False  # it was under way before it last began to wait
        self.arrived_at = now
        self.waited_s = 0.0  # from its arrival until this attempt was sent
        self.deaths = 0  # of groups that it was on
        self.trials = 0  # times that it has been run alone
        self.prefix_keys: list[int] | None = None

    @property
    def tokens(self) -> int:
        """What a group must compute before the job's next tokens, if nothing is cached."""
        return len(self.first.prompt_ids) + sum(len(f.output_ids) for f in self.flights.values())

    @property
    def queued_tokens(self) -> int:
        """What it counts against the queue's limit, which is there to bound the router's memory."""
        sampling = self.first.sampling
        return (
            self.tokens
            + TOKENS_PER_FURTHER_CHOICE * (len(self.flights) - 1)
            + len(sampling.stop_token_ids)
            + len(sampling.allowed_token_ids or ())
            + 2 * len(sampling.logit_bias)
            + sum(map(len, sampling.bad_words))
            + len(sampling.grammar or "") // GRAMMAR_CHARS_PER_TOKEN
        )
