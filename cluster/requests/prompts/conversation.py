"""A chat request's messages, tools and template variables, checked."""

from dataclasses import dataclass, field
from typing import Literal

from lockstep.cluster.requests.bounds.limits import MAX_TOOL_NAME_CHARS, MAX_TOOLS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.parsers.output import CUSTOM_KEY
from lockstep.cluster.requests.prompts.messages import Json, invalid_at, read_messages, read_objects
from lockstep.protos.reading.checks import check_flag, check_text
from lockstep.protos.text.requests import ChatPrompt
from lockstep.protos.text.tool_choice import CHOICE_SHAPES, allowed_tools

ToolMode = Literal["none", "auto", "required", "named"]

_RESERVED_VARIABLES = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's; DeepSeek's and Granite's
_FLAGS = (
    *("parallel_tool_calls", "add_generation_prompt", "continue_final_message"),
    *("parse_output", "split_reasoning"),
)


@dataclass(frozen=True, slots=True)
class Conversation:
    """A `ChatPrompt` that has passed its checks."""

    messages: list[Json]
    tools: list[Json] | None
    tool_mode: ToolMode
    callable_tools: dict[str, Json]  # the parameter schema of each tool that may be called
    variables: Json
    # Among `tools` these are functions. Each has its grammar's syntax and definition, or None.
    custom_tools: dict[str, tuple[str, str] | None] = field(default_factory=dict)
    # Those of `tools` that the template gets. The conversation itself defines any others.
    listed_tools: list[Json] | None = None


def read_conversation(chat: ChatPrompt) -> Conversation:
    """Check every part of `chat`, naming the one at fault."""
    for flag in _FLAGS:
        check_flag(flag, getattr(chat, flag))
    if chat.chat_template is not None:
        check_text("chat_template", chat.chat_template)
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid_at("continue_final_message", "needs add_generation_prompt to be false")
    messages = read_messages(chat.messages)
    tools = [] if chat.tools is None else read_objects("tools", chat.tools, MAX_TOOLS)
    custom_tools, listed = {}, []
    for index, tool in enumerate(tools):
        is_listed = tool.pop("listed", True) is not False
        if tool.get("type") == "custom":
            tools[index], grammar = _custom_as_function(f"tools[{index}]", tool)
            custom_tools[tools[index]["function"]["name"]] = grammar
        if is_listed:
            listed.append(tools[index])
    mode, callable_tools = _tool_choice(chat.tool_choice, _tool_schemas(tools))
    return Conversation(
        messages,
        tools or None,
        mode,
        callable_tools,
        _variables(chat.chat_template_kwargs),
        custom_tools,
        listed or None,
    )


def _function(path: str, holder: Json) -> Json:
    """What a tool, or the choice of one, holds under the name of its type."""
    kind = "custom" if holder.get("type") == "custom" else "function"
    function = holder.get(kind)
    if holder.get("type", kind) != kind or not isinstance(function, dict):
        raise invalid_at(path, f'must be {{"type": "{kind}", "{kind}": {{"name": ...}}}}')
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_TOOL_NAME_CHARS:
        raise invalid_at(path, f"needs a {kind} name of 1 to {MAX_TOOL_NAME_CHARS} characters")
    return function


def _custom_as_function(path: str, tool: Json) -> tuple[Json, tuple[str, str] | None]:
    """A custom tool as templates can show it, and its grammar."""
    custom = _function(path, tool)
    description, grammar = custom.get("description") or "", None
    if not isinstance(description, str):
        raise invalid_at(f"{path}.custom.description", "must be a string")
    match custom.get("format"):
        case None | {"type": "text"}:
            pass
        case {
            "type": "grammar",
            "grammar": {"syntax": "lark" | "regex", "definition": str()} as own,
        }:
            grammar = own["syntax"], own["definition"]
            description += "\n\nThe input must match this {} grammar:\n{}".format(*grammar)
        case _:
            wanted = '"grammar": {"syntax": "lark" or "regex", "definition": ...}'
            raise invalid_at(
                f"{path}.custom.format",
                f'must be {{"type": "text"}} or {{"type": "grammar", {wanted}}}',
            )
    text = {"type": "string", "description": "The tool's input, as plain text."}
    parameters = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    function = {
        "name": custom["name"],
        "description": description.strip(),
        "parameters": parameters,
    }
    return {"type": "function", "function": function}, grammar


def _tool_schemas(tools: list[Json]) -> dict[str, Json]:
    schemas: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        function = _function(f"tools[{index}]", tool)
        if function["name"] in schemas:
            raise invalid_at(f"tools[{index}]", f"repeats the name {function['name']!r}")
        parameters = function.get("parameters")
        if parameters is not None and not isinstance(parameters, dict):
            raise invalid_at(f"tools[{index}].function.parameters", "must be a JSON schema object")
        schemas[function["name"]] = {"type": "object", **(parameters or {"properties": {}})}
    return schemas


def _tool_choice(choice: object, schemas: dict[str, Json]) -> tuple[ToolMode, dict[str, Json]]:
    choice = None if choice is None else plain_copy("tool_choice", choice)
    if choice == "none":
        return "none", {}
    if choice is None or choice == "auto":
        return ("auto" if schemas else "none"), schemas
    if choice == "required":
        if not schemas:
            raise invalid_at("tool_choice", '"required" needs at least one tool')
        return "required", schemas
    if not isinstance(choice, dict):
        raise invalid_at("tool_choice", f"must be {CHOICE_SHAPES}")
    mode: ToolMode
    if choice.get("type") == "allowed_tools":
        mode, names = allowed_tools(choice)
    else:
        mode, names = "named", [_function("tool_choice", choice)["name"]]
    for name in names:
        if name not in schemas:
            raise invalid_at("tool_choice", f"names {name!r:.200}, which is not among the tools")
    allowed = {name: schemas[name] for name in names}
    return (mode, allowed) if allowed else _tool_choice(mode, {})


def _variables(given: object) -> Json:
    variables = {} if given is None else plain_copy("chat_template_kwargs", given)
    if not isinstance(variables, dict):
        raise invalid_at("chat_template_kwargs", "must be an object")
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise invalid_at("chat_template_kwargs", f"cannot set {name}, a field of the request")
    if (effort := variables.get("reasoning_effort")) is not None:
        # Few templates read the effort. A switch that the caller set decides for the others too.
        switches = (variables[name] for name in _THINKING_SWITCHES if name in variables)
        thinks = next(switches, effort != "none")
        return dict.fromkeys(_THINKING_SWITCHES, thinks) | variables
    return variables
