"""A custom tool's grammar as the pattern of a string. This runs in the child process.

The input lies inside a call, often in a JSON string. llguidance can escape a pattern for that, but
not a grammar. Rules that contain themselves are written out to the depth that fits.
"""

import json
import re
from collections import Counter

from lockstep.cluster.requests.grammars.schemas.document import SchemaError
from lockstep.cluster.requests.grammars.schemas.probe import expressible, problem_with
from lockstep.cluster.requests.grammars.schemas.strings import unanchored
from lockstep.cluster.requests.grammars.syntax import IGNORED, OPTIONS, Choice, Item, read_lark

MAX_PATTERN_CHARS = 32_768
MAX_NESTING = 8

_FLOAT = r"(?:[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
# The terminals of Lark's `common` module.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


class _TooLargeError(Exception):
    pass


def input_pattern(syntax: str, definition: str) -> tuple[str, int | None]:
    """The pattern, and the depth at which it cuts the grammar off, if it does."""
    if syntax == "regex":
        pattern = f"^(?:{unanchored(definition, '')})$"
        if "regex parse error" in (problem := problem_with({"pattern": pattern})):
            raise SchemaError(problem.strip())
        return pattern, None
    grammar, best = _Grammar(definition), None
    for depth in range(1, MAX_NESTING + 1):
        try:
            found, is_cut = grammar.expanded(depth)
        except _TooLargeError:
            break
        if found is None:
            continue
        if not expressible({"pattern": (pattern := f"^{found}$")}):
            if best is None:
                raise SchemaError(problem_with({"pattern": pattern}).strip())
            break
        if not is_cut:
            return pattern, None
        best = pattern, depth
    if best is None:
        raise SchemaError(
            f"it has no text, or needs a pattern of over {MAX_PATTERN_CHARS} characters"
        )
    return best


class _Grammar:
    def __init__(self, source: str) -> None:
        rules = read_lark(source)
        if OPTIONS in rules:
            raise SchemaError(f"{OPTIONS} is not supported here")
        self._rules = {name: _as_repetition(name, choice) for name, choice in rules.items()}
        for name, pattern in _COMMON.items():
            self._rules[f"common.{name}"] = [[Item(f"/{pattern}/")]]
        self._inside: Counter[str] = Counter()
        self._depth = self._room = 0
        self._is_cut = False

    def expanded(self, depth: int) -> tuple[str | None, bool]:
        """The pattern with each rule at most `depth` deep in itself, and whether one was cut."""
        self._depth, self._room, self._is_cut = depth, MAX_PATTERN_CHARS, False
        self._inside.clear()
        ignored = self._group(self._rules[IGNORED], "")
        skip = f"{ignored}*" if ignored else ""
        start = self._item(Item(name="start"), skip)
        return start and skip + start, self._is_cut

    def _group(self, options: Choice, skip: str) -> str | None:
        """None if no alternative has a text within the depth. `skip` follows each terminal."""
        found = []
        for option in options:
            items = [self._item(item, skip) for item in option]
            if None not in items:
                found.append("".join(map(str, items)))
        return f"(?:{'|'.join(found)})" if found else None

    def _item(self, item: Item, skip: str) -> str | None:
        if item.extension:
            raise SchemaError(f"{item.extension} is not supported here")
        pattern = item.literal and _pattern(item)
        self._room -= len(pattern) + 8
        if self._room < 0:
            raise _TooLargeError
        text: str | None
        if item.group is not None:
            text = self._group(item.group, skip)
        elif item.name and not item.name.isupper():
            text = self._named(item.name, skip)
        else:
            text = self._named(item.name, "") if item.name else pattern
            text = text and (f"(?:{text}{skip})" if skip else text)
            self._room -= len(skip)
        if text is None:
            return "" if item.is_optional else None
        return text + item.repeat

    def _named(self, name: str, skip: str) -> str | None:
        if name not in self._rules:
            raise SchemaError(f"{name} is not defined")
        if self._inside[name] == self._depth:
            self._is_cut = True
            return None
        self._inside[name] += 1
        text = self._group(self._rules[name], skip)
        self._inside[name] -= 1
        return text


def _as_repetition(name: str, choice: Choice) -> Choice:
    """A rule that begins or ends with itself is a repetition, and needs no depth."""
    own = [Item(name=name)]
    tails = [each[1:] for each in choice if each[:1] == own]
    heads = [each[:-1] for each in choice if each[-1:] == own and each[:1] != own]
    if not (tails or heads):
        return choice
    bases = [each for each in choice if own not in (each[:1], each[-1:])]
    return [[Item(group=heads, repeat="*"), Item(group=bases), Item(group=tails, repeat="*")]]


def _pattern(item: Item) -> str:
    """That of a literal or a span, as one unit."""
    if item.last:
        return f"[{_escaped(item.literal)}-{_escaped(item.last)}]"
    if item.literal.startswith("/"):
        pattern, _, flags = item.literal[1:].rpartition("/")
        return f"(?{flags.replace('l', '')}:{unanchored(pattern, '')})"
    flags = "i" * item.literal.endswith("i")
    return f"(?{flags}:{_escaped(item.literal.removesuffix(flags))})"


def _escaped(word: str) -> str:
    """The pattern of a string in quotes."""
    try:
        spelled = re.sub(r"\\.", lambda m: r"\u00" if m[0] == r"\x" else m[0], word)
        text = str(json.loads(spelled, strict=False))
    except ValueError:
        raise SchemaError(f"{word} is not a valid string") from None
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)
