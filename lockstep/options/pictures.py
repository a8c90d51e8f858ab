"""The options for pictures, from their forms in vLLM to those of the configs."""

import os
from typing import Annotated

import msgspec
from msgspec import Meta

from lockstep.options.args import EngineArgs
from lockstep.options.kinds import convert
from lockstep.protos.config import ModelConfig
from lockstep.protos.errors import ConfigError
from lockstep.protos.media import MAX_PICTURES

_Count = Annotated[int, Meta(ge=0, le=MAX_PICTURES)]


class _Sized(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's longer form of a limit. Its sizes only tell vLLM what to measure memory with."""

    count: _Count = ModelConfig.max_pictures
    width: int | None = None
    height: int | None = None


class _Limits(msgspec.Struct, forbid_unknown_fields=True):
    image: _Count | _Sized = ModelConfig.max_pictures
    video: object = 0
    audio: object = 0


def max_pictures(args: EngineArgs) -> int:
    """How many a prompt may have."""
    image = _limits(args).image
    return 0 if args.language_model_only else image if isinstance(image, int) else image.count


def media_folder(args: EngineArgs) -> str | None:
    """The allowed folder as an absolute path, since the router's working directory is not ours."""
    if not args.allowed_local_media_path:
        return None
    folder = os.path.abspath(os.path.expanduser(args.allowed_local_media_path))
    is_local = args.address is None and "RAY_ADDRESS" not in os.environ
    if is_local and not os.path.isdir(folder):
        raise ConfigError(f"allowed_local_media_path: {folder} is not a folder")
    return folder


def hints(args: EngineArgs) -> list[str]:
    """A line for the log on each part of `limit_mm_per_prompt` that has no effect."""
    limits, lines = _limits(args), []
    if limits.video or limits.audio:
        lines.append("limit_mm_per_prompt has no effect on video and audio, which are not served")
    if isinstance(limits.image, _Sized) and (limits.image.width or limits.image.height):
        lines.append("limit_mm_per_prompt's sizes have no effect: set mm_processor_kwargs")
    return lines


def _limits(args: EngineArgs) -> _Limits:
    limits: _Limits = convert("limit_mm_per_prompt", args.limit_mm_per_prompt or {}, _Limits)
    return limits
