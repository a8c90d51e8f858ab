"""Beam search, with the ranking and the stopping rules of `transformers`."""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.cluster.requests.generation import Generation, Services
from lockstep.cluster.requests.replies.choice import Choice
from lockstep.cluster.requests.telemetry.timeline import Timeline
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.kernels.arithmetic import power
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission, TokenLogprobs


@dataclass(frozen=True, slots=True)
class Beam:
    """A reply so far."""

    token_ids: tuple[int, ...] = ()
    scores: tuple[TokenLogprobs, ...] = ()
    logprob: float = 0.0
    finish: str | None = None


class BeamSearch:
    """The decisions alone: given each running beam's likeliest next tokens, the next beams."""

    def __init__(self, valid: ValidRequest) -> None:
        self._params = valid.request.params
        self._sampling = valid.sampling
        self._ending_ids = valid.ending_ids
        self.width = self._params.best_of or self._params.n
        self.running = [Beam()]
        self.finished: list[Beam] = []  # best first

    def step(self, nexts: Sequence[TokenLogprobs]) -> None:
        """Extend every beam by one token. `running` is left empty when the search is over."""
        at_limit = len(self.running[0].token_ids) + 1 == self._sampling.max_tokens
        candidates = heapq.merge(*map(self._candidates, self.running, nexts), key=lambda c: -c[0])
        running: list[Beam] = []
        for place, (logprob, beam, top, index) in enumerate(candidates):
            token_id = top.top_ids[index]
            finish = "stop" if token_id in self._ending_ids else "length" if at_limit else None
            if finish is None or place < self.width:
                kept = self._sampling.logprobs or 0
                score = TokenLogprobs(
                    top.top_logprobs[index], index + 1, top.top_ids[:kept], top.top_logprobs[:kept]
                )
                child = Beam((*beam.token_ids, token_id), (*beam.scores, score), logprob, finish)
                (running if finish is None else self.finished).append(child)
            if len(running) == self.width or (at_limit and place >= self.width):
                break
        self.finished = self.ranked(self.finished)[: self.width]
        self.running = running if running and self._may_improve(running[0]) else []

    def ranked(self, beams: Sequence[Beam]) -> list[Beam]:
        """Best first."""
        return sorted(beams, key=lambda beam: -self._score(beam, len(beam.token_ids)))

    def _candidates(
        self, beam: Beam, top: TokenLogprobs
    ) -> Iterator[tuple[float, Beam, TokenLogprobs, int]]:
        may_end = len(beam.token_ids) >= self._sampling.min_tokens
        for index, token_id in enumerate(top.top_ids):
            if may_end or token_id not in self._ending_ids:
                yield beam.logprob + top.top_logprobs[index], beam, top, index

    def _score(self, beam: Beam, length: int) -> float:
        return beam.logprob / power(max(length, 1), self._params.length_penalty)

    def _may_improve(self, best: Beam) -> bool:
        if len(self.finished) < self.width:
            return True
        if self._params.early_stopping is True:
            return False
        length = len(best.token_ids)
        if self._params.early_stopping == "never" and self._params.length_penalty > 0:
            length = self._sampling.max_tokens
        worst = self.finished[-1]
        return self._score(best, length) > self._score(worst, len(worst.token_ids))


class BeamGeneration(Generation):
    """Each round submits every running beam for one token, as one family."""

    def __init__(
        self, valid: ValidRequest, services: Services, timeline: Timeline, vocab_size: int
    ) -> None:
        super().__init__(valid, services, timeline)
        self._search = BeamSearch(valid)
        self._family = next(services.sequence_ids)
        # Enough that `width` of them go on, even if every ending token is among them.
        needed = max(self._search.width + len(valid.ending_ids), valid.sampling.logprobs or 0)
        self._top = min(needed, vocab_size)
        self._round: list[int] = []
        self._nexts: dict[int, TokenLogprobs] = {}

    def _next_submissions(self) -> list[Submission]:
        length = len(self._search.running[0].token_ids)
        sampling = dataclasses.replace(
            self._valid.sampling,
            max_tokens=length + 1,
            min_tokens=0,
            temperature=0.0,
            logprobs=self._top,
            prompt_logprobs=None if length else self._valid.sampling.prompt_logprobs,
        )
        submissions = [
            self._submission(sampling, index, self._family, beam.token_ids)
            for index, beam in enumerate(self._search.running)
        ]
        self._round, self._nexts = [s.sequence_id for s in submissions], {}
        return submissions

    def _advance(self, update: SequenceUpdate, now: float) -> None:
        if update.logprobs:
            self._nexts[update.sequence_id] = update.logprobs[0]
        if self._live:
            return
        self._timeline.end_round()
        self._search.step([self._nexts[sequence_id] for sequence_id in self._round])
        if self._search.running:
            self._submit(self._next_submissions(), admitted=True)
        else:
            self._reveal_beams(self._search.finished)
            self._end()

    def _cut_short(self) -> None:
        best = self._search.ranked(self._search.finished + self._search.running)
        padded = best + [Beam()] * self._search.width
        self._reveal_beams([dataclasses.replace(beam, finish="abort") for beam in padded])

    def _reveal_beams(self, best_first: Sequence[Beam]) -> None:
        choices = []
        for beam in best_first[: self._valid.request.params.n]:
            choices.append(Choice(0, self._valid, self._services.vocabulary))
            choices[-1].extend(beam.token_ids, beam.scores, beam.finish)
        self._reveal(choices)
