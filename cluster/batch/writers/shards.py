"""An output of files that each appear whole: a folder of shards, or one file in an object store."""

from collections.abc import Iterator

from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.destination import Destination
from lockstep.cluster.batch.storage.folder_state import FolderState
from lockstep.cluster.batch.storage.locations import Location
from lockstep.cluster.batch.writers.layout import Layout
from lockstep.cluster.batch.writers.outputs import Output, not_ours
from lockstep.protos.errors import LockstepError


class Shards(Output):
    """Shards are written in order, each as soon as its last row is saved."""

    def __init__(self, output: Destination, source: Source, layout: Layout, state: FolderState):
        super().__init__(source, layout)
        self._output = output
        self._state = state
        self._next = 0
        self._lost: set[int] = set()  # sealed shards whose file is gone

    def adopt(self) -> None:
        state, location = self._state, self._output.location
        found = (
            location.children() if self._output.is_folder else {location.name: location.status()}
        )
        for shard in range(state.num_shards):
            if (size := state.sealed_size(shard)) is None:
                continue
            status = found.get(self._location(shard).name)
            if status is None or not status.size:
                self._lost.add(shard)
            elif status.size != size:
                raise not_ours(self._location(shard))
        state.put()  # even a write of nothing takes the folder from any other run

    def reopen(self) -> None:
        """A shard stays as it is until its new rows are all there."""

    def catch_up(self) -> None:
        while self._next < self._state.num_shards:
            if self._next in self._lost or not self._state.is_settled(self._next):
                if (records := self._state.records_of(self._next)) is None:
                    return
                self._write(self._next, records)
            self._next += 1

    def finish(self) -> None:
        self.catch_up()
        if self._next < self._state.num_shards:
            raise LockstepError(f"rows of {self._location(self._next)} are still pending")

    def _write(self, shard: int, records: Iterator[bytes]) -> None:
        rows = self._state.rows_of(shard)
        with self._location(shard).writing() as file:
            if self._output.format == "parquet":
                self._write_parquet(file, rows, records, self._state.get("vector_width"))
            else:
                file.write(self._layout.header)
                file.writelines(records)
            size = file.tell()
        self._state.seal(shard, size)

    def _location(self, shard: int) -> Location:
        if not self._output.is_folder:
            return self._output.location
        name = f"part-{shard:05}-of-{self._state.num_shards:05}.{self._output.format}"
        return self._output.location / name
