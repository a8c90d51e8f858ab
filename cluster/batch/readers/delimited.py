"""CSV, as spreadsheets and people write it."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from lockstep.cluster.batch.readers.files import InputFile
from lockstep.cluster.batch.readers.headers import Header, find_header, wanted_cells
from lockstep.cluster.batch.readers.rows import CELL_BYTES, MAX_COLUMNS, MAX_ROW_CHARS, Row, Wanted
from lockstep.cluster.batch.readers.skipped import REPEATS_THE_HEADER, SkippedLines
from lockstep.cluster.batch.readers.text import encoding_problem, read_lines
from lockstep.protos.errors import ConfigError

MAX_ROW_LINES = 2**19  # they are kept until the row ends, in case its quote is never closed
MAX_OPEN_QUOTES = 1000  # each makes the lines after it be read twice


def allow_long_cells() -> None:
    """Raise the `csv` module's limit, which is one for the whole process, to that of a row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))


class CsvReader:
    """The header is the first line that names the wanted columns, and it shows the delimiter.

    With `columns`, the file is known to begin with their header, and to have commas.
    """

    format = "CSV"

    def __init__(
        self, file: InputFile, encoding: str, wanted: Wanted, columns: Sequence[str] = ()
    ) -> None:
        allow_long_cells()
        self._file = file
        self.encoding = encoding
        self.skipped = SkippedLines(file)
        self.header = Header() if columns else find_header(file, encoding, wanted, self.skipped)
        self._headings = _trimmed(next(self._records())[1])
        self.columns = tuple(columns) or self._column_names(wanted)

    def __iter__(self) -> Iterator[Row]:
        numbers = itertools.count()
        columns, width = self.columns, len(self.columns)
        # Joined files repeat the header, and one pasted from Markdown ends on a fence.
        no_rows: tuple[list[str], ...] = ([], ["```"], self._headings)
        openings = {"", "```", *self._headings[:1]}
        for line, cells, problem in itertools.islice(self._records(), 1, None):
            # Nearly every row passes this quick test, and so needs no closer look.
            if len(cells) != width or cells[0].strip() in openings:
                content = _trimmed(cells)
                if problem is None and content in no_rows:
                    self.skipped.add(line, REPEATS_THE_HEADER, self.header.delimiter.join(content))
                    continue
                if len(content) > width:
                    problem = (
                        f"the row has {len(content)} cells and the header {width}; "
                        f"put quotes around text that holds {self.header.delimiter!r}"
                    )
                cells = cells[:width] + [""] * (width - len(cells))
            size = sum(map(len, cells)) + CELL_BYTES * width
            yield Row(next(numbers), line, size, dict(zip(columns, cells)), problem)  # noqa: B905

    def _column_names(self, wanted: Wanted) -> tuple[str, ...]:
        where = f"{self._file}, line {self.header.line}"
        if len(self._headings) > MAX_COLUMNS:
            raise ConfigError(f"{where}: there are over {MAX_COLUMNS} columns")
        used = wanted_cells(self._headings, wanted)
        if (twice := next((name for name in used if used.count(name) > 1), None)) or not used:
            fault = f"two columns are named {twice}" if used else "a quote is misplaced"
            raise ConfigError(f"{where}: in the header, {fault}")
        names: dict[str, None] = {}
        for place, cell in enumerate(self._headings, 1):
            name = cell or f"column_{place}"
            while name in names:
                name += f"_{place}"
            names[name] = None
        return tuple(names)

    def _records(self) -> Iterator[tuple[int, list[str], str | None]]:
        """The line, cells and problem of each record, from the header on."""
        header = self.header
        lines = _Lines(self._file, self.encoding, header.line)
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        )
        open_quotes = 0
        while True:
            lines.begin_record()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                line = lines.first_line
                open_quotes += lines.keep_first_line_only()
                if open_quotes > MAX_OPEN_QUOTES:
                    raise ConfigError(
                        f"{self._file}, line {line}: over {MAX_OPEN_QUOTES} rows have an open quote"
                    ) from None
                yield line, [], _explain(error)
            else:
                yield lines.first_line, cells, None


class _Lines:
    """Feeds `csv.reader`, and can take back the rows that an open quote has swallowed."""

    def __init__(self, file: InputFile, encoding: str, first_line: int) -> None:
        self._file = file
        self._encoding = encoding
        self._unread = itertools.islice(read_lines(file, encoding), first_line - 1, None)
        self._again: deque[tuple[int, str | None]] = deque()
        self._record: list[tuple[int, str | None]] = []
        self._chars = 0

    @property
    def first_line(self) -> int:
        return self._record[0][0]

    def begin_record(self) -> None:
        self._record.clear()
        self._chars = 0

    def keep_first_line_only(self) -> bool:
        """Read the record's later lines again. True if it had any."""
        self._again.extendleft(reversed(self._record[1:]))
        return len(self._record) > 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line, text = self._again.popleft() if self._again else next(self._unread)
        self._record.append((line, text))
        self._chars += len(text or "")
        if text is None or self._chars - text.endswith("\n") > MAX_ROW_CHARS:
            raise csv.Error(f"the row is over the limit of {MAX_ROW_CHARS} characters")
        if len(self._record) > MAX_ROW_LINES:
            raise csv.Error(f"the row is over the limit of {MAX_ROW_LINES} lines; is a quote open?")
        if problem := encoding_problem(text, self._encoding):
            raise ConfigError(f"{self._file}, line {line}: {problem}")
        return text


def _trimmed(cells: list[str]) -> list[str]:
    """Without padding, and without the empty cells that a spreadsheet adds on the right."""
    content = [cell.strip() for cell in cells]
    while content and not content[-1]:
        content.pop()
    return content


def _explain(error: csv.Error) -> str:
    if "expected" in str(error):
        return 'a quote is not closed, or one inside a quoted cell is not doubled ("")'
    return str(error)
