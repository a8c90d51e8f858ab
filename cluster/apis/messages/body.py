"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Mapping
from functools import partial

from lockstep.cluster.apis.agents.chat import ChatBuilder
from lockstep.cluster.apis.agents.options import Options
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.core.unknown import Ignored, known_in
from lockstep.cluster.apis.messages.blocks import read_conversation
from lockstep.cluster.apis.messages.schema import MessagesBody, OutputConfig, ToolChoice
from lockstep.cluster.apis.messages.tools import Tools
from lockstep.cluster.apis.messages.writer import MessageWriter
from lockstep.cluster.apis.openai import routes
from lockstep.cluster.apis.openai.params import SAMPLING_FIELDS
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.requests import ChatPrompt

_WHOLE_CONVERSATION = "send the whole conversation as messages"
ROUTE = routes.Route(
    known_in(MessagesBody),
    SAMPLING_FIELDS,
    no_effect=("billing_policy", "cache_control", "inference_geo", "speed"),
    noted={
        "container": (None, "no code is run here"),
        "diagnostics": (None, "the usage tells how much was cached"),
        "fallbacks": ([], "one model answers"),
        "mcp_servers": ([], "the server calls no MCP server, so their tools were left out"),
    },
    refused={
        "compaction": (None, "ask the model for a summary"),
        "resumption": (None, _WHOLE_CONVERSATION),
        "thread": (None, _WHOLE_CONVERSATION),
    },
)
_KEEP_ALL = ("all", {"type": "all"})


def parse(defaults: Mapping[str, float], document: JsonObject) -> ApiCall:
    """Check a body. `defaults` are the model's sampling options."""
    fields, notices, ignored = routes.sort_fields(document, ROUTE)
    options = Options(fields)
    body = convert(fields, MessagesBody)
    if "max_tokens" not in options:
        raise invalid("max_tokens", "is required")
    config = body.output_config or OutputConfig()
    options.set("stop", "stop_sequences", body.stop_sequences)
    if wanted := config.format or body.output_format:
        name = "output_config.format" if config.format else "output_format"
        options.constrain(name, wanted.schema, strict=False)
    if (thinking := body.thinking) and thinking.type != "disabled":
        if thinking.type == "enabled" and thinking.budget_tokens is None:
            raise invalid("thinking.budget_tokens", "is required")
        options.set("thinking_token_budget", "thinking.budget_tokens", thinking.budget_tokens)
        if thinking.display not in (None, "summarized", "omitted"):
            notices.append("thinking.display has no effect: the whole thought is shown")
    if _edits_context(body.context_management):
        notices.append("context_management has no effect: the model reads all that is sent")
    params = options.params(defaults)
    chat = ChatBuilder()
    prompt = _prompt(chat, body, ignored)
    # Agents ask for more tokens than many a model's context has, so the limit gives way to it.
    request = body.request(prompt, params, clamp_max_tokens=True)
    return ApiCall(
        request,
        body.stream,
        partial(MessageWriter, body, params),
        options.names,
        notices=[*notices, *chat.notices],
        ignored=ignored,
        paths=chat.paths,
    )


def parse_count(defaults: Mapping[str, float], document: JsonObject) -> ApiCall:
    """As `parse`, for a body whose prompt is only counted."""
    return parse(defaults, {"max_tokens": 1, **document})


def _prompt(chat: ChatBuilder, body: MessagesBody, ignored: Ignored) -> ChatPrompt:
    tools = Tools(chat, body.tools or [], ignored)
    read_conversation(chat, tools, body.system, body.messages)
    choice = body.tool_choice or ToolChoice(type="auto")
    messages = chat.messages()
    last = messages[-1] if messages else {}
    if last == {"role": "assistant", "content": ""}:  # it has begun nothing to go on with
        messages.pop()
    goes_on = last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last
    return ChatPrompt(
        messages,
        chat.tools or None,
        tools.choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        chat_template_kwargs=_variables(body) | (body.chat_template_kwargs or {}) or None,
        add_generation_prompt=not goes_on,
        continue_final_message=goes_on,
        split_reasoning=True,
    )


def _variables(body: MessagesBody) -> JsonObject:
    """The template's. A body that says nothing of thinking leaves it to the template."""
    if body.thinking and body.thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    effort = body.output_config and body.output_config.effort
    switches = {"enable_thinking": True, "thinking": True} if body.thinking else {}
    return switches | ({"reasoning_effort": effort} if effort else {})


def _edits_context(management: JsonObject | None) -> bool:
    """Claude Code sends an edit on every turn, which asks that all thinking be kept."""
    edits = convert(
        (management or {}).get("edits") or [], list[JsonObject], "context_management.edits"
    )
    return any(edit.get("keep") not in _KEEP_ALL for edit in edits)
