"""A picture's bytes from a `data:` URL, or from a `file:` URL under the allowed folder."""

import base64
import os
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lockstep.cluster.requests.media import limits
from lockstep.protos.media import MAX_REQUEST_BYTES
from lockstep.protos.media.parts import invalid_picture

_MAX_DATA_HEAD_CHARS = 256
PATH_FLAG = "--allowed-local-media-path"


class Allowance:
    """The bytes that one request's files may still have. Only one thread uses it at a time."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, path: str, more: int, in_file: int | None = None) -> None:
        """Count `more` bytes of a file, which then has `in_file`, or just those."""
        self._spent += more
        if (in_file or more) > limits.MAX_FILE_BYTES:
            limit = limits.MAX_FILE_BYTES
            raise invalid_picture(path, f"has over {limit} bytes, which is the limit for a picture")
        if self._spent > MAX_REQUEST_BYTES:
            problem = f"brings the request's pictures past the limit of {MAX_REQUEST_BYTES} bytes"
            raise invalid_picture(path, problem)


def read_data_url(path: str, url: str, allowance: Allowance) -> bytes:
    """The media type is not read, since clients often send the wrong one."""
    head, comma, _ = url[:_MAX_DATA_HEAD_CHARS].partition(",")
    if not comma or not head.lower().endswith(";base64"):
        raise invalid_picture(path, "must be a data URL of the form data:image/png;base64,DATA")
    text = url[len(head) + 1 :]
    allowance.spend(path, len(text) * 3 // 4 - text[-2:].count("="))
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise invalid_picture(path, f"is not valid base64: {error}") from None


def read_file_url(path: str, url: str, folder: str, allowance: Allowance) -> bytes:
    """A file outside `folder` is refused in the same words whether or not it exists."""
    outside = invalid_picture(path, f"is not a file under {PATH_FLAG}")
    try:
        parts, root = urlsplit(url), os.path.realpath(folder)
        place = Path(os.path.realpath(unquote(parts.path, errors="surrogateescape")))
        if parts.netloc not in ("", "localhost") or not place.is_relative_to(root):
            raise outside
        # A pipe would block an ordinary open for ever.
        descriptor = os.open(place, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except ValueError:
        raise outside from None
    except OSError as error:
        raise invalid_picture(path, f"cannot be opened: {error.strerror}") from None
    try:
        status = os.fstat(descriptor)
        # A folder on the way may have become a link since it was resolved.
        opened = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if not stat.S_ISREG(status.st_mode) or not opened.is_relative_to(root):
            raise outside
        allowance.spend(path, status.st_size)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    except OSError as error:
        raise invalid_picture(path, f"cannot be read: {error.strerror}") from None
    finally:
        os.close(descriptor)
