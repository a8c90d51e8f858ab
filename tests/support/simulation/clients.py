"""A request as the request layer makes it, which checks all that its sink is given."""

from collections import Counter
from dataclasses import replace

from lockstep.cluster.router.decisions.core import TICK_S
from lockstep.protos.errors import (
    GenerationError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
)
from lockstep.protos.outputs import RequestMetrics
from lockstep.protos.prompts import TokenPrompt
from lockstep.protos.requests import RequestRecord, Usage
from lockstep.protos.sequences import Submission, task_for
from tests.support.engine.fake_engine import POISON, expected_output
from tests.support.simulation.processes import KILLER


class Client:
    """One request of `n` choices.

    With `rounds`, it submits again from inside its sink, as beam search does. With `stop_after`,
    it aborts from inside its sink, as a stop string does.
    """

    def __init__(self, cluster, prompt_ids, sampling, n=1, rounds=1, stop_after=None, **fields):
        self.outcome = None
        self.outgrown = False  # it failed for want of a pool that could hold it
        self.counts = Counter()  # what it adds to the counters
        self.output_ids = ()  # of the last choice to finish
        self.on_end = lambda: None
        self.router = None
        self._cluster, self._network = cluster, cluster.network
        prompt = TokenPrompt(prompt_ids, cache_salt=fields.pop("cache_salt", ""))
        self._template = Submission(0, prompt, task_for(sampling), **fields)
        self._n, self._rounds, self._stop_after = n, rounds, stop_after
        self._open = {}  # by sequence id: the tokens expected, and those received

    def send(self):
        self.router = self._cluster.router
        self._template = replace(self._template, family=next(self.router.sequence_ids))
        try:
            self._submit(admitted=False)
        except (QueueFullError, UnavailableError, InvalidRequestError) as error:
            self.router.ledger.count_refusal(error)
            self.outcome = type(error).__name__
            return
        self.router.ledger.count_prompt(len(self._template.prompt.ids))
        self.counts["prompt_tokens"] += len(self._template.prompt.ids)

    def cancel(self):
        if self.outcome is None and self.router.alive:
            self._end("abort")

    def _submit(self, admitted):
        submissions = [
            replace(self._template, sequence_id=next(self.router.sequence_ids), choice=choice)
            for choice in range(self._n)
        ]
        self.router.core.submit(submissions, self._take, admitted, self._network.now)
        limit = self._cluster.shape.max_model_len
        self.sequence_ids = [submission.sequence_id for submission in submissions]
        self._open = {s.sequence_id: (expected_output(s, limit), []) for s in submissions}

    def _take(self, update):
        assert self.outcome is None, "an update came after the outcome"
        assert update.sequence_id in self._open, "an update came after the finish"
        expected, received = self._open[update.sequence_id]
        received += update.token_ids
        assert tuple(received) == expected[: len(received)], "a token was lost or repeated"
        self.router.ledger.count_generated(len(update.token_ids), None)
        self.counts["generation_tokens"] += len(update.token_ids)
        if update.finish == "error":
            self._check_error(update)
            self._end("error")
        elif update.finish:
            assert tuple(received) == expected, "a reply was cut short"
            self.output_ids = expected
            del self._open[update.sequence_id]
            if not self._open:
                self._next_round()
        elif len(received) == self._stop_after:
            self._end("stop")

    def _check_error(self, update):
        prompt_ids = self._template.prompt.ids
        if isinstance(update.error, UnavailableError) and "KV cache" in str(update.error):
            self.outgrown = True
            needs = len(prompt_ids) + self._template.task.max_tokens
            on_trial = self.router.failures_met[update.sequence_id] >= 2
            assert on_trial or self.router.longest_sequence() < needs, "a larger pool was at hand"
        elif isinstance(update.error, UnavailableError):
            timeout_s = self._cluster.shape.router.failover_timeout_s
            assert self.router.down_s >= timeout_s - TICK_S, "it failed without waiting"
        elif POISON not in prompt_ids and prompt_ids[: len(KILLER)] != KILLER:
            assert isinstance(update.error, GenerationError)
            assert self.router.failures_met[update.sequence_id] >= 4, "an innocent request failed"

    def _next_round(self):
        self._rounds -= 1
        if self._rounds:
            sampling = replace(self._template.task, seed=self._rounds)
            self._template = replace(self._template, task=sampling)
            self._submit(admitted=True)
        else:
            self._end("length")

    def _end(self, outcome):
        self.outcome = outcome
        self.router.core.abort(list(self._open), self._network.now)
        usage = Usage(self.counts["prompt_tokens"], self.counts["generation_tokens"], 0)
        metrics = RequestMetrics(*[self._network.now] * 5, *[0.0] * 4)
        self.router.ledger.finish(RequestRecord(usage, metrics, (outcome,)))
        self.counts[f"request_success/{outcome}"] += 1
        self.on_end()
