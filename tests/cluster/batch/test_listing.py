"""Folders, globs, Arrow files and saved data sets as the input."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from lockstep.cluster.batch.readers import files, listing
from lockstep.cluster.batch.source import Source
from lockstep.protos.errors import ConfigError
from tests.support.batches import read_output, run_job, seed_teller

NAMES = ["a/part-2.csv", "a/part-10.csv", "a/z/deep.csv", "b[1].csv", "c.tsv"]
MARKERS = [
    "_SUCCESS",
    ".part-2.csv.crc",
    "README.md",
    "~$c.csv",
    "_temporary/0/x.csv",
    "a_$folder$",
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def prompts_in(*names):
    return [row.values["prompt"] for row in Source(names).rows]


@pytest.fixture
def data():
    for name in reversed(NAMES):
        write(f"data/{name}", f"prompt\n{name}\n")
    for name in MARKERS:
        write(f"data/{name}", "not data")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["data"], NAMES),
        (["data/"], NAMES),
        (["data/*"], NAMES),
        (["data/**"], NAMES),
        (["**/*.csv"], NAMES[:4]),
        (["data/*.csv"], NAMES[3:4]),
        (["data/b[1].csv"], NAMES[3:4]),
        (["d*/a/part-?.csv", "data/a/part-[1]0.csv"], NAMES[:2]),
        (["data/c.tsv", "data/a"], [NAMES[4], *NAMES[:3]]),
    ],
)
def test_the_files_that_a_name_stands_for(data, names, expected):
    assert prompts_in(*names) == expected


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["data", "data/c.tsv"], "c.tsv is given twice"),
        (["data/*.jsonl"], r"data/\*.jsonl: there is no such file"),
        (["data/_temporary/0/../../../empty"], "no file of data"),
        (["http://127.0.0.1/in.csv"], "give a path, s3://"),
        (["table"], "Delta table"),
        (["loop"], "given twice|does a link loop"),
    ],
)
def test_names_that_are_refused(data, names, cause):
    write("empty/_SUCCESS", "")
    write("table/_delta_log/0.json", "{}")
    write("loop/z.csv", "prompt\na\n")
    Path("loop/again").symlink_to(".")
    with pytest.raises(ConfigError, match=cause):
        Source(names)


@pytest.mark.parametrize(
    "name", ["license.csv", "readme.tsv", "licence/a.csv", "site.md/a.csv", "_day=3/a.csv"]
)
def test_data_with_a_name_like_a_note_s_is_not_passed_over(data, name):
    write(f"data/{name}", "prompt\nkept\n")
    write("data/LICENSE.txt", "not data")
    assert sorted(prompts_in("data")) == sorted([*NAMES, "kept"])


@pytest.mark.parametrize("whole", [2**53, 2**53 + 1, -(2**63), 2**64 - 1])
@pytest.mark.parametrize("other", [1, 0.5])
async def test_joining_columns_rounds_no_whole_number(whole, other):
    for place, value in enumerate([whole, other]):
        write(f"data/{place}.jsonl", json.dumps({"prompt": "a", "id": value}))
    await run_job(seed_teller(), "data", Path("out.parquet"))
    kept = read_output(Path("out.parquet"))[0]["id"]
    is_number = abs(whole) <= 2**53 or (other == 1 and whole < 2**63)
    assert kept == (whole if is_number else str(whole))


def test_the_number_of_files_has_a_limit(data, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", len(NAMES))
    assert prompts_in("data") == NAMES
    write("data/more.csv", "prompt\na\n")
    with pytest.raises(ConfigError, match="over 5 files"):
        Source("data")


async def test_an_error_names_its_file_even_in_a_folder_of_one():
    write("data/only.json.gz", gzip.compress(b'[{"prompt": "a"}, {"prompt": ""}]'))
    await run_job(seed_teller(), "data", Path("out.jsonl"))
    assert read_output(Path("out.jsonl"))[1]["error"].startswith(
        "data/only.json.gz, item 2, line 1: "
    )


@pytest.mark.parametrize("out", ["data/out.csv", "data/out"])
async def test_an_output_inside_the_input_s_folder_is_not_read(data, out):
    for saved in (0, len(NAMES)):
        assert (await run_job(seed_teller(), "data", Path(out))).resumed.rows == saved


async def test_compressing_the_input_does_not_change_it():
    write("in.csv", "prompt\na\n")
    write("in.csv.gz", gzip.compress(b"prompt\na\n"))
    await run_job(seed_teller(), "in.csv", Path("out.csv"))
    assert (await run_job(seed_teller(), "in.csv.gz", Path("out.csv"))).resumed.rows == 1


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_file_that_expands_without_end_is_refused_and_shared_text_is_not(monkeypatch, codec):
    monkeypatch.setattr(files, "FREE_BYTES", 2**20)
    write("bomb.csv", pa.compress(b"prompt\n" + b"a\n" * 2**22, codec, asbytes=True) * 2**11)
    with pytest.raises(ConfigError, match=rf"bomb\.csv expands over \d+ times, .* {codec}"):
        Source("bomb.csv")
    shared = " ".join(map(str, range(2000)))
    rows = "".join(f"{shared} and {n * 7919}\n" for n in range(500))
    write("in.csv", pa.compress(f"prompt\n{rows}".encode(), codec, asbytes=True))
    assert Source("in.csv").num_rows == 500


def save_to_disk(folder, table):
    """As `datasets` lays a data set out, with a cache of its rows beside them."""
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    write(f"{folder}/state.json", json.dumps({"_data_files": [{"filename": n} for n in names]}))
    write(f"{folder}/dataset_info.json", "{}")
    for name, part in zip([*names, "cache-1.arrow"], [table[:1], table[1:], table], strict=True):
        with pa.ipc.new_stream(f"{folder}/{name}", table.schema) as writer:
            writer.write_table(part)


@pytest.mark.parametrize("name", ["set", "splits", "in.feather"])
async def test_arrow_keeps_its_types(name):
    table = pa.table({"prompt": ["a", "b"], "n": pa.array([1, None], pa.int8()), "t": [[1], []]})
    save_to_disk("set", table)
    save_to_disk("splits/train", table)
    write("splits/dataset_dict.json", '{"splits": ["train"]}')
    feather.write_feather(table, "in.feather")
    await run_job(seed_teller(), name, Path("out.parquet"))
    assert pq.read_table("out.parquet").select(table.column_names).equals(table)


async def test_types_that_pyarrow_cannot_make_from_python_are_written():
    ids = pa.array([bytes(16)], pa.uuid())
    columns = {
        "day": pa.array([1], pa.date32()).dictionary_encode(),
        "ids": pa.ListArray.from_arrays([0, 1], ids),
        "owner": pa.StructArray.from_arrays([ids], fields=[pa.field("id", ids.type, False)]),
    }
    feather.write_feather(table := pa.table({"prompt": ["a"], **columns}), "in.feather")
    await run_job(seed_teller(), "in.feather", Path("out.parquet"))
    assert pq.read_table("out.parquet", columns=table.column_names).to_pylist() == table.to_pylist()


@pytest.mark.parametrize("out", ["out.parquet", "out"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([{}], pa.struct([])),
        pa.array([[(1, 2, 3)]], pa.list_(pa.month_day_nano_interval())),
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1]), pa.array(["a"])]),
    ],
)
async def test_a_column_that_parquet_cannot_hold_is_refused_before_any_work(column, out):
    feather.write_feather(pa.table({"prompt": ["a"], "odd": column}), "in.feather")
    with pytest.raises(ConfigError, match="cannot hold the column 'odd'"):
        await run_job(served := seed_teller(), "in.feather", Path(out))
    assert not served.backend.submissions and not list(Path().glob("out*"))
    assert (await run_job(served, "in.feather", Path("out.jsonl"))).totals[:2] == (1, 0)


def test_a_data_set_that_lost_a_file_is_refused():
    save_to_disk("set", pa.table({"prompt": ["a", "b"]}))
    Path("set/data-00001-of-00002.arrow").unlink()
    with pytest.raises(ConfigError, match="lacks its file 'data-00001"):
        Source("set")
