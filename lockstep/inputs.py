"""The forms that a prompt takes in the Python API."""

from collections.abc import Mapping
from typing import Any, TypedDict

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.requests import ChatPrompt, Prompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class _Salted(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Salted):
    """A prompt as text."""

    prompt: str


class TokensPrompt(_Salted):
    """A prompt as token ids."""

    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt | list[int] | ChatPrompt


def read_prompt(given: Any) -> tuple[Prompt, str | None]:
    """The prompt and its cache salt. The request layer checks what is inside them."""
    if isinstance(given, str | ChatPrompt):
        return given, None
    if not isinstance(given, Mapping):
        return _token_ids(given), None
    for key, value in given.items():
        if key not in ("prompt", "prompt_token_ids", "cache_salt") and value is not None:
            raise InvalidRequestError(f"{key} is not supported in a prompt", str(key))
    if given.get("prompt_token_ids") is not None:
        return _token_ids(given["prompt_token_ids"]), given.get("cache_salt")
    if not isinstance(given.get("prompt"), str):
        raise InvalidRequestError("a prompt needs prompt (text) or prompt_token_ids", "prompt")
    return given["prompt"], given.get("cache_salt")


def _token_ids(given: Any) -> tuple[int, ...]:
    ids = given.tolist() if hasattr(given, "tolist") else given  # NumPy and torch
    if not isinstance(ids, list | tuple | range):
        raise InvalidRequestError(
            f"a prompt must be text or a list of token ids, got {type(given).__name__}", "prompt"
        )
    return tuple(ids)
