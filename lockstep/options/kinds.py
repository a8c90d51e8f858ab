"""What the annotation of an option says about the values that it takes."""

import functools
import os
import typing
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from lockstep.protos.errors import ConfigError

SECRETS = ("api_key", "admin_key")  # no message shows their values

# Each option's type, with its range.
option_types: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)


def convert(name: str, value: object, kind: Any) -> Any:
    """`value` as `kind`, reading numbers from text, or an error that names the option."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    elif type(value).__module__ == "torch":  # a dtype or a device
        value = str(value).removeprefix("torch.")
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        allowed = choices(kind)
        reason = f"expected one of {', '.join(allowed)}" if allowed else str(error)
        shown = "" if name in SECRETS else f"={value!r:.200}"
        raise ConfigError(f"{name}{shown}: {reason}") from None


def takes(kind: Any, container: type) -> bool:
    """Whether an option of this type may be a list, say, or a dict."""
    return any(typing.get_origin(part) is container for part in typing.get_args(kind))


def listed(value: list[str] | str | None) -> list[str]:
    """The value of an option that takes one word or several."""
    return [value] if isinstance(value, str) else list(value or ())


def choices(kind: Any) -> tuple[str, ...]:
    """The values of a `Literal`, optional or not; empty for any other type."""
    for part in (kind, *typing.get_args(kind)):
        if typing.get_origin(part) is Literal:
            return typing.get_args(part)
    return ()
