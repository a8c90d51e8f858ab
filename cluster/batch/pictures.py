"""A column of pictures, as the parts of a user's message."""

import base64
import re
from pathlib import Path
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.protos.errors import InvalidRequestError

_URL = re.compile(r"data:|\w[\w+]+://")


def with_pictures(messages: Any, name: str, value: Any, folder: Path) -> list[JsonObject]:
    """The chat, with the cell's pictures at the start of its last user's message.

    The request layer decides which paths and URLs may be read. A relative path is from `folder`.
    """
    given = [each for each in (value if isinstance(value, list) else [value]) if each]
    if not given:
        raise InvalidRequestError(f"the row has no {name}")
    parts = [{"type": "image_url", "image_url": {"url": _url(name, v, folder)}} for v in given]
    turns = list(messages) if isinstance(messages, list) else []
    for place in reversed(range(len(turns))):
        if isinstance(turn := turns[place], dict) and turn.get("role") == "user":
            content = turn.get("content") or []
            rest = content if isinstance(content, list) else [{"type": "text", "text": content}]
            turns[place] = {**turn, "content": [*parts, *rest]}
            return turns
    raise InvalidRequestError(f"the row has no user's message for its {name}")


def _url(name: str, value: object, folder: Path) -> str:
    if isinstance(value, dict):  # as `datasets` keeps a picture
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a picture's bytes, its path or its URL")
    return value if _URL.match(value) else (folder / value).absolute().as_uri()
