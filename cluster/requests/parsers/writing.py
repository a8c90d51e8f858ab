"""Writes calls in a `CallFormat`, for a template that has no place for them."""

import json
import re
from collections.abc import Iterator, Sequence

from lockstep.cluster.requests.parsers.formats import CallFormat, Literals, Maybe, Slot, Tags
from lockstep.cluster.requests.parsers.literals import BARE_KEY


def write_calls(form: CallFormat, calls: Sequence[tuple[str, object]]) -> str:
    """These names and arguments, as a model of a format without channels would write them."""
    spelling, texts = form.spellings[-1], []
    for name, arguments in calls:
        slots = {
            Slot.NAME: name,
            Slot.QUOTED_NAME: _json(name),
            Slot.ARGUMENTS: _arguments(form.syntax, arguments),
            Slot.OBJECT: _json({"name": name, form.arguments_key: arguments}),
        }
        parts = (p.marker * (not p.word) if isinstance(p, Maybe) else p for p in spelling.call)
        texts.append("".join(slots[p] if isinstance(p, Slot) else p for p in parts))
    before = form.opening * form.marks_calls + "".join(spelling.before)
    after = "".join(spelling.after) + form.closing
    if spelling.separator:
        return before + "".join(spelling.separator).join(texts) + after
    return "\n".join(before + text + after for text in texts)


def key_pieces(syntax: Literals, key: str) -> tuple[str, ...]:
    """A key's text, with each quote of a raw syntax as a piece of its own."""
    if re.fullmatch(BARE_KEY, key) and key == key.strip():
        return (key,)
    return tuple(value_pieces(syntax, key))


def value_pieces(syntax: Literals, value: object) -> Iterator[str]:
    """A value's text, with each quote of a raw syntax as a piece of its own."""
    if not syntax.raw or not isinstance(value, str | list | dict):
        yield _json(value)
    elif isinstance(value, str):
        yield from (syntax.quotes[-1], value, syntax.quotes[-1])
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield from (syntax.comma * bool(index), *value_pieces(syntax, item))
        yield "]"
    else:
        yield from member_pieces(syntax, value)


def member_pieces(syntax: Literals, members: dict[str, object]) -> Iterator[str]:
    """The same for keys and their values, between the brackets of `syntax`."""
    yield syntax.brackets[0]
    for index, key in enumerate(sorted(members, key=str.lower) if syntax.raw else members):
        yield from (syntax.comma * bool(index), *key_pieces(syntax, key), syntax.assign)
        yield from value_pieces(syntax, members[key])
    yield syntax.brackets[1]


def _arguments(syntax: Tags | Literals | None, arguments: object) -> str:
    if syntax is None:
        return _json(arguments)
    members = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    if isinstance(syntax, Literals):
        return "".join(member_pieces(syntax, members))
    return "".join(
        f"{syntax.key_opening}{key}{syntax.key_closing}{syntax.value_opening}{syntax.pad}"
        f"{value if isinstance(value, str) else _json(value)}{syntax.pad}{syntax.value_closing}\n"
        for key, value in members.items()
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
