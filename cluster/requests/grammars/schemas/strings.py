"""A string's `pattern` and `format`, as patterns that llguidance takes."""

import re
from collections.abc import Iterator

from lockstep.cluster.requests.grammars.schemas.document import Json, SchemaError, Way, number
from lockstep.cluster.requests.grammars.schemas.lookaheads import width, without_lookaheads
from lockstep.cluster.requests.grammars.schemas.probe import expressible, problem_with

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"  # noqa: E501
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_IPV6 = rf"(?:{_GROUP}(?::{_GROUP}){{7}}|(?:{_GROUP}(?::{_GROUP}){{0,3}})?::(?:{_GROUP}(?::{_GROUP}){{0,2}})?)"  # noqa: E501
_MASKED4, _MASKED6 = rf"{_IPV4}/(?:3[0-2]|[12]?\d)", rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,5}}"
_EMAIL = rf"[\w+-]+(?:\.[\w+-]+)*@{_HOST}"
_CLOCK_SPAN = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"

# llguidance's own dates and times allow 29 February in any year, the year 0 and a 60th second.
_CALENDAR = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[tT]{_TIME}"}
# llguidance enforces these formats in a value. In a key, these common forms stand for them.
_BUILT_IN = _CALENDAR | {
    "duration": rf"P(?:\d+W|{_CLOCK_SPAN}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_CLOCK_SPAN})?)",  # noqa: E501
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[a-z]{{1,16}}://{_HOST}(?::\d{{1,4}})?(?:/[\w./~=&?+-]{{0,1000}})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
# zod gives an email a pattern too. `_EMAIL` has too many states to be joined to it in a key.
_BESIDE_PATTERN = {"email": r"[\w+-]+(?:\.[\w+-]+)*@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]+"}
# pydantic and zod give these formats no pattern, and refuse a value of another shape.
_SPELLED = {
    **{
        f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for v in range(1, 9)
    },
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": r"(?:[\w-]{4})*(?:[\w-]{2}==|[\w-]{3}=)?",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "name-email": rf"{_EMAIL}|[\w ]+ <{_EMAIL}>",
    **{
        f"ipv{version}{kind}": masked
        for version, masked in (("4", _MASKED4), ("6", _MASKED6), ("any", f"{_MASKED4}|{_MASKED6}"))
        for kind in ("interface", "network")
    },
}

_PIECE = re.compile(
    r"""\\[pPxu]\{[^}]*\} | \\c[A-Za-z] | \\. | \[\^?(?:\\.|[^\]\\])*\]
    | \{\d+(?:,\d*)?\} | \(\?P?<\w+> | \(\?[=!] | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_PIECE = re.compile(r"\\[dwsDWS]-|-\\[dwsDWS]|\\.|.", re.DOTALL)
# JavaScript and Python take these pieces, and Rust's syntax refuses them or reads another thing.
_RESPELLED = {"[^]": r"[\s\S]", "[]": r"[^\s\S]", "{": r"\{", r"\Z": "$"}
_RESPELLED_ANYWHERE = {r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_RESPELLED_IN_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}


def format_rules(part: Json) -> list[Json]:
    """Schemas that hold a string to this part's `format`. An unknown one is only a note."""
    name = part.get("format")
    if not isinstance(name, str):
        return []
    if name in _BUILT_IN and name not in _CALENDAR:
        return [{"format": name}]
    pattern = _CALENDAR.get(name) or ("pattern" not in part and _SPELLED.get(name))
    return [{"pattern": f"^(?:{pattern})$"}] if pattern else []


def plain_patterns(pattern: str) -> list[str] | None:
    """Patterns that a string meets all of just when it meets this one. None if there are none."""
    if expressible({"type": "string", "pattern": pattern}):
        return [pattern]
    patterns = []
    for each in _leading_lookaheads_apart([_respelled(p) for p in _PIECE.findall(pattern)]):
        if expressible({"type": "string", "pattern": each}):
            patterns.append(each)
        elif (plain := without_lookaheads(each)) and expressible({"pattern": plain}):
            patterns.append(plain)
        else:
            _refuse_if_malformed(each)
            return None
    return patterns


def key_pattern(way: Way) -> str | None:
    """One pattern for the strings of `way`, since a key can be held to no more than one."""
    least = max((number(part, "minLength", 0) for part in way.parts), default=0)
    limits = [part["maxLength"] for part in way.parts if number(part, "maxLength", -1) >= 0]
    patterns = [part["pattern"] for part in way.parts if isinstance(part.get("pattern"), str)]
    bounded = bool(least or limits)
    for part in way.parts:
        name = str(part.get("format"))
        shapes = _BUILT_IN | (_BESIDE_PATTERN if "pattern" in part else _SPELLED)
        if spelled := shapes.get(name):
            patterns.append(f"^(?:{spelled})$")
            shortest, longest = width(spelled)
            bounded &= shortest < least or longest > min(limits, default=longest)
    if bounded or not patterns:
        patterns.append(rf"^[\s\S]{{{least},{min(limits, default='')}}}$")
    if len(patterns) == 1 and (plain := plain_patterns(patterns[0])) and len(plain) == 1:
        return plain[0]
    respelled = ("".join(map(_respelled, _PIECE.findall(each))) for each in patterns)
    joined = without_lookaheads("^" + "".join(rf"(?=[\s\S]*(?:{each}))" for each in respelled))
    return joined if joined and expressible({"pattern": joined}) else None


def whole_patterns(parts: list[Json]) -> Iterator[tuple[str, str]]:
    """Each keyword of these lowered parts that limits a string, as a pattern for all of it."""
    for part in parts:
        if isinstance(part.get("pattern"), str):
            yield "pattern", unanchored(part["pattern"], "(?s:.*)")
        if part.get("format") in _BUILT_IN:
            yield "format", _BUILT_IN[part["format"]]
        if "minLength" in part or "maxLength" in part:
            yield "maxLength", f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})"


def unanchored(pattern: str, filler: str) -> str:
    """The pattern without `^` and `$` around its alternatives, and with `filler` where none was."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    for pieces in options:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else [filler, *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, filler]
    return "|".join(map("".join, options))


def _respelled(piece: str) -> str:
    if piece in _RESPELLED or piece in _RESPELLED_ANYWHERE:
        return (_RESPELLED | _RESPELLED_ANYWHERE)[piece]
    if piece.startswith("(?") and piece.endswith(">"):  # a group's name
        return "("
    if piece.startswith(r"\c") and len(piece) == 3:
        return f"\\x{ord(piece[2]) % 32:02x}"
    if piece.startswith("[") and len(piece) > 1:
        table = _RESPELLED_IN_CLASS | _RESPELLED_ANYWHERE
        # A dash beside a class such as \w is the character itself.
        inside = _CLASS_PIECE.findall(piece[1:-1])
        spelled = (p.replace("-", r"\x2d") if len(p) == 3 else table.get(p, p) for p in inside)
        return f"[{''.join(spelled)}]"
    return piece


def _leading_lookaheads_apart(pieces: list[str]) -> list[str]:
    """`^(?=A)(?!B)C` as `^A`, `^(?!B)` and `^C`, which are much smaller automata than the whole."""
    groups: list[list[str]] = []  # each piece at the top level, or all those of one group
    depth = 0
    for piece in pieces:
        if depth:
            groups[-1].append(piece)
        else:
            groups.append([piece])
        depth += piece.startswith("(") - (piece == ")")
    if depth or groups[:1] != [["^"]] or ["|"] in groups:
        return ["".join(pieces)]
    patterns, rest = [], groups[1:]
    while rest and rest[0][0] in ("(?=", "(?!"):
        opening, *inside = rest.pop(0)
        patterns.append(("^(?:" if opening == "(?=" else "^(?!") + "".join(inside))
    return [*patterns, "^" + "".join(piece for group in rest for piece in group)]


def _refuse_if_malformed(pattern: str) -> None:
    problem = problem_with({"type": "string", "pattern": pattern})
    if "regex parse error" in problem and "not supported" not in problem and r"\k<" not in pattern:
        try:
            re.compile(pattern)
        except (re.error, OverflowError):
            raise SchemaError(problem.strip()) from None
