"""A batch job over any `RequestService`."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.batch.answers import Answerer, Outcome, Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.identity import check_named_models, describe_change, fingerprints_of
from lockstep.cluster.batch.ordering import windows
from lockstep.cluster.batch.outputs import has_content, output_class
from lockstep.cluster.batch.readers.rows import Row
from lockstep.cluster.batch.records import OUTPUT_VERSION
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.state import SavedRow, State, Totals, state_path
from lockstep.protos.errors import STOPPED_A_GROUP, ConfigError, LockstepError
from lockstep.protos.requests import ModelInfo, RequestService

logger = logging.getLogger(__name__)

SAVE_INTERVAL_S = 0.5


class BatchJob:
    """Owns an output from its construction to `close`. Call `begin`, `run` and `finish`."""

    def __init__(self, source: Source, output: Path, recipe: Recipe, seed: int | None) -> None:
        self._source = source
        self._path = output
        self._recipe = recipe
        self._seed = seed
        self._unsaved: list[SavedRow] = []
        self._blamed: list[int] = []  # rows that an earlier run saved, and this one tries again
        self.totals = self.resumed = Totals()  # of saved rows: now, and at `begin`
        self.unchecked_rows = 0  # saved by a release that did not count the rows cut short
        self.elapsed_s = 0.0
        self.fingerprints: dict[str, int] = {}  # the number of rows under each, after `finish`
        kind = output_class(output)
        _check_paths(source.paths, output, state_path(output))
        with self._disk_errors():
            self._state = State(state_path(output))
        self._output = kind(output, source, self._state)

    @property
    def pending(self) -> int:
        return self._source.num_rows - self.totals.rows

    @property
    def settings(self) -> JsonObject:
        """Those of an earlier run whose rows would be kept."""
        with self._disk_errors():
            return self._state.get("settings") or {} if self._holds_work() else {}

    def begin(self, model: JsonObject) -> None:
        """Start, or resume if this is the job that the state belongs to."""
        settings = {
            "input": self._source.digest,
            "output_version": OUTPUT_VERSION,
            "encoding": self._source.encoding,
            **self._recipe.describe(),
            **model,
            **({} if self._seed is None else {"seed": self._seed}),
        }
        with self._disk_errors():
            saved = self._state.get("settings")
            if saved is None and has_content(self._path):
                raise _foreign(self._path)
            if saved is None or self._replaces(saved, json.loads(json.dumps(settings))):
                saved = {"seed": secrets.randbits(63), **settings}
                self._state.clear()
                self._state.put(settings=saved, num_rows=self._source.num_rows, unchecked_rows=0)
            elif settings.keys() - saved.keys():  # begun on a cluster, which tells less
                self._state.put(settings={**settings, **saved})
            self.seed: int = saved["seed"]
            self.totals = self.resumed = self._state.totals()
            if self._state.get("unchecked_rows") is None:
                self._state.put(unchecked_rows=self.totals.rows)
            self.unchecked_rows = self._state.get("unchecked_rows")
            self._output.adopt()
            # The router may have blamed a row for a fault of the host's, so that is never final.
            self._blamed = self._state.failed_with(STOPPED_A_GROUP)
            rows, errors = (count - len(self._blamed) for count in self.totals[:2])
            self.totals = self.resumed = self.totals._replace(rows=rows, errors=errors)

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
        started_s = time.monotonic()
        # One thread does all the reading and writing, so the loop never waits for the disk.
        with self._disk_errors(), ThreadPoolExecutor(1, "lockstep-batch") as disk:
            await asyncio.wrap_future(disk.submit(self._reopen_blamed))
            await asyncio.wrap_future(disk.submit(self._warn_of_other_arithmetic, info))
            work = asyncio.ensure_future(answerer.answer_all(self._rows(disk), self._keep))
            try:
                ended: object = None
                while not ended:
                    ended, _ = await asyncio.wait([work], timeout=SAVE_INTERVAL_S)
                    # Shielded, since these rows have left the list and must not be dropped.
                    await asyncio.shield(asyncio.wrap_future(disk.submit(self._save, self._take())))
                    on_save(self.totals)
                work.result()
            except asyncio.CancelledError:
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

    def _replaces(self, saved: JsonObject, settings: JsonObject) -> bool:
        """Whether a new job begins. It may only where no work would be lost."""
        # A cluster tells less of its model than a checkpoint does, and the seed may be left out.
        changed = [name for name in settings if saved.get(name, settings[name]) != settings[name]]
        if not changed:
            return False
        if not self._holds_work():
            return True
        name = changed[0]
        raise ConfigError(
            f"cannot resume {self._path}: {describe_change(name, saved[name], settings[name])}. "
            f"Name another output, or delete this one and {self._state.path} to start again"
        )

    def _holds_work(self) -> bool:
        done = self._state.totals().rows
        return done not in (0, self._state.get("num_rows")) or has_content(self._path)

    def _reopen_blamed(self) -> None:
        """Empty the output first, so that it never holds a row that the state lacks."""
        if self._blamed:
            if has_content(self._path):
                os.truncate(self._path, 0)
            self._state.forget(self._blamed)
            self._blamed = []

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

    async def _rows(self, disk: ThreadPoolExecutor) -> AsyncIterator[Row]:
        flagged = zip(self._source.rows, self._state.saved_flags(), strict=False)
        pending = (row for row, saved in flagged if not saved)
        ahead = windows(pending, self._recipe)
        while window := await asyncio.wrap_future(disk.submit(lambda: next(ahead, []))):
            for row in window:
                yield row

    def _keep(self, row: Row, outcome: Outcome) -> None:
        tokens = outcome.tokens
        record = self._output.record(row, outcome)
        self._unsaved.append(
            SavedRow(
                row.number,
                outcome.reply is None,
                outcome.is_empty,
                *tokens,
                record,
                outcome.is_cut_short,
                outcome.fingerprint,
            )
        )

    def _take(self) -> list[SavedRow]:
        rows, self._unsaved = self._unsaved, []
        return rows

    def _save(self, rows: list[SavedRow]) -> None:
        if not rows:
            return
        self._source.check_unchanged()
        self._state.save(rows)
        for row in rows:
            self.totals = self.totals.plus(row)
        self._output.catch_up()

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise LockstepError(
                f"cannot write {self._path} or its state: {cause}. If the disk is full, make room "
                "and run the same command to resume"
            ) from None


def _check_paths(sources: list[Path], output: Path, state: Path) -> None:
    for path in (output, state):
        if path.exists() and any(map(path.samefile, sources)):
            raise ConfigError(f"{path} is the input; name another output")
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file; name another output")
    if not output.parent.is_dir():
        raise ConfigError(f"the output's folder, {output.parent}, does not exist")
    if has_content(output) and not state.exists():
        raise _foreign(output)


def _foreign(output: Path) -> ConfigError:
    return ConfigError(f"{output} exists and is not a job's output; move it, or name another")
