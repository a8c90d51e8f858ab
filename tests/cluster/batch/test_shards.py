"""A folder of shards, and an output in a store, which a local file system stands for here."""

import contextlib
import gzip
import io
import itertools
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import LocalFileSystem

from lockstep.cluster.batch import job as job_module
from lockstep.cluster.batch.answers import Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.job import BatchJob
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage import folder_state, stores
from lockstep.cluster.batch.storage.destination import FORMATS, Destination, destination
from lockstep.cluster.batch.storage.locations import LocalPath
from lockstep.cluster.batch.storage.state import SavedRow
from lockstep.cluster.batch.writers.layout import Layout
from lockstep.cluster.batch.writers.parquet import ParquetJoiner
from lockstep.protos.errors import ConfigError, GenerationError, LockstepError, UnavailableError
from tests.support.batches import prompts, read_output, run_job, seed_teller, write_jsonl


@pytest.fixture(autouse=True)
def saves_often(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("SAVE_INTERVAL_S", "STORE_SAVE_INTERVAL_S"):
        monkeypatch.setattr(job_module, name, 0)
    monkeypatch.setattr(stores, "_FIRST_RETRY_S", 0.001)
    monkeypatch.setattr(folder_state, "_JOINED_FILES", 3)
    write_jsonl(Path("in.jsonl"), prompts(10))


def shards(name="out", output_format="jsonl", rows=4):
    return destination(name, output_format, rows)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("part-*")}


def failing(rows, error=GenerationError):
    """A `seed_teller` that raises for the prompts of these rows."""
    served = seed_teller()
    start = served.layer.start

    async def start_the_others(request):
        if int(request.prompt.split()[1]) in rows:
            raise error("no")
        return await start(request)

    served.layer.start = start_the_others
    return served


class Bucket:
    """A pyarrow file system in which, as in a store, folders need no making."""

    def __init__(self, faults=()):
        self._system, self._faults = LocalFileSystem(), iter(faults)

    def __getattr__(self, name):
        def call(path, **options):
            if fault := next(self._faults, None):
                raise OSError(fault) if isinstance(fault, str) else fault
            if name == "open_output_stream":
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            return getattr(self._system, name)(path, **options)

        return call


def in_store(name, output_format="jsonl", rows=None, bucket=None, patience_s=600):
    path = str(Path(name).absolute())
    location = stores.StoreObject(stores.Stores(patience_s), bucket or Bucket(), "s3", path)
    return Destination(location, output_format, rows)


@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.parametrize("rows", [1, 4, 290])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
async def test_shards_hold_the_rows_of_one_file(kind, rows, output_format):
    count, parts = (330, [0, 0, 20, 30, 330]) if rows > 4 else (9, [0, 0, 3, 5, 9])
    Path("in").mkdir()
    for number, (start, stop) in enumerate(itertools.pairwise(parts)):
        own = prompts(count)[start:stop]
        if kind == "jsonl":
            write_jsonl(Path(f"in/{number}.jsonl"), own)
        else:
            pq.write_table(pa.Table.from_pylist(prompts(count))[start:stop], f"in/{number}.parquet")
    await run_job(seed_teller(), "in", Path(f"whole.{output_format}"), seed=1)
    await run_job(seed_teller(), "in", shards("out", output_format, rows), seed=1)
    assert read_output(Path("out")) == read_output(Path(f"whole.{output_format}"))
    total = -(-count // rows)
    assert sorted(contents("out"))[-1] == f"part-{total - 1:05}-of-{total:05}.{output_format}"


async def test_a_shard_appears_when_it_is_finished_and_no_row_is_done_twice():
    with pytest.raises(UnavailableError):
        await run_job(failing([6], UnavailableError), "in.jsonl", shards(), pace=Pace(1, 0, 0))
    assert list(contents("out")) == ["part-00000-of-00003.jsonl"]
    job = await run_job(served := seed_teller(), "in.jsonl", shards())
    assert (job.resumed.rows, len(served.backend.submissions)) == (6, 4)
    assert [row["number"] for row in read_output(Path("out"))] == list(range(10))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_retry", [False, True])
async def test_a_kill_before_any_write_loses_nothing(monkeypatch, is_retry):
    await run_job(seed_teller(), "in.jsonl", shards("whole", "parquet"), seed=1)
    if is_retry:
        await run_job(failing([1, 2, 9]), "in.jsonl", shards("first", "parquet"), seed=1)
    options = {"seed": 1, "pace": Pace(1), "retry": is_retry}

    def dying(method, left):
        def call(self):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
            return method(self)

        return call

    for writes in itertools.count():
        output = shards(f"out{writes}", "parquet")
        if is_retry:
            shutil.copytree("first", str(output))
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            left = [writes]
            for name in ("writing", "delete"):
                patch.setattr(LocalPath, name, dying(getattr(LocalPath, name), left))
            await run_job(seed_teller(), "in.jsonl", output, **options)
        job = await run_job(seed_teller(), "in.jsonl", output, **options)
        assert contents(str(output)) == contents("whole") and job.totals[:2] == (10, 0)
        if left[0] >= 0:
            break
    assert writes > 5


async def test_a_lost_shard_is_written_again_and_an_edited_one_is_kept():
    await run_job(seed_teller(), "in.jsonl", shards())
    before, shard = contents("out"), Path("out/part-00001-of-00003.jsonl")
    shard.write_text("mine")
    with pytest.raises(ConfigError, match=r"part-00001.* is not as this job left it"):
        await run_job(seed_teller(), "in.jsonl", shards())
    shard.unlink()
    await run_job(served := seed_teller(), "in.jsonl", shards())
    assert contents("out") == before and not served.backend.submissions


def write_part(path, rows):
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)


@pytest.mark.parametrize("output", ["out.jsonl", "out"])
@pytest.mark.parametrize("count", [0, 2])
async def test_rows_that_a_file_has_lost_are_not_made_up_from_the_next(output, count):
    parts = [Path("a.jsonl"), Path("b.jsonl")]
    for path, rows in zip(parts, (prompts(8)[:4], prompts(8)[4:]), strict=True):
        write_part(path, rows)
    target = shards() if output == "out" else destination(output)
    with contextlib.closing(BatchJob(Source(parts), target, Recipe(), 1)) as job:
        job.begin({})
        write_part(parts[0], prompts(count))
        with pytest.raises(LockstepError, match=r"a\.jsonl changed while"):
            await job.run(seed_teller().layer, Pace())
    write_part(parts[0], prompts(4))
    await run_job(seed_teller(), parts, target, seed=1)
    assert [row["number"] for row in read_output(Path(output))] == list(range(8))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("count", [0, 3, 5])
def test_copied_columns_are_never_joined_to_other_rows(kind, count):
    parts = [Path(f"a.{kind}"), Path(f"b.{kind}")]
    for path in parts:
        write_part(path, prompts(4))
    source = Source(parts)
    joiner = ParquetJoiner(source, Layout(source, Recipe(), "parquet"), None)
    write_part(parts[0], prompts(count))
    with pytest.raises(LockstepError, match=f"a.{kind} changed while"):
        joiner.write(io.BytesIO(), range(8), itertools.repeat(json.dumps([None] * 6).encode()))


def test_whole_shards_that_wait_their_turn_hold_no_rows_in_memory():
    with contextlib.closing(shards().open_state()) as state:
        state.put(settings={"shard_rows": 4}, num_rows=40)
        record = bytes(100)
        for number in range(1, 40):
            state.save([SavedRow(number, False, False, 1, 1, record)])
        assert list(state._recent) == [0]  # the first shard still lacks a row
        assert list(state.records_of(9)) == [record] * 4


async def test_folders_that_are_refused():
    await run_job(seed_teller(), "in.jsonl", shards())
    for output, cause in [
        (shards(rows=5), "shard_rows has changed from 4 to 5"),
        (shards(output_format="csv"), "output_format has changed"),
        (shards("."), "is not a job's output"),
        (shards("absent/out"), "does not exist"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await run_job(seed_teller(), "in.jsonl", output)
    with (
        contextlib.closing(BatchJob(Source("in.jsonl"), shards(), Recipe(), None)),
        pytest.raises(ConfigError, match="another job is writing"),
    ):
        await run_job(seed_teller(), "in.jsonl", shards())


async def test_deleting_every_shard_makes_way_for_another_job():
    await run_job(seed_teller(), "in.jsonl", shards(), seed=1)
    for name in contents("out"):
        Path("out", name).unlink()
    for saved in (0, 10):
        assert (
            await run_job(seed_teller(), "in.jsonl", shards(rows=7), seed=2)
        ).resumed.rows == saved


async def test_a_damaged_or_later_state_is_never_used():
    await run_job(failing([1, 5, 9]), "in.jsonl", shards())
    before = contents("out")
    for path in sorted(Path("out/.lockstep").glob("[0j]*")):
        whole = path.read_bytes()
        for damage in (whole[:-3], whole[:20] + bytes([whole[20] ^ 1]) + whole[21:]):
            path.write_bytes(damage)
            with pytest.raises(ConfigError, match=r"\.lockstep is damaged"):
                await run_job(failing([1, 5, 9]), "in.jsonl", shards(), retry=True)
        path.write_bytes(whole)
    Path("out/.lockstep/job").write_bytes(gzip.compress(json.dumps({"version": 99}).encode()))
    with pytest.raises(ConfigError, match="has format 99"):
        await run_job(seed_teller(), "in.jsonl", shards())
    assert contents("out") == before


@pytest.mark.parametrize(("name", "rows"), [("out", 4), ("out.csv", None), ("out.parquet", None)])
async def test_a_store_s_outages_are_waited_out(name, rows):
    output_format = "jsonl" if rows else name.partition(".")[2]
    await run_job(seed_teller(), "in.jsonl", Path(f"whole.{output_format}"), seed=1)
    too_many = pa.ArrowCapacityError("429")  # as pyarrow raises Google's
    bucket = Bucket(itertools.cycle([None, "NETWORK_CONNECTION", None, too_many, "500"]))
    for saved in (0, 10):
        output = in_store(name, output_format, rows, bucket if not saved else None)
        assert (await run_job(seed_teller(), "in.jsonl", output, seed=1)).resumed.rows == saved
    assert read_output(Path(name)) == read_output(Path(f"whole.{output_format}"))


@pytest.mark.parametrize(
    ("faults", "patience_s", "cause"),
    [
        (["down"] * 9, 600, "cannot use s3://"),  # it has never answered
        ([None, *["ACCESS_DENIED"] * 9], 600, "cannot use s3://"),
        ([None, *["down"] * 999], 0.01, "cannot reach s3://"),
    ],
)
async def test_every_wait_for_a_store_ends(faults, patience_s, cause):
    output = in_store("out", rows=4, bucket=Bucket(faults), patience_s=patience_s)
    with pytest.raises(LockstepError, match=cause):
        await run_job(seed_teller(), "in.jsonl", output)


async def test_in_a_store_the_run_that_began_last_takes_over():
    with contextlib.closing(
        BatchJob(Source("in.jsonl"), in_store("out", rows=4), Recipe(), 1)
    ) as old:
        old.begin({})
        await run_job(seed_teller(), "in.jsonl", in_store("out", rows=4), seed=1)
        before = contents("out")
        with pytest.raises(LockstepError, match="another job has taken over"):
            await old.run(seed_teller().layer, Pace())
    assert contents("out") == before and len(before) == 3


def test_a_uri_s_secret_and_options_are_in_no_name():
    uri = "s3://me:secret@bucket/a b/part-?.csv?endpoint_override=127.0.0.1:9&region=us-east-1"
    assert stores._URI.fullmatch(uri).groups()[2] == "a b/part-?.csv"
    known = stores.Stores()
    known._systems[uri.replace("/a b/part-?.csv", "")] = Bucket()  # so that no client is made
    assert str(known.locate(uri)) == "s3://bucket/a b/part-?.csv"
