"""The body of POST /v1/responses, and the items and tools inside it."""

from typing import Annotated, Any, Literal

import msgspec

from lockstep.cluster.apis.agents.chat import Lenient, ToolName
from lockstep.cluster.apis.agents.options import Effort
from lockstep.cluster.apis.core.fields import Count, JsonObject, Strict
from lockstep.cluster.apis.openai.schema import ServedBody

Content = str | list[JsonObject]
Metadata = Annotated[dict[str, str], msgspec.Meta(max_length=16)]


class Text(Lenient):
    text: str


class Refusal(Lenient):
    refusal: str


class Message(Lenient):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Thought(Lenient):
    content: list[Text] | None = None
    encrypted_content: str | None = None
    summary: list[Text] | None = None


class Call(Lenient, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Call):
    arguments: str


class CustomCall(Call):
    input: str


class CallOutput(Lenient):
    output: Content
    call_id: str | None = None


class ItemReference(Lenient):
    id: str


class SearchCall(Lenient):
    call_id: str
    arguments: JsonObject


class AddedTools(Lenient):
    tools: list[JsonObject]
    call_id: str | None = None  # of the search that found them


class Tool(Strict, kw_only=True):
    """What every tool that the client runs has."""

    type: str
    name: ToolName
    description: str | None = None
    defer_loading: bool | None = None
    allowed_callers: Any = None  # here only the model itself calls a tool


class FunctionTool(Tool):
    parameters: JsonObject | None = None
    strict: bool | None = None
    output_schema: Any = None  # templates have no place for it


class InputFormat(Strict):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Tool):
    format: InputFormat | None = None


class Namespace(Tool):
    tools: list[JsonObject]


class SearchTool(Lenient):
    description: str | None = None
    parameters: JsonObject | None = None


class NamedChoice(Lenient):
    name: str
    namespace: str | None = None


class AllowedTools(Lenient):
    mode: Literal["auto", "required"]
    tools: list[JsonObject]


class Reasoning(Strict):
    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None  # its older name
    context: str | None = None


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextConfig(Strict):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(ServedBody):
    """The body, less its sampling options."""

    input: Content | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: list[str] | None = None
    top_logprobs: Count = 0
    metadata: Metadata | None = None
    chat_template_kwargs: JsonObject | None = None
