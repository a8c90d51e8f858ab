"""Finding the pictures in a prompt, in the shapes that OpenAI, Anthropic and vLLM give them."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.text.requests import ChatPrompt, PicturePrompt, Prompt

if TYPE_CHECKING:
    from PIL.Image import Image

# A URL, the bytes of a file, or pixels that the caller has decoded.
Source: TypeAlias = "str | bytes | Image"

GIVEN_FIELD = "multi_modal_data"
TEXT_ONLY = "the model reads only text"

_PART_TYPES = ("image_url", "input_image", "image", "image_pil")
_SOURCE_KEYS = ("image", "image_url", "image_pil", "url")
_CHANNELS = (1, 3, 4)


class PicturePart(NamedTuple):
    """A part of a message's content that stands for a picture."""

    message: int
    position: int
    kind: str
    fields: Mapping[str, Any]

    @property
    def path(self) -> str:
        return f"messages[{self.message}].content[{self.position}]"

    @property
    def detail(self) -> object:
        """OpenAI's wish for a resolution."""
        inner = self.fields.get("image_url")
        return (inner if isinstance(inner, Mapping) else self.fields).get("detail")

    @property
    def given(self) -> object:
        """What it holds for its picture, or None."""
        match self.fields.get("source"):
            case {"type": "base64", "data": str(data)}:
                return f"data:;base64,{data}"
            case {"type": "url", "url": url}:
                return url
        for key in _SOURCE_KEYS:
            if (value := self.fields.get(key)) is not None:
                return value.get("url") if isinstance(value, Mapping) else value
        return None


def picture_parts(messages: object) -> Iterator[PicturePart]:
    """Those of a conversation that is not checked yet. Whatever is malformed is passed over."""
    for number, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for position, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if isinstance(part, Mapping):
                kind = part.get("type") or next((key for key in _PART_TYPES if key in part), None)
                if kind in _PART_TYPES:
                    yield PicturePart(number, position, kind, part)


def has_pictures(prompt: Prompt) -> bool:
    if isinstance(prompt, ChatPrompt):
        return next(picture_parts(prompt.messages), None) is not None
    return isinstance(prompt, PicturePrompt)


def with_parts(
    chat: ChatPrompt, parts: Sequence[PicturePart], new: Callable[[int, PicturePart], object]
) -> ChatPrompt:
    """A copy of `chat` in which each of its `parts` is `new(its index among them, it)`."""
    messages = list(chat.messages)
    for number in {part.message for part in parts}:
        messages[number] = {**messages[number], "content": list(messages[number]["content"])}
    for index, part in enumerate(parts):
        messages[part.message]["content"][part.position] = new(index, part)
    return replace(chat, messages=messages)


def given_path(index: int) -> str:
    """The name of one of a `PicturePrompt`'s images."""
    return f"{GIVEN_FIELD}.image[{index}]"


def field_of(path: str) -> str:
    """The request's field that holds the picture at `path`."""
    return path.partition("[")[0].partition(".")[0]


def invalid_picture(path: str, problem: str) -> InvalidRequestError:
    """The error for the picture at `path`, whose message goes on with `problem`."""
    return InvalidRequestError(f"{path} {problem}", field_of(path))


def source_of(path: str, given: Any) -> Source:
    """`given` as one of the three kinds of source. It may also be a path or an array."""
    if isinstance(given, str | bytes):
        return given
    if isinstance(given, bytearray | memoryview):
        return bytes(given)
    if isinstance(given, os.PathLike):
        return Path(given).absolute().as_uri()
    pillow = sys.modules.get("PIL.Image")  # which any caller with such an image has imported
    if pillow is not None and isinstance(given, pillow.Image):
        image: Image = given
        return image
    if hasattr(given, "__array__"):
        return _of_array(path, given)
    if given is None:
        raise invalid_picture(path, "needs a URL or base64 data; no file is stored here by an id")
    wanted = "a URL, a file's bytes, a PIL image or an array"
    raise invalid_picture(path, f"must be {wanted}, got {type(given).__name__}")


def _of_array(path: str, given: Any) -> "Image":
    import numpy as np
    from PIL import Image

    array = np.asarray(given)
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)  # torch keeps the channels first
    is_shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
    if array.dtype != np.uint8 or not is_shaped:
        got = f"{array.dtype} of the shape {np.shape(given)}"
        raise invalid_picture(path, f"must be uint8 pixels of 1, 3 or 4 channels, got {got}")
    return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)
