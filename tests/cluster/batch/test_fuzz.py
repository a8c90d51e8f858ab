"""Any input, state or output gives the right rows or a clear refusal, and loses nothing."""

import asyncio
import contextlib
import csv
import gzip
import io
import json
import shutil
import sqlite3
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import ConfigError
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage import state
from lockstep.cluster.batch.storage.destination import destination
from tests.support.batches import prompts, read_output, run_job, seed_teller, write_jsonl
from tests.support.fuzzing import fuzz
from tests.support.spoiling import damaged

FORMAT_2 = Path(__file__).parent / "format_2"
SUFFIXES = st.sampled_from([".jsonl", ".csv", ".parquet"])


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Gives each example an empty folder."""
    folder = tmp_path_factory.mktemp("fuzz")

    def empty():
        shutil.rmtree(folder)
        folder.mkdir()
        return folder

    return empty


def run(source, output):
    async def job():
        served = seed_teller()
        with contextlib.closing(served.layer):
            return await run_job(served, source, output)

    return asyncio.run(job())


# What is written is read back.

# A reader drops a byte order mark or a Ctrl-Z at a line's end, and makes CR a line feed.
CELL = st.text(
    st.sampled_from(',;|\t"\n #{[`\\é\u2028\x85')
    | st.characters(codec="utf-8", exclude_characters="\0\r\x1a\x1f\ufeff"),
    max_size=12,
)
TABLE = st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6).map(
    lambda rows: [{"a": a, "prompt": f"{b}?", "n": str(n)} for n, (a, b) in enumerate(rows)]
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])


@fuzz(examples=60)
@given(TABLE, st.sampled_from(",;\t|"), st.booleans(), ENCODINGS, LINE_ENDS)
def test_csv_is_read_as_it_was_written(fresh, rows, delimiter, quoted, encoding, line_end):
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if quoted else csv.QUOTE_MINIMAL
    writer = csv.DictWriter(
        text, list(rows[0]), delimiter=delimiter, quoting=quoting, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    path = fresh() / ("in.tsv" if delimiter == "\t" else "in.csv")
    path.write_text(text.getvalue(), encoding, newline=line_end)
    assert [(row.values, row.problem) for row in Source(path).rows] == [(r, None) for r in rows]


@fuzz(examples=60)
@given(TABLE, st.booleans(), ENCODINGS, LINE_ENDS, st.data())
def test_a_broken_json_line_costs_no_other(fresh, rows, as_ascii, encoding, line_end, data):
    lines = [json.dumps(row, ensure_ascii=as_ascii) for row in rows]
    place = data.draw(st.integers(0, len(rows)))
    lines.insert(place, lines[0][: data.draw(st.integers(2, len(lines[0]) - 1))])
    path = fresh() / "in.jsonl"
    path.write_text("\n".join(lines), encoding, newline=line_end)
    read = list(Source(path).rows)
    assert [row.line for row in read if row.problem] == [place + 1]
    assert [row.values for row in read if not row.problem] == rows


# Whatever the file holds, each row gets one outcome.


def as_parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def as_arrow(table):
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


PIECES = st.binary(min_size=1, max_size=3) | st.sampled_from(
    [
        *(bytes([byte]) for byte in b'",;\t\r\n\0\\{}[]:#\xff\x1a'),
        *(b"\\ud800", b"NaN", b"1e999", b"9" * 30, b"null", b"\xef\xbb\xbf", b"prompt", b"[" * 70),
    ]
)
CHAT = '[{"role": "user", "content": "Hi"}]'
TEXTS = {
    "in.csv": 'custom_id,prompt,messages\na,"One,\ntwo",\nb,,"' + CHAT.replace('"', '""') + '"\n',
    "in.tsv": "prompt\tn\nCafé\t1\n=Two\t-2\n",
    "in.txt": "prompt\nOne, two\nThree\n",
    "in.json": f'[\n {{"prompt": "One", "n": 1}},\n {{"messages": {CHAT}}}\n]\n',
    "in.jsonl": f'{{"prompt": [5, 6], "n": 1}}\n{{"messages": {CHAT}, "n": 2.5, "custom_id": 7}}\n',
    "in.ndjson": '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi", "n": 2}}\n'
    f'{{"method": "POST", "body": {{"messages": {CHAT}, "max_tokens": 9, "stop": ["x"]}}}}\n',
}
PARQUET = as_parquet(
    pa.table({"prompt": ["One", None, "Two"], "n": [1, 2, 3], "tags": [["a"], [], None]}),
    compression="none",
)
INPUTS = st.one_of(
    *(
        st.tuples(st.just(name), damaged(text.encode(encoding), PIECES))
        for name, text in TEXTS.items()
        for encoding in (["utf-8", "utf-16"] if name == "in.csv" else ["utf-8"])
    ),
    st.tuples(st.just("in.parquet"), damaged(PARQUET)),
    st.tuples(st.just("in.arrow"), damaged(as_arrow(pq.read_table(io.BytesIO(PARQUET))))),
    st.tuples(st.just("in.csv.gz"), damaged(gzip.compress(TEXTS["in.csv"].encode(), mtime=0))),
)


def check_job(source, output):
    try:
        job = run(source, output)
    except ConfigError as error:
        assert source.name in str(error) and not output.exists()
    else:
        assert len(read_output(output)) == job.totals.rows == Source(source).num_rows


@fuzz(examples=80)
@given(INPUTS, SUFFIXES)
def test_a_damaged_input(fresh, file, suffix):
    source = fresh() / file[0]
    source.write_bytes(file[1])
    check_job(source, source.with_name(f"out{suffix}"))


INTEGERS = st.integers(-(2**63), 2**63 - 1)
ARROW_COLUMNS = st.one_of(
    st.lists(st.none() | values, min_size=2, max_size=2).map(
        lambda cells, kind=kind: pa.array(cells, kind)
    )
    for kind, values in [
        (pa.string(), CELL),
        (pa.large_string(), CELL),
        (pa.dictionary(pa.int8(), pa.string()), CELL),
        (pa.binary(), st.binary(max_size=4)),
        (pa.null(), st.none()),
        (pa.bool_(), st.booleans()),
        (pa.uint64(), st.integers(0, 2**64 - 1)),
        (pa.float32(), st.floats(width=32)),
        (pa.decimal128(9, 2), st.decimals(-99, 99, places=2)),
        (pa.date32(), st.integers(-(2**31), 2**31 - 1)),
        (pa.time64("us"), st.times()),
        (pa.duration("ns"), INTEGERS),
        (pa.timestamp("ns"), INTEGERS),
        (pa.timestamp("us", "Europe/Paris"), INTEGERS),
        (pa.list_(pa.int64()), st.lists(st.none() | st.integers(-1, 400), max_size=3)),
        (pa.list_(pa.string()), st.lists(st.none() | CELL, max_size=2)),
        (pa.map_(pa.int8(), pa.string()), st.lists(st.tuples(st.integers(0, 9), CELL), max_size=2)),
        (pa.struct({"prompt": pa.string()}), st.fixed_dictionaries({"prompt": CELL})),
        (
            pa.list_(pa.struct({"role": pa.string(), "content": pa.binary()})),
            st.lists(st.none() | st.just({"role": "user", "content": b"\xff"}), max_size=2),
        ),
    ]
)
NAMES = st.sampled_from(["prompt", "messages", "body", "custom_id", "error", "", "x"])


@fuzz(examples=40)
@given(st.dictionaries(NAMES, ARROW_COLUMNS, max_size=3), SUFFIXES)
def test_parquet_of_any_type(fresh, columns, suffix):
    source = fresh() / "in.parquet"
    source.write_bytes(as_parquet(pa.table({"prompt": ["Hi", "Ho"], **columns})))
    check_job(source, source.with_name(f"out{suffix}"))


# A job that stopped half-way, whose files were then damaged.


def half_done(fresh, suffix):
    folder = shutil.copytree(FORMAT_2, fresh(), dirs_exist_ok=True)
    return folder / "rows.jsonl", folder / f"out{suffix}", folder / f"out{suffix}.state"


def check_resume(source, output):
    """The undisturbed job's rows, or a refusal that leaves the output as it was."""
    before = output.read_bytes() if output.exists() else None
    try:
        job = run(source, output)
    except ConfigError as error:
        assert output.name in str(error)
        assert before == (output.read_bytes() if output.exists() else None)
        return str(error)
    if job.resumed.rows or before:  # or else it began again, with another seed
        assert read_output(output) == read_output(FORMAT_2 / f"expected{output.suffix}")
    return None


@fuzz(examples=60)
@given(SUFFIXES, st.booleans(), st.data())
def test_a_damaged_state(fresh, suffix, keeps_output, data):
    source, output, saved = half_done(fresh, suffix)
    content = bytearray(saved.read_bytes())
    used = [place for place, byte in enumerate(content) if byte or place < 120]
    for place in data.draw(st.lists(st.sampled_from(used), min_size=1, max_size=2)):
        content[place] ^= data.draw(st.integers(1, 255))
    saved.write_bytes(content[: data.draw(st.none() | st.none() | st.integers(0, len(content)))])
    if not keeps_output:
        output.unlink(missing_ok=True)
    check_resume(source, output)


@fuzz(examples=40)
@given(st.sampled_from([".jsonl", ".csv"]), st.data())
def test_a_damaged_output(fresh, suffix, data):
    source, output, _ = half_done(fresh, suffix)
    whole = output.read_bytes()
    output.write_bytes(left := data.draw(damaged(whole, PIECES)))
    refusal = check_resume(source, output)
    if refusal:
        assert "Move it away" in refusal and not whole.startswith(left)
        output.unlink()
        assert check_resume(source, output) is None


@fuzz(examples=15)
@given(SUFFIXES, st.integers(state.VERSION + 1, 2**31 - 1), st.booleans())
def test_a_later_or_foreign_state_is_left_as_it_is(fresh, suffix, number, is_foreign):
    source, output, saved = half_done(fresh, suffix)
    with contextlib.closing(sqlite3.connect(saved)) as db:
        db.execute(
            f"PRAGMA application_id = -{number}"
            if is_foreign
            else f"PRAGMA user_version = {number}"
        )
    before = saved.read_bytes()
    cause = "is not a job's state" if is_foreign else f"has format {number}"
    assert cause in check_resume(source, output)
    assert saved.read_bytes() == before


# Shards, in and out.


@fuzz(examples=20)
@given(INPUTS, st.sampled_from(["", "gzip", "zstd"]))
def test_a_damaged_shard_among_sound_ones(fresh, file, codec):
    (source := fresh() / "in").mkdir()
    for name in ("a.jsonl", "z.jsonl"):
        write_jsonl(source / name, prompts(2))
    content = pa.compress(file[1], codec, asbytes=True) if codec else file[1]
    (source / (file[0] + {"gzip": ".gz", "zstd": ".zst"}.get(codec, ""))).write_bytes(content)
    output = destination(source.with_name("out"), "jsonl", 3)
    try:
        job = run(source, output)
    except ConfigError as error:
        assert file[0] in str(error) and not list(source.parent.glob("out/part-*"))
    else:
        rows = read_output(source.with_name("out"))
        assert len(rows) == job.totals.rows == Source(source).num_rows
        assert [row["prompt"] for row in (*rows[:2], *rows[-2:])] == ["Row 0", "Row 1"] * 2


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A finished job's folder."""
    folder = tmp_path_factory.mktemp("sharded")
    run(write_jsonl(folder / "in.jsonl", prompts(5)), destination(folder / "out", "jsonl", 2))
    return folder


@fuzz(examples=20)
@given(st.data())
def test_a_damaged_folder_of_shards_is_mended_or_refused(fresh, sharded, data):
    folder = shutil.copytree(sharded, fresh(), dirs_exist_ok=True)
    files = sorted(path for path in (folder / "out").rglob("*") if path.is_file())
    for index in data.draw(st.sets(st.integers(0, len(files) - 1), min_size=1, max_size=3)):
        content = (path := files[index]).read_bytes()
        if data.draw(st.booleans()):
            path.unlink()
        elif path.suffix == ".jsonl":  # Of a shard, only the size is compared.
            path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
        else:
            path.write_bytes(data.draw(damaged(content)))
    left = {path: path.read_bytes() for path in folder.glob("out/part-*")}
    try:
        run(folder / "in.jsonl", destination(folder / "out", "jsonl", 2))
    except ConfigError as error:
        assert str(folder / "out") in str(error)
        assert left == {path: path.read_bytes() for path in left}
    else:
        assert read_output(folder / "out") == read_output(sharded / "out")
