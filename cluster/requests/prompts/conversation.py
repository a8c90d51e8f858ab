"""OpenAI's messages and tools, checked and put in the shape that chat templates read."""

from dataclasses import dataclass
from typing import Any, Literal

from lockstep.cluster.requests.bounds.limits import MAX_MESSAGES, MAX_TOOL_NAME_CHARS, MAX_TOOLS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.protos.bounded_json import JsonGauge
from lockstep.protos.checks import check_flag, check_text
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import ChatPrompt

Json = dict[str, Any]
ToolMode = Literal["none", "auto", "required", "named"]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_RESERVED_VARIABLES = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)
_FLAGS = ("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "parse_output")


@dataclass(frozen=True, slots=True)
class Conversation:
    """A `ChatPrompt` that has passed its checks. Every message's content is a string."""

    messages: list[Json]
    tools: list[Json] | None
    tool_mode: ToolMode
    callable_tools: dict[str, Json]  # the parameter schema of each tool that may be called
    variables: Json


def read_conversation(chat: ChatPrompt) -> Conversation:
    """Check every part of `chat`, naming the one at fault."""
    for flag in _FLAGS:
        check_flag(flag, getattr(chat, flag))
    if chat.chat_template is not None:
        check_text("chat_template", chat.chat_template)
    if chat.continue_final_message and chat.add_generation_prompt:
        raise _invalid("continue_final_message", "needs add_generation_prompt to be false")
    messages = _objects("messages", chat.messages, MAX_MESSAGES)
    if not messages:
        raise _invalid("messages", "must not be empty")
    tools = [] if chat.tools is None else _objects("tools", chat.tools, MAX_TOOLS)
    mode, callable_tools = _tool_choice(chat.tool_choice, _tool_schemas(tools))
    gauge = JsonGauge()  # for calls' arguments, which a door saw only as strings
    return Conversation(
        [_message(f"messages[{i}]", message, gauge) for i, message in enumerate(messages)],
        tools or None,
        mode,
        callable_tools,
        _variables(chat.chat_template_kwargs),
    )


def _invalid(path: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path} {problem}", path.partition("[")[0])


def _objects(path: str, values: object, limit: int) -> list[Json]:
    if not isinstance(values, list | tuple):
        raise _invalid(path, f"must be a list, got {type(values).__name__}")
    if len(values) > limit:
        raise _invalid(path, f"has {len(values)} entries; the limit is {limit}")
    objects: list[Json] = plain_copy(path, values)
    for index, value in enumerate(objects):
        if not isinstance(value, dict):
            raise _invalid(f"{path}[{index}]", "must be an object")
    return objects


def _message(path: str, given: Json, gauge: JsonGauge) -> Json:
    # Templates test whether a key is there, and print a null as "None".
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise _invalid(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
    if "content" not in message and message["role"] != "assistant":
        raise _invalid(f"{path}.content", "is missing")
    message["content"] = content_text(f"{path}.content", message.get("content", ""))
    calls = _objects(f"{path}.tool_calls", message.pop("tool_calls", []), MAX_TOOLS)
    if calls:
        message["tool_calls"] = [
            _call(f"{path}.tool_calls[{i}]", call, gauge) for i, call in enumerate(calls)
        ]
    if thoughts := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": thoughts[0], **message, "reasoning_content": thoughts[0]}
    return message


def content_text(path: str, content: object) -> str:
    """A message's content as one string. `path` names it in an error."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _invalid(path, "must be a string or a list of text parts")
    return "\n".join(_part(f"{path}[{index}]", part) for index, part in enumerate(content))


def _part(path: str, part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or part.get("type") not in ("text", "refusal"):
        raise _invalid(path, 'must have the type "text": the model reads nothing else')
    text = part.get(part["type"])
    if not isinstance(text, str):
        raise _invalid(f"{path}.{part['type']}", "must be a string")
    return text


def _function(path: str, holder: Json) -> Json:
    function = holder.get("function")
    if holder.get("type", "function") != "function" or not isinstance(function, dict):
        raise _invalid(path, 'must be {"type": "function", "function": {"name": ...}}')
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_TOOL_NAME_CHARS:
        raise _invalid(path, f"needs a function name of 1 to {MAX_TOOL_NAME_CHARS} characters")
    return function


def _call(path: str, call: Json, gauge: JsonGauge) -> Json:
    function = _function(path, call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI sends text; templates expect the object
        name = f"{path}.function.arguments"
        try:
            arguments = plain_copy(name, gauge.load(arguments, name))
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), "messages") from None
    return {**call, "function": {**function, "arguments": arguments}}


def _tool_schemas(tools: list[Json]) -> dict[str, Json]:
    schemas: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        function = _function(f"tools[{index}]", tool)
        if function["name"] in schemas:
            raise _invalid(f"tools[{index}]", f"repeats the name {function['name']!r}")
        parameters = function.get("parameters")
        if parameters is not None and not isinstance(parameters, dict):
            raise _invalid(f"tools[{index}].function.parameters", "must be a JSON schema object")
        schemas[function["name"]] = {"type": "object", **(parameters or {"properties": {}})}
    return schemas


def _tool_choice(choice: object, schemas: dict[str, Json]) -> tuple[ToolMode, dict[str, Json]]:
    choice = plain_copy("tool_choice", choice)
    if choice == "none":
        return "none", {}
    if choice is None or choice == "auto":
        return ("auto" if schemas else "none"), schemas
    if choice == "required":
        if not schemas:
            raise _invalid("tool_choice", '"required" needs at least one tool')
        return "required", schemas
    if not isinstance(choice, dict):
        raise _invalid("tool_choice", 'must be "none", "auto", "required" or a named function')
    name = _function("tool_choice", choice)["name"]
    if name not in schemas:
        raise _invalid("tool_choice", f"names {name!r}, which is not among the tools")
    return "named", {name: schemas[name]}


def _variables(given: object) -> Json:
    variables = {} if given is None else plain_copy("chat_template_kwargs", given)
    if not isinstance(variables, dict):
        raise _invalid("chat_template_kwargs", "must be an object")
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise _invalid("chat_template_kwargs", f"cannot set {name}, a field of the request")
    return variables
