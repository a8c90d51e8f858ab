"""`SamplingParams` as the engine's `TokenSampling`, with the checks that need the model."""

import dataclasses
from collections.abc import Sequence

from lockstep.cluster.requests.bounds.limits import MAX_LOGPROBS
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.protos.config import LogprobsMode
from lockstep.protos.errors import PAST_ENTRIES, PAST_MAX_LOGPROBS, InvalidRequestError
from lockstep.protos.model import ResolvedModel
from lockstep.protos.reading.checks import check_token_ids, invalid
from lockstep.protos.text.sampling import ALL_LOGPROBS, COPIED, DEFAULTS, RULES, SamplingParams
from lockstep.protos.tokens.sequences import TokenSampling

_GREEDY_BELOW = 1e-5  # as in vLLM; dividing logits by less would overflow


def token_sampling(
    params: SamplingParams,
    model: ResolvedModel,
    vocabulary: Vocabulary,
    *,
    room: int,
    seed: int,
    max_logprobs: int,
    logprobs_mode: LogprobsMode = "raw_logprobs",
) -> TokenSampling:
    """The rules for a reply that has `room` tokens of context left. It holds no grammar yet."""

    def known(name: str, ids: Sequence[int]) -> tuple[int, ...]:
        if not ids:
            return ()
        return tuple(sorted(set(check_token_ids(name, ids, len(ids), model.vocab_size))))

    def top(name: str, count: int | None) -> int | None:
        wanted = model.vocab_size if count == ALL_LOGPROBS else count
        if wanted is not None and max_logprobs != ALL_LOGPROBS and wanted > max_logprobs:
            got = f"-1, which is all {wanted} tokens" if count == ALL_LOGPROBS else count
            raise invalid(name, f"must be at most {max_logprobs} {PAST_MAX_LOGPROBS}, got {got}")
        return wanted and min(wanted, model.vocab_size)

    max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
    bias = params.logit_bias or {}
    allowed = params.allowed_token_ids
    named = known("logprob_token_ids", params.logprob_token_ids or ())
    sampling = TokenSampling(
        max_tokens=max_tokens,
        seed=seed,
        temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
        top_k=params.top_k if 0 < params.top_k < model.vocab_size else 0,
        min_tokens=min(params.min_tokens, max_tokens),
        stop_token_ids=known("stop_token_ids", params.stop_token_ids or ()),
        logprobs=len(named) or top("logprobs", params.logprobs),
        logprob_token_ids=named,
        prompt_logprobs=top("prompt_logprobs", params.prompt_logprobs),
        logit_bias=tuple((i, bias[i]) for i in known("logit_bias", list(bias))),
        allowed_token_ids=None if allowed is None else known("allowed_token_ids", allowed),
        bad_words=_bad_words(params.bad_words or (), vocabulary, model.vocab_size),
        logprobs_mode=_mode_for(params, logprobs_mode),
        **{name: getattr(params, name) for name in COPIED},
    )
    _check_something_is_allowed(sampling, model)
    if params.use_beam_search:
        _check_beams(
            params, model.vocab_size - len({*model.eos_token_ids, *sampling.stop_token_ids})
        )
    return sampling


def with_bounded_logprobs(
    sampling: TokenSampling, params: SamplingParams, prompt_tokens: int
) -> TokenSampling:
    """Refuses a reply of too many logprobs. One with no `max_tokens` ends at the limit instead."""
    in_prompt = prompt_tokens * logprobs_per_token(sampling.prompt_logprobs)
    check_logprob_count("prompt_logprobs", in_prompt)
    per_step = (params.best_of or params.n) * logprobs_per_token(sampling.logprobs)
    if in_prompt + per_step * sampling.max_tokens <= MAX_LOGPROBS:
        return sampling
    needed = max(sampling.min_tokens, 1) if params.max_tokens is None else sampling.max_tokens
    check_logprob_count("logprobs", in_prompt + per_step * needed)
    return dataclasses.replace(sampling, max_tokens=(MAX_LOGPROBS - in_prompt) // per_step)


def logprobs_per_token(top: int | None) -> int:
    """The chosen token's, and those of the `top` likeliest."""
    return 0 if top is None else top + 1


def check_logprob_count(name: str, count: int) -> None:
    """Refuse the option `name` if it asks for a reply of more logprobs than the limit."""
    if count > MAX_LOGPROBS:
        advice = "ask for fewer per token, fewer tokens or fewer choices"
        raise invalid(name, f"would make {count} {PAST_ENTRIES} {MAX_LOGPROBS}: {advice}")


def _mode_for(params: SamplingParams, mode: LogprobsMode) -> LogprobsMode:
    """Beams and `best_of` are ranked by sums of logprobs, and sums of logits would not do."""
    ranks = params.use_beam_search or (params.best_of or 0) > params.n
    if ranks and mode.endswith("logits"):
        name = "use_beam_search" if params.use_beam_search else "best_of"
        raise invalid(name, f"ranks by logprobs, so it cannot be used with logprobs_mode={mode}")
    return "raw_logprobs" if params.use_beam_search else mode  # no beam is sampled


def _bad_words(
    words: Sequence[str], vocabulary: Vocabulary, vocab_size: int
) -> tuple[tuple[int, ...], ...]:
    if not words:
        return ()
    # A word has other tokens after a space than at the start of a line.
    spellings = {*words, *(s + word.lstrip() for word in words if word.strip() for s in ("", " "))}
    encoded = {tuple(vocabulary.encode(spelling, False)) for spelling in spellings}
    return tuple(sorted(ids for ids in encoded if ids and max(ids) < vocab_size))


def _check_something_is_allowed(sampling: TokenSampling, model: ResolvedModel) -> None:
    if sampling.allowed_token_ids is None:
        return
    banned = {word[0] for word in sampling.bad_words if len(word) == 1}
    if sampling.min_tokens:
        banned.update(sampling.stop_token_ids, model.eos_token_ids)
    if banned.issuperset(sampling.allowed_token_ids):
        raise invalid("allowed_token_ids", "holds only tokens that bad_words or min_tokens forbid")


def _check_beams(params: SamplingParams, num_continuations: int) -> None:
    for name, rule in RULES.items():
        if not rule.with_beams and getattr(params, name) not in (DEFAULTS[name], [], {}):
            raise invalid(name, "cannot be used with use_beam_search; sample with best_of instead")
    if (width := params.best_of or params.n) > num_continuations:
        raise InvalidRequestError(
            f"a beam width of {width} is more than the {num_continuations} tokens that can "
            "continue a beam",
            "best_of" if params.best_of else "n",
        )
