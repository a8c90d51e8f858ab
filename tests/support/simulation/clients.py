"""A request as the request layer makes it, which checks all that its sink is given."""

from collections import Counter
from dataclasses import replace

from lockstep.cluster.router.decisions.core import TICK_S
from lockstep.protos.errors import GenerationError, UnavailableError
from lockstep.protos.tenants import Sender
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import RequestRecord, Usage
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, task_for
from tests.support.engine.fake_engine import POISON, expected_output
from tests.support.simulation.doors import OwnDoor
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
        self.router = self.door = None
        self.sender = fields.pop("sender", Sender())
        tenant = self.sender.tenant
        self.key = tenant.own(fields.pop("request_id", ""))
        self._cluster, self._network = cluster, cluster.network
        prompt = TokenPrompt(prompt_ids, cache_salt=tenant.own(fields.pop("cache_salt", "")))
        call_id = (chosen := fields.pop("call_id", "")) and tenant.own(chosen)
        task = task_for(sampling)
        self._template = Submission(0, prompt, task, call_id=call_id, tenant=tenant, **fields)
        self._n, self._rounds, self._stop_after = n, rounds, stop_after
        self._open = {}  # by sequence id: the tokens expected, and those received

    @property
    def tokens(self):
        return self.counts["prompt_tokens"] + self.counts["generation_tokens"]

    def send(self, doors=None):
        self.door = doors.pick() if doors else OwnDoor(self._cluster.router, self._network)
        self.router = self.door.router
        self._template = replace(self._template, family=next(self.door.sequence_ids))
        self._submit(admitted=False)

    def on_admitted(self):
        if self.outcome is None:
            self.door.ledger.count_prompt(len(self._template.prompt.ids))
            self.counts["prompt_tokens"] += len(self._template.prompt.ids)

    def on_refused(self, error):
        if self.outcome is None:
            self.door.ledger.count_refusal(error, self.sender.tenant.name)
            self.outcome = type(error).__name__
            self.door.leave(self, list(self._open))

    def cancel(self):
        if self.outcome is None and self.door.alive:
            self._end("abort")

    def _submit(self, admitted):
        submissions = [
            replace(self._template, sequence_id=next(self.door.sequence_ids), choice=choice)
            for choice in range(self._n)
        ]
        limit = self._cluster.shape.max_model_len
        self.sequence_ids = [submission.sequence_id for submission in submissions]
        self._open = {s.sequence_id: (expected_output(s, limit), []) for s in submissions}
        self.door.submit(self, submissions, admitted)

    def take(self, update):
        assert self.outcome is None, "an update came after the outcome"
        assert update.sequence_id in self._open, "an update came after the finish"
        expected, received = self._open[update.sequence_id]
        received += update.token_ids
        assert tuple(received) == expected[: len(received)], "a token was lost or repeated"
        self.door.ledger.count_generated(len(update.token_ids), None)
        self.counts["generation_tokens"] += len(update.token_ids)
        if update.finish == "error":
            self._end("error")
        elif update.finish:
            assert tuple(received) == expected, "a reply was cut short"
            self.output_ids = expected
            del self._open[update.sequence_id]
            if not self._open:
                self._next_round()
        elif self._stop_after and len(received) >= self._stop_after:
            self._end("stop")

    def check_at_router(self, update):
        """An error is judged when it is given, since a door in another process hears it later."""
        if update.finish != "error":
            return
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
        usage = Usage(self.counts["prompt_tokens"], self.counts["generation_tokens"], 0)
        metrics = RequestMetrics(*[self._network.now] * 5, *[0.0] * 4)
        tenant = self.sender.tenant.name
        self.door.ledger.finish(RequestRecord(usage, metrics, (outcome,), tenant=tenant))
        self.counts[f"request_success/{outcome}"] += 1
        self.counts[f"tenant_prompt_tokens/{tenant}"] += usage.prompt_tokens
        self.counts[f"tenant_generation_tokens/{tenant}"] += usage.completion_tokens
        self.door.leave(self, list(self._open))
        self.on_end()
