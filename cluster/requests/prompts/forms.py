"""The types in which one template reads content, calls and thoughts.

Each is found by rendering a tiny conversation, once, when a request first needs it.
"""

import functools
import json
from collections.abc import Mapping
from typing import NamedTuple

from lockstep.cluster.requests.prompts import templates
from lockstep.cluster.requests.prompts.messages import (
    REASONING_KEYS,
    Json,
    text_of,
    text_part,
    with_function,
    with_thought,
)
from lockstep.protos.errors import InvalidRequestError

_MARK = "zqsampleqz"
_CALL_ID = "a1b2c3d4e"
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "d",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "d"}},
            "required": ["a"],
        },
    },
}


class _CallForm(NamedTuple):
    arguments_as_text: bool = False
    null_content: bool = False  # whether a turn of calls alone has None for its content, not ""


class Forms:
    """A string for content and an object for arguments are used wherever they show."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._parts_by_role: dict[str, bool] = {}
        self._reads_arguments: dict[type, bool] = {}

    def place_thoughts(self, message: Json) -> Json:
        """The message with text parts alone. A thought is its reasoning, or failing that text."""
        parts = message["content"]
        if all(part["type"] == "text" for part in parts):
            return message
        thoughts = [part["text"] for part in parts if part["type"] != "text" and part["text"]]
        if thoughts and message["role"] == "assistant" and self._reads_thoughts:
            if not any(message.get(key) for key in REASONING_KEYS):
                thought = "\n".join(thoughts)
                message = with_thought({**message, "thinking": thought}, thought)
            return {**message, "content": [part for part in parts if part["type"] == "text"]}
        return {**message, "content": [text_part(part["text"]) for part in parts if part["text"]]}

    def convert(self, message: Json) -> Json:
        """A message of text parts, as the template is to get it."""
        if "tool_calls" not in message:
            return self._with_content(message)
        calls = [self._with_readable_arguments(call) for call in message["tool_calls"]]
        return self._with_calls({**message, "tool_calls": calls}, self._call_form)

    def _with_readable_arguments(self, call: Json) -> Json:
        """Where the template reads objects alone, other arguments become the value of one."""
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            return call
        sample = like(arguments, _MARK)
        if type(sample) not in self._reads_arguments:
            self._reads_arguments[type(sample)] = self._shows_call(sample, self._call_form)
        if self._reads_arguments[type(sample)] or not self._reads_objects:
            return call
        return with_function(call, arguments={"arguments": arguments})

    def _with_content(self, message: Json) -> Json:
        if self._reads_parts(message["role"]):
            return {**message, "content": message["content"] or [text_part("")]}
        return {**message, "content": text_of(message["content"])}

    def _with_calls(self, message: Json, form: _CallForm) -> Json:
        converted = self._with_content(message)
        if form.null_content and not text_of(message["content"]):
            converted["content"] = None
        if form.arguments_as_text:
            converted["tool_calls"] = [_with_text(call) for call in message["tool_calls"]]
        return converted

    def _reads_parts(self, role: str) -> bool:
        role = {"developer": "system", "function": "tool", "ipython": "tool"}.get(role, role)
        role = role if role in ("system", "assistant", "tool") else "user"
        if role not in self._parts_by_role:
            as_string, as_parts = (self._around(role, c) for c in (_MARK, [text_part(_MARK)]))
            self._parts_by_role[role] = not self._shows(as_string) and self._shows(as_parts)
        return self._parts_by_role[role]

    def _around(self, role: str, content: object) -> list[Json]:
        """The shortest conversation that has a place for a message of `role`."""
        message = {"role": role, "content": content}
        if role == "user":
            return [message]
        if role == "system":
            return [message, self._said("user")]
        if role == "assistant":
            return [self._said("user"), message, self._said("user")]
        call = self._with_calls(_calling({"a": "b"}), self._call_form)
        return [self._said("user"), call, {**message, "name": "f", "tool_call_id": _CALL_ID}]

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        forms = [_CallForm(text, null) for null in (False, True) for text in (False, True)]
        return next((form for form in forms if self._shows_call({"a": _MARK}, form)), _CallForm())

    @functools.cached_property
    def _reads_objects(self) -> bool:
        return self._shows_call({"a": _MARK}, self._call_form)

    @functools.cached_property
    def _reads_thoughts(self) -> bool:
        # Templates keep the thoughts of the last turn, or those that led to a call.
        turns = (self._said("assistant"), self._with_calls(_calling({}), self._call_form))
        return any(self._shows([self._said("user"), with_thought(t, _MARK)]) for t in turns)

    def _said(self, role: str) -> Json:
        return self._with_content({"role": role, "content": [text_part("a")]})

    def _shows_call(self, arguments: object, form: _CallForm) -> bool:
        return self._shows([self._said("user"), self._with_calls(_calling(arguments), form)])

    def _shows(self, messages: list[Json]) -> bool:
        tools = [_TOOL] if any("tool_calls" in message for message in messages) else None
        variables = {"messages": messages, "tools": tools, "documents": None}
        try:
            text = templates.render(
                self._source, {**self._special_tokens, **variables, "add_generation_prompt": False}
            )
        except InvalidRequestError:
            return False
        # A template that wants a string prints a list of parts as Python or JSON would.
        printed = (str(text_part(_MARK)), json.dumps(text_part(_MARK)))
        return _MARK in text.lower() and not any(each in text for each in printed)


def _calling(arguments: object) -> Json:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": [text_part("")], "tool_calls": [call]}


def like(arguments: object, text: str) -> object:
    """Arguments that hold `text`, of the same kind as these: an object, a string or neither."""
    if isinstance(arguments, dict):
        return {"a": text}
    return text if isinstance(arguments, str) else [text]


def _with_text(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        return call
    return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
