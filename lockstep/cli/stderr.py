"""A standard error that a stalled reader cannot turn into a stalled program."""

import select
from typing import Any, TextIO

PATIENCE_S = 2.0
# A pipe that is ready takes this many characters without blocking, however they are encoded.
_PIECE_CHARS = select.PIPE_BUF // 10


class LossyStream:
    """Drops what its reader has no room for, and says how much once the reader is back."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._dropped = 0

    def write(self, text: str) -> int:
        if self._dropped and self._has_room(0.0):
            note = f"\nlockstep: {self._dropped} characters were dropped, as nothing read them\n"
            self._dropped = 0
            self.write(note)
        for start in range(0, len(text), _PIECE_CHARS):
            if self._dropped or not self._has_room(PATIENCE_S):
                self._dropped += len(text) - start
                break
            self._stream.write(text[start : start + _PIECE_CHARS])
            self._stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _has_room(self, timeout_s: float) -> bool:
        try:
            return bool(select.select([], [self._stream], [], timeout_s)[1])
        except (OSError, ValueError):  # the stream is no file, so it cannot fill up
            return True
