"""The body of POST /v1/messages, and the blocks inside it."""

from typing import Any, Literal

from lockstep.cluster.apis.agents.chat import Lenient, ToolName
from lockstep.cluster.apis.agents.options import Effort
from lockstep.cluster.apis.core.fields import Count, JsonObject, Strict
from lockstep.cluster.apis.openai.schema import ServedBody

Content = str | list[JsonObject]


class Text(Lenient):
    text: str


class Thought(Lenient):
    thinking: str
    signature: str | None = None


class ToolUse(Lenient):
    id: str
    name: str
    input: JsonObject


class ToolResult(Lenient):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class ToolReference(Lenient):
    tool_name: str


class ChangedTool(Lenient):
    type: str
    name: str | None = None
    definition: JsonObject | None = None


class ToolChange(Lenient):
    tool: ChangedTool


class DocumentSource(Lenient):
    type: str
    data: str | None = None
    content: Content | None = None


class Document(Lenient):
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(Lenient):
    source: str
    title: str
    content: list[Text]


class Message(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None  # only a system message may have none
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: JsonObject | None = None


class Tool(Strict):
    """A tool that the client runs and describes."""

    name: ToolName
    input_schema: JsonObject
    description: str | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None
    type: Literal["custom"] | None = None
    defer_loading: bool | None = None
    # These change nothing here: all tools are cached, and called by the model itself.
    cache_control: Any = None
    eager_input_streaming: Any = None
    allowed_callers: Any = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Strict):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(ServedBody):
    """The body, less its sampling options."""

    messages: list[Message]
    system: Content | None = None
    tools: list[JsonObject] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: list[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    context_management: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None
