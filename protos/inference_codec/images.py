"""Pictures on the wire. They travel in a field of their own, as bytes and under their own limit."""

import io
from collections.abc import Sequence
from itertools import islice

from lockstep.protos import inference_pb2 as pb
from lockstep.protos.inference_codec.fields import build, given
from lockstep.protos.media import MAX_PICTURES
from lockstep.protos.media.parts import (
    given_path,
    invalid_picture,
    picture_parts,
    source_of,
    with_parts,
)
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.requests import ChatPrompt, PicturePrompt, Prompt

_IMAGES_TAG = 15 << 3 | 2  # `images` has this number in every request that has it
_MAX_OTHER_FIELDS = 64
_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def split_images(prompt: Prompt) -> tuple[str | Sequence[int] | ChatPrompt, list[pb.Image]]:
    """The prompt without its pictures, and those. It may take long over a PIL image."""
    if isinstance(prompt, PicturePrompt):
        _check_count(len(prompt.images))
        return prompt.prompt, [_encode(given_path(i), each) for i, each in enumerate(prompt.images)]
    if not isinstance(prompt, ChatPrompt) or not (parts := list(picture_parts(prompt.messages))):
        return prompt, []
    _check_count(len(parts))
    bare = with_parts(prompt, parts, lambda _, part: {"type": part.kind, "detail": part.detail})
    return bare, [_encode(part.path, part.given) for part in parts]


def join_images(prompt: str | Sequence[int] | ChatPrompt, images: Sequence[pb.Image]) -> Prompt:
    """The reverse. In a conversation, the images go in turn to the parts that hold none."""
    if not images:
        return prompt
    _check_count(len(images))
    sources = [_decode(index, image) for index, image in enumerate(images)]
    if not isinstance(prompt, ChatPrompt):
        return PicturePrompt(prompt, sources)
    empty = (part for part in picture_parts(prompt.messages) if part.given is None)
    parts = list(islice(empty, MAX_PICTURES + 1))
    if len(parts) != len(sources):
        problem = f"has {len(sources)} entries, and the messages have places for {len(parts)}"
        raise invalid("images", problem)
    return with_parts(prompt, parts, lambda index, part: {**part.fields, "image": sources[index]})


def image_bytes(data: bytes) -> int:
    """How much of a request's message is images, found without parsing what could be costly."""
    position = total = 0
    for _ in range(MAX_PICTURES + _MAX_OTHER_FIELDS):
        if position >= len(data):
            break
        start = position
        tag, position = _varint(data, position)
        if tag & 7 in (_VARINT, _LENGTH):
            value, position = _varint(data, position)
            position += value if tag & 7 == _LENGTH else 0
        else:
            position += _FIXED_BYTES.get(tag & 7, len(data))
        if tag == _IMAGES_TAG and position <= len(data):
            total += position - start
    return total


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return 0, len(data)


def _check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise invalid("images", f"has {count} entries; no server takes over {MAX_PICTURES}")


def _encode(path: str, value: object) -> pb.Image:
    source = source_of(path, value)
    if isinstance(source, str):
        return build(pb.Image, url=source)
    if isinstance(source, bytes):
        return pb.Image(data=source)
    from lockstep.protos.media.rgb import own_copy, upright_rgb  # imports Pillow

    try:
        image = upright_rgb(own_copy(source))
        image.info.clear()  # the server must not turn it again
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
    except Exception as error:  # its file is read only now, by any of Pillow's readers
        raise invalid_picture(path, f"is a broken picture: {error!s:.200}") from None
    return pb.Image(data=file.getvalue())


def _decode(index: int, image: pb.Image) -> str | bytes:
    given(image)
    if image.WhichOneof("source") is None:
        raise invalid("images", f"needs data or a url in its entry {index}")
    return image.url if image.HasField("url") else image.data
