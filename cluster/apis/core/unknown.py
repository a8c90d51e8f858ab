"""Fields that an API does not know. They are ignored and named, unless they look misspelt."""

from collections.abc import Mapping

from msgspec import inspect

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.protos.reading.checks import invalid

MAX_UNKNOWN_FIELDS = 64  # in one body
_SHOWN_CHARS = 100
_UNKNOWN = "is not a known field"

# An object's names, each with the names inside it, or with None where those are the sender's own.
Known = Mapping[str, "Known | None"]
# The path of each field that is ignored, and the rest of a sentence that says why.
Ignored = dict[str, str]


def known_in(struct: type) -> Known:
    """The names of a struct's fields, and of the structs inside it."""
    return _names(inspect.type_info(struct)) or {}


def only_known(fields: JsonObject, known: Known, ignored: Ignored, parent: str = "") -> JsonObject:
    """A copy without the unknown fields, whose paths are added to `ignored`."""
    kept = {}
    for name, value in fields.items():
        if name in known:
            if (inner := known[name]) is not None and isinstance(value, dict):
                value = only_known(value, inner, ignored, f"{parent}{name}.")
            kept[name] = value
        elif value is not None and (path := parent + name[:_SHOWN_CHARS]) not in ignored:
            if meant := _meant(name[:_SHOWN_CHARS], known):
                raise invalid(path, f"{_UNKNOWN}; did you mean {meant}?")
            if len(ignored) >= MAX_UNKNOWN_FIELDS:
                raise invalid(path, f"{_UNKNOWN}; the limit is {MAX_UNKNOWN_FIELDS} such fields")
            ignored[path] = _UNKNOWN
    return kept


def notices_of(ignored: Ignored) -> list[str]:
    """What a client is told of the fields that were ignored."""
    return [f"{path} {why}, so it was ignored" for path, why in ignored.items()]


def refuse_any(ignored: Ignored) -> None:
    """Raise for the first of these fields, if there is one."""
    for path, why in ignored.items():
        raise invalid(path, why)


def _names(kind: inspect.Type) -> Known | None:
    if isinstance(kind, inspect.StructType):
        return {field.encode_name: _names(field.type) for field in kind.fields}
    if isinstance(kind, inspect.UnionType):
        return next(filter(None, map(_names, kind.types)), None)
    return None


def _meant(name: str, known: Known) -> str | None:
    """The known name that is the fewest slips away. A longer name is allowed more of them.

    A ratio of likeness cannot do this: `user_id` is more like `user` than `sead` is like `seed`.
    """
    typed = _letters(name)
    for slips, shortest in enumerate((0, 4, 11)):
        for real in known:
            if len(letters := _letters(real)) >= shortest and _is_within(typed, letters, slips):
                return real
    return None


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _is_within(a: str, b: str, slips: int) -> bool:
    """A slip is a letter that is added, left out, changed, or swapped with the next."""
    if a == b or not slips or abs(len(a) - len(b)) > slips:
        return a == b
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    mended = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_is_within(*pair, slips - 1) for pair in mended)
