"""Reads a response's input items, stored ones included, into a chat."""

from typing import NamedTuple, TypeVar

import msgspec

from lockstep.cluster.apis.agents import thoughts
from lockstep.cluster.apis.agents.chat import (
    TOOLS_ADDED,
    ChatBuilder,
    PicturePiece,
    Piece,
    Typed,
    not_text,
    shown,
)
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.responses import schema
from lockstep.cluster.apis.responses.store import OwnResponses, not_stored, response_of
from lockstep.cluster.apis.responses.tools import SEARCH, Tools, flat_name, is_client_search
from lockstep.cluster.requests.bounds.limits import MAX_MESSAGES
from lockstep.protos.media import MAX_REQUEST_BYTES
from lockstep.protos.reading.bounded_json import JsonGauge
from lockstep.protos.reading.checks import check_length, invalid

S = TypeVar("S")

MAX_ITEMS = 4 * MAX_MESSAGES  # a turn may be a thought, a text and some calls
MAX_RECALLED_BYTES = MAX_REQUEST_BYTES  # of stored items in one request, as of a body

_PREVIOUS = "previous_response_id"
_TEXT_TYPES = ("input_text", "output_text", "text")
_PICTURE_TYPE = "input_image"
# The type of an item that only a hosted tool makes has one of these endings.
_OF_HOSTED_TOOLS = (
    *("_call", "_call_output", "mcp_list_tools", "_request", "_response"),
    *("program", "program_output"),
)


class Item(NamedTuple):
    """An item, and the path in the body that brought it."""

    path: str
    fields: JsonObject


def gather_items(body: schema.ResponsesBody, store: OwnResponses | None) -> list[Item]:
    """The whole conversation: the previous response's, and then `input` with no reference left."""
    recall, given = _Recall(store), body.input
    items = [] if body.previous_response_id is None else recall.turns(body.previous_response_id)
    if isinstance(given, str):
        return [*items, Item("input", {"role": "user", "content": given})]
    if not given and not items:
        raise invalid("input", "is required" if given is None else "must not be empty")
    check_length("input", range(len(items) + len(given or ())), MAX_ITEMS)
    for index, fields in enumerate(given or ()):
        path = f"input[{index}]"
        if (kind := _kind(path, fields)) == "item_reference":
            fields = recall.item(f"{path}.id", convert(fields, schema.ItemReference, path).id)
        elif kind == "reasoning" and not (fields.get("content") or fields.get("encrypted_content")):
            # LangChain keeps only the id of a streamed thought.
            fields = recall.item_if_stored(f"{path}.id", str(fields.get("id"))) or fields
        items.append(Item(path, fields))
    return items


def read_items(chat: ChatBuilder, tools: Tools, items: list[Item]) -> None:
    """A system message stays where it was sent, so that the pages before it stay cached."""
    for path, fields in items:
        match kind := _kind(path, fields):
            case "message":
                message = convert(fields, schema.Message, path)
                pieces = _pieces(f"{path}.content", message.content)
                if message.role == "assistant":
                    chat.text(path, "".join(map(_only_text, pieces)))
                else:
                    chat.message(path, message.role, pieces)
            case "reasoning":
                chat.thought(path, _thought(chat, convert(fields, schema.Thought, path)))
            case "function_call":
                call = convert(fields, schema.FunctionCall, path)
                name = flat_name(call.namespace, call.name)
                chat.call(path, call.call_id, "function", name=name, arguments=call.arguments)
            case "custom_tool_call":
                custom = convert(fields, schema.CustomCall, path)
                name = flat_name(custom.namespace, custom.name)
                chat.call(path, custom.call_id, "custom", name=name, input=custom.input)
            case "function_call_output" | "custom_tool_call_output":
                result = convert(fields, schema.CallOutput, path)
                chat.result(path, result.call_id, _pieces(f"{path}.output", result.output, chat))
            case "tool_search_call" if is_client_search(fields):
                search = convert(fields, schema.SearchCall, path)
                chat.call(path, search.call_id, "function", name=SEARCH, arguments=search.arguments)
            case "additional_tools" | "tool_search_output":
                _read_added_tools(chat, tools, path, fields)
            case _ if kind.endswith(_OF_HOSTED_TOOLS):
                chat.leave_out(kind)
            case _:
                raise invalid(f"{path}.type", f"is {shown(kind)}, which is not supported")


class _Recall:
    """Brings stored items back, within the limits that they would have in a body."""

    def __init__(self, store: OwnResponses | None) -> None:
        self._store = store
        self._gauge = JsonGauge()
        self._size_bytes = 0

    def turns(self, response_id: str) -> list[Item]:
        if (stored := self._own(_PREVIOUS).get(response_id)) is None:
            raise invalid(_PREVIOUS, not_stored(response_id))
        items = self._load(_PREVIOUS, stored.earlier_items, list[JsonObject])
        items += [self._load(_PREVIOUS, item, JsonObject) for item in stored.output.values()]
        return [Item(_PREVIOUS, fields) for fields in items]

    def item(self, path: str, item_id: str) -> JsonObject:
        self._own(path)
        if (fields := self.item_if_stored(path, item_id)) is None:
            raise invalid(path, not_stored(item_id))
        return fields

    def item_if_stored(self, path: str, item_id: str) -> JsonObject | None:
        stored = self._store.get(response_of(item_id)) if self._store else None
        if stored is None or item_id not in stored.output:
            return None
        return self._load(path, stored.output[item_id], JsonObject)

    def _own(self, path: str) -> OwnResponses:
        if self._store is None:
            raise invalid(path, "needs stored responses, and here none are: send the items instead")
        return self._store

    def _load(self, path: str, data: bytes, kind: type[S]) -> S:
        self._size_bytes += len(data)
        if self._size_bytes > MAX_RECALLED_BYTES:
            raise invalid(path, f"brings back over {MAX_RECALLED_BYTES} bytes, which is the limit")
        self._gauge.feed(data, path)
        return msgspec.json.decode(data, type=kind)


def _read_added_tools(chat: ChatBuilder, tools: Tools, path: str, fields: JsonObject) -> None:
    """Once the model has spoken, tools are defined where they come, and not at the head."""
    added = convert(fields, schema.AddedTools, path)
    names = tools.add(f"{path}.tools", added.tools, listed=not chat.has_answers)
    if not (chat.has_answers or is_client_search(fields)):
        return  # these are listed, or else deferred until a search finds them
    definitions = "\n".join(map(chat.definition, names))
    if is_client_search(fields):
        chat.result(path, added.call_id, [definitions])
    elif definitions:
        chat.message(path, "system", [f"{TOOLS_ADDED}\n{definitions}"])


def _kind(path: str, fields: JsonObject) -> str:
    """A message and a reference may both leave out their type."""
    if fields.get("type") is not None:
        return convert(fields, Typed, path).type
    return "item_reference" if "id" in fields and "role" not in fields else "message"


def _pieces(
    path: str, content: schema.Content, of_result: ChatBuilder | None = None
) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    pieces: list[Piece] = []
    for index, part in enumerate(content):
        place = f"{path}[{index}]"
        if (kind := convert(part, Typed, place).type) in _TEXT_TYPES:
            pieces.append(convert(part, schema.Text, place).text)
        elif kind == "refusal":
            pieces.append(convert(part, schema.Refusal, place).refusal)
        elif kind == _PICTURE_TYPE:
            pieces.append(PicturePiece(place, part))
        elif of_result is not None:
            pieces.append(of_result.stand_in(kind))
        else:
            raise not_text(place, kind)
    return pieces


def _only_text(piece: Piece) -> str:
    if isinstance(piece, PicturePiece):
        raise not_text(piece.path, _PICTURE_TYPE)
    return piece


def _thought(chat: ChatBuilder, item: schema.Thought) -> str:
    """Clients differ in which of its fields they keep."""
    text = "".join(part.text for part in item.content or ())
    if not text and item.encrypted_content:
        if (unpacked := thoughts.unpack(item.encrypted_content)) is not None:
            return unpacked
        chat.note("encrypted_content of another server cannot be read, and was left out")
    elif not text and not item.summary:
        chat.note("a reasoning item has no text and is not stored, so it was left out")
    return text or "\n\n".join(part.text for part in item.summary or ())
