"""Which encoding a user's file was saved in."""

import codecs
import math
import re
from collections.abc import Iterator
from typing import IO

_BLOCK_BYTES = 2**20


def detect_encoding(file: IO[bytes], *, unmarked: bool = False, western: bool = False) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. UTF-8 if it is nothing that is allowed.

    `unmarked` allows UTF-16 without the mark, and `western` allows Windows-1252.
    """
    from charset_normalizer import from_bytes

    sample = _sample(rest := iter(lambda: file.read(_BLOCK_BYTES), b""))
    candidates = ["utf_8", "utf_16", "utf_32"]
    if unmarked and re.search(rb"([^\0]\0){3}", sample[:256]):  # any bytes could pass for Chinese
        candidates += ["utf_16_le", "utf_16_be"]
    elif western and _is_western(sample) and all(map(_is_western, rest)):
        candidates += ["cp1252"]
    # At its usual threshold, the detector refuses plain Finnish and Portuguese as too messy.
    match = from_bytes(
        sample, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    return codecs.lookup(match.encoding).name if match else "utf-8"


def _is_western(block: bytes) -> bool:
    """Whether it has no character of UTF-8, and no run of letters as in Cyrillic or CJK."""
    return block.decode("utf-8", "ignore").isascii() and not re.search(rb"[\x80-\xff]{4}", block)


def _sample(blocks: Iterator[bytes]) -> bytes:
    """The first block that is more than plain ASCII, cut where no encoding splits a character."""
    for block in blocks:
        if len(block) < _BLOCK_BYTES:
            return block
        if b"\0" in block[:256] or not block.isascii():
            ends = (end for end in range(_BLOCK_BYTES, 0, -4) if block[end - 2 : end].isascii())
            return block[: next(ends, 0)]
    return b""
