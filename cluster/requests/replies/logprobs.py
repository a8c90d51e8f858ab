"""The engine's scores as the `Logprob` dicts that users get."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lockstep.cluster.requests.bounds.lanes import Lanes
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.validation.validator import ValidRequest
from lockstep.protos.errors import QueueFullError, UnavailableError
from lockstep.protos.text.outputs import Logprob, PositionLogprobs
from lockstep.protos.text.requests import RequestDelta
from lockstep.protos.tokens.sequences import TokenLogprobs


@dataclass(frozen=True, slots=True)
class ScoredDelta:
    """A delta that still lacks its logprobs. A long prompt or a slow reader makes millions."""

    delta: RequestDelta
    choice_scores: list[list[TokenLogprobs]]  # beside `delta.choices`
    prompt_scores: Sequence[TokenLogprobs] | None

    async def complete(
        self, valid: ValidRequest, vocabulary: Vocabulary, lanes: Lanes
    ) -> RequestDelta:
        """The delta with its logprobs, made off the event loop if they are many."""
        top, prompt_top = valid.sampling.logprobs, valid.sampling.prompt_logprobs
        entries = sum(map(len, self.choice_scores)) * ((top or 0) + 1)
        entries += len(self.prompt_scores or ()) * ((prompt_top or 0) + 1)
        ranked = not valid.sampling.logprob_token_ids

        def fill() -> RequestDelta:
            if top is not None:
                for choice, scores in zip(self.delta.choices, self.choice_scores, strict=True):
                    choice.logprobs = _positions(vocabulary, choice.token_ids, scores, top, ranked)
            echo = self.delta.prompt
            if echo is not None and prompt_top is not None and self.prompt_scores is not None:
                known = _positions(vocabulary, echo.token_ids[1:], self.prompt_scores, prompt_top)
                self.delta.prompt = replace(echo, logprobs=[None, *known])
            return self.delta

        try:
            return await lanes.run(fill, entries)
        except (QueueFullError, UnavailableError):  # an admitted request is never refused
            return fill()


def _positions(
    vocabulary: Vocabulary,
    token_ids: Sequence[int],
    scores: Sequence[TokenLogprobs],
    top: int,
    ranked: bool = True,
) -> list[PositionLogprobs]:
    def entry(token_id: int, logprob: float, rank: int | None) -> Logprob:
        data = vocabulary.token_bytes(token_id)
        return Logprob(logprob, rank, vocabulary.token_text(token_id), data)

    positions = []
    for chosen, score in zip(token_ids, scores, strict=True):
        position = {chosen: entry(chosen, score.logprob, score.rank)}
        for index, other in enumerate(score.top_ids[:top]):
            if other != chosen:
                position[other] = entry(
                    other, score.top_logprobs[index], index + 1 if ranked else None
                )
        positions.append(position)
    return positions
