"""Limits on JSON from clients.

A JSON parser holds the GIL from start to end, so a thread does not keep a huge document from
stalling every stream. Its cost follows the number of values, and these limits bound that number
before it runs.
"""

import json
from array import array
from itertools import accumulate
from typing import Any

from lockstep.protos.reading.checks import check_text, invalid

MAX_DEPTH = 64
MAX_VALUES = 1_250_000
MAX_DIGITS = 400  # reading an integer takes quadratic time
MAX_NODES = 2**18  # strings, arrays and objects, which cost far more than numbers

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_TOO_MANY_DIGITS = b"0" * (MAX_DIGITS + 1)
_SCAN_BYTES = 2**16


class JsonGauge:
    """Measures JSON as it arrives, without parsing it, and refuses it past a limit."""

    def __init__(self) -> None:
        self._depth = 0
        self._commas = 0
        self._nodes = 0
        self._digit_run = 0
        self._in_string = 0
        self._in_escape = False

    def feed(self, data: bytes, field: str) -> None:
        """Take the next bytes, cut anywhere."""
        for start in range(0, len(data), _SCAN_BYTES):
            self._scan(data[start : start + _SCAN_BYTES], field)

    def _scan(self, chunk: bytes, field: str) -> None:
        bare = self._without_strings(chunk)
        digits = b"0" * self._digit_run + bare.translate(_DIGITS_AS_ZERO)
        self._digit_run = len(digits) - len(digits.rstrip(b"0"))
        self._commas += bare.count(b",")
        steps = bare.translate(_DEPTH_STEPS, _NOT_BRACKETS)
        self._nodes += steps.count(1)
        depths = list(accumulate(array("b", steps), initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            problem = f"is nested over {MAX_DEPTH} levels deep"
        elif self._depth < 0:
            problem = "is not valid JSON: unmatched bracket"
        elif self._nodes > MAX_NODES:
            problem = f"holds over {MAX_NODES} JSON strings, arrays and objects"
        elif self._commas >= MAX_VALUES:
            problem = f"holds over {MAX_VALUES} JSON values"
        elif _TOO_MANY_DIGITS in digits:
            problem = f"holds a number of over {MAX_DIGITS} digits"
        else:
            return
        raise invalid(field, problem)

    def _without_strings(self, chunk: bytes) -> bytes:
        """Counts the strings that end in `chunk`, and returns what lies between them."""
        chunk = (chunk[1:] if self._in_escape else chunk).replace(b"\\\\", b"")
        self._in_escape = chunk.endswith(b"\\")
        pieces = chunk.replace(b'\\"', b"").split(b'"')
        bare = b"".join(pieces[self._in_string :: 2])
        ended, self._in_string = divmod(self._in_string + len(pieces) - 1, 2)
        self._nodes += ended
        return bare

    def load(self, text: str, field: str) -> Any:
        """Parse one whole document. All that one gauge loads shares its limits."""
        self.feed(check_text(field, text).encode(), field)
        try:
            return json.loads(text)
        except ValueError as error:
            raise invalid(field, f"is not valid JSON: {error}") from None

    def load_object(self, text: str, field: str) -> dict[str, Any]:
        """As `load`, for a document that must be an object."""
        value = self.load(text, field)
        if not isinstance(value, dict):
            raise invalid(field, "must be a JSON object")
        return value
