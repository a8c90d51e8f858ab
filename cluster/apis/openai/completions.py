"""POST /v1/completions."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from lockstep.cluster.apis.core import sizes
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.openai import logprobs, routes
from lockstep.cluster.apis.openai.params import sampling_params, take_sampling
from lockstep.cluster.apis.openai.schema import CompletionBody
from lockstep.cluster.apis.openai.writer import OpenAiWriter
from lockstep.protos.reading.checks import check_length, invalid
from lockstep.protos.text.outputs import RequestMetrics
from lockstep.protos.text.requests import ChoiceDelta, PromptEcho, RequestService
from lockstep.protos.text.sampling import ALL_LOGPROBS, SamplingParams


def parse(defaults: Mapping[str, float], document: JsonObject) -> ApiCall:
    """Check a body. `defaults` are the model's sampling options."""
    fields, notices, ignored = routes.sort_generation_fields(document, routes.COMPLETION)
    options, names = take_sampling(fields)
    body = convert(fields, CompletionBody)
    body.check()
    if options.get("logprob_token_ids") and body.logprobs is None:
        raise invalid("logprob_token_ids", "needs logprobs to be set")
    wanted = (body.prompt_logprobs, body.logprobs if body.echo else None)
    counts = [count for count in wanted if count is not None]
    params = sampling_params(
        options,
        defaults,
        open_ended="max_tokens" in document,  # an explicit null, as in vLLM
        logprobs=body.logprobs,
        prompt_logprobs=ALL_LOGPROBS if ALL_LOGPROBS in counts else max(counts, default=None),
    )
    prompts = _prompts(body.prompt)
    sizes.check_prompts(prompts, params)
    if body.echo or body.return_token_ids:
        sizes.check_echo(sum(map(len, prompts)), params)
    if params.prompt_logprobs != body.prompt_logprobs:
        names["prompt_logprobs"] = "logprobs"
    request = body.request(prompts[0], params, "max_tokens" not in options)
    writer = partial(_CompletionWriter, body, params)
    check = partial(sizes.check_logprobs, prompts, params)
    return ApiCall(request, body.stream, writer, names, prompts[1:], check, notices, ignored)


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    """Text, token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    check_length("prompt", prompt, sizes.MAX_PROMPTS)
    return convert(prompt, list[str | list[int]], "prompt")


class _CompletionWriter(OpenAiWriter):
    def __init__(
        self,
        body: CompletionBody,
        params: SamplingParams,
        service: RequestService,
        request_id: str,
        model: str,
    ) -> None:
        super().__init__(body, f"cmpl-{request_id}", "text_completion", model)
        self._body = body
        self._n = params.n
        self._top = ALL_LOGPROBS if params.logprob_token_ids else body.logprobs
        self._may_cut = params.truncate_prompt_tokens is not None
        self._service = service
        self._offsets: dict[int, int] = {}  # of each choice that has begun
        self._echoes: dict[int, JsonObject] = {}  # by prompt: what starts each of its choices

    async def begin(self, number: int, prompt: PromptEcho) -> None:
        body, detokenize = self._body, self._service.detokenize
        echo = self._echoes.setdefault(number, {"text": ""})
        if body.echo:
            echo["text"] = (
                await detokenize(prompt.token_ids) if prompt.text is None else prompt.text
            )
        if body.echo and body.logprobs is not None and prompt.logprobs:
            first = await detokenize(prompt.token_ids[:1])
            as_ids = body.return_tokens_as_token_ids
            echo["logprobs"] = await asyncio.to_thread(
                _echoed_logprobs, prompt, first, body.logprobs, as_ids, self._may_cut
            )
        if body.prompt_logprobs is not None and prompt.logprobs:
            echo["prompt_logprobs"] = await asyncio.to_thread(
                logprobs.prompt_logprobs, prompt.logprobs, body.prompt_logprobs
            )
        if body.return_token_ids:
            echo["prompt_token_ids"] = prompt.token_ids

    def add(self, number: int, choices: list[ChoiceDelta], metrics: RequestMetrics | None) -> None:
        super().add(number, choices, metrics)
        del self._echoes[number]  # its logprobs take far more memory than their JSON

    def _piece(self, number: int, choice: ChoiceDelta) -> JsonObject:
        return self._whole(number, choice)

    def _whole(self, number: int, choice: ChoiceDelta) -> JsonObject:
        body, index = self._body, number * self._n + choice.index
        entry: JsonObject = {
            "index": index,
            "text": choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": choice.token_ids if body.return_token_ids else None,
            "prompt_token_ids": None,
            "prompt_logprobs": None,
        }
        if index not in self._offsets:
            echo = self._echoes[number]
            self._offsets[index] = len(echo["text"])
            entry.update(echo, text=echo["text"] + choice.text)
        if self._top is not None:
            lists, self._offsets[index] = logprobs.completion_logprobs(
                choice.logprobs or (),
                self._top,
                body.return_tokens_as_token_ids,
                self._offsets[index],
            )
            echoed = entry["logprobs"]
            entry["logprobs"] = (
                {key: echoed[key] + lists[key] for key in lists} if echoed else lists
            )
        return entry


def _echoed_logprobs(
    prompt: PromptEcho, first_text: str, top: int, as_ids: bool, may_cut: bool
) -> JsonObject:
    """Nothing predicts the first token, so it has a name and no logprob."""
    positions, start = list(filter(None, prompt.logprobs or ())), len(first_text)
    if prompt.text is not None and not prompt.text.startswith(first_text):
        # The tokenizer added this BOS, so it takes up none of the text. Nor does the space that
        # SentencePiece puts before the next token.
        second = next(iter(positions[0].values())).decoded_token if positions else None
        start = -1 if second and second[0] == " " and not prompt.text.startswith(second) else 0
        if may_cut:  # A client learns what was kept by joining the tokens, as it does with vLLM.
            first_text = ""
    lists, _ = logprobs.completion_logprobs(positions, top, as_ids, start)
    lists["text_offset"] = [max(offset, 0) for offset in lists["text_offset"]]
    name = logprobs.id_name(prompt.token_ids[0]) if as_ids else first_text
    head = {"text_offset": 0, "tokens": name}
    return {key: [head.get(key), *values] for key, values in lists.items()}
