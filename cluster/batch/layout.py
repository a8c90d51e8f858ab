"""A row and its outcome as each format of output holds them. No file is touched here."""

import codecs

from lockstep.cluster.apis.core.events import framed
from lockstep.cluster.batch import records
from lockstep.cluster.batch.answers import Outcome
from lockstep.cluster.batch.readers.rows import Row, id_columns, to_json
from lockstep.cluster.batch.source import Source


class Layout:
    """The output's columns: those that are `kept` from the input, and then the `results`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.kept = id_columns(source.columns) if source.is_openai else list(source.columns)
        self.results = records.result_columns(self.kept)

    def values(self, row: Row, outcome: Outcome) -> list[object]:
        """Those of the `results`."""
        return records.results(outcome, self._source.place(row))

    def json_line(self, row: Row, outcome: Outcome) -> bytes:
        if self._source.is_openai:
            line = to_json(records.openai_record(row, outcome, self._source.place(row)))
        else:
            results = zip(self.results, self.values(row, outcome), strict=True)
            line = to_json({**row.values, **dict(results)})
        return framed(line) + b"\n"

    def csv_header(self) -> bytes:
        # Without the mark, Excel does not read UTF-8.
        return codecs.BOM_UTF8 + records.csv_line([*self.kept, *self.results])

    def csv_line(self, row: Row, outcome: Outcome) -> bytes:
        return records.csv_line(map(row.values.get, self.kept), self.values(row, outcome))
