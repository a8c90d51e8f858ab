"""The types in which one template reads content, calls and thoughts.

Each is found by rendering a tiny conversation, once, when a request first needs it.
"""

import functools
import json
import os
import re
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

SAMPLE_MARK = "zqsampleqz"
SAMPLE_NAME = "f"
_CALL_ID = "a1b2c3d4e"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOOL = {
    "type": "function",
    "function": {
        "name": SAMPLE_NAME,
        "description": "d",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "d"}},
            "required": ["a"],
        },
    },
}


class _ContentForm(NamedTuple):
    """Which forms of one role's content the template shows."""

    string: bool
    parts: bool


class _CallForm(NamedTuple):
    arguments_as_text: bool = False
    null_content: bool = False  # whether a turn of calls alone has None for its content, not ""


class Forms:
    """A string for content and an object for arguments are used wherever they show."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._content_by_role: dict[str, _ContentForm] = {}
        self._pictures_by_role: dict[str, bool] = {}
        self._reads_arguments: dict[type, bool] = {}

    def with_text_parts(self, message: Json) -> Json:
        """The message with text parts alone. A thought is its reasoning, or failing that text."""
        parts = message["content"]
        if any(map(_has_more_fields, parts)):
            parts = [self._with_read_fields(message["role"], part) for part in parts]
            message = {**message, "content": parts}
        if all(part["type"] == "text" for part in parts):
            return message
        thoughts = [part["text"] for part in parts if part["type"] != "text" and part["text"]]
        is_own = bool(thoughts) and message["role"] == "assistant"
        if is_own and (self._reads_thoughts or self._reads_thought_parts):
            if not any(message.get(key) for key in REASONING_KEYS):
                thought = "\n".join(thoughts)
                message = with_thought({**message, "thinking": thought}, thought)
            return {**message, "content": [part for part in parts if part["type"] == "text"]}
        return {**message, "content": [text_part(part["text"]) for part in parts if part["text"]]}

    def convert(self, message: Json) -> Json:
        """A message of text parts, as the template is to get it."""
        converted, thought = self._typed(message), message.get("reasoning_content")
        is_own = isinstance(thought, str) and bool(thought) and message["role"] == "assistant"
        if is_own and self._reads_thought_parts:
            return {**converted, "content": _after_thought(thought, text_of(message["content"]))}
        return converted

    def complete_tools(self, tools: list[Json]) -> list[Json]:
        """The tools, with the optional fields that some templates cannot do without."""
        if not self._needs_whole_tools:
            return tools
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [
            {**tool, "function": own | {k: v for k, v in blank.items() if own.get(k) is None}}
            for tool in tools
            for own in [tool["function"]]
        ]

    def nearest_effort(self, effort: object) -> object:
        """`effort`, or the nearest that the template takes if it refuses that one."""
        if effort not in _EFFORTS or not self._efforts:
            return effort
        rank = _EFFORTS.index(effort)
        # To think at all is nearer to any wish for thought than not to.
        taken = [each for each in self._efforts if each != "none" or effort == "none"]
        return min(taken or self._efforts, key=lambda each: abs(_EFFORTS.index(each) - rank - 0.1))

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether the prompt depends on the tools at all."""
        asked = [self._said("user")]
        return self._render(asked, [_TOOL]) != self._render(asked, None)

    def shows_picture(self, role: str, placeholder: str) -> bool:
        """Whether a part of the type `image` becomes `placeholder` in a message of this role."""
        role = _sampled_role(role)
        if role not in self._pictures_by_role:
            messages = self._around(role, [{"type": "image"}, text_part(SAMPLE_MARK)])
            written = self._render(messages, [_TOOL] if role == "tool" else None).count(placeholder)
            self._pictures_by_role[role] = written == 1 and self._shows(messages)
        return self._pictures_by_role[role]

    def sample_call(self) -> str:
        """The template's turn for a call that holds `SAMPLE_MARK`, or "" if it shows none."""
        asked = [self._said("user")]
        call = self._with_calls(_calling({"a": SAMPLE_MARK}), self._call_form)
        prompt = self._render(asked, [_TOOL], add_generation_prompt=True)
        text = self._render([*asked, call], [_TOOL])
        turn = text.removeprefix(shared_start(prompt, text))
        return turn if SAMPLE_MARK in turn else ""

    def _typed(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return self._with_content(message)
        calls = [self._with_readable_arguments(call) for call in message["tool_calls"]]
        parts = message["content"]
        if parts and self._gap_before_calls:  # the model wrote it too, and it was kept as content
            parts = [*parts[:-1], text_part(parts[-1]["text"].removesuffix(self._gap_before_calls))]
        return self._with_calls({**message, "content": parts, "tool_calls": calls}, self._call_form)

    def _with_readable_arguments(self, call: Json) -> Json:
        """Where the template reads objects alone, other arguments become the value of one."""
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            return call
        sample = like(arguments, SAMPLE_MARK)
        if type(sample) not in self._reads_arguments:
            self._reads_arguments[type(sample)] = self._shows_call(sample, self._call_form)
        if self._reads_arguments[type(sample)] or not self._reads_objects:
            return call
        return with_function(call, arguments={"arguments": arguments})

    def _with_read_fields(self, role: str, part: Json) -> Json:
        """A template that takes no string may need more than a part's text, such as a language."""
        source = "" if self._content_form(role).string else self._source
        return {k: v for k, v in part.items() if k in ("type", "text") or (source and k in source)}

    def _with_content(self, message: Json) -> Json:
        form = self._content_form(message["role"])
        if not form.string and (form.parts or any(map(_has_more_fields, message["content"]))):
            return {**message, "content": message["content"] or [text_part("")]}
        return {**message, "content": text_of(message["content"])}

    def _with_calls(self, message: Json, form: _CallForm) -> Json:
        converted = self._with_content(message)
        if form.null_content and not text_of(message["content"]):
            converted["content"] = None
        if form.arguments_as_text:
            converted["tool_calls"] = [_with_text(call) for call in message["tool_calls"]]
        return converted

    def _content_form(self, role: str) -> _ContentForm:
        role = _sampled_role(role)
        if role not in self._content_by_role:
            samples = (self._around(role, c) for c in (SAMPLE_MARK, [text_part(SAMPLE_MARK)]))
            self._content_by_role[role] = _ContentForm(*map(self._shows, samples))
        return self._content_by_role[role]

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
        return [
            self._said("user"),
            call,
            {**message, "name": SAMPLE_NAME, "tool_call_id": _CALL_ID},
        ]

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        forms = [_CallForm(text, null) for null in (False, True) for text in (False, True)]
        return next(
            (form for form in forms if self._shows_call({"a": SAMPLE_MARK}, form)), _CallForm()
        )

    @functools.cached_property
    def _needs_whole_tools(self) -> bool:
        bare = {"type": "function", "function": {"name": SAMPLE_NAME}}
        return not self._render([self._said("user")], [bare])

    @functools.cached_property
    def _efforts(self) -> list[str]:
        """Those that the template takes, or none if it reads none."""
        if "reasoning_effort" not in self._source:
            return []
        asked = [self._said("user")]
        return [each for each in _EFFORTS if self._render(asked, None, reasoning_effort=each)]

    @functools.cached_property
    def _gap_before_calls(self) -> str:
        """The whitespace that the template writes after the text of a turn that has calls."""
        turn = {**_calling({}), "content": [text_part(SAMPLE_MARK)]}
        text = self._render([self._said("user"), self._with_calls(turn, self._call_form)], [_TOOL])
        found = re.search(rf"{SAMPLE_MARK}(\s*)", text)
        return found[1] if found else ""

    @functools.cached_property
    def _reads_objects(self) -> bool:
        return self._shows_call({"a": SAMPLE_MARK}, self._call_form)

    @functools.cached_property
    def _reads_thoughts(self) -> bool:
        # Templates keep the thoughts of the last turn, or those that led to a call.
        turns = (self._said("assistant"), self._with_calls(_calling({}), self._call_form))
        return any(self._shows([self._said("user"), with_thought(t, SAMPLE_MARK)]) for t in turns)

    @functools.cached_property
    def _reads_thought_parts(self) -> bool:
        """Whether a thought shows only as a part of the content, as in Mistral's templates."""
        turn = {"role": "assistant", "content": _after_thought(SAMPLE_MARK, "zqanswerqz")}
        text = self._render([self._said("user"), turn], None)
        # A template that prints the list, or any part's text, does not set the thought apart.
        is_apart = re.search(rf"{SAMPLE_MARK}\s*[<\[]\S+\s*zqanswerqz", text) is not None
        return is_apart and not self._reads_thoughts

    def _said(self, role: str) -> Json:
        return self._with_content({"role": role, "content": [text_part("a")]})

    def _shows_call(self, arguments: object, form: _CallForm) -> bool:
        return self._shows([self._said("user"), self._with_calls(_calling(arguments), form)])

    def _shows(self, messages: list[Json]) -> bool:
        tools = [_TOOL] if any("tool_calls" in message for message in messages) else None
        text = self._render(messages, tools)
        # A template that wants a string prints a list of parts as Python or JSON would.
        printed = (str(text_part(SAMPLE_MARK)), json.dumps(text_part(SAMPLE_MARK)))
        return SAMPLE_MARK in text.lower() and not any(each in text for each in printed)

    def _render(self, messages: list[Json], tools: list[Json] | None, **more: object) -> str:
        """The template's text, or "" if it raises."""
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": False, **more}
        try:
            return templates.render(
                self._source, {**self._special_tokens, "documents": None, **variables}
            )
        except InvalidRequestError:
            return ""


def shared_start(prompt: str, text: str) -> str:
    """As much of `prompt` as `text` starts with, less any part of a marker, such as `<t`."""
    if text.startswith(prompt):
        return prompt
    shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)


def _has_more_fields(part: Json) -> bool:
    return len(part) > len(("type", "text"))


def _sampled_role(role: str) -> str:
    """The one of the four usual roles whose sample stands for `role`."""
    role = {"developer": "system", "function": "tool", "ipython": "tool"}.get(role, role)
    return role if role in ("system", "assistant", "tool") else "user"


def _after_thought(thought: object, text: str) -> list[Json]:
    return [{"type": "thinking", "thinking": thought}, text_part(text)]


def _calling(arguments: object) -> Json:
    call = {
        "id": _CALL_ID,
        "type": "function",
        "function": {"name": SAMPLE_NAME, "arguments": arguments},
    }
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
