"""Drives an `Engine` to the end, and gathers what each sequence was told."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    """Two are equal if their tokens, logprobs and finish are."""

    token_ids: tuple = ()
    logprobs: tuple = ()
    prompt_logprobs: tuple | None = None
    finish: str | None = None
    pooled: bytes | None = None
    error: Exception | None = field(default=None, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    marks: tuple = field(default=(), compare=False)

    def add(self, update):
        assert self.finish is None, "an update came after the finish"
        if update.prompt_logprobs is not None:
            assert self.prompt_logprobs is None and not self.token_ids
            self.prompt_logprobs = update.prompt_logprobs
        self.token_ids += update.token_ids
        self.marks += update.marks
        self.logprobs += update.logprobs or ()
        self.finish, self.error = update.finish, update.error
        self.cached_tokens, self.pooled = update.cached_tokens, update.pooled


def step_into(engine, outcomes):
    """Take one step, adding its updates to `outcomes` by sequence id."""
    report = engine.step()
    for update in report.updates if report else ():
        outcomes.setdefault(update.sequence_id, Outcome()).add(update)
    return report


def run(engine, submissions):
    """The outcome of each submission, in order."""
    outcomes = {}
    engine.submit(submissions)
    while engine.has_work:
        step_into(engine, outcomes)
    assert engine.load.used_pages == 0
    return [outcomes[submission.sequence_id] for submission in submissions]
