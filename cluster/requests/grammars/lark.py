"""Markers in Lark, and whether a grammar can end: llguidance takes one that cannot."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

_LEXEME = re.compile(
    r"""(?P<skipped>[^\S\n]+|->[^\S\n]*[\w-]+|(?:\#|//)[^\n]*)
    | (?P<json>%(?:json|regex|llguidance)\s*)
    | "(?:\\.|[^"\\])*"i? | /(?:\\.|[^/\\])+/[a-z]* | <[^<>\s]+>
    | (?P<optional>[?*]|\{\s*0*\s*(?:,[\s\d]*)?\}|~\s*0+\b)
    | [\w-]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_RULE = re.compile(r"[?!]? ?(_?[a-z][\w-]*) (?:\[ [^]]*\] )?: (.*)")

Symbol = str | int  # a rule's name, or the number of a group in brackets


def symbol(text: str, token_ids: Mapping[str, int]) -> str:
    """The symbol for a text. llguidance matches a token of `token_ids` by its id alone."""
    return f"<[{token_ids[text]}]>" if text in token_ids else json.dumps(text)


def text_through(name: str, marker: str, token_ids: Mapping[str, int]) -> list[str]:
    """A rule for any text up to the first `marker`, with the marker. It may need `TEXT`."""
    token = f" | TEXT? {symbol(marker, token_ids)}" if marker in token_ids else ""
    return [
        f"{name}: {name}_in_text{token}",
        f"{name}_in_text[lazy]: /(?s:.*)/ {json.dumps(marker)}",
    ]


def can_end(grammar: str) -> bool:
    """False if each way through `start` needs a rule inside itself. `grammar` has compiled.

    Whatever is not a plain rule counts as ending, so no good grammar is refused.
    """
    if "%lark" in grammar or "::" in grammar:  # nested grammars, and rules with parameters
        return True
    ways: list[tuple[Symbol, set[Symbol]]] = []  # each alternative, with all that it needs
    for line in re.sub(r"(?<!\s)\s+\|", " |", " ".join(_lexemes(grammar))).split("\n"):
        if rule := _RULE.fullmatch(line.strip()):
            _add_ways(ways, rule[1], rule[2].split())
    unsettled = {owner for owner, _ in ways}
    users = defaultdict(list)
    for owner, needs in ways:
        needs &= unsettled
        for needed in needs:
            users[needed].append((owner, needs))
    ending = [owner for owner, needs in ways if not needs]
    while ending:
        ended = ending.pop()
        unsettled.discard(ended)
        for owner, needs in users.pop(ended, ()):
            needs.remove(ended)
            if not needs:
                ending.append(owner)
    return "start" not in unsettled


def _lexemes(text: str) -> Iterator[str]:
    """Names, punctuation and line ends, with `"` for any literal and `?` for any way to omit."""
    at = 0
    while match := _LEXEME.match(text, at):
        at = match.end()
        if match.lastgroup == "json":
            at = json.JSONDecoder().raw_decode(text, at)[1]
        if match.lastgroup == "optional":
            yield "?"
        elif match.lastgroup != "skipped":
            yield '"' if match[0][0] in '"/<%' else match[0]


def _add_ways(ways: list[tuple[Symbol, set[Symbol]]], name: str, words: list[str]) -> None:
    """A group in brackets becomes a rule of its own."""
    nesting: list[tuple[Symbol, set[Symbol]]] = []
    owner: Symbol = name
    needs: set[Symbol] = set()
    ways.append((owner, needs))
    for word, following in zip(words, [*words[1:], ""], strict=False):
        needed: Symbol = word
        if word in "([":
            nesting.append((owner, needs))
            owner = len(ways)
        if word in "([|":
            ways.append((owner, needs := set()))
            continue
        if word in ")]" and nesting:
            needed, (owner, needs) = owner, nesting.pop()
        if word != "]" and following != "?":
            needs.add(needed)
