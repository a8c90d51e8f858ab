"""Which encoding a user's file was saved in."""

import codecs
import math
import re
from typing import BinaryIO

_BLOCK_BYTES = 2**20
# A character of UTF-8, or a run of letters as in Cyrillic or CJK: Windows-1252 would garble them.
_NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")


def detect_encoding(file: BinaryIO, *, unmarked: bool = False, western: bool = False) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. UTF-8 if it is nothing that is allowed.

    `unmarked` allows UTF-16 without the mark, and `western` allows Windows-1252.
    """
    from charset_normalizer import from_bytes

    sample = _sample(file)
    candidates = ["utf_8", "utf_16", "utf_32"]
    if unmarked and b"\0" in sample[:256]:  # nearly any other bytes would pass for Chinese
        candidates += ["utf_16_le", "utf_16_be"]
    elif western and not _NOT_WESTERN.search(sample):
        candidates += ["cp1252"]
    # At its usual threshold, the detector refuses plain Finnish and Portuguese as too messy.
    match = from_bytes(
        sample, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    return codecs.lookup(match.encoding).name if match else "utf-8"


def _sample(file: BinaryIO) -> bytes:
    """The first block that is more than plain ASCII, cut where no encoding splits a character."""
    while block := file.read(_BLOCK_BYTES):
        if len(block) < _BLOCK_BYTES:
            return block
        if b"\0" in block[:256] or not block.isascii():
            ends = (end for end in range(_BLOCK_BYTES, 0, -4) if block[end - 2 : end].isascii())
            return block[: next(ends, 0)]
    return b""
