"""A batch job over any `RequestService`."""

import asyncio
import contextlib
import itertools
import json
import logging
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.answers import Answerer, Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.identity import check_named_models, describe_change, fingerprints_of
from lockstep.cluster.batch.ordering import windows
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.rows import Row
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.destination import Destination, JobState
from lockstep.cluster.batch.storage.folder_state import FolderState
from lockstep.cluster.batch.storage.locations import LocalPath
from lockstep.cluster.batch.storage.state import SavedRow, Totals
from lockstep.cluster.batch.writers.layout import Layout
from lockstep.cluster.batch.writers.outputs import (
    AppendedFile,
    Output,
    ParquetFile,
    check_parquet_columns,
)
from lockstep.cluster.batch.writers.records import OUTPUT_VERSION
from lockstep.cluster.batch.writers.shards import Shards
from lockstep.protos.errors import ConfigError, LockstepError
from lockstep.protos.text.requests import ModelInfo, RequestService

logger = logging.getLogger(__name__)

SAVE_INTERVAL_S = 0.5
STORE_SAVE_INTERVAL_S = 2.0  # a store charges for each request
MAX_SHARDS = 99_999


class BatchJob:
    """Owns an output from its construction to `close`. Call `begin`, `run` and `finish`.

    With `retry_errors`, error rows are pending again, and the recipe may allow more tokens.
    """

    def __init__(
        self,
        source: Source,
        output: Destination,
        recipe: Recipe,
        seed: int | None,
        *,
        retry_errors: bool = False,
    ) -> None:
        self._source = source
        self._destination = output
        self._recipe = recipe
        self._seed = seed
        self._retry_errors = retry_errors
        self._higher_limit: int | None = None
        self._unsaved: list[SavedRow] = []
        self.retried = 0  # rows that an earlier run saved as errors, and this one tries again
        self.totals = self.resumed = Totals()  # of the rows that are saved now, and were at `begin`
        self.unchecked_rows = 0  # saved by a release that did not count the rows cut short
        self.elapsed_s = 0.0
        self.fingerprints: dict[str, int] = {}  # the number of rows under each, after `finish`
        self._layout = Layout(source, recipe, output.format)
        if output.format == "parquet":
            check_parquet_columns(source, self._layout)
        with self._disk_errors():
            _check_destination(source, output, retry_errors)
            self._state = output.open_state()
        self._output = _open_output(output, source, self._layout, self._state)

    @property
    def pending(self) -> int:
        return self._source.num_rows - self.totals.rows

    @property
    def settings(self) -> JsonObject:
        """The settings of an earlier run, if its rows would be kept."""
        with self._disk_errors():
            return self._state.get("settings") or {} if self._holds_work() else {}

    def begin(self, model: JsonObject) -> None:
        """Start, or resume if this is the job that the state belongs to."""
        with self._disk_errors():
            saved = self._state.get("settings")
            if saved is None and self._destination.has_content():
                raise _foreign(self._destination)
            if self._retry_errors:
                if saved is None:
                    raise _nothing_to_retry(self._destination)
                self._take_higher_limit(saved["parameters"])
            settings = {
                "input": self._source.digest,
                "output_version": OUTPUT_VERSION,
                "encoding": self._source.encoding,
                **self._recipe.describe(),
                **self._destination.describe(),
                **model,
                **({} if self._seed is None else {"seed": self._seed}),
            }
            if saved is None or self._replaces(saved, json.loads(json.dumps(settings))):
                saved = {"seed": secrets.randbits(63), **settings}
                self._state.clear()
                self._state.put(settings=saved, num_rows=self._source.num_rows, unchecked_rows=0)
            elif settings.keys() - saved.keys():
                # The job began on a cluster, which tells less of its model than this run knows.
                self._state.put(settings={**settings, **saved})
            self.seed: int = saved["seed"]
            totals = self._state.totals()
            if self._state.get("unchecked_rows") is None:
                self._state.put(unchecked_rows=totals.rows)
            self.unchecked_rows = self._state.get("unchecked_rows")
            self._output.adopt()
            # The router may have blamed a row for a fault of the host's, so that is never final.
            failed = self._state.failed(self._retry_errors)
            self.retried = failed.rows
            self.totals = self.resumed = totals.minus(failed)

    async def run(
        self,
        service: RequestService,
        pace: Pace,
        on_save: Callable[[Totals], object] = lambda _: None,
    ) -> None:
        """Answer the pending rows. However this ends, those that have finished are saved."""
        info = await service.model_info()
        check_named_models(self._source.models, info)
        answerer = Answerer(service, info, self._recipe, self.seed, pace)
        is_local = isinstance(self._destination.location, LocalPath)
        interval_s = SAVE_INTERVAL_S if is_local else STORE_SAVE_INTERVAL_S
        started_s = time.monotonic()
        # One thread does all the reading and writing, so the loop never waits for the disk.
        with self._disk_errors(), ThreadPoolExecutor(1, "lockstep-batch") as disk:
            await asyncio.wrap_future(disk.submit(self._prepare, info, answerer.vector_width))
            work = asyncio.ensure_future(answerer.answer_all(self._windows(disk), self._keep))
            try:
                ended: object = None
                while not ended:
                    ended, _ = await asyncio.wait([work], timeout=interval_s)
                    # Shielded, since these rows have left the list and must not be dropped.
                    await asyncio.shield(asyncio.wrap_future(disk.submit(self._save, self._take())))
                    on_save(self.totals)
                work.result()
            except asyncio.CancelledError:
                self._source.stores.give_up()
                disk.submit(self._save, self._take()).result()
                raise
            finally:
                self.elapsed_s = time.monotonic() - started_s
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)

    def finish(self) -> None:
        """Complete the output."""
        if self.pending:
            raise LockstepError(f"{self.pending} rows are still pending")
        with self._disk_errors():
            self._output.finish()
            self.fingerprints = self._state.fingerprints()

    def close(self) -> None:
        self._state.close()

    def _take_higher_limit(self, parameters: JsonObject) -> None:
        """If only the limit of tokens has risen, it is for this run's rows and not for the job."""
        before = replace(self._recipe, defaults=parameters)
        if self._recipe.raises_the_limit_of(before):
            self._recipe, self._higher_limit = before, self._recipe.max_tokens

    def _replaces(self, saved: JsonObject, settings: JsonObject) -> bool:
        """Whether a new job begins. It may only where no work would be lost."""
        saved = Recipe().describe() | saved  # an earlier release had fewer options
        # A cluster tells less of its model than a checkpoint does, and the seed may be left out.
        changed = [name for name in settings if saved.get(name, settings[name]) != settings[name]]
        if not changed:
            return False
        if not (self._retry_errors or self._holds_work()):
            return True
        name, output = changed[0], self._destination
        advice = f"delete this one and {self._state.path} to start again"
        if self._recipe.raises_the_limit_of(replace(self._recipe, defaults=saved["parameters"])):
            advice = "give --retry-errors, which allows a higher limit for the rows that failed"
        raise ConfigError(
            f"cannot resume {output}: {describe_change(name, saved[name], settings[name])}. "
            f"Name another output, or {advice}"
        )

    def _holds_work(self) -> bool:
        done = self._state.totals().rows
        return done not in (0, self._state.get("num_rows")) or self._destination.has_content()

    def _prepare(self, info: ModelInfo, vector_width: int | None) -> None:
        if self.retried:
            self._output.reopen()
            self._state.forget_failed(self._retry_errors)
        if vector_width is not None:  # a later run may write the output with no model
            self._state.put(vector_width=vector_width)
        self._warn_of_other_arithmetic(info)

    def _warn_of_other_arithmetic(self, info: ModelInfo) -> None:
        """`begin` has refused other weights. This is about what else a fingerprint covers."""
        for fingerprint, rows in self._state.fingerprints().items():
            if not fingerprint or fingerprint not in fingerprints_of(info):
                logger.warning(
                    "%d saved rows have %s, and the rest will have %s, so the output may differ "
                    "from that of an undisturbed job",
                    rows,
                    f"the fingerprint {fingerprint}" if fingerprint else "no fingerprint on record",
                    info.fingerprint or "the cluster's",
                )

    async def _windows(self, disk: ThreadPoolExecutor) -> AsyncIterator[Iterator[Row]]:
        ahead = windows(self._pending_rows(), self._recipe)
        coming = disk.submit(lambda: next(ahead, []))
        while window := await asyncio.wrap_future(coming):
            # With a window in hand, the model has work while a shard is written.
            coming = disk.submit(lambda: next(ahead, []))
            window.reverse()
            yield (window.pop() for _ in range(len(window)))  # a row is freed when it is answered

    def _pending_rows(self) -> Iterator[Row]:
        """The rows that are not saved. A file whose rows are all saved is not read."""
        source, flags = self._source, self._state.saved_flags()
        for file in range(len(source.files)):
            own = itertools.islice(flags, count := source.count_in(file))
            if (leading := sum(itertools.takewhile(bool, own))) == count:
                continue
            saved = itertools.chain(itertools.repeat(True, leading), [False], own)
            for is_saved, row in zip(saved, source.rows_in(file), strict=False):
                if not is_saved:
                    row.max_tokens = self._higher_limit
                    yield row

    def _keep(self, row: Row, outcome: Outcome) -> None:
        self._unsaved.append(
            SavedRow(
                row.number,
                outcome.code is not None,
                outcome.is_empty,
                *outcome.tokens,
                self._layout.record(row, outcome),
                outcome.is_cut_short,
                outcome.fingerprint,
                row.max_tokens,
            )
        )

    def _take(self) -> list[SavedRow]:
        rows, self._unsaved = self._unsaved, []
        return rows

    def _save(self, rows: list[SavedRow]) -> None:
        if not rows:
            return
        self._source.check_unchanged({self._source.file_of(row.number) for row in rows})
        self._state.save(rows)
        self.totals = self.totals.plus(Totals.of(rows))
        self._output.catch_up()

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise LockstepError(
                f"cannot write {self._destination} or its state: {cause}. If the disk is full, "
                "make room and run the same command to resume"
            ) from None


def _open_output(output: Destination, source: Source, layout: Layout, state: JobState) -> Output:
    if isinstance(state, FolderState):
        return Shards(output, source, layout, state)
    assert output.local_file is not None
    kind = ParquetFile if output.format == "parquet" else AppendedFile
    return kind(output.local_file, source, layout, state)


def _check_destination(source: Source, output: Destination, retry_errors: bool) -> None:
    location, state = output.location, output.state
    if output.shard_rows and source.num_rows > output.shard_rows * MAX_SHARDS:
        raise ConfigError(f"the output would have over {MAX_SHARDS} shards; raise --shard-rows")
    for place, is_file in ((location, not output.is_folder), (state, bool(output.local_file))):
        if any(place.is_same(file.location) for file in source.files):
            raise ConfigError(f"{place} is the input; name another output")
        if (status := place.status()) and status.kind != ("file" if is_file else "folder"):
            wanted = "a regular file" if is_file else "a folder"
            raise ConfigError(f"{place} is not {wanted}; name another output")
    if isinstance(location, LocalPath) and not location.path.parent.is_dir():
        raise ConfigError(f"the output's folder, {location.path.parent}, does not exist")
    if state.status() is None:
        if output.has_content():
            raise _foreign(output)
        if retry_errors:
            raise _nothing_to_retry(output)


def _nothing_to_retry(output: Destination) -> ConfigError:
    return ConfigError(f"--retry-errors needs an earlier job's state, and {output.state} has none")


def _foreign(output: Destination) -> ConfigError:
    return ConfigError(f"{output} exists and is not a job's output; move it, or name another")
