"""POST /v1/chat/completions and /v1/chat/completions/batch."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from lockstep.cluster.apis.core import sizes
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.openai import logprobs, routes
from lockstep.cluster.apis.openai.params import sampling_params, take_sampling
from lockstep.cluster.apis.openai.schema import ChatBody, take_conversation
from lockstep.cluster.apis.openai.writer import OpenAiWriter
from lockstep.cluster.requests.prompts.messages import content_text
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import check_length, invalid
from lockstep.protos.text.requests import (
    ChatPrompt,
    ChoiceDelta,
    PromptEcho,
    RequestService,
    ToolCallDelta,
)
from lockstep.protos.text.sampling import ALL_LOGPROBS


def parse_batch(defaults: Mapping[str, float], document: JsonObject) -> ApiCall:
    """As `parse`, for a body whose `messages` is a list of conversations."""
    conversations = convert(document.get("messages"), list[list[JsonObject]], "messages")
    if not conversations:
        raise invalid("messages", "must hold at least one conversation")
    check_length("messages", conversations, sizes.MAX_PROMPTS)
    if document.get("stream"):
        raise invalid("stream", "is not supported in a batch: send each conversation by itself")
    return parse(defaults, {**document, "messages": conversations[0]}, conversations[1:])


def parse(
    defaults: Mapping[str, float],
    document: JsonObject,
    further: Sequence[list[JsonObject]] | None = None,
) -> ApiCall:
    """Check a body. `defaults` are the model's sampling options.

    A batch has `further` conversations, if only an empty list of them.
    """
    fields, notices, ignored = routes.sort_generation_fields(document, routes.CHAT)
    options, names = take_sampling(fields)
    prompt = take_conversation(fields)
    body = convert(fields, ChatBody)
    body.check()
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs=true", "top_logprobs")
    if options.get("logprob_token_ids"):
        if not body.logprobs:
            raise InvalidRequestError("logprob_token_ids needs logprobs=true", "logprob_token_ids")
        body.top_logprobs = ALL_LOGPROBS  # the reply lists all that the request layer reports
    params = sampling_params(
        options,
        defaults,
        open_ended=True,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    prompts = [prompt, *(replace(prompt, messages=messages) for messages in further or ())]
    echoes = [_unfinished_turn(each) if body.echo else "" for each in prompts]
    sizes.check_echo(sum(map(len, echoes)), params)
    names["logprobs"] = "top_logprobs"
    request = body.request(prompt, params, "max_tokens" not in options)
    writer, check = partial(_ChatWriter, body, echoes, params.n, further is not None), None
    if further:
        sizes.check_prompts(prompts, params)
        check = partial(sizes.check_logprobs, prompts, params)
    return ApiCall(request, body.stream, writer, names, prompts[1:], check, notices, ignored)


class _ChatWriter(OpenAiWriter):
    """What a chat tells of its prompt at the top, a batch tells in each prompt's first choice."""

    def __init__(
        self,
        body: ChatBody,
        echoes: Sequence[str],
        n: int,
        is_batch: bool,
        _: RequestService,
        request_id: str,
        model: str,
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, f"chatcmpl-{request_id}", kind, model)
        self._body = body
        self._echoes = echoes  # by prompt, the text that starts each of its choices
        self._n = n
        self._is_batch = is_batch
        self._of_prompt: JsonObject = {}
        self._begun: set[int] = set()

    async def begin(self, number: int, prompt: PromptEcho) -> None:
        body = self._body
        self._of_prompt = {
            "prompt_token_ids": prompt.token_ids if body.return_token_ids else None,
            "prompt_text": prompt.text if body.return_prompt_text else None,
            "prompt_logprobs": None,
        }
        if body.prompt_logprobs is not None and prompt.logprobs:
            self._of_prompt["prompt_logprobs"] = await asyncio.to_thread(
                logprobs.prompt_logprobs, prompt.logprobs, body.prompt_logprobs
            )
        if not self._is_batch:
            self._extras, self._of_prompt = self._of_prompt, {}

    def _lead_in(self, choice: ChoiceDelta) -> JsonObject | None:
        if choice.index in self._begun:
            return None
        self._begun.add(choice.index)
        role = {"role": "assistant", "content": self._echoes[0]}
        return {"index": choice.index, "delta": role, "logprobs": None, "finish_reason": None}

    def _piece(self, number: int, choice: ChoiceDelta) -> JsonObject:
        # A reply's only news may be a token whose text is still held back.
        delta: JsonObject = {"content": choice.text}
        if choice.reasoning or choice.tool_calls:
            delta = {**(delta if choice.text else {}), **self._beside_text(choice, _call_piece)}
        return self._entry(choice, "delta", delta)

    def _whole(self, number: int, choice: ChoiceDelta) -> JsonObject:
        text = self._echoes[number] + choice.text
        message = {
            "role": "assistant",
            "content": None if choice.tool_calls and not text else text,
            "refusal": None,
            "reasoning": None,
            "reasoning_content": None,
            **self._beside_text(choice, _whole_call),
        }
        entry = self._entry(choice, "message", message)
        entry["index"] += number * self._n
        return entry if choice.index else entry | self._of_prompt

    def _beside_text(
        self, choice: ChoiceDelta, shape: Callable[[ToolCallDelta], JsonObject]
    ) -> JsonObject:
        fields: JsonObject = {}
        if choice.reasoning and self._body.include_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = choice.reasoning  # new name and old
        if choice.tool_calls:
            fields["tool_calls"] = [shape(call) for call in choice.tool_calls]
        return fields

    def _entry(self, choice: ChoiceDelta, key: str, message: JsonObject) -> JsonObject:
        body = self._body
        entry: JsonObject = {
            "index": choice.index,
            key: message,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": choice.token_ids if body.return_token_ids else None,
        }
        if body.logprobs:
            entry["logprobs"] = logprobs.chat_logprobs(
                choice.logprobs or (), body.top_logprobs, body.return_tokens_as_token_ids
            )
        return entry


def _whole_call(call: ToolCallDelta) -> JsonObject:
    kind, key = _call_keys(call)
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}


def _call_piece(call: ToolCallDelta) -> JsonObject:
    if call.name is None:
        kind, key = _call_keys(call)
        return {"index": call.index, kind: {key: call.arguments}}
    return {"index": call.index, **_whole_call(call)}


def _call_keys(call: ToolCallDelta) -> tuple[str, str]:
    return ("custom", "input") if call.custom else ("function", "arguments")


def _unfinished_turn(chat: ChatPrompt) -> str:
    """What `echo` repeats: the last message's text, if it is the assistant's."""
    if not chat.messages or chat.messages[-1].get("role") != "assistant":
        return ""
    path = f"messages[{len(chat.messages) - 1}].content"
    return content_text(path, chat.messages[-1].get("content") or "")
