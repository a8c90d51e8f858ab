"""Messages as clients send them, checked and put in one shape.

In that shape `content` is a list of parts, each of type `text` or `thinking`. A text part keeps any
further fields. A call's `arguments` are the JSON value that they spell, or their text where they
spell none.
"""

from typing import Any

from lockstep.cluster.requests.bounds.limits import MAX_MESSAGES, MAX_ROLE_CHARS, MAX_TOOLS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.parsers.output import CUSTOM_KEY
from lockstep.cluster.requests.prompts.headers import without_headers
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.bounded_json import JsonGauge

Json = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_THOUGHT_TYPES = (
    "thinking",
    "reasoning",
    "reasoning_content",
    "reasoning_text",
    "redacted_thinking",  # it is encrypted, and so has no text
)
_ROLES_WITHOUT_CONTENT = ("assistant", "tool", "function")  # a function may return nothing


def read_messages(given: object) -> list[Json]:
    """Check every part of every message, naming the one at fault."""
    messages = read_objects("messages", given, MAX_MESSAGES)
    if not messages:
        raise invalid_at("messages", "must not be empty")
    gauge = JsonGauge()  # for calls' arguments, which a door saw only as strings
    return [_message(f"messages[{i}]", message, gauge) for i, message in enumerate(messages)]


def invalid_at(path: str, problem: str) -> InvalidRequestError:
    """The error for a value inside a field, such as `messages[0].role`."""
    return InvalidRequestError(f"{path} {problem}", path.partition("[")[0])


def read_objects(path: str, values: object, limit: int) -> list[Json]:
    """A private copy of a list of at most `limit` JSON objects."""
    if not isinstance(values, list | tuple):
        raise invalid_at(path, f"must be a list, got {type(values).__name__}")
    if len(values) > limit:
        raise invalid_at(path, f"has {len(values)} entries; the limit is {limit}")
    objects: list[Json] = plain_copy(path, values)
    for index, value in enumerate(objects):
        if not isinstance(value, dict):
            raise invalid_at(f"{path}[{index}]", "must be an object")
    return objects


def content_text(path: str, content: object) -> str:
    """The text of a message's content as it was given. `path` names it in an error."""
    return text_of(_parts(path, content))


def text_of(parts: list[Json]) -> str:
    """The text parts as one string."""
    return "\n".join([part["text"] for part in parts if part["type"] == "text"])


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def with_thought(message: Json, thought: object) -> Json:
    """The message with its reasoning under both of the names that templates read."""
    return {"thinking": thought, **message, "reasoning_content": thought}


def with_function(call: Json, **changes: object) -> Json:
    """The call with another name or other arguments."""
    return {**call, "function": {**call["function"], **changes}}


def _message(path: str, given: Json, gauge: JsonGauge) -> Json:
    # Templates test whether a key is there, and print a null as "None".
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not role.strip() or len(role) > MAX_ROLE_CHARS:
        raise invalid_at(f"{path}.role", f"must be a name of 1 to {MAX_ROLE_CHARS} characters")
    if "content" not in message and role not in _ROLES_WITHOUT_CONTENT:
        raise invalid_at(f"{path}.content", "is missing")
    content = message.get("content") or message.get("refusal") or message.get("content", "")
    message["content"] = _parts(f"{path}.content", content)
    if role in ("system", "developer"):
        parts = ({**part, "text": without_headers(part["text"])} for part in message["content"])
        message["content"] = [part for part in parts if part["text"] is not None]
    if (given_calls := message.pop("tool_calls", [])) != []:
        calls = read_objects(f"{path}.tool_calls", given_calls, MAX_TOOLS)
        message["tool_calls"] = [
            _call(f"{path}.tool_calls[{i}]", call, gauge) for i, call in enumerate(calls)
        ]
    elif function := message.get("function_call"):  # OpenAI's older shape for one call
        call = {"type": "function", "function": function}
        message["tool_calls"] = [_call(f"{path}.function_call", call, gauge)]
    if thoughts := [message[key] for key in REASONING_KEYS if key in message]:
        message = with_thought(message, thoughts[0])
    return message


def _parts(path: str, content: object) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise invalid_at(path, "must be a string or a list of text parts")
    return [_part(f"{path}[{index}]", part) for index, part in enumerate(content)]


def _part(path: str, part: object) -> Json:
    if isinstance(part, str):
        return text_part(part)
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if not isinstance(part, dict) or kind not in (*_TEXT_TYPES, *_THOUGHT_TYPES):
        wanted = '"text", "thinking" or, for a model that takes pictures, "image_url"'
        raise invalid_at(path, f"must have the type {wanted}")
    if kind in _TEXT_TYPES:
        key = "refusal" if kind == "refusal" else "text"
        if not isinstance(part.get(key), str):
            raise invalid_at(f"{path}.{key}", "must be a string")
        return part | text_part(part[key])
    # Each provider keeps a thought under its own key, as a string or as a list of text parts.
    thought = next(filter(None, map(part.get, (kind, "text", "content", "summary"))), "")
    pieces = thought if isinstance(thought, list) else [thought]
    texts = [piece.get("text") if isinstance(piece, dict) else piece for piece in pieces]
    if not all(isinstance(text, str) for text in texts):
        raise invalid_at(f"{path}.{kind}", "must be a string or a list of text parts")
    return {"type": "thinking", "text": "\n".join(map(str, texts))}


def _call(path: str, call: Json, gauge: JsonGauge) -> Json:
    if call.get("type") == "custom":
        return _custom_call(path, call)
    function = call.get("function")
    if call.get("type") not in ("function", None) or not isinstance(function, dict):
        raise invalid_at(path, 'must be {"type": "function", "function": {"name": ...}}')
    # The name is whatever a model wrote, so the rules for a tool's name do not apply.
    if not isinstance(function.get("name"), str):
        raise invalid_at(path, "needs a function name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI sends text; most templates expect the object
        arguments = _parsed(f"{path}.function.arguments", arguments, gauge)
    function = {**function, "arguments": arguments}
    function.pop("parsed_arguments", None)  # the OpenAI client's own copy of the arguments
    return {**call, "function": function}


def _custom_call(path: str, call: Json) -> Json:
    """A custom tool's call, as one of the function that stands for the tool."""
    match call.get("custom"):
        case {"name": str(name), "input": str(text)}:
            others = {key: value for key, value in call.items() if key != "custom"}
            function = {"name": name, "arguments": {CUSTOM_KEY: text}}
            return {**others, "type": "function", "function": function}
    raise invalid_at(path, 'must be {"type": "custom", "custom": {"name": ..., "input": ...}}')


def _parsed(path: str, text: str, gauge: JsonGauge) -> object:
    """A model may write anything as arguments, and its client sends that back on every turn."""
    try:
        value = plain_copy(path, JsonGauge().load(text, path))
    except InvalidRequestError:
        return text
    try:
        gauge.feed(text.encode(), path)  # only whole documents keep the shared gauge in step
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error), "messages") from None
    return value
