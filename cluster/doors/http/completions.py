"""POST /v1/completions."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from aiohttp import web

from lockstep.cluster.doors.http import logprobs
from lockstep.cluster.doors.http.body import read_body
from lockstep.cluster.doors.http.reply import Job, Route, answer
from lockstep.cluster.doors.http.sampling import sampling_params, take_sampling
from lockstep.cluster.doors.http.schema import CompletionBody, JsonObject, convert, meaningful
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import ChoiceDelta, Prompt, PromptEcho, RequestService, reply_name

MAX_PROMPTS = 2048
MAX_SEQUENCES = 8192  # prompts times choices
MAX_REPEATED_BYTES = 2**26  # of one prompt, echoed in each of its further choices

ROUTE = Route("cmpl", "text_completion", "text_completion")


async def create_completion(service: RequestService, http: web.Request) -> web.StreamResponse:
    """Continue one prompt or a list of them."""
    info = await service.model_info()
    job = await read_body(http, partial(parse, service, info.default_sampling))
    return await answer(http, service, ROUTE, job, reply_name(info, job.body.model))


def parse(service: RequestService, defaults: Mapping[str, float], document: JsonObject) -> Job:
    """Check a body. `defaults` are the model's sampling options; only the reply uses `service`."""
    fields = meaningful(document)
    options = take_sampling(fields)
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
    if (sequences := len(prompts) * (params.best_of or params.n)) > MAX_SEQUENCES:
        problem = f"prompts times choices is {sequences}; the limit is {MAX_SEQUENCES}"
        raise InvalidRequestError(problem, "prompt")
    renderer = partial(_Renderer, service, body, params.n)
    return Job(body, prompts, params, "max_tokens" not in options, renderer)


def _prompts(prompt: str | list[Any]) -> list[Prompt]:
    """Text, token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if not prompt or isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    if len(prompt) > MAX_PROMPTS:
        problem = f"prompt has {len(prompt)} entries; the limit is {MAX_PROMPTS}"
        raise InvalidRequestError(problem, "prompt")
    return list(convert(prompt, list[str | list[int]], "prompt"))


class _Renderer:
    def __init__(self, service: RequestService, body: CompletionBody, n: int, number: int) -> None:
        self._service = service
        self._body = body
        self._n = n
        self._first_index = number * n
        self._offsets: dict[int, int] = {}  # of each choice that has begun
        self._prompt = PromptEcho(None, (), None, 0)
        self._echo_text = ""
        self._first_token_text = ""

    async def begin(self, prompt: PromptEcho) -> JsonObject:
        self._prompt = prompt
        if self._body.echo:
            detokenize = self._service.detokenize
            text = prompt.text
            self._echo_text = await detokenize(prompt.token_ids) if text is None else text
            if prompt.logprobs:
                self._first_token_text = await detokenize(prompt.token_ids[:1])
        self._check_repetition()
        return {}

    def _check_repetition(self) -> None:
        """Copies of a prompt cost no generation, so nothing else bounds their size."""
        prompt = self._prompt
        logprob_count = sum(map(len, filter(None, prompt.logprobs or ())))
        id_count = len(prompt.token_ids) if self._body.return_token_ids else 0
        size = (self._n - 1) * (len(self._echo_text) + 32 * logprob_count + 6 * id_count)
        if size > MAX_REPEATED_BYTES:
            raise InvalidRequestError(
                f"n={self._n} would repeat about {size} bytes of the prompt and its logprobs; "
                f"the limit is {MAX_REPEATED_BYTES}",
                "n",
            )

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
            self._add_prompt(entry, choice.index)
        if self._body.logprobs is not None:
            self._add_logprobs(entry, choice, self._body.logprobs)
        if self._body.return_token_ids:
            entry["token_ids"] = choice.token_ids
        return entry

    def _add_prompt(self, entry: JsonObject, index: int) -> None:
        """What the first piece of each choice carries."""
        body, prompt = self._body, self._prompt
        self._offsets[index] = len(self._echo_text)
        entry["text"] = self._echo_text + entry["text"]
        if body.echo and body.logprobs is not None and prompt.logprobs:
            entry["logprobs"] = self._echoed_logprobs(body.logprobs)
        if body.prompt_logprobs is not None and prompt.logprobs:
            top = body.prompt_logprobs
            entry["prompt_logprobs"] = logprobs.prompt_logprobs(prompt.logprobs, top)
        if body.return_token_ids:
            entry["prompt_token_ids"] = prompt.token_ids

    def _echoed_logprobs(self, top: int) -> JsonObject:
        """Nothing predicts the first token, so it has a name and no logprob."""
        as_ids, first = self._body.return_tokens_as_token_ids, self._first_token_text
        positions = filter(None, self._prompt.logprobs or ())
        lists, _ = logprobs.completion_logprobs(positions, top, as_ids, len(first))
        name = logprobs.id_name(self._prompt.token_ids[0]) if as_ids else first
        head = {"text_offset": 0, "tokens": name}
        return {key: [head.get(key), *values] for key, values in lists.items()}

    def _add_logprobs(self, entry: JsonObject, choice: ChoiceDelta, top: int) -> None:
        as_ids, offset = self._body.return_tokens_as_token_ids, self._offsets[choice.index]
        lists, end = logprobs.completion_logprobs(choice.logprobs or (), top, as_ids, offset)
        self._offsets[choice.index] = end
        echoed = entry["logprobs"]
        entry["logprobs"] = {key: echoed[key] + lists[key] for key in lists} if echoed else lists
