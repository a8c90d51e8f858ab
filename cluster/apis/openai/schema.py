"""The bodies that the routes take. Sampling options are in `params.py`."""

from typing import Annotated, Any

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject, Strict, convert, take
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import INT32_MAX
from lockstep.protos.text.requests import ChatPrompt, Prompt, Request
from lockstep.protos.text.sampling import ALL_LOGPROBS, SamplingParams

TopCount = Annotated[int, msgspec.Meta(ge=ALL_LOGPROBS, le=INT32_MAX)]


class StreamOptions(Strict):
    """Where a stream reports usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which changes no text


class ChatFields(Strict):
    """What the chat template is given."""

    messages: list[JsonObject]
    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    documents: list[JsonObject] | None = None

    def to_prompt(self) -> ChatPrompt:
        """As in vLLM, `reasoning_effort` and `documents` are variables of the template."""
        named = {"reasoning_effort": self.reasoning_effort, "documents": self.documents}
        variables = {name: value for name, value in named.items() if value is not None}
        opens_turn = self.add_generation_prompt
        return ChatPrompt(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs={**variables, **self.chat_template_kwargs} or None,
            add_generation_prompt=(
                not self.continue_final_message if opens_turn is None else opens_turn
            ),
            continue_final_message=self.continue_final_message,
        )


class ServedBody(Strict, kw_only=True):
    """What every API that generates takes, to say how a request is served."""

    model: str | None = None
    stream: bool = False
    add_special_tokens: bool | None = None
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    timeout: float | None = None  # seconds

    def request(self, prompt: Prompt, params: SamplingParams, clamp_max_tokens: bool) -> Request:
        """What the body asks of the request layer. Its id is empty unless the body gives one."""
        return Request(
            request_id=self.request_id or "",
            prompt=prompt,
            params=params,
            model=self.model or None,
            add_special_tokens=self.add_special_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            timeout_s=self.timeout,
            clamp_max_tokens=clamp_max_tokens,
        )


class GenerationBody(ServedBody, kw_only=True):
    """What completions and chat completions share."""

    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_metrics: bool = False

    def check(self) -> None:
        """Refuse options that the chosen kind of reply has no place for."""
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs needs stream=false", "prompt_logprobs")


class CompletionBody(GenerationBody):
    """POST /v1/completions."""

    prompt: str | list[Any]
    logprobs: TopCount | None = None


class ChatBody(GenerationBody):
    """POST /v1/chat/completions, less its `ChatFields`."""

    logprobs: bool = False
    top_logprobs: TopCount = 0
    include_reasoning: bool = True
    return_prompt_text: bool = False


class TokenizeBody(Strict):
    """POST /tokenize, less its `ChatFields`."""

    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool = False
    add_special_tokens: bool | None = None


class DetokenizeBody(Strict):
    """POST /detokenize."""

    tokens: list[int]
    model: str | None = None


def take_conversation(fields: JsonObject) -> ChatPrompt:
    """Remove a chat's fields, and return its prompt."""
    return convert(take(fields, ChatFields.__struct_fields__), ChatFields).to_prompt()
