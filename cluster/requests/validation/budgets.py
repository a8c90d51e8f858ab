"""A thought's budget, from `thinking_token_budget` or `reasoning_effort`, as the engine's rules."""

import dataclasses

from lockstep.cluster.requests.parsers.formats import ThoughtFormat
from lockstep.cluster.requests.parsers.reply import Thinking, thinking_after
from lockstep.cluster.requests.prompts.encoder import EncodedPrompt
from lockstep.cluster.requests.prompts.vocabulary import Vocabulary
from lockstep.cluster.requests.validation.shapes import ReplyShape
from lockstep.protos.text.sampling import SamplingParams
from lockstep.protos.tokens.sequences import TokenSampling

# Any other effort, such as "xhigh" or "max", leaves the thought unbounded.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192, "high": 32_768}

_TAIL_TOKENS = 32
# Cut off in mid-sentence without these, a model may go on thinking in its answer.
_LAST_WORDS = "\n\nI must answer now."


def with_thought_budget(
    sampling: TokenSampling,
    params: SamplingParams,
    prompt: EncodedPrompt,
    shape: ReplyShape,
    vocabulary: Vocabulary,
) -> tuple[TokenSampling, tuple[str, ...]]:
    """The rules with the request's budget, or else a notice of why it has no effect."""
    field, budget = "thinking_token_budget", params.thinking_token_budget
    if budget is None:
        field, budget = "reasoning_effort", _effort_budget(prompt)
    if budget is None or budget == -1:
        return sampling, ()
    if (thinking := _thinking(prompt, shape, vocabulary)) is None:
        notice = f"{field} has no effect: this reply can have no thought of a known format"
        return sampling, (notice,) * (params.thinking_token_budget is not None)
    form = thinking.form
    texts = _closings(form, may_call=shape.calls is not None)
    closings = tuple(tuple(vocabulary.encode(text, False)) for text in texts)
    if params.use_beam_search or any(_is_forbidden(ids, sampling) for ids in closings):
        why = "beam search, or where allowed_token_ids or bad_words forbid its closing"
        return sampling, (f"{field} cannot end a thought under {why}",)
    endings = [form.closing]
    # A grammar may let a call end the thought, and a closing that is spelled out would fit into
    # one of that call's strings.
    if shape.demand and shape.calls and shape.calls.marks_calls and len(closings[0]) > 1:
        endings.append(shape.calls.opening)
    # A cue is part of the thought, and so of the budget.
    for cue in (_LAST_WORDS + form.cue, form.cue) if form.cue else ():
        cued = tuple(vocabulary.encode(cue + form.closing, False))
        cost = len(cued) - len(closings[0])
        if (cue == form.cue or 2 * cost <= budget) and not _is_forbidden(cued, sampling):
            budget, closings = max(0, budget - cost), (cued,)
            break
    bounded = dataclasses.replace(
        sampling,
        thought_tokens=budget,
        thought_opening="" if thinking.is_open else "".join(form.opening),
        thought_endings=tuple(endings),
        thought_closings=closings,
    )
    return bounded, ()


def _effort_budget(prompt: EncodedPrompt) -> int | None:
    variables = prompt.conversation.variables if prompt.conversation else {}
    effort = variables.get("reasoning_effort")
    if effort == "none" and variables["enable_thinking"]:
        return None  # the caller's own switch outranks the effort
    return EFFORT_BUDGETS.get(effort) if isinstance(effort, str) else None


def _thinking(prompt: EncodedPrompt, shape: ReplyShape, vocabulary: Vocabulary) -> Thinking | None:
    """A thought that is not split off is bounded too, unless a grammar leaves no room for one."""
    if shape.demand is not None and not shape.demand.allows_any_text:
        return shape.demand.thinking
    tail = prompt.text or vocabulary.decode(prompt.token_ids[-_TAIL_TOKENS:])
    return thinking_after(tail, shape.thought)


def _closings(form: ThoughtFormat, may_call: bool) -> list[str]:
    """After a message of thought the model could begin another, so its next channel is chosen."""
    if (c := form.channels) is None:
        return [form.closing]
    channels = [c.answer_channel + c.message, *[c.call_channel] * may_call]
    return [c.end + c.start + c.role + c.channel + channel for channel in channels]


def _is_forbidden(closing: tuple[int, ...], sampling: TokenSampling) -> bool:
    allowed = sampling.allowed_token_ids
    if allowed is not None and not set(closing).issubset(allowed):
        return True
    return any(word[-1] in closing for word in sampling.bad_words)
