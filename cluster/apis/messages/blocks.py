"""Reads `system` and `messages` into a chat."""

from collections.abc import Iterator
from itertools import groupby

from lockstep.cluster.apis.agents import thoughts
from lockstep.cluster.apis.agents.chat import (
    ChatBuilder,
    PicturePiece,
    Piece,
    Typed,
    joined,
    not_text,
    shown,
)
from lockstep.cluster.apis.core.fields import JsonObject, convert
from lockstep.cluster.apis.messages import schema
from lockstep.cluster.apis.messages.schema import Content, Message
from lockstep.cluster.apis.messages.tools import Tools
from lockstep.cluster.requests.bounds.limits import MAX_MESSAGES
from lockstep.protos.reading.checks import check_length, invalid

_Block = tuple[str, str, JsonObject]  # its path, its type and itself
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_OF_HOSTED_TOOLS = ("_tool_use", "_tool_result", "_tool_listing")


def read_conversation(
    chat: ChatBuilder, tools: Tools, system: Content | None, messages: list[Message]
) -> None:
    """A system message stays where it was sent, so that the pages before it stay cached."""
    if not messages:
        raise invalid("messages", "must not be empty")
    check_length("messages", messages, MAX_MESSAGES)
    if system:
        chat.message("system", "system", _pieces("system", system))
    last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=-1)
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        if message.output_config:
            chat.note("a message's own output_config has no effect: set the request's")
        if message.content is None:
            if message.role != "system":
                raise invalid(f"{path}.content", "is required")
        elif message.role == "user":
            _read_user(chat, path, message.content)
        elif message.role == "assistant":
            _read_assistant(chat, path, message.content)
        elif message.content and (message.clear_at != "next_user_message" or index > last_user):
            pieces: list[Piece] = []
            for block in _blocks(f"{path}.content", message.content):
                pieces += [tools.change(*block)] if block[1] in _TOOL_CHANGES else _read(*block)
            chat.message(path, "system", pieces)


def _blocks(path: str, content: Content) -> Iterator[_Block]:
    if isinstance(content, str):
        yield path, "text", {"text": content}
        return
    for index, block in enumerate(content):
        yield f"{path}[{index}]", convert(block, Typed, f"{path}[{index}]").type, block


def _pieces(path: str, content: Content, of_result: ChatBuilder | None = None) -> list[Piece]:
    return [piece for block in _blocks(path, content) for piece in _read(*block, of_result)]


def _read(
    path: str, kind: str, block: JsonObject, of_result: ChatBuilder | None = None
) -> list[Piece]:
    """A block with no text and no picture, such as a PDF, is refused outside a tool's result."""
    if kind == "text":
        return [convert(block, schema.Text, path).text]
    if kind == "image":
        return [PicturePiece(path, block)]
    if kind == "search_result":
        found = convert(block, schema.SearchResult, path)
        return joined([found.title, found.source, *(each.text for each in found.content)])
    unread = kind
    if kind == "document":
        document = convert(block, schema.Document, path)
        path, source = f"{path}.source", document.source
        if (unread := source.type) in ("text", "content"):
            pieces = _pieces(f"{path}.content", source.data or source.content or "", of_result)
            return joined(filter(None, [document.title, document.context, *pieces])) or [""]
    if of_result is None:
        raise not_text(path, unread)
    return [of_result.stand_in(kind)]


def _read_user(chat: ChatBuilder, path: str, content: Content) -> None:
    """The results come first, since templates want them straight after their calls."""
    blocks = list(_blocks(f"{path}.content", content))
    pieces = [piece for block in blocks if block[1] != "tool_result" for piece in _read(*block)]
    for place, kind, block in blocks:
        if kind == "tool_result":
            _read_result(chat, place, convert(block, schema.ToolResult, place))
    if pieces or not blocks:
        chat.message(path, "user", pieces)


def _read_result(chat: ChatBuilder, path: str, result: schema.ToolResult) -> None:
    pieces: list[Piece] = []
    for place, kind, block in _blocks(f"{path}.content", result.content or ""):
        if kind == "tool_reference":
            pieces.append(chat.definition(convert(block, schema.ToolReference, place).tool_name))
        else:
            pieces += _read(place, kind, block, chat)
    if result.is_error:
        has_text = bool(pieces) and isinstance(pieces[0], str)
        pieces = [f"Error: {pieces[0]}", *pieces[1:]] if has_text else ["Error: ", *pieces]
    chat.result(path, result.tool_use_id, pieces)


def _read_assistant(chat: ChatBuilder, path: str, content: Content) -> None:
    for kind, run in groupby(_blocks(f"{path}.content", content or ""), lambda block: block[1]):
        if kind == "text":  # citations cut one text into several blocks
            chat.text(path, "".join(convert(b, schema.Text, place).text for place, _, b in run))
            continue
        for place, _, block in run:
            if kind == "thinking":
                chat.thought(path, _thought(chat, convert(block, schema.Thought, place)))
            elif kind == "tool_use":
                use = convert(block, schema.ToolUse, place)
                chat.call(path, use.id, "function", name=use.name, arguments=use.input)
            elif kind == "redacted_thinking":
                chat.note("a redacted_thinking block cannot be read, so it was left out")
            elif kind.endswith(_OF_HOSTED_TOOLS):
                chat.leave_out(kind)
            else:
                wanted = "text, thinking or tool_use in an assistant's message"
                raise invalid(f"{place}.type", f"must be {wanted}, not {shown(kind)}")


def _thought(chat: ChatBuilder, block: schema.Thought) -> str:
    """A thought that was not shown is in its signature."""
    if block.thinking or not block.signature:
        return block.thinking
    if (unpacked := thoughts.unpack(block.signature)) is None:
        chat.note("a signature of another server cannot be read, so its thought was left out")
    return unpacked or ""
