"""Jobs that earlier runs left half-done, and the outputs that they must end in.

The files in the `format_*` folders stand for those that users keep. Never make them again.
"""

import contextlib
import re
import shutil
import sqlite3
import struct
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from lockstep import ConfigError
from lockstep.cluster.batch.schema import ReplySchema
from lockstep.cluster.batch.storage import folder_state, state
from lockstep.cluster.batch.storage.destination import destination
from lockstep.cluster.batch.template import PromptTemplate
from lockstep.protos.text.pooling import PoolingInfo, PoolingReply
from lockstep.protos.text.requests import ModelInfo
from tests.support.backends import FINGERPRINT, scripted_layer
from tests.support.batches import read_output, run_job, seed_teller
from tests.support.surface import pins
from tests.support.surface.traits import json_keys

HERE = Path(__file__).parent
EXPECTED_VECTORS = "format_4/expected_vectors.parquet"
TYPED = {"template": PromptTemplate("{word}"), "schema": ReplySchema('{"type": "integer"}')}


def counter():
    """Says a number, after a space for each token of the prompt."""
    return scripted_layer(lambda s: " " * len(s.prompt.ids) + str(s.task.seed % 1000))


class Embedder:
    """A `RequestService` whose vector for a text is a third of each of its first three codes."""

    def __init__(self):
        self.asked = []

    async def model_info(self):
        pooling = PoolingInfo(("embed",), 3)
        return ModelInfo(("codes",), 1, 64, (), {}, fingerprint=FINGERPRINT, pooling=pooling)

    async def pool(self, request):
        [text] = request.inputs
        self.asked.append(text)
        vector = struct.pack("<3f", *(ord(letter) / 3 for letter in text[:3]))
        return PoolingReply([vector], [[0] * len(text)], len(text), 0, FINGERPRINT)


@pytest.fixture
def copy(tmp_path):
    return lambda version: shutil.copytree(HERE / f"format_{version}", tmp_path / "job")


def test_every_version_has_its_files():
    found = {path.name for path in HERE.glob("format_*")}
    assert found == {f"format_{number + 1}" for number in range(state.VERSION)}
    found = {path.name for path in HERE.glob("folder_format_*")}
    assert found == {f"folder_format_{number + 1}" for number in range(folder_state.VERSION)}


@pytest.mark.parametrize(("name", "out"), [("format_4", "out.jsonl"), ("folder_format_1", "out")])
async def test_a_job_that_stopped_in_a_retry_resumes(tmp_path, name, out):
    """Of its six rows, 0 and 4 were cut short. A retry with 99 tokens had done the first."""
    folder = shutil.copytree(HERE / name, tmp_path / "job")
    output = destination(folder / out, *(("jsonl", 2) if out == "out" else ()))
    with contextlib.closing(output.open_state(read_only=True)) as saved:
        assert (saved.max_tokens(0), saved.max_tokens(1)) == (99, None)
    job = await run_job(
        counter(), folder / "rows.jsonl", output, retry=True, defaults={"max_tokens": 99}, **TYPED
    )
    assert (job.resumed.rows, job.totals.errors, job.totals.cut_short) == (5, 0, 0)
    assert read_output(folder / out) == read_output(folder / "expected.jsonl")


@pytest.mark.parametrize(
    ("name", "out"),
    [
        ("format_4", "vectors.jsonl"),
        ("format_4", "vectors.parquet"),
        ("folder_format_1", "vectors"),
    ],
)
async def test_a_job_for_vectors_resumes(tmp_path, name, out):
    """It had done three of its five rows, of which one has no text and so is an error."""
    folder, embedder = shutil.copytree(HERE / name, tmp_path / "job"), Embedder()
    output = destination(folder / out, *(("parquet", 2) if out == "vectors" else ()))
    recipe = {"embed": True, "prompt_column": "text"}
    job = await run_job(SimpleNamespace(layer=embedder), folder / "texts.jsonl", output, **recipe)
    assert (job.resumed.rows, job.totals.errors, embedder.asked) == (3, 1, ["Four", "Five"])
    if out.endswith(".jsonl"):
        assert (folder / out).read_bytes() == (folder / "expected_vectors.jsonl").read_bytes()
    else:
        found, expected = map(pq.read_table, (folder / out, HERE / EXPECTED_VECTORS))
        assert found.schema == expected.schema
        assert str(found.to_pylist()) == str(expected.to_pylist())  # as text, NaN equals NaN


async def test_an_earlier_job_is_not_resumed_with_an_option_that_it_lacked(copy):
    folder = copy(2)
    with pytest.raises(ConfigError, match="schema has changed from None"):
        await run_job(
            counter(), folder / "rows.jsonl", folder / "out.jsonl", schema=TYPED["schema"]
        )


@pytest.mark.parametrize(
    ("version", "source", "suffix"),
    [
        (1, "in.jsonl", ".jsonl"),
        (2, "rows.jsonl", ".jsonl"),
        (2, "rows.jsonl", ".csv"),
        (3, "rows.jsonl", ".jsonl"),
    ],
)
async def test_text_resumes_to_the_same_bytes(copy, version, source, suffix):
    folder = copy(version)
    out = folder / f"out{suffix}"
    for saved in (2, 4):
        assert (await run_job(seed_teller(), folder / source, out)).resumed.rows == saved
        assert out.read_bytes() == (folder / f"expected{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("version", "source", "recorded", "warning"),
    [
        (1, "in.jsonl", "", "2 saved rows have no fingerprint on record"),
        (2, "rows.jsonl", "", "2 saved rows have no fingerprint on record"),
        (3, "rows.jsonl", "fp_earlier", "2 saved rows have the fingerprint fp_earlier"),
    ],
)
async def test_other_arithmetic_or_none_only_warns(
    copy, caplog, version, source, recorded, warning
):
    folder = copy(version)
    job = await run_job(seed_teller(), folder / source, folder / "out.jsonl")
    assert job.fingerprints == {recorded: 2, FINGERPRINT: 2}
    assert warning in caplog.text


async def test_the_same_fingerprint_resumes_in_silence(copy, caplog):
    folder, served = copy(3), seed_teller()
    served.backend.fingerprint = "fp_earlier"
    job = await run_job(served, folder / "rows.jsonl", folder / "out.jsonl")
    assert job.fingerprints == {"fp_earlier": 4} and "fingerprint" not in caplog.text


@pytest.mark.parametrize("value", ["'fp_later'", "NULL"])
def test_a_row_s_fingerprint_is_under_its_checksum(copy, value):
    path = copy(3) / "out.jsonl.state"
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(f"UPDATE rows SET fingerprint = {value}")
    for read_only in (True, False):
        with pytest.raises(ConfigError, match="is damaged"):
            state.State(path, read_only=read_only)


async def test_parquet_resumes_to_the_same_table(copy):
    out = copy(2) / "out.parquet"
    assert (await run_job(seed_teller(), out.with_name("rows.jsonl"), out)).resumed.rows == 2
    table = pq.read_table(out)
    assert table.equals(pq.read_table(out.with_name("expected.parquet")), check_metadata=True)
    assert table.schema.metadata == {b"lockstep.output_version": b"1"}


async def test_openai_s_shape_keeps_its_keys_and_replies(copy):
    out = copy(2) / "replies.jsonl"
    assert (await run_job(seed_teller(), out.with_name("requests.jsonl"), out)).resumed.rows == 2
    files = out.with_name("expected_replies.jsonl"), out
    assert not pins.compare(*(json_keys("line", *read_output(file)) for file in files)).breaks
    expected, said = (re.findall(r'"s\d+"', file.read_text()) for file in files)
    assert said == expected and len(said) == 3


async def test_a_later_output_is_not_continued(copy):
    out = copy(2) / "out.csv"
    with contextlib.closing(state.State(out.with_name("out.csv.state"))) as saved:
        saved.put(settings={**saved.get("settings"), "output_version": 99})
    with pytest.raises(ConfigError, match="output_version has changed from 99 to 1"):
        await run_job(seed_teller(), out.with_name("rows.jsonl"), out)


def test_no_byte_of_the_state_s_header_is_blamed_on_the_disk(copy):
    path = copy(2) / "out.jsonl.state"
    whole = path.read_bytes()
    for place in range(100):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        with contextlib.suppress(ConfigError), contextlib.closing(state.State(path)) as saved:
            assert saved.totals().rows == 2


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE rows SET record = CAST(replace(record, 'One', 'Owe') AS BLOB)",
        "UPDATE rows SET number = 3 WHERE number = 1",
        "UPDATE rows SET prompt_tokens = 'many'",
        "UPDATE job SET value = substr(value, 2)",
        "DROP TABLE rows",
    ],
)
async def test_a_damaged_state_is_never_copied_to_the_output(copy, change):
    out = copy(2) / "out.jsonl"
    out.unlink()
    with contextlib.closing(sqlite3.connect(f"{out}.state")) as db, db:
        db.execute(change)
    with pytest.raises(ConfigError, match=r"out\.jsonl\.state is damaged"):
        await run_job(seed_teller(), out.with_name("rows.jsonl"), out)
    assert not out.exists()
