"""A pattern with look-aheads, which llguidance lacks, as an equal pattern that has none.

The pattern is run as an automaton. Each state is a formula over the places where a match may go
on: a look-ahead adds an "and", and a negative one a "not". The states are then merged one by one
into a single expression.
"""

import itertools
import re
from collections import defaultdict

# It has no stubs. mypy says so only if it has not met lark's import of the same module first.
from re import _parser  # type: ignore[attr-defined, unused-ignore]
from typing import Any

Ranges = tuple[tuple[int, int], ...]  # of code points, each from its first to just past its last
Items = tuple[tuple[Any, ...], ...]  # what is left to match
Formula = tuple[Any, ...]

_MAX_STATES, _MAX_CHARS = 400, 30_000
_END = 0x110000
_SURROGATES = (0xD800, 0xE000)
_ANY: Ranges = ((0, _END),)
_CLASSES: dict[str, Ranges] = {
    "DIGIT": ((48, 58),),
    "WORD": ((48, 58), (65, 91), (95, 96), (97, 123)),
    "SPACE": tuple((code, code + 1) for code in range(0x3001) if chr(code).isspace()),
}
_TRUE: Formula = ("and", frozenset())
_FALSE: Formula = ("or", frozenset())


class _UnsupportedError(Exception):
    """The pattern needs more than a small automaton."""


def without_lookaheads(pattern: str) -> str | None:
    """None if it has flags, look-behinds, word boundaries or back-references, or is too large."""
    try:
        parsed = _parser.parse(pattern)
        if parsed.state.flags != re.UNICODE:
            return None
        cuts = {0, *_SURROGATES, _END}
        items = (("repeat", 0, _parser.MAXREPEAT, (("char", _ANY),)), *_items(parsed, cuts))
        return _expression(*_automaton(_expand(items, True), sorted(cuts)))
    except (re.error, OverflowError, RecursionError, _UnsupportedError):
        return None


def width(pattern: str) -> tuple[int, int]:
    """The least and the most characters that one of our own patterns can match."""
    least, most = _parser.parse(pattern).getwidth()
    return least, most


def _items(parsed: Any, cuts: set[int]) -> Items:
    """Python's parse as plain tuples. The edges of each character class are added to `cuts`."""
    items: list[tuple[Any, ...]] = []
    for code, value in parsed:
        match code.name:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                items.append(("char", ranges := _ranges(code.name, value)))
                cuts.update(*ranges)
            case "SUBPATTERN" if not value[1] and not value[2]:
                items += _items(value[3], cuts)
            case "BRANCH":
                items.append(("either", *(_items(branch, cuts) for branch in value[1])))
            case "MAX_REPEAT" | "MIN_REPEAT":
                items.append(("repeat", value[0], value[1], _items(value[2], cuts)))
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                items.append(("ahead", code.name == "ASSERT", _items(value[1], cuts)))
            case "AT" if "BOUNDARY" not in value.name:
                items.append(("start",) if "BEGINNING" in value.name else ("end",))
            case _:
                raise _UnsupportedError
    return tuple(items)


def _ranges(name: str, value: Any) -> Ranges:
    match name:
        case "LITERAL":
            return ((value, value + 1),)
        case "RANGE":
            return ((value[0], value[1] + 1),)
        case "NOT_LITERAL" | "ANY":
            return _all_but(_ranges("LITERAL", ord("\n") if value is None else value))
        case "CATEGORY":
            ranges = _CLASSES[value.name.rpartition("_")[2]]
            return _all_but(ranges) if "_NOT_" in value.name else ranges
    negated = value[0][0].name == "NEGATE"
    ranges = tuple(each for code, item in value[negated:] for each in _ranges(code.name, item))
    return _all_but(ranges) if negated else ranges


def _all_but(ranges: Ranges) -> Ranges:
    gaps, at = [], 0
    for low, high in (*sorted(ranges), (_END, _END)):
        if at < low:
            gaps.append((at, low))
        at = max(at, high)
    return tuple(gaps)


def _joined(operator: str, *formulas: Formula) -> Formula:
    members = {m for f in formulas for m in (f[1] if f[0] == operator else (f,))}
    if (decisive := _FALSE if operator == "and" else _TRUE) in members:
        return decisive
    return members.pop() if len(members) == 1 else (operator, frozenset(members))


def _negated(formula: Formula) -> Formula:
    return {_TRUE: _FALSE, _FALSE: _TRUE}.get(formula, ("not", formula))


def _expand(items: Items, at_start: bool, entered: frozenset[Items] = frozenset()) -> Formula:
    """The formula of `items`, whose leaves each read one character or the end of the text."""
    if not items or items in entered:  # a loop that came round without reading adds nothing
        return _FALSE if items else _TRUE

    def then(*following: tuple[Any, ...]) -> Formula:
        return _expand((*following, *items[1:]), at_start, entered | {items})

    match items[0]:
        case ("char", ranges):
            return ("char", ranges, items[1:])
        case ("either", *branches):
            return _joined("or", *(then(*branch) for branch in branches))
        case ("repeat", least, most, body) if most:
            fewer = most if most == _parser.MAXREPEAT else most - 1
            again = then(*body, ("repeat", max(least - 1, 0), fewer, body))
            return again if least else _joined("or", again, then())
        case ("ahead", wanted, body):
            found = _expand(body, at_start)
            return _joined("and", found if wanted else _negated(found), then())
        case ("start",) if not at_start:
            return _FALSE
        case ("end",):
            return _joined("and", ("end",), then())
    return then()


def _after(formula: Formula, code: int | None) -> Formula:
    """The formula once this character is read. At the end, None, it is `_TRUE` or `_FALSE`."""
    match formula:
        case ("char", ranges, rest):
            fits = code is not None and any(low <= code < high for low, high in ranges)
            return _expand(rest, False) if fits else _FALSE
        case ("not", inner):
            return _negated(_after(inner, code))
        case (operator, members):
            return _joined(operator, *(_after(member, code) for member in members))
    return _TRUE if code is None else _FALSE


def _automaton(start: Formula, cuts: list[int]) -> tuple[dict[tuple[int, int], str], int]:
    """The expression on each edge, and the number of states. -1 is the entry and -2 the exit."""
    states, numbers, edges = [start], {start: 0}, {(-1, 0): ""}
    for source, state in enumerate(states):
        if source == _MAX_STATES:
            raise _UnsupportedError
        classes: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for low, high in itertools.pairwise(cuts):
            if low == _SURROGATES[0] or (following := _after(state, low)) == _FALSE:
                continue
            if numbers.setdefault(following, len(states)) == len(states):
                states.append(following)
            classes[numbers[following]].append((low, high))
        edges |= {(source, target): _class(tuple(ranges)) for target, ranges in classes.items()}
        if _after(state, None) == _TRUE:
            edges[source, -2] = ""
    return edges, len(states)


def _class(ranges: Ranges) -> str:
    def spelled(code: int) -> str:
        return chr(code) if chr(code).isascii() and chr(code).isalnum() else f"\\x{{{code:x}}}"

    merged = _all_but(_all_but(ranges))
    return "[" + "".join(f"{spelled(low)}-{spelled(high - 1)}" for low, high in merged) + "]"


def _expression(edges: dict[tuple[int, int], str], num_states: int) -> str | None:
    left = set(range(num_states))
    while left:
        ins, outs = defaultdict(list), defaultdict(list)
        for source, target in edges:
            if source != target:
                ins[target].append(source)
                outs[source].append(target)
        # The state with the fewest paths through it adds the least text.
        state = min(left, key=lambda each: (len(ins[each]) * len(outs[each]), -each))
        left.remove(state)
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        entries = {source: edges.pop((source, state)) for source in ins[state]}
        exits = {target: edges.pop((state, target)) for target in outs[state]}
        for source, before in entries.items():
            for target, after in exits.items():
                path, other = before + loop + after, edges.get((source, target))
                edges[source, target] = path if other is None else f"(?:{other}|{path})"
                if len(edges[source, target]) > _MAX_CHARS:
                    return None
    return f"^{edges[-1, -2]}$" if (-1, -2) in edges else r"[^\s\S]"
