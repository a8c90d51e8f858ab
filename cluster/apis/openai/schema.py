"""The bodies that the routes take. Sampling options are in `params.py`.

A field that is null counts as absent. Any other field is either used, known to change nothing in
the reply, or refused by name.
"""

from typing import Any

import msgspec

from lockstep.cluster.apis.fields import Count, JsonObject, Strict, convert, take
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import ChatPrompt, Prompt, Request
from lockstep.protos.sampling import SamplingParams

# Labels for a provider's records, and hints about speed.
_NO_EFFECT = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
)
# Accepted only at the value that asks for nothing, each with what to do instead.
_REFUSED: dict[str, tuple[object, str]] = {
    "chat_template": (None, "start the server with --chat-template"),
    "function_call": (None, "use tool_choice"),
    "functions": ([], "use tools"),
    "logits_processors": ([], "use logit_bias, allowed_token_ids, bad_words or a schema"),
    "modalities": (["text"], "replies are text"),
    "return_token_strs": (False, "send each id to /detokenize"),
    "store": (False, "replies are never stored"),
    "structural_tag": (None, "write it as a grammar"),
    "suffix": ("", "write the model's fill-in-the-middle tokens into the prompt"),
}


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


class GenerationBody(Strict, kw_only=True):
    """What completions and chat completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    add_special_tokens: bool | None = None
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    timeout: float | None = None  # seconds

    def check(self) -> None:
        """Refuse options that the chosen kind of reply has no place for."""
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs needs stream=false", "prompt_logprobs")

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


class CompletionBody(GenerationBody):
    """POST /v1/completions."""

    prompt: str | list[Any]
    logprobs: Count | None = None


class ChatBody(GenerationBody):
    """POST /v1/chat/completions, less its `ChatFields`."""

    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True


class TokenizeBody(Strict):
    """POST /tokenize, less its `ChatFields`."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Strict):
    """POST /detokenize."""

    tokens: list[int]
    model: str | None = None


def meaningful(document: JsonObject) -> JsonObject:
    """The fields that ask for something. To JSON, 64.0 is the integer 64."""
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in document.items()
        if value is not None
    }
    for name in _NO_EFFECT:
        fields.pop(name, None)
    for name, (nothing, advice) in _REFUSED.items():
        if fields.pop(name, nothing) != nothing:
            raise InvalidRequestError(f"{name} is not supported: {advice}", name)
    return fields


def take_conversation(fields: JsonObject) -> ChatPrompt:
    """Remove a chat's fields, and return its prompt."""
    return convert(take(fields, ChatFields.__struct_fields__), ChatFields).to_prompt()
