"""The forms that a prompt takes in the Python API."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.media.parts import GIVEN_FIELD
from lockstep.protos.text.requests import ChatPrompt, PicturePrompt, Prompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]

_KEYS = ("prompt", "prompt_token_ids", "cache_salt", GIVEN_FIELD)


class _Salted(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: Mapping[str, Any]  # {"image": a picture, or a list of them}


class TextPrompt(_Salted):
    """A prompt as text."""

    prompt: str


class TokensPrompt(_Salted):
    """A prompt as token ids."""

    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt | list[int] | ChatPrompt


def read_prompt(given: Any) -> tuple[Prompt, str | None]:
    """The prompt and its cache salt. The request layer checks what is inside them."""
    if isinstance(given, str | ChatPrompt | PicturePrompt):
        return given, None
    if not isinstance(given, Mapping):
        return _token_ids(given), None
    for key, value in given.items():
        if key not in _KEYS and value is not None:
            raise InvalidRequestError(f"{key} is not supported in a prompt", str(key))
    prompt = given.get("prompt")
    if given.get("prompt_token_ids") is not None:
        prompt = _token_ids(given["prompt_token_ids"])
    elif not isinstance(prompt, str):
        raise InvalidRequestError("a prompt needs prompt (text) or prompt_token_ids", "prompt")
    images = _images(given.get(GIVEN_FIELD))
    return PicturePrompt(prompt, images) if images else prompt, given.get("cache_salt")


def _images(media: Any) -> tuple[object, ...]:
    if media is None:
        return ()
    if not isinstance(media, Mapping) or any(
        media[key] is not None for key in {*media} - {"image"}
    ):
        problem = 'must be {"image": a picture, or a list of them}: no video or audio is read'
        raise InvalidRequestError(f"{GIVEN_FIELD} {problem}", GIVEN_FIELD)
    images: Any = media.get("image")
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        return tuple(images)
    return () if images is None else (images,)


def _token_ids(given: Any) -> tuple[int, ...]:
    ids = given.tolist() if hasattr(given, "tolist") else given  # NumPy and torch
    if not isinstance(ids, list | tuple | range):
        raise InvalidRequestError(
            f"a prompt must be text or a list of token ids, got {type(given).__name__}", "prompt"
        )
    return tuple(ids)


def as_list(prompts: Any) -> list[Any]:
    """One prompt or any collection of them, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


def per_prompt(name: str, given: Any, count: int) -> Sequence[Any]:
    """An argument that is one value for all the prompts, or one for each."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InvalidRequestError(f"{name} has {len(given)} entries for {count} prompts", name)
    return given
