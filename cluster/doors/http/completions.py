"""POST /v1/completions."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from aiohttp import web

from lockstep.cluster.doors.http import logprobs, sizes
from lockstep.cluster.doors.http.body import read_body
from lockstep.cluster.doors.http.reply import Job, Route, answer
from lockstep.cluster.doors.http.sampling import sampling_params, take_sampling
from lockstep.cluster.doors.http.schema import CompletionBody, JsonObject, convert, meaningful
from lockstep.protos.checks import check_length
from lockstep.protos.requests import ChoiceDelta, PromptEcho, RequestService, reply_name

ROUTE = Route("cmpl", "text_completion", "text_completion")


async def create_completion(service: RequestService, http: web.Request) -> web.StreamResponse:
    """Continue one prompt or a list of them."""
    info = await service.model_info()
    job = await read_body(http, partial(parse, service, info.default_sampling))
    return await answer(http, service, ROUTE, job, reply_name(info, job.body.model))


def parse(service: RequestService, defaults: Mapping[str, float], document: JsonObject) -> Job:
    """Check a body. `defaults` are the model's sampling options; only the reply uses `service`."""
    fields = meaningful(document)
    options, names = take_sampling(fields)
    body = convert(fields, CompletionBody)
    body.check()
    wanted = (body.prompt_logprobs, body.logprobs if body.echo else None)
    params = sampling_params(
        options,
        defaults,
        open_ended="max_tokens" in document,  # an explicit null, as in vLLM
        logprobs=body.logprobs,
        prompt_logprobs=max((count for count in wanted if count is not None), default=None),
    )
    prompts = _prompts(body.prompt)
    sizes.check_prompts(prompts, params)
    if body.echo or body.return_token_ids:
        sizes.check_echo(sum(map(len, prompts)), params)
    if params.prompt_logprobs != body.prompt_logprobs:
        names["prompt_logprobs"] = "logprobs"
    renderer = partial(_Renderer, service, body, params.n)
    check = None
    if (params.logprobs, params.prompt_logprobs) != (None, None):
        check = partial(sizes.check_logprobs, service, prompts, params)
    return Job(body, prompts, params, "max_tokens" not in options, names, renderer, check)


def _prompts(prompt: str | list[Any]) -> sizes.Prompts:
    """Text, token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    check_length("prompt", prompt, sizes.MAX_PROMPTS)
    return convert(prompt, list[str | list[int]], "prompt")


class _Renderer:
    def __init__(self, service: RequestService, body: CompletionBody, n: int, number: int) -> None:
        self._service = service
        self._body = body
        self._first_index = number * n
        self._offsets: dict[int, int] = {}  # of each choice that has begun
        self._echo_text = ""
        self._about_prompt: JsonObject = {}  # in the first piece of each choice

    async def begin(self, prompt: PromptEcho) -> JsonObject:
        body, detokenize = self._body, self._service.detokenize
        if body.echo:
            text = prompt.text
            self._echo_text = await detokenize(prompt.token_ids) if text is None else text
        if body.echo and body.logprobs is not None and prompt.logprobs:
            first = await detokenize(prompt.token_ids[:1])
            self._about_prompt["logprobs"] = await asyncio.to_thread(
                _echoed_logprobs, prompt, first, body.logprobs, body.return_tokens_as_token_ids
            )
        if body.prompt_logprobs is not None and prompt.logprobs:
            self._about_prompt["prompt_logprobs"] = await asyncio.to_thread(
                logprobs.prompt_logprobs, prompt.logprobs, body.prompt_logprobs
            )
        if body.return_token_ids:
            self._about_prompt["prompt_token_ids"] = prompt.token_ids
        return {}

    def pieces(self, choice: ChoiceDelta) -> Iterable[JsonObject]:
        return (self.whole(choice),)

    def whole(self, choice: ChoiceDelta) -> JsonObject:
        entry: JsonObject = {
            "index": self._first_index + choice.index,
            "text": choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }
        if choice.index not in self._offsets:
            self._offsets[choice.index] = len(self._echo_text)
            entry.update(self._about_prompt, text=self._echo_text + choice.text)
        if self._body.logprobs is not None:
            self._add_logprobs(entry, choice, self._body.logprobs)
        if self._body.return_token_ids:
            entry["token_ids"] = choice.token_ids
        return entry

    def _add_logprobs(self, entry: JsonObject, choice: ChoiceDelta, top: int) -> None:
        as_ids, offset = self._body.return_tokens_as_token_ids, self._offsets[choice.index]
        lists, end = logprobs.completion_logprobs(choice.logprobs or (), top, as_ids, offset)
        self._offsets[choice.index] = end
        echoed = entry["logprobs"]
        entry["logprobs"] = {key: echoed[key] + lists[key] for key in lists} if echoed else lists


def _echoed_logprobs(prompt: PromptEcho, first_text: str, top: int, as_ids: bool) -> JsonObject:
    """Nothing predicts the first token, so it has a name and no logprob."""
    positions = filter(None, prompt.logprobs or ())
    lists, _ = logprobs.completion_logprobs(positions, top, as_ids, len(first_text))
    name = logprobs.id_name(prompt.token_ids[0]) if as_ids else first_text
    head = {"text_offset": 0, "tokens": name}
    return {key: [head.get(key), *values] for key, values in lists.items()}
