"""Typed access to config.json, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import NoReturn, TypeVar

from lockstep.protos.errors import ModelError

T = TypeVar("T")

_MAX_LAYERS = 4096


class Settings:
    """One JSON object. A key that is absent or null takes the default, and is required if none."""

    def __init__(self, values: Mapping[str, object], where: str = "config.json") -> None:
        self.values = values
        self._where = where

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: object) -> "Settings":
        """Fill in absent keys. A null stays: it is how a config turns a feature off."""
        return Settings({**defaults, **self.values}, self._where)

    def with_alias(self, key: str, alias: str) -> "Settings":
        """Read `key` from `alias`, if only that is there."""
        return self.with_defaults(**{key: self.values[alias]}) if alias in self else self

    def with_values(self, **values: object) -> "Settings":
        return Settings({**self.values, **values}, self._where)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            self.refuse(key, f"must be an integer of at least {least}")
        return value

    def layer_count(self, key: str) -> int:
        if self.count(key) > _MAX_LAYERS:
            self.refuse(key, f"must be at most {_MAX_LAYERS}")
        return self.count(key)

    def real(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            self.refuse(key, "must be a positive number")
        assert isinstance(value, int | float)
        return float(value)

    def reals(self, key: str, length: int) -> tuple[float, ...]:
        value = self._get(key, None)
        if not isinstance(value, list) or len(value) != length or not all(map(_is_positive, value)):
            self.refuse(key, f"must be a list of {length} positive numbers")
        return tuple(value)

    def indices(self, key: str, default: list[int]) -> list[int]:
        values = self._get(key, default)
        if not isinstance(values, list | tuple) or not all(
            type(value) is int and 0 <= value < _MAX_LAYERS for value in values
        ):
            self.refuse(key, f"must be a list of integers from 0 to {_MAX_LAYERS - 1}")
        return list(values)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "must be true or false")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in options:
            self.refuse(key, f"is not supported; the choices are {', '.join(options)}")
        return options[value]

    def choices(self, key: str, options: Mapping[str, T], default: list[str]) -> list[T]:
        values = self._get(key, default)
        if not isinstance(values, list) or not 0 < len(values) <= _MAX_LAYERS:
            self.refuse(key, f"must be a list of 1 to {_MAX_LAYERS} names")
        if not all(isinstance(value, str) and value in options for value in values):
            self.refuse(key, f"may hold only {', '.join(options)}")
        return [options[value] for value in values]

    def section(self, key: str) -> "Settings":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "must be an object")
        return Settings(value, f"{self._where}: {key}")

    def forbid(self, *keys: str) -> None:
        """Refuse a config that turns any of these on."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "is not supported")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise ModelError(f"{self._where}: {key}={self.values.get(key)!r:.80} {reason}")

    def _get(self, key: str, default: object) -> object:
        if key in self:
            return self.values[key]
        if default is None:
            raise ModelError(f"{self._where}: {key} is missing")
        return default


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
