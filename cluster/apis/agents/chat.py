"""Builds the chat that an agent's items or blocks stand for.

A conversation becomes the very messages and tools that a chat completion would send, so that every
API gives it the same prompt, and so the same reply and the same cached pages.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.core.unknown import Ignored, Known, only_known
from lockstep.cluster.requests.bounds.limits import MAX_TOOL_NAME_CHARS, MAX_TOOLS
from lockstep.cluster.requests.bounds.plain_json import plain_copy
from lockstep.cluster.requests.prompts.pictures import stand_in
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import invalid

T = TypeVar("T")
ToolName = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_TOOL_NAME_CHARS)]

TOOLS_ADDED = "These tools can be called from now on:"

_READS = "a model reads only text, and some read pictures from a user or a tool"
_SHOWN_CHARS = 60
_ANY_TOOL = "tools[]"
# This is more than a header holds. Each notice costs time on the event loop.
_MAX_NOTICES = 64


class Lenient(msgspec.Struct):
    """An item or a block. Clients send ours back with fields of their own, which say nothing."""


class Typed(Lenient):
    """All that is read of an object before its kind is known."""

    type: str


class PicturePiece(NamedTuple):
    """A picture's part or block as it was sent. The request layer reads every API's shape."""

    path: str
    fields: JsonObject


Piece = str | PicturePiece


class ChatBuilder:
    """Each method takes the `path` in the body of what it is given."""

    def __init__(self) -> None:
        self.tools: list[JsonObject] = []
        self.paths: dict[str, str] = {}  # as `ApiCall` has them
        self.notices: list[str] = []
        self.has_answers = False  # whether the assistant has had a turn
        self._messages: list[JsonObject] = []
        self._undefined: dict[str, tuple[str, JsonObject]] = {}  # unlisted tools, with their paths
        self._turn: JsonObject | None = None  # the assistant's, until someone else speaks
        self._pieces: dict[str, list[str]] = {}  # of that turn's texts, by their keys
        self._just_spoke = False

    def messages(self) -> list[JsonObject]:
        """The conversation, once all of it has been added."""
        self._end_turn()
        return self._messages

    def message(self, path: str, role: str, pieces: Sequence[Piece]) -> None:
        """Add a message that is not the assistant's."""
        self._add(path, {"role": role, "content": self._content(pieces)})

    def result(self, path: str, call_id: str | None, pieces: Sequence[Piece]) -> None:
        """Add what a tool returned."""
        content = self._content(joined(pieces) or [""])
        self._add(path, {"role": "tool", "tool_call_id": call_id, "content": content})

    def text(self, path: str, text: str) -> None:
        """Add the assistant's words. A reply that was streamed in parts becomes one turn again."""
        if self._just_spoke:  # no reply has two texts in a row, so this is another turn
            self._end_turn()
        self._assistant(path)
        self._pieces.setdefault("content", []).append(text)
        self._just_spoke = True

    def thought(self, path: str, text: str) -> None:
        """Add the assistant's reasoning."""
        if text:
            self._assistant(path)
            self._pieces.setdefault("reasoning_content", []).append(text)

    def call(self, path: str, call_id: str, kind: str, **fields: object) -> None:
        """Add the assistant's call to a tool of the `kind` "function" or "custom"."""
        call = {"id": call_id, "type": kind, kind: fields}
        self._assistant(path).setdefault("tool_calls", []).append(call)

    def tool(self, path: str, kind: str, fields: Mapping[str, object], listed: bool = True) -> None:
        """Offer a tool. One that is not `listed` is known to the model only by its `definition`.

        The list of tools is at the head of a prompt, so a longer one would cost every cached page.
        """
        if len(self.tools) == MAX_TOOLS:
            raise invalid(path, f"is one tool too many; the limit is {MAX_TOOLS}")
        self.paths[f"tools[{len(self.tools)}]"] = path
        # Templates print a tool whole, and would print a None too.
        given = {name: value for name, value in fields.items() if value is not None}
        self.tools.append({"type": kind, kind: given} | ({} if listed else {"listed": False}))
        if not listed:
            self._undefined[str(given["name"])] = path, given

    def definition(self, name: str) -> str:
        """A tool as text, for where an agent loads it. One that the model knows is only named."""
        path, fields = self._undefined.pop(name, ("tools", {"name": name}))
        return as_text(path, fields)

    def note(self, notice: str) -> None:
        """Name something that has no effect."""
        if len(self.notices) < _MAX_NOTICES and notice not in self.notices:
            self.notices.append(notice)

    def leave_out_tool(self, kind: str) -> None:
        """Name a tool that a provider would run or describe itself."""
        self.note(f"the tool {shown(kind)} is not available here, so it was left out")

    def leave_out_choice(self) -> None:
        """Name a `tool_choice` that asks for only such tools."""
        self.note("tool_choice forces nothing: it asks for a tool that was left out")

    def leave_out(self, kind: str) -> None:
        """Name an item or a block that only a provider's own tool makes."""
        self.note(f"each {shown(kind)} was left out, since its tool is not available")

    def stand_in(self, kind: str) -> str:
        """The text for a tool's result that is neither text nor a picture."""
        text, notice = stand_in(kind)
        self.note(notice)
        return text

    def _content(self, pieces: Sequence[Piece]) -> str | list[JsonObject]:
        """That of the message which is added next."""
        if len(pieces) == 1 and isinstance(pieces[0], str):
            return pieces[0]
        parts = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, PicturePiece):
                self.paths[f"messages[{len(self._messages)}].content[{index}]"] = piece.path
                parts.append(piece.fields)
            else:
                parts.append({"type": "text", "text": piece})
        return parts

    def _assistant(self, path: str) -> JsonObject:
        if (turn := self._turn) is None:
            self._add(path, turn := {"role": "assistant", "content": ""})
        self._turn, self._just_spoke, self.has_answers = turn, False, True
        return turn

    def _add(self, path: str, message: JsonObject) -> None:
        self._end_turn()
        self.paths[f"messages[{len(self._messages)}]"] = path
        self._messages.append(message)

    def _end_turn(self) -> None:
        if self._turn is not None:
            self._turn |= {key: "".join(pieces) for key, pieces in self._pieces.items()}
        self._turn, self._pieces, self._just_spoke = None, {}, False


def convert_tool(path: str, given: JsonObject, kind: type[T], known: Known, ignored: Ignored) -> T:
    """A tool, checked. A field that is not `known` is `ignored` once for all tools that have it."""
    try:
        fields = only_known(given, known, ignored, f"{_ANY_TOOL}.")
    except InvalidRequestError as error:
        message, field = (str(text).replace(_ANY_TOOL, path, 1) for text in (error, error.field))
        raise InvalidRequestError(message, field) from None
    return convert(fields, kind, path)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """The pieces, with each run of texts as one text."""
    merged: list[Piece] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        merged += ["\n".join(map(str, alike))] if is_text else alike
    return merged


def as_text(path: str, value: object) -> str:
    """JSON as templates write it."""
    return json.dumps(plain_copy(path, value), ensure_ascii=False)


def shown(kind: str) -> str:
    """A client's word, as a message may quote it."""
    return repr(kind[:_SHOWN_CHARS])


def not_text(path: str, kind: str) -> InvalidRequestError:
    """The error for content that the model cannot read."""
    return invalid(f"{path}.type", f"is {shown(kind)}, which is not supported here: {_READS}")
