"""Sampling: `n` choices streamed side by side, or the best `n` of `best_of` at the end."""

import dataclasses

from lockstep.cluster.requests.generation import Generation, Services
from lockstep.cluster.requests.replies.choice import Choice
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission, task_for


class SampledGeneration(Generation):
    """One sequence per candidate. They share a seed, and differ by their choice number."""

    def __init__(self, valid: ValidRequest, services: Services, timeline: Timeline) -> None:
        super().__init__(valid, services, timeline)
        params = valid.request.params
        count = params.best_of or params.n
        self._candidates = [Choice(index, valid, services.vocabulary) for index in range(count)]
        self._by_sequence: dict[int, Choice] = {}
        self._streams = count == params.n
        if self._streams:
            self.choices = self._candidates

    def _next_submissions(self) -> list[Submission]:
        lead = self._valid.sampling
        if not self._streams and lead.logprobs is None:
            lead = dataclasses.replace(lead, logprobs=0)  # to rank the candidates by
        others = lead
        if lead.prompt_logprobs is not None:
            others = dataclasses.replace(lead, prompt_logprobs=None)
        family = next(self._services.sequence_ids) if len(self._candidates) > 1 else None
        submissions = [
            self._submission(task_for(others if choice.index else lead), choice.index, family)
            for choice in self._candidates
        ]
        self._by_sequence = {s.sequence_id: self._candidates[s.choice] for s in submissions}
        return submissions

    def _advance(self, update: SequenceUpdate, now: float) -> None:
        choice = self._by_sequence[update.sequence_id]
        taken = choice.extend(update.token_ids, update.logprobs, update.finish)
        if self._streams:
            self._count(taken, None if choice.last_token_at is None else now - choice.last_token_at)
            if taken:
                choice.last_token_at = now
        if choice.finish_reason is None:
            return
        if update.finish is None:  # a stop string, of which the engine knows nothing
            self._live.remove(update.sequence_id)
            self._services.backend.abort([update.sequence_id])
        if not self._live:
            self._choose()
            self._end()

    def _cut_short(self) -> None:
        for choice in self._candidates:
            if choice.finish_reason is None:
                choice.finish("abort")
        self._choose()

    def _choose(self) -> None:
        if not self._streams:
            self._reveal(sorted(self._candidates, key=lambda c: -(c.cumulative_logprob or 0.0)))
