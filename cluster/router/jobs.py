"""What the router keeps of a request: enough to continue it on any group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lockstep.protos.sequences import Submission, UpdateSink

if TYPE_CHECKING:
    from lockstep.cluster.router.groups import Group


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
        self.group: Group | None = None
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
