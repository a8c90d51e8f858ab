"""Fitting a conversation to a chat template, so that nothing in it is dropped in silence.

A template is a program, and only running it tells what it shows. So each conversation is first
rendered with a short mark in place of each text. If a mark is missing, or the template raises,
the rewrites that bring most of them back are applied to the real conversation. What is still
missing is named in a notice.
"""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lockstep.cluster.requests.media.layouts import Processor
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS, CallFormat
from lockstep.cluster.requests.prompts import templates
from lockstep.cluster.requests.prompts.conversation import Conversation
from lockstep.cluster.requests.prompts.detection import formats_of
from lockstep.cluster.requests.prompts.forms import Forms, like
from lockstep.cluster.requests.prompts.messages import (
    REASONING_KEYS,
    Json,
    text_of,
    text_part,
    with_function,
)
from lockstep.cluster.requests.prompts.options import AUTO
from lockstep.cluster.requests.prompts.pictures import PictureTemplate
from lockstep.cluster.requests.prompts.rewrites import Rewrite, rewrites_for, with_role
from lockstep.cluster.requests.prompts.tool_lists import TOOLS_AS_TEXT, after_system_text, listing
from lockstep.protos.errors import InvalidRequestError

TOOLS_UNSEEN = "the chat template never shows tools, so the model cannot see them"
# Each of these fields can have an effect only if the template holds one of the words beside it.
_READ_AS = {"documents": ("documents",), "reasoning_effort": ("reasoning_effort", "thinking")}
_USUAL_KEYS = {"role", "content", "name", "id", "tool_call_id", "cache_control", *REASONING_KEYS}

# The digits are bounded because a role or a tool may hold a mark too, and `int` refuses thousands.
_MARK = re.compile(r"zq(\d{1,9})qz", re.IGNORECASE)
_NAME_MARK = re.compile(r"zqn(\d{1,9})qz", re.IGNORECASE)
_TOOL_MARK = "zqtoolqz"
_WORD = re.compile(r"[\w-]{8,}")  # a call's id, unless it is short enough to appear by chance
_LAST_WORD = re.compile(r".*\b([^\W_]{3,})", re.DOTALL)
_TAIL_CHARS = 64
_MAX_NAMED = 8  # places in one notice
_KEPT_PLANS = 256
_MAX_KEPT_CHARS = 8192


@dataclass(frozen=True, slots=True)
class Rendered:
    """A prompt's text, and what its sender must be told of it."""

    text: str
    notices: tuple[str, ...]


class _Place(NamedTuple):
    """A text or a call in a conversation. The number of its mark is its index among the places."""

    path: str
    is_call: bool
    # Many publishers' templates leave out the text beside a call, as their models were trained.
    is_beside_call: bool = False
    is_later_system: bool = False  # of a system message that follows another role's


class _Plan(NamedTuple):
    rewrites: tuple[Rewrite, ...]
    lost_turns: float  # infinite if the template raises
    lost: tuple[str, ...] = ()
    shows_tools: bool = True


class ChatTemplate:
    """One template's source, and what has been learnt of it. Threads may share it."""

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        tool_call_parser: str | None = None,
        processor: Processor | None = None,
    ) -> None:
        self.source = source
        self._pictures = PictureTemplate(source, special_tokens, processor) if processor else None
        self._special_tokens = special_tokens
        self._forms = Forms(source, special_tokens)
        self.formats = formats_of(source, self._forms)
        # The model is taught no format that the flag keeps the parser from reading.
        is_read = tool_call_parser in (None, AUTO)
        is_read = is_read or CALL_FORMATS.get(tool_call_parser or "") is self.formats.calls
        self._taught = self.formats.calls if is_read else None
        self._rewrites = rewrites_for(self._taught)
        self._knows_developer = "developer" in source
        self._kept_plan = functools.lru_cache(_KEPT_PLANS)(lambda k: self._plan(*json.loads(k)))

    def render(
        self,
        conversation: Conversation,
        system: str,
        opens_turn: bool,
        continues: bool,
        has_pictures: bool = False,
    ) -> Rendered:
        """`system`, if any, starts a conversation that has no system message at its start."""
        messages = [self._forms.with_text_parts(message) for message in conversation.messages]
        if not self._knows_developer:
            messages = with_role(("developer",), "system", messages)
        tools, own, listed = conversation.listed_tools, conversation.variables, ""
        if tools and (form := self._listing_format) is not None:
            listed, tools = listing(tools, form), None
        has_system = messages[0]["role"] in ("system", "developer")
        adds_system = bool(system or listed) and not has_system
        if adds_system:
            text = "\n\n".join(filter(None, (system, listed)))
            messages = [{"role": "system", "content": [text_part(text)]}, *messages]
        elif listed:
            messages = [after_system_text(messages[0], listed), *messages[1:]]
        if "reasoning_effort" in own:
            own = own | {"reasoning_effort": self._forms.nearest_effort(own["reasoning_effort"])}
        tools = tools and self._forms.complete_tools(tools)
        fixed = {"tools": tools, "add_generation_prompt": opens_turn}
        plan = self._plan_for(messages, adds_system, fixed, own)
        given = fixed | own
        messages = _rewritten(messages, plan.rewrites)
        render = templates.render_unfinished if continues else templates.render

        def text_for(shown: list[Json]) -> str:
            variables = self._variables(shown, given)
            if has_pictures and self._pictures is not None:
                return self._pictures.render(render, shown, variables)
            return render(self.source, variables)

        text = text_for(messages)
        lost = tuple(dict.fromkeys((*plan.lost, *_missing_from(text, conversation.messages))))
        if stray := _stray_fields(conversation.messages):
            keys = set(stray.values())
            with contextlib.suppress(InvalidRequestError):  # The template needs one of them.
                if text == text_for([{k: m[k] for k in m if k not in keys} for m in messages]):
                    lost += tuple(stray)
        return Rendered(text, tuple(self._notices(plan._replace(lost=lost), conversation)))

    @functools.cached_property
    def _listing_format(self) -> CallFormat | None:
        """The model's format, if it can call tools and the template would not tell it of them."""
        form = self._taught
        return None if form is None or form.channels or self._forms.shows_tools else form

    def _plan_for(self, messages: list[Json], adds_system: bool, fixed: Json, own: Json) -> _Plan:
        if tools := fixed["tools"]:  # one tool stands for all
            function = {**tools[0]["function"], "name": _TOOL_MARK}
            fixed = {**fixed, "tools": [{**tools[0], "function": function}]}
        marked, places = _marked(messages, adds_system)
        # Conversations of one shape have the same marks, so most find their plan here.
        key = json.dumps([marked, places, fixed, own])
        if len(key) <= _MAX_KEPT_CHARS:
            return self._kept_plan(key)
        return self._plan(marked, places, fixed, own)

    def _plan(
        self, marked: list[Json], places: Sequence[Sequence[Any]], fixed: Json, own: Json
    ) -> _Plan:
        expected = [_Place(*place) for place in places]

        def attempt(rewrites: Iterable[Rewrite], variables: Json = own) -> _Plan:
            return self._attempt(tuple(rewrites), marked, expected, fixed | variables)

        best = attempt(())
        if not best.lost_turns:
            return best
        if own and best.lost_turns < math.inf and not attempt((), {}).lost_turns:
            return best  # the request's own template variables asked for this
        # One rewrite often helps only together with another, so they are piled up.
        tried: list[Rewrite] = []
        messages = marked
        for rewrite in self._rewrites:
            before, messages = messages, rewrite.apply(messages)
            if best.lost_turns and messages != before:
                tried.append(rewrite)
                best = min(best, attempt(tried), key=lambda plan: plan.lost_turns)
        for rewrite in reversed(best.rewrites[:-1]):
            without = attempt(each for each in best.rewrites if each is not rewrite)
            best = min(without, best, key=lambda plan: plan.lost_turns)
        return best

    def _attempt(
        self, rewrites: tuple[Rewrite, ...], marked: list[Json], places: list[_Place], given: Json
    ) -> _Plan:
        messages = _rewritten(marked, rewrites)
        numbers = [number for number, place in enumerate(places) if place.is_call]
        messages = _with_marked_names(messages, iter(numbers))
        try:
            text = templates.render(self.source, self._variables(messages, given))
        except InvalidRequestError:
            return _Plan(rewrites, math.inf)
        shown = list(map(int, _MARK.findall(text)))
        lost = set(range(len(places))).difference(shown)
        turns = {number for number in lost if not places[number].is_beside_call}
        if not turns.isdisjoint(numbers):  # a call may show by its name or its id alone
            turns -= set(map(int, _NAME_MARK.findall(text)))
            words = set(_WORD.findall(text))
            calls = (call for message in messages for call in message.get("tool_calls", ()))
            ids = zip(numbers, (str(call.get("id")) for call in calls), strict=False)
            turns -= {number for number, call_id in ids if call_id in words}
        turns.update(_moved_up(shown, places))
        paths = tuple(dict.fromkeys(places[number].path for number in sorted(lost)))
        return _Plan(rewrites, len(turns), paths, _TOOL_MARK in text.lower())

    def _variables(self, messages: list[Json], given: Json) -> Json:
        converted = [self._forms.convert(message) for message in messages]
        return {**self._special_tokens, "documents": None, **given, "messages": converted}

    def _notices(self, plan: _Plan, conversation: Conversation) -> Iterable[str]:
        yield from (rewrite.notice for rewrite in plan.rewrites if rewrite.notice)
        if plan.lost:
            more = len(plan.lost) - _MAX_NAMED
            named = ", ".join(plan.lost[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
            yield f"the chat template leaves this out of the prompt: {named}"
        if conversation.listed_tools and not plan.shows_tools:
            yield TOOLS_AS_TEXT if self._listing_format else TOOLS_UNSEEN
        for field, words in _READ_AS.items():
            is_read = any(word in self.source for word in words)
            is_read |= field == "reasoning_effort" and self.formats.thought is not None  # a budget
            if conversation.variables.get(field) and not is_read:
                yield f"the chat template does not read {field}, which has no effect"


def _missing_from(prompt: str, messages: list[Json]) -> Iterator[str]:
    """Texts whose last word is absent: marks miss a template that goes by what a message says."""
    position, searches = 0, 0
    for index, message in enumerate(messages):
        if not (match := _LAST_WORD.match(text_of(message["content"])[-_TAIL_CHARS:])):
            continue
        word = match[1]
        if (found := prompt.find(word, position)) >= 0:
            position = found
            continue
        spellings = {word, word.lower(), word.upper(), json.dumps(word)[1:-1]}
        if not any(spelling in prompt for spelling in spellings):
            yield f"messages[{index}].content"
        position, searches = 0, searches + 1
        if searches == _MAX_NAMED:  # each of these reads the whole prompt
            return


def _stray_fields(messages: list[Json]) -> dict[str, str]:
    """By path, the unknown keys of messages that say nothing else, such as a result's `output`."""
    return {
        f"messages[{index}].{key:.40}": key
        for index, message in enumerate(messages)
        if "tool_calls" not in message and not any(part["text"] for part in message["content"])
        for key, value in message.items()
        if key not in _USUAL_KEYS and value not in ("", [], {})
    }


def _moved_up(shown: list[int], places: list[_Place]) -> Iterator[int]:
    """Later system messages that are shown before an earlier turn, at the cost of its pages."""
    earliest = len(places)  # of the marks that follow in the text
    for number in reversed(shown):
        if earliest < number < len(places) and places[number].is_later_system:
            yield number
        earliest = min(earliest, number)


def _rewritten(messages: list[Json], rewrites: Iterable[Rewrite]) -> list[Json]:
    for rewrite in rewrites:
        messages = rewrite.apply(messages)
    return messages


def _marked(messages: list[Json], adds_system: bool) -> tuple[list[Json], list[_Place]]:
    """The messages with a mark for each text and each call's arguments, and the marks' places."""
    places: list[_Place] = []

    def mark(place: _Place) -> str:
        places.append(place)
        return f"zq{len(places) - 1}qz"

    marked, has_begun = [], False
    for index, message in enumerate(messages, -adds_system):
        path = f"messages[{index}]" if index >= 0 else "sys_prompt"
        is_system = message["role"] in ("system", "developer")
        has_begun = has_begun or not is_system
        content = _Place(f"{path}.content", False, "tool_calls" in message, is_system and has_begun)
        given = message["content"]
        parts = [p | {"text": mark(content)} if p["text"].strip() else p for p in given]
        thoughts = {key: "a" for key in REASONING_KEYS if message.get(key)}
        calls = []
        for position, call in enumerate(message.get("tool_calls", ())):
            value = mark(_Place(f"{path}.tool_calls[{position}]", True))
            calls.append(with_function(call, arguments=like(call["function"]["arguments"], value)))
        marked.append(message | thoughts | {"content": parts})
        if calls:
            marked[-1]["tool_calls"] = calls
    return marked, places


def _with_marked_names(messages: list[Json], numbers: Iterator[int]) -> list[Json]:
    """Names get their marks after the rewrites, which may copy a name to the call's result."""
    named = []
    for message in messages:
        if "tool_calls" in message:
            calls = [with_function(c, name=f"zqn{next(numbers)}qz") for c in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        named.append(message)
    return named
