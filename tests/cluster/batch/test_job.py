"""Whole jobs over a real request layer and a scripted model."""

import asyncio
import contextlib
import datetime
import json
import os
import resource
import sqlite3
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from lockstep.cluster.batch import job as job_module
from lockstep.cluster.batch import ordering
from lockstep.cluster.batch.answers import Pace
from lockstep.cluster.batch.bodies import Recipe, check_defaults
from lockstep.cluster.batch.job import BatchJob
from lockstep.cluster.batch.source import Source
from lockstep.cluster.batch.storage.destination import destination
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import (
    STOPPED_A_GROUP,
    ConfigError,
    GenerationError,
    InvalidRequestError,
    LockstepError,
    QueueFullError,
    UnavailableError,
)
from tests.support.backends import scripted_layer
from tests.support.batches import prompts, read_output, run_job, seed_teller, write_jsonl

SUFFIXES = [".jsonl", ".csv", ".parquet"]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def saves_often(monkeypatch):
    monkeypatch.setattr(job_module, "SAVE_INTERVAL_S", 0.01)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", prompts(20))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def texts(path):
    return [row["generated_text"] for row in read_output(path)]


def failing_after(count):
    """A `seed_teller` that goes down for good."""
    served = seed_teller()
    tell = served.backend.script

    def script(submission):
        if len(served.backend.submissions) >= count:
            served.backend.refusal = UnavailableError("down")
        return tell(submission)

    served.backend.script = script
    return served


async def interrupt(source, out, count, **options):
    with pytest.raises(UnavailableError):
        await run_job(failing_after(count), source, out, pace=Pace(1, 0, 0), **options)


async def test_openai_requests(tmp_path, out):
    def request(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}

    rows = [
        request("chat", "chat/completions", model="scripted", messages=HELLO, logprobs=True),
        '{"custom_id": "cut", "bo',
        request("long", "completions", prompt="word " * 3000),
        request("two", "completions", prompt=["a", "b"], stream=True),
        request("url", "moderations", input="a"),
        request("model", "completions", prompt="a", model="another"),
        request("field", "completions", prompt="a", temprature=1),
        request("limit", "completions", prompt="a", max_tokens=5000),
        request("nan", "completions", prompt="a", top_p=float("nan")),
    ]
    job = await run_job(scripted_layer(), write_jsonl(tmp_path / "in.jsonl", rows), out)
    lines = read_output(out)
    chat = ChatCompletion.model_validate(lines[0]["response"]["body"])
    assert chat.choices[0].message.content == "Hello there" and chat.choices[0].logprobs.content
    assert len(Completion.model_validate(lines[3]["response"]["body"]).choices) == 2
    assert [line["custom_id"] for line in lines[:4]] == ["chat", None, "long", "two"]
    errors = {line["error"]["line"]: line["error"]["message"] for line in lines if line["error"]}
    causes = {2: "JSON", 3: "2048", 5: "url", 6: "another", 7: "temprature", 8: "max_tokens"}
    causes[9] = "top_p"
    assert errors.keys() == causes.keys()
    assert all(cause in errors[line] for line, cause in causes.items())
    assert (job.totals.rows, job.totals.errors) == (9, 7)


@pytest.mark.parametrize("suffix", SUFFIXES)
async def test_plain_rows_keep_their_columns(tmp_path, suffix):
    rows = [
        {"prompt": "a\u2028b", "error": "mine"},
        {"messages": HELLO, "tags": ["x"]},
        {"prompt": "", "error": "no prompt"},
    ]
    out = tmp_path / f"out{suffix}"
    await run_job(scripted_layer(), write_jsonl(tmp_path / "in.jsonl", rows), out)
    first, second, third = read_output(out)
    assert (first["prompt"], first["error"]) == ("a\u2028b", "mine")
    assert first["generated_text_2"] == second["generated_text_2"] == "Hello there"
    assert second["tags"] == (["x"] if suffix == ".jsonl" else '["x"]')
    assert third["error_2"].startswith("line 3: ") and not first["error_2"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["custom_id", "Custom ID", None])
@pytest.mark.parametrize("source_name", ["in.jsonl", "in.parquet"])
async def test_requests_keep_their_id_and_need_none(tmp_path, source_name, name, suffix):
    rows = [{"body": {"prompt": "Hi"}, **({name: each} if name else {})} for each in "ab"]
    write_jsonl(tmp_path / "in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    out = tmp_path / f"out{suffix}"
    await run_job(seed_teller(), tmp_path / source_name, out)
    ids = [row.get("custom_id" if suffix == ".jsonl" else name) for row in read_output(out)]
    assert ids == (["a", "b"] if name else [None, None])


async def test_parquet_keeps_its_types(tmp_path):
    named = [{"role": "user", "content": "Hi", "name": "Ann"}]
    days = [datetime.date(2024, 1, 2)] * 300
    table = pa.table({"messages": [HELLO, named] * 150, "day": days, "raw": [b"\xff"] * 300})
    pq.write_table(table, tmp_path / "in.parquet")
    for name in ("out.parquet", "out.csv"):
        await run_job(seed_teller(), tmp_path / "in.parquet", tmp_path / name, seed=1)
    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names).equals(table)
    assert read_output(tmp_path / "out.csv")[0]["day"] == "2024-01-02"
    assert texts(tmp_path / "out.csv") == texts(tmp_path / "out.parquet")
    assert len(set(texts(tmp_path / "out.csv"))) == 300


@pytest.mark.parametrize("reply", ["=1+1", " @SUM(A1)", "-5", "+cmd|a", "\t=a"])
async def test_csv_holds_no_formula(tmp_path, reply):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "=A1", "n": -5}])
    await run_job(scripted_layer(reply), source, tmp_path / "out.csv")
    (row,) = read_output(tmp_path / "out.csv")
    assert (row["prompt"], row["n"], row["generated_text"]) == ("'=A1", "-5", "'" + reply)


async def test_further_choices_are_in_details_and_empty_replies_are_counted(source, out):
    job = await run_job(scripted_layer(" "), source, out, defaults={"n": 2, "max_tokens": 9999})
    assert len(json.loads(read_output(out)[0]["details"])["choices"]) == 2
    assert (job.totals.empty, job.totals.errors) == (20, 0)


def test_fields_for_every_row_are_refused_only_for_their_own_fault():
    for fields in ({"logprobs": 2, "min_tokens": 20}, {"logprobs": True, "top_logprobs": 2}):
        assert check_defaults(fields) == fields
    for fields, cause in [
        ({"top_logprobs": 2}, "needs logprobs=true"),
        ({"tool_choice": "none", "temprature": 1}, "temprature"),
        ({"logprobs": 2, "temprature": 1}, "temprature"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            check_defaults(fields)


async def test_seeds_follow_the_id_and_shards_do_not_repeat_each_other(tmp_path):
    rows = [{"custom_id": name, "prompt": "Hi"} for name in "abc"]
    replies = []
    for number, (order, seed) in enumerate([(1, 7), (-1, 7), (1, None), (1, None)]):
        source = write_jsonl(tmp_path / "in.jsonl", rows[::order])
        await run_job(seed_teller(), source, tmp_path / f"{number}.jsonl", seed=seed)
        replies += texts(tmp_path / f"{number}.jsonl")[::order]
    assert replies[:3] == replies[3:6]
    assert len(set(replies)) == 9


@pytest.mark.parametrize("suffix", SUFFIXES)
async def test_an_outage_leaves_rows_pending_and_none_is_redone(source, tmp_path, suffix):
    out, whole = tmp_path / f"out{suffix}", tmp_path / f"whole{suffix}"
    await interrupt(source, out, 7)
    with contextlib.closing(sqlite3.connect(f"{out}.state")) as db:
        (settings,) = db.execute("SELECT value FROM job WHERE key = 'settings'").fetchone()
    served = seed_teller()
    job = await run_job(served, source, out)
    await run_job(seed_teller(), source, whole, seed=json.loads(settings)["seed"])
    assert (job.resumed.rows, len(served.backend.submissions), job.totals.errors) == (7, 13, 0)
    assert out.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("error", [UnavailableError("down"), QueueFullError("full")])
async def test_a_short_outage_is_waited_out(source, out, error):
    served = seed_teller()
    served.backend.refusal = error
    running = asyncio.ensure_future(run_job(served, source, out))
    await asyncio.sleep(0.2)
    served.backend.refusal = None
    assert (await running).totals[:2] == (20, 0)


async def test_a_slow_row_holds_back_neither_the_others_nor_their_saving(source, out, monkeypatch):
    monkeypatch.setattr(ordering, "WINDOW_ROWS", 4)
    served = seed_teller()
    start = served.layer.start

    async def start_all_but_the_first(request):
        if request.prompt == "Row 0":
            await asyncio.Event().wait()
        return await start(request)

    monkeypatch.setattr(served.layer, "start", start_all_but_the_first)
    with contextlib.closing(BatchJob(Source(source), destination(out), Recipe(), None)) as job:
        job.begin({})
        running = asyncio.ensure_future(job.run(served.layer, Pace(2)))
        while job.pending > 1 and not running.done():
            await asyncio.sleep(0.01)
        running.cancel()
        await asyncio.wait([running])
    assert (await run_job(seed_teller(), source, out)).resumed.rows == 19
    assert [row["number"] for row in read_output(out)] == list(range(20))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
async def test_a_cut_or_missing_output_is_mended(source, tmp_path, suffix):
    out = tmp_path / f"out{suffix}"
    await run_job(seed_teller(), source, out)
    whole, served = out.read_bytes(), seed_teller()
    cuts = [whole[:length] for length in (0, 2, 100, 500, len(whole) - 1)]
    for left in [*cuts, whole[:500] + b"\0" * 99, whole + b'{"pro', None]:
        out.unlink() if left is None else out.write_bytes(left)
        await run_job(served, source, out)
        assert out.read_bytes() == whole
    assert not served.backend.submissions


async def test_a_changed_job_is_not_resumed(source, out, tmp_path):
    await interrupt(source, out, 5, seed=1)
    before = out.read_bytes()
    other_model = scripted_layer(config=RequestConfig(served_model_names=("other",)))
    other_input = write_jsonl(tmp_path / "other.jsonl", prompts(21))
    for cause, served, path, options in [
        ("input", seed_teller(), other_input, {}),
        ("model", other_model, source, {}),
        ("seed", seed_teller(), source, {"seed": 2}),
        ("parameters", seed_teller(), source, {"defaults": {"temperature": 0}}),
        ("system_prompt", seed_teller(), source, {"system_prompt": "Be brief"}),
    ]:
        with pytest.raises(ConfigError, match=f"{cause} has changed"):
            await run_job(served, path, out, **options)
    assert out.read_bytes() == before
    out.unlink()
    with pytest.raises(ConfigError, match="seed has changed"):  # its saved rows would be lost
        await run_job(seed_teller(), source, out, seed=2)


async def test_what_a_later_run_learns_of_the_model_binds_the_next(source, out):
    def begin(**model):
        with contextlib.closing(BatchJob(Source(source), destination(out), Recipe(), None)) as job:
            job.begin(model)

    await interrupt(source, out, 5)
    begin(weights="first")
    begin()
    with pytest.raises(ConfigError, match="weights has changed"):
        begin(weights="second")


async def test_deleting_a_finished_output_makes_way_for_another_job(source, out):
    await run_job(seed_teller(), source, out, seed=1)
    out.unlink()
    assert (await run_job(seed_teller(), source, out, seed=2)).resumed.rows == 0


async def test_an_input_that_changes_under_the_job_stops_it(source, out):
    served = scripted_layer(lambda _: os.utime(source, (1, 1)) or "Hi")
    with pytest.raises(LockstepError, match="changed while"):
        await run_job(served, source, out)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("content", [b"mine", b"mine\n"])
async def test_another_file_is_never_overwritten(source, tmp_path, suffix, content):
    out = tmp_path / f"out{suffix}"
    for name, has_run in [(out, False), (Path(f"{out}.state"), False), (out, True)]:
        if has_run:
            await run_job(seed_teller(), source, out)
        name.write_bytes(content)
        with pytest.raises(ConfigError, match=r"is not a job's|not as this job left it"):
            await run_job(seed_teller(), source, out)
        assert name.read_bytes() == content
        name.unlink()


async def test_the_input_is_not_an_output(source, out):
    out.symlink_to(source)
    for path in (source, out):
        with pytest.raises(ConfigError, match="is the input"):
            await run_job(seed_teller(), source, path)


async def test_two_jobs_do_not_share_an_output(source, out):
    with (
        contextlib.closing(BatchJob(Source(source), destination(out), Recipe(), None)),
        pytest.raises(ConfigError, match="another job"),
    ):
        await run_job(seed_teller(), source, out)


async def test_requests_for_another_model_are_refused_before_any_work(tmp_path, out):
    source = write_jsonl(tmp_path / "in.jsonl", [{"body": {"model": "gpt-4o", "prompt": "a"}}])
    with pytest.raises(ConfigError, match="--served-model-name"):
        await run_job(seed_teller(), source, out)
    served = scripted_layer(config=RequestConfig(served_model_names=("gpt-4o",)))
    assert (await run_job(served, source, out)).totals[:2] == (1, 0)


async def test_a_disk_that_takes_no_more(tmp_path, out):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "pad": "x" * 2**20}] * 12)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * 2**20, limits[1]))
    try:
        with pytest.raises(LockstepError, match=r"cannot write .* disk is full"):
            await run_job(seed_teller(), source, out, pace=Pace(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await run_job(seed_teller(), source, out)
    assert len(set(texts(out))) == len(texts(out)) == 12


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", [GenerationError, InvalidRequestError])
async def test_a_row_that_was_blamed_for_a_group_s_death_is_tried_again(source, kind, suffix):
    expected, out = (source.with_name(name + suffix) for name in ("expected", "out"))
    await run_job(seed_teller(), source, expected, seed=1)
    served = seed_teller()
    submit, refusals = served.backend.submit, {3: STOPPED_A_GROUP, 7: "its own fault"}
    calls = iter(range(20))

    def refusing(*arguments, **options):
        if words := refusals.get(next(calls)):
            raise kind(words)
        submit(*arguments, **options)

    served.backend.submit = refusing
    assert (await run_job(served, source, out, seed=1)).totals.errors == 2
    job = await run_job(again := seed_teller(), source, out, seed=1)
    assert (len(again.backend.submissions), job.totals.rows, job.totals.errors) == (1, 20, 1)
    pairs = zip(read_output(out), read_output(expected), strict=True)
    (other,) = (row for row, undisturbed in pairs if row != undisturbed)
    assert "its own fault" in other["error"]
