"""Lines that hold text and are taken for no row. They may be data, so the user is told of them."""

import logging
import re
from collections.abc import Sequence

from lockstep.cluster.batch.readers.files import InputFile

logger = logging.getLogger(__name__)

ABOVE_THE_HEADER = "is above the header"
REPEATS_THE_HEADER = "repeats the header"
A_COMMENT = "is a comment"

_MAX_NAMED_FILES = 10
# These are empty cells, Excel's note of the delimiter, and Markdown's fence.
_NO_TEXT = re.compile(r'[\s,;|"]*|"?sep=."?\s*|\s*```\w*\s*')


class SkippedLines:
    """Those of one file. It is read several times, and each line counts once."""

    def __init__(self, file: InputFile) -> None:
        self.count = 0
        self._file = file
        self._first = ""
        self._last_line = 0

    def __str__(self) -> str:
        if self.count == 1:
            return f"{self._file}: skipped {self._first}"
        return f"{self._file}: skipped {self.count} lines, first {self._first}"

    def add(self, line: int, why: str, text: str) -> None:
        if line <= self._last_line or _NO_TEXT.fullmatch(text):
            return
        self.count, self._last_line = self.count + 1, line
        self._first = self._first or f"line {line}, which {why}: {text[:200].strip()!r}"


def warn_of_skipped(files: Sequence[SkippedLines]) -> None:
    """The files that lost most come first, so that a title in every shard does not hide them."""
    files = sorted((each for each in files if each.count), key=lambda each: -each.count)
    for each in files[:_MAX_NAMED_FILES]:
        logger.warning("%s", each)
    if rest := files[_MAX_NAMED_FILES:]:
        lines = sum(each.count for each in rest)
        logger.warning("Skipped %d such lines in %d more files", lines, len(rest))
