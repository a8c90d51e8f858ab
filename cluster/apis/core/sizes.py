"""Limits on what a body multiplies: prompts, choices, options, echoes and logprobs.

The request layer sees one prompt at a time, and does not know that a reply repeats a prompt for
each choice. All of these refuse a request before any of it is admitted.
"""

import asyncio
from collections.abc import Sequence

from lockstep.cluster.requests.bounds.plain_json import rough_chars
from lockstep.cluster.requests.validation.rules import check_logprob_count, logprobs_per_token
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.requests import ChatPrompt, RequestService
from lockstep.protos.text.sampling import ALL_LOGPROBS, RULES, SamplingParams, constraint_of

MAX_PROMPTS = 2048
MAX_SEQUENCES = 8192  # prompts times choices
MAX_OPTION_CHARS = 2**24  # prompts times the size of their options, of which each gets a copy
MAX_ECHOED = 2**25  # characters or ids of prompts, over all choices

Prompts = Sequence[str | list[int] | ChatPrompt]


def check_prompts(prompts: Prompts, params: SamplingParams) -> None:
    """Refuse more prompts than go with these options. Chats all have the first one's tools."""
    first = prompts[0]
    field = "messages" if isinstance(first, ChatPrompt) else "prompt"
    if (sequences := len(prompts) * (params.best_of or params.n)) > MAX_SEQUENCES:
        raise invalid(field, f"times choices is {sequences}; the limit is {MAX_SEQUENCES}")
    if len(prompts) == 1:
        return
    options = [getattr(params, name) for name, rule in RULES.items() if rule.limit]
    if (constraint := constraint_of(params)) is not None:
        options += [constraint.json, constraint.regex, constraint.choice, constraint.grammar]
        options.append(constraint.whitespace_pattern)
    if isinstance(first, ChatPrompt):
        options += [first.tools, first.tool_choice, first.chat_template_kwargs]
    share = MAX_OPTION_CHARS // len(prompts)
    if sum(rough_chars(option, share) for option in options) > share:
        raise invalid(
            field,
            f"has {len(prompts)} entries, and each takes a copy of the options; the "
            f"limit is {MAX_OPTION_CHARS} characters in all: send fewer prompts at a time",
        )


def check_echo(length: int, params: SamplingParams) -> None:
    """Refuse to repeat `length` characters or ids too often. No generation bounds those copies."""
    if (total := params.n * length) > MAX_ECHOED:
        problem = f"would repeat {total} characters or ids of the prompt; the limit is {MAX_ECHOED}"
        raise invalid("n", f"of {params.n} {problem}")


async def check_logprobs(prompts: Prompts, params: SamplingParams, service: RequestService) -> None:
    """Hold all the prompts and choices together to the limit on one reply's logprobs."""
    if len(prompts) * params.n == 1 or (params.logprobs, params.prompt_logprobs) == (None, None):
        return
    info = await service.model_info()
    context = info.max_model_len
    top, prompt_top = (
        info.vocab_size if count == ALL_LOGPROBS else count
        for count in (params.logprobs, params.prompt_logprobs)
    )
    count = 0
    if params.prompt_logprobs is not None:
        keep = params.truncate_prompt_tokens or -1
        longest = context if keep == -1 else min(keep, context)
        per_token = params.n * logprobs_per_token(prompt_top)
        for prompt in prompts:
            ids = prompt if isinstance(prompt, list) else await service.tokenize(prompt)
            await asyncio.sleep(0)  # tokenizing a short prompt never yields
            count += per_token * min(len(ids), longest)
            check_logprob_count("prompt_logprobs", count)
    if params.max_tokens is None and len(prompts) == 1:
        return  # the request layer ends this reply at the limit
    tokens = context if params.max_tokens is None else min(params.max_tokens, context)
    sequences = len(prompts) * (params.best_of or params.n)
    count += sequences * tokens * logprobs_per_token(top)
    check_logprob_count("logprobs", count)
