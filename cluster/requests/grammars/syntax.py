"""Reads a user's Lark grammar into its rules. This runs in the child process.

The dialect is llguidance's, which the `lark` package's own loader refuses: it has Rust's regexes,
repeats like `{1,3}`, and terminals that may be empty. So the package gets a grammar of grammars.
"""

import functools
import itertools
import re
from typing import Any, NamedTuple, cast

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken

from lockstep.cluster.requests.grammars.schemas.document import SchemaError

_GRAMMAR = r"""
start: _LINE_END? (_statement _LINE_END)*
_statement: rule | ignore | import_one | import_several | options
rule: _MARK? NAME _PRIORITY? [attributes] ":" choice{_item}
ignore: "%ignore" choice{_item}
import_one: "%import" NAME "." NAME ["->" NAME]
import_several: "%import" NAME "(" NAME ("," NAME)* ")"
options: embedded

choice{member}: sequence{member} (_BAR sequence{member})*
sequence{member}: member* _ALIAS?
_item: _atom | repeated
_inner: _item | _LINE_END
_atom: name | literal | span | group | maybe | embedded | extension
repeated: _atom REPEAT
name: NAME
literal: STRING | REGEX
span: STRING ".." STRING
group: "(" choice{_inner} ")"
maybe: "[" choice{_inner} "]"

attributes: "[" (NAME | STRING | REGEX | "=" | "," | ".")* "]"
extension: EXTENSION
embedded: EMBEDDING "{" _json* "}"
_json: "{" _json* "}" | _JSON_TEXT

NAME: /\w(?:\w|-(?!>))*/
STRING: /"(?:\\.|[^"\\])*"i?/
REGEX: /\/(?:\\.|[^\/\\])+\/[a-z]*/
REPEAT: /[?*+]|\{[\d\s,]+\}|~\s*\d+(?:\s*\.\.\s*\d+)?/
EXTENSION: /&|~(?!\s*\d)|<[^<>\s]+>|@[\w-]+/
EMBEDDING: /%(?:json|regex|lark|llguidance)\s*/
_JSON_TEXT.3: /(?:[^{}"]|"(?:\\.|[^"\\])*")+/
_MARK: /[?!]+/
_PRIORITY: /\.-?\d+/
_ALIAS: /->[^\S\n]*[\w-]+/
_LINE_END: /\n(?:\s|(?:#|\/\/)[^\n]*+)*+/
_BAR.2: _LINE_END? "|"
%ignore /[^\S\n]+|(?:#|\/\/)[^\n]*/
"""

IGNORED = "%ignore"  # this rule has the alternatives of every such statement
OPTIONS = "%llguidance"


class Item(NamedTuple):
    """One of a literal, a name, a group and an extension."""

    literal: str = ""  # a string in its quotes, or a regex in its slashes
    last: str = ""  # the end of a span, such as "a".."z", which begins at `literal`
    name: str = ""  # an imported one is MODULE.NAME
    group: "list[list[Item]] | None" = None
    extension: str = ""  # the start of something that only llguidance has, such as %json
    repeat: str = ""  # of a group, as a regex writes it

    @property
    def is_optional(self) -> bool:
        return re.match(r"[?*]|\{0+\b", self.repeat) is not None


Choice = list[list[Item]]  # alternatives, each a sequence
_Definitions = list[tuple[str, Choice]]


def read_lark(source: str) -> dict[str, Choice]:
    """Each rule and terminal by its name, or a `SchemaError` that gives the place of a flaw."""
    try:
        return cast(dict[str, Choice], _parser().parse(source + "\n"))
    except UnexpectedInput as error:
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            raise SchemaError("a bracket is not closed") from None
        raise SchemaError(f"line {error.line} is not valid Lark at column {error.column}") from None


@functools.cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", transformer=_Reader())


class _Reader(Transformer[Token, dict[str, Choice]]):
    """Each method makes the value of the rule of its name in `_GRAMMAR`."""

    def start(self, statements: list[_Definitions]) -> dict[str, Choice]:
        rules: dict[str, Choice] = {IGNORED: []}
        for name, choice in itertools.chain(*statements):
            if name in (IGNORED, OPTIONS):
                rules.setdefault(name, []).extend(choice)
            elif rules.setdefault(str(name), choice) != choice:
                raise SchemaError(f"{name} is defined twice")
        return rules

    def rule(self, parts: list[Any]) -> _Definitions:
        name, attributes, choice = parts
        return [(name, [[attributes, Item(group=choice)]] if attributes else choice)]

    def ignore(self, parts: list[Choice]) -> _Definitions:
        return [(IGNORED, parts[0])]

    def import_one(self, parts: list[str]) -> _Definitions:
        module, name, alias = parts
        return [(alias or name, [[Item(name=f"{module}.{name}")]])]

    def import_several(self, parts: list[str]) -> _Definitions:
        return [(name, [[Item(name=f"{parts[0]}.{name}")]]) for name in parts[1:]]

    def options(self, items: list[Item]) -> _Definitions:
        return [(OPTIONS, [items])]

    def choice(self, sequences: Choice) -> Choice:
        return sequences

    def sequence(self, items: list[Item]) -> list[Item]:
        return items

    def repeated(self, parts: list[Any]) -> Item:
        item, repeat = parts
        if repeat[0] in "{~":
            low, comma, high = re.sub(r"[\s{}~]", "", repeat).replace("..", ",").partition(",")
            repeat = f"{{{low or 0}{comma}{high}}}"
        return Item(group=[[item]], repeat=str(repeat))

    def name(self, parts: list[str]) -> Item:
        return Item(name=str(parts[0]))

    def literal(self, parts: list[str]) -> Item:
        return Item(str(parts[0]))

    def span(self, parts: list[str]) -> Item:
        return Item(str(parts[0]), last=str(parts[1]))

    def group(self, parts: list[Choice]) -> Item:
        return Item(group=parts[0])

    def maybe(self, parts: list[Choice]) -> Item:
        return Item(group=parts[0], repeat="?")

    def attributes(self, words: list[str]) -> Item:
        return Item(extension=f"[{' '.join(words)}]")

    def extension(self, parts: list[str]) -> Item:
        return Item(extension=parts[0].strip())

    embedded = extension
