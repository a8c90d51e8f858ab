"""Checks of a request's single fields. Each raises an `InvalidRequestError` that names it."""

import numbers
from collections.abc import Sized
from typing import Any

from lockstep.protos.errors import (
    PAST_ENTRIES,
    PAST_THE_CONTEXT,
    ContextOverflow,
    InvalidRequestError,
)

INT32_MAX = 2**31 - 1


def check_integer(name: str, value: object, low: int, high: int) -> int:
    """`value` as an int within [low, high]. A bool is not an int here; a NumPy integer is."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise invalid(name, f"must be an integer, got {type(value).__name__}")
        value = int(value)
    if not low <= value <= high:
        raise invalid(name, f"must be between {low} and {high}, got {_shown(value)}")
    return value


def check_real(name: str, value: Any, low: float, high: float) -> float:
    """`value` as a float within [low, high], which NaN never is."""
    kind = type(value)
    if kind is not float and (kind is bool or not issubclass(kind, numbers.Real)):
        raise invalid(name, f"must be a number, got {kind.__name__}")
    if not low <= value <= high:
        raise invalid(name, f"must be between {low:g} and {high:g}, got {_shown(value)}")
    return float(value)


def check_flag(name: str, value: object) -> bool:
    """`value`, if it is a bool."""
    if not isinstance(value, bool):
        raise invalid(name, f"must be true or false, got {type(value).__name__}")
    return value


def check_text(name: str, value: object, max_chars: int = INT32_MAX) -> str:
    """`value`, if it is a string that UTF-8 can encode."""
    if not isinstance(value, str):
        raise invalid(name, f"must be a string, got {type(value).__name__}")
    if len(value) > max_chars:
        raise invalid(name, f"has {len(value)} characters; the limit is {max_chars}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise invalid(name, f"has a lone surrogate at character {error.start}") from None
    return value


def check_token_ids(
    name: str, values: object, limit: int, vocab_size: int = INT32_MAX
) -> list[int]:
    """`values` as a new list of at most `limit` ids within the vocabulary. It may be an array."""
    ids = check_list(name, values.tolist() if hasattr(values, "tolist") else values, limit)
    if not set(map(type, ids)) <= {int}:
        ids = [check_integer(name, value, -INT32_MAX, INT32_MAX) for value in ids]
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab_size:
            known = "" if vocab_size == INT32_MAX else f": the {vocab_size} ids begin at 0"
            raise invalid(name, f"holds {_shown(extreme)}, an id that is out of vocabulary{known}")
    return ids


def invalid(name: str, problem: str) -> InvalidRequestError:
    """The error for the field `name`, whose message goes on with `problem`."""
    return InvalidRequestError(f"{name} {problem}", name)


def context_overflow(
    name: str, problem: str, tokens: int, context: int, advice: str = ""
) -> InvalidRequestError:
    """The error for a request of at least `tokens` tokens, which does not fit in `context`.

    LiteLLM looks for the second sentence and LangChain for the code, before they fall back to
    another model or shorten the conversation.
    """
    limit = f"This model's maximum context length is {context} tokens{advice}"
    message = f"{problem}. {limit} {PAST_THE_CONTEXT}"
    return InvalidRequestError(message, name, ContextOverflow(tokens, context))


def reworded(error: InvalidRequestError, message: str, field: str | None) -> InvalidRequestError:
    """`error` in the terms of the caller's own API, with all else that it carries."""
    return InvalidRequestError(message, field, error.overflow)


def check_list(name: str, values: object, limit: int) -> list[Any]:
    """`values` as a new list of at most `limit` entries. None is an empty one."""
    if values is None:
        return []
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise invalid(name, f"must be a list, got {type(values).__name__}")
    check_length(name, values, limit)
    return list(values)


def check_length(name: str, values: Sized, limit: int) -> None:
    """Refuse more than `limit` entries."""
    if len(values) > limit:
        raise invalid(name, f"has {len(values)} {PAST_ENTRIES} {limit}")


def _shown(number: object) -> str:
    huge = isinstance(number, int) and number.bit_length() > 128
    return "a number of over 38 digits" if huge else str(number)
