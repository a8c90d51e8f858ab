"""Values that are written as in Python or in Gemma's notation, as JSON, while they stream."""

import json
import math
import re

from lockstep.cluster.requests.parsers.cursor import Cursor, Reading, Sink
from lockstep.cluster.requests.parsers.formats import Literals

# Templates print Python's words as often as JSON's, and models learn both.
WORDS = {"true": "true", "false": "false", "null": "null"}
WORDS |= {"True": "true", "False": "false", "None": "null"}
BARE_KEY = r"""[^\s:=,(){}\[\]<"'][^:=,(){}\[\]<"'\n]*"""

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_KEY_RUN = re.compile(r"[^:=,(){}\[\]<\n]*")
_VALUE_RUN = re.compile(r"[^,(){}\[\]<\n]*")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]+")
_ESCAPES = dict(zip("abfnrtv0\\/'\"", "\a\b\f\n\r\t\v\0\\/'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaping(sink: Sink) -> Sink:
    """A sink whose text reaches `sink` as the inside of a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


def read_value(cursor: Cursor, sink: Sink, syntax: Literals, keyed: bool = False) -> Reading[bool]:
    """Pass one value to `sink`. False if it is malformed or cut short, with the rest unread.

    With `keyed`, the outermost brackets hold keys, whichever brackets they are.
    """
    open_brackets: list[tuple[str, bool]] = []  # each one's closer, and whether it holds keys
    while True:
        yield from cursor.space()
        if is_first := (bracket := (yield from cursor.take_any(_CLOSERS))) != "":
            has_keys = bracket == "{" or (keyed and not open_brackets)
            open_brackets.append((_CLOSERS[bracket], has_keys))
            sink("{" if has_keys else "[")
        elif not (yield from _scalar(cursor, sink, syntax)):
            return False
        while open_brackets:
            closer, has_keys = open_brackets[-1]
            yield from cursor.space()
            may_go_on = is_first or (yield from cursor.take(","))
            yield from cursor.space()
            if not (yield from cursor.take(closer)):
                break
            open_brackets.pop()
            sink("}" if has_keys else "]")
            is_first = False
        if not open_brackets:
            return True
        if not may_go_on:
            return False
        sink("" if is_first else ", ")
        if has_keys and not (yield from _key(cursor, sink, syntax)):
            return False


def string_tail(cursor: Cursor, sink: Sink, quote: str) -> Reading[bool]:
    """Pass on the text of a string with escapes, through its closing `quote` if that comes."""
    while (found := (yield from cursor.until((quote, "\\"), sink))) == "\\":
        sink((yield from _escape(cursor)))
    return bool(found)


def _escape(cursor: Cursor) -> Reading[str]:
    """What an escape stands for. One that means nothing stays as it was written."""
    if (letter := (yield from cursor.characters(1))) not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    code = yield from _code(cursor, _HEX_DIGITS[letter])
    if code is not None and 0xD800 <= code < 0xDC00 and (yield from cursor.take("\\u")):
        low = yield from _code(cursor, 4)
        if low is not None and 0xDC00 <= low < 0xE000:
            return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
        return _character(code) + ("\\u" if low is None else _character(low))
    return "\\" + letter if code is None else _character(code)


def _character(code: int) -> str:
    """UTF-8 cannot encode half of a surrogate pair, so that stays an escape."""
    if 0xD800 <= code < 0xE000:
        return f"\\u{code:04x}"
    return chr(code) if code <= 0x10FFFF else f"\\U{code:08x}"


def _code(cursor: Cursor, length: int) -> Reading[int | None]:
    digits = yield from cursor.characters(length)
    if len(digits) == length and _HEX.fullmatch(digits):
        return int(digits, 16)
    cursor.put_back(digits)
    return None


def _string(cursor: Cursor, sink: Sink, syntax: Literals, quote: str) -> Reading[bool]:
    sink('"')
    if syntax.raw and quote in syntax.quotes:
        closed = bool((yield from cursor.until((quote,), escaping(sink))))
    else:
        closed = yield from string_tail(cursor, escaping(sink), quote)
    sink('"' * closed)
    return closed


def _scalar(cursor: Cursor, sink: Sink, syntax: Literals) -> Reading[bool]:
    if quote := (yield from cursor.take_any((*syntax.quotes, '"'))):
        return (yield from _string(cursor, sink, syntax, quote))
    if word := (yield from cursor.run_of(_VALUE_RUN)).strip():
        sink(_word(word))
    return bool(word)


def _word(word: str) -> str:
    """A bare word that is no constant and no number is a string whose quotes were left out."""
    if word in WORDS or _JSON_NUMBER.fullmatch(word):
        return WORDS.get(word, word)
    for number in (int, float):
        try:
            if math.isfinite(value := number(word)):
                return repr(value)
        except (ValueError, OverflowError):
            continue
    return json.dumps(word, ensure_ascii=False)


def _key(cursor: Cursor, sink: Sink, syntax: Literals) -> Reading[bool]:
    if quote := (yield from cursor.take_any((*syntax.quotes, '"'))):
        if not (yield from _string(cursor, sink, syntax, quote)):
            return False
        yield from cursor.space()
    else:
        sink(json.dumps((yield from cursor.run_of(_KEY_RUN)).strip(), ensure_ascii=False))
    sink(": ")
    return bool((yield from cursor.take_any(":=")))
