"""A custom tool's grammar as the pattern of a string. This runs in the child process.

The input lies inside a call, often in a JSON string. llguidance can escape a pattern for that, but
not a grammar. Rules that contain themselves are written out to the depth that fits.
"""

import json
import re
from collections import Counter
from typing import NamedTuple

from lockstep.cluster.requests.grammars.schemas.document import SchemaError
from lockstep.cluster.requests.grammars.schemas.probe import expressible, problem_with
from lockstep.cluster.requests.grammars.schemas.strings import unanchored

MAX_PATTERN_CHARS = 32_768
MAX_NESTING = 8

_LEXEME = re.compile(
    r"""(?P<skipped>[^\S\n]+|->[^\S\n]*[\w-]+|(?:\#|//)[^\n]*)
    | "(?:\\.|[^"\\])*"i? | /(?:\\.|[^/\\])+/[a-z]* | \{[\d\s,]+\} | ~\s*\d+(?:\s*\.\.\s*\d+)?
    | \.\. | %?[\w-]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_IMPORT = re.compile(r"%import\s+common\s*(?:\.\s*(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]*)\))")
_NAME = re.compile(r"[\w-]+")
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


class _Item(NamedTuple):
    """One of a pattern, a name and a group, perhaps repeated."""

    pattern: str = ""
    name: str = ""
    group: "list[list[_Item]] | None" = None  # alternatives, each a sequence
    repeat: str = ""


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
        self._rules: dict[str, list[list[_Item]]] = {}
        self._ignored: list[list[_Item]] = []
        self._inside: Counter[str] = Counter()
        self._depth = self._room = 0
        self._is_cut = False
        source = _IMPORT.sub(self._import, source)
        words = [m[0] for m in _LEXEME.finditer(source) if m.lastgroup != "skipped"]
        self._words = ["", "\n", *reversed(words)]  # the next is the last
        while word := self._words.pop():
            if word == "%ignore":
                self._ignored += self._alternatives()
            elif word not in ("\n", "?", "!"):
                self._define(word)

    def expanded(self, depth: int) -> tuple[str | None, bool]:
        """The pattern with each rule at most `depth` deep in itself, and whether one was cut."""
        self._depth, self._room, self._is_cut = depth, MAX_PATTERN_CHARS, False
        self._inside.clear()
        ignored = self._group(self._ignored, "")
        skip = f"{ignored}*" if ignored else ""
        start = self._item(_Item(name="start"), skip)
        return start and skip + start, self._is_cut

    def _import(self, found: re.Match[str]) -> str:
        for name in re.findall(r"\w+", found[1] or found[3]):
            if name not in _COMMON:
                raise SchemaError(f"common has no terminal {name}")
            self._rules[found[2] or name] = [[_Item(_COMMON[name])]]
        return ""

    def _define(self, name: str) -> None:
        if self._words[-1] == ".":  # a priority, which changes no text's validity
            del self._words[-2:]
        if not _NAME.fullmatch(name) or self._words.pop() != ":":
            raise SchemaError(f"only rules, terminals, %import and %ignore are supported: {name!r}")
        options = self._alternatives()
        # A rule that begins or ends with itself is a repetition, and needs no depth.
        own = [_Item(name=name)]
        tails = [each[1:] for each in options if each[:1] == own]
        heads = [each[:-1] for each in options if each[-1:] == own and each[:1] != own]
        bases = [each for each in options if own not in (each[:1], each[-1:])]
        if tails or heads:
            before, after = (_Item(group=each, repeat="*") for each in (heads, tails))
            options = [[before, _Item(group=bases), after]]
        self._rules[name] = options

    def _alternatives(self, closer: str = "\n") -> list[list[_Item]]:
        words, options = self._words, [list[_Item]()]
        while True:
            word = words.pop() if words else ""
            while word == "\n" and words[-1] == "\n":
                words.pop()
            if word == "|":
                options.append([])
            elif word == closer and (closer != "\n" or words[-1] != "|"):
                return options
            elif word != "\n":
                options[-1].append(self._repeated(self._atom(word)))

    def _atom(self, word: str) -> _Item:
        if word in ("(", "["):
            group = self._alternatives(")" if word == "(" else "]")
            return _Item(group=[[_Item(group=group, repeat="?")]] if word == "[" else group)
        if len(word) > 1 and word[0] == '"' and self._words[-1] == "..":
            self._words.pop()
            return _Item(f"[{_literal(word)}-{_literal(self._words.pop())}]")
        if len(word) > 1 and word[0] == '"':
            return _Item(f"(?i:{_literal(word[:-1])})" if word[-1] == "i" else _literal(word))
        if len(word) > 1 and word[0] == "/":
            pattern, _, flags = word[1:].rpartition("/")
            return _Item(f"(?{flags.replace('l', '')}:{unanchored(pattern, '')})")
        if _NAME.fullmatch(word):
            return _Item(name=word)
        raise SchemaError(f"{word!r} is not supported here" if word else "a bracket is not closed")

    def _repeated(self, item: _Item) -> _Item:
        word = self._words[-1]
        if word in ("?", "*", "+"):
            return item._replace(repeat=self._words.pop())
        if len(word) > 1 and word[0] in "{~":
            counts = re.sub(r"[\s{}~]", "", self._words.pop()).replace("..", ",")
            return item._replace(repeat=f"{{{'0' * counts.startswith(',')}{counts}}}")
        return item

    def _group(self, options: list[list[_Item]], skip: str) -> str | None:
        """None if no alternative has a text within the depth. `skip` follows each terminal."""
        found = []
        for option in options:
            items = [self._item(item, skip) for item in option]
            if None not in items:
                found.append("".join(map(str, items)))
        return f"(?:{'|'.join(found)})" if found else None

    def _item(self, item: _Item, skip: str) -> str | None:
        self._room -= len(item.pattern) + 8
        if self._room < 0:
            raise _TooLargeError
        text: str | None
        if item.group is not None:
            text = self._group(item.group, skip)
        elif item.name and not item.name.isupper():
            text = self._named(item.name, skip)
        else:
            text = self._named(item.name, "") if item.name else f"(?:{item.pattern})"
            text = text and (f"(?:{text}{skip})" if skip else text)
            self._room -= len(skip)
        if text is None:
            return "" if item.repeat in ("?", "*") or item.repeat.startswith("{0") else None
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


def _literal(word: str) -> str:
    """The pattern of a string in quotes."""
    try:
        spelled = re.sub(r"\\.", lambda m: r"\u00" if m[0] == r"\x" else m[0], word)
        text = str(json.loads(spelled, strict=False))
    except ValueError:
        raise SchemaError(f"{word} is not a valid string") from None
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)
