"""A row and its outcome as each format of output holds them. No file is touched here."""

import codecs

from lockstep.cluster.apis.core.events import framed
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.rows import Row, id_columns, to_json
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.writers import records


class Layout:
    """The output's columns: those that are `kept` from the input, and then the `results`."""

    def __init__(self, source: Source, recipe: Recipe, output_format: str) -> None:
        self._source = source
        self._format = output_format
        self.kept = id_columns(source.columns) if source.is_openai else list(source.columns)
        self.results = records.Results(recipe, self.kept)
        self.columns = [*self.kept, *self.results.kinds]
        # Without the mark, Excel does not read UTF-8.
        is_csv = output_format == "csv"
        self.header = codecs.BOM_UTF8 + records.csv_line(self.columns) if is_csv else b""

    def values(self, row: Row, outcome: Outcome, *, flat: bool = True) -> list[object]:
        """Those of the `results`."""
        return self.results.values(outcome, outcome.code and self._source.place(row), flat=flat)

    def record(self, row: Row, outcome: Outcome) -> bytes:
        """The row's line in the output, or for Parquet its results as JSON."""
        if self._format == "jsonl":
            return framed(to_json(self._json_row(row, outcome))) + b"\n"
        if self._format == "csv":
            return records.csv_line(map(row.values.get, self.kept), self.values(row, outcome))
        if outcome.vector is not None:  # as base64, it takes a quarter of the room
            return to_json([outcome.vector, outcome.tokens[0], None])
        return to_json(self.values(row, outcome))

    def _json_row(self, row: Row, outcome: Outcome) -> object:
        if self._source.is_openai:
            return records.openai_record(row, outcome, self._source.place(row))
        results = zip(self.results.kinds, self.values(row, outcome, flat=False), strict=True)
        return {**row.values, **dict(results)}
