"""`lockstep verify` as a user types it, after `lockstep batch`."""

import contextlib
import csv
import datetime
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep.cli.main import main
from lockstep.cluster.batch.storage.state import State
from lockstep.cluster.batch.verify import entries
from lockstep.kernels.cpu import isa
from lockstep.protos.config import RequestConfig
from lockstep.protos.errors import GenerationError
from tests.support.backends import FINGERPRINT, scripted_bundle, scripted_layer
from tests.support.batches import prompts, read_output, write_jsonl
from tests.support.doors import serving
from tests.support.models.checkpoints import tiny_checkpoint

SUFFIXES = [".jsonl", ".csv", ".parquet"]
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call>'
REQUESTS = [
    {"prompt": "Hi"},
    {"prompt": ["a", "b"], "n": 2},
    {"prompt": "Hi", "logprobs": 2, "echo": True},
    {"messages": HELLO, "logprobs": True, "return_token_ids": True, "return_metrics": True},
    {"messages": [{"role": "user", "content": "Look " * 9}], "tools": TOOLS},
    {"prompt": "Hi", "top_p": 7},
    {"prompt": "Hi", "model": "another"},
]
FORMATS = Path(__file__).parents[2] / "cluster/batch"


def story(submission):
    if len(submission.prompt.ids) > 40:
        return CALL
    return f'=The sky, "blue"\r\nat {submission.task.seed}.{submission.choice}'


@pytest.fixture(scope="module")
def cluster():
    config = RequestConfig(enable_auto_tool_choice=True, tool_call_parser="hermes")
    served = scripted_layer(story, config, tokens_per_update=64)
    with serving(served.layer) as site:
        site.backend = served.backend
        yield site


@pytest.fixture
def run(cluster, tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path` against the scripted cluster. Gives its status and its words."""
    monkeypatch.chdir(tmp_path)
    cluster.backend.fingerprint, cluster.backend.script = FINGERPRINT, story
    write_jsonl(Path("in.jsonl"), prompts(6))

    def run(words, site=cluster):
        capsys.readouterr()
        status, said = main([*words.split(), "--grpc", site.address]), capsys.readouterr()
        return status, said.out + said.err

    return run


def edit_rows(path, change):
    """Save an output again as another program would, after `change` has had its list of rows."""
    path = Path(path)
    change(rows := read_output(path))
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        write_jsonl(path, rows)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)


def replace_in(path, index, old, new):
    def change(rows):
        text = json.dumps(rows[index], separators=(",", ":"))
        assert old in text
        rows[index] = json.loads(text.replace(old, new, 1))

    edit_rows(path, change)


def write_requests():
    write_jsonl(
        Path("in.jsonl"), [{"custom_id": f"r{n}", "body": b} for n, b in enumerate(REQUESTS)]
    )


def files():
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().iterdir()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_of_the_agents_apis_are_answered_and_verified(run, cluster, suffix):
    bodies = [
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HELLO}),
        ("/v1/responses", {"input": "Look", "tools": [{"type": "function", "name": "look"}]}),
        ("/v1/messages", {"messages": HELLO, "tools": [{"name": "look", "input_schema": {}}]}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"}),
    ]
    rows = [{"custom_id": n, "url": url, "body": body} for n, (url, body) in enumerate(bodies)]
    write_jsonl(Path("in.jsonl"), rows)
    job = f"-i in.jsonl -o out{suffix}"
    assert "7 rows, 1 error" in run(f"batch {job} --max-tokens 99")[1]
    written = read_output(Path(f"out{suffix}"))
    assert "needs stored responses" in str(written[6]["error"])
    if suffix == ".jsonl":
        replies = [row["response"]["body"] for row in written[:4]]
        assert replies[2]["output"][0]["arguments"] == '{"at": "sky"}'
        assert replies[3]["content"][0]["input"] == {"at": "sky"}
    else:
        reasons = [row["finish_reason"] for row in written[:6]]
        assert reasons == ["stop", "stop", "tool_calls", "tool_calls", "length", "length"]
        assert [bool(row["details"]) for row in written[:4]] == [False, False, True, True]
    cluster.backend.cached_tokens += 1
    status, said = run(f"verify {job}")
    assert status == 0 and "7 of 7 rows hold" in said

    def edit(rows):
        rows[:] = json.loads(json.dumps(rows).replace("sky", "sea"))

    edit_rows(f"out{suffix}", edit)
    status, said = run(f"verify {job}")
    assert status == 1 and "3 of 7 rows hold, 4 do not hold" in said


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_kind_of_request_holds_and_nothing_is_written(run, cluster, suffix):
    write_requests()
    job = f"-i in.jsonl -o out{suffix}"
    assert "7 rows, 2 errors" in run(f"batch {job} --max-tokens 99")[1]
    assert "call_" in str(read_output(Path(f"out{suffix}"))[4])
    before, cluster.backend.cached_tokens = files(), cluster.backend.cached_tokens + 1
    status, said = run(f"verify {job}")
    assert (status, files()) == (0, before) and said.startswith(f"out{suffix}: 7 of 7 rows hold\n")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("inputs", ["a.parquet", "a.parquet b.csv c.jsonl"])
def test_every_format_of_plain_rows_holds(run, inputs, suffix):
    day = datetime.date(2020, 1, 2)
    table = {"prompt": ["a", "=b"], "day": [day, None], "size": [2**60 + 1, 2], "tags": [["x"], []]}
    pq.write_table(pa.table(table), "a.parquet")
    Path("b.csv").write_bytes("Prompt;error\nété;mine\n;empty\n".encode("cp1252"))
    write_jsonl(Path("c.jsonl"), [{"messages": HELLO, "size": 0.5, " =odd": True}, "{broken"])
    assert run(f"batch -i {inputs} -o out{suffix}")[0] == 0
    status, said = run(f"verify -i {inputs} -o out{suffix}")
    assert status == 0, said


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_edited_word_is_named_with_its_place(run, suffix):
    job = f"-i in.jsonl -o out{suffix}"
    run(f"batch {job}")
    replace_in(f"out{suffix}", 2, "blue", "grey")
    status, said = run(f"verify {job}")
    line = {".jsonl": "line 3", ".csv": "line 6", ".parquet": "row 3"}[suffix]
    where = f"generated_text, character {12 + (suffix == '.csv')}: the file has "
    assert status == 1 and said.startswith(f"output {line} (input line 3): does not hold: {where}")
    assert '"grey"' in said and '"blue"' in said and "5 of 6 rows hold, 1 do not hold" in said


@pytest.mark.parametrize(
    ("index", "old", "new", "where"),
    [
        (0, '"stop"', '"length"', "choices[0].finish_reason"),
        (0, '"total_tokens":', '"total_tokens":1', "usage.total_tokens"),
        (0, '"status_code":200', '"status_code":500', "status_code"),
        (0, FINGERPRINT, "fp_forged", "system_fingerprint is not the state's"),
        (
            0,
            '"error":null',
            '"error":{"message":"no"}',
            "has the error 'no', and the model answers",
        ),
        (1, ".1", ".7", "choices[1].text, character"),
        (2, '"token_logprobs":[null,', '"token_logprobs":[null,-3,', "token_logprobs[1], token 2"),
        (3, '"token_ids":[', '"token_ids":[9,', "token_ids[0], token 1"),
        (4, "sky", "sea", "tool_calls[0].function.arguments, character"),
        (4, '"r4"', '"r9"', "custom_id, character 2"),
        (5, '"error":{', '"error":null,"was":{', "has no error, and the row is refused"),
        (5, "top_p", "top_q", "it is refused again, in other words"),
        (5, "invalid_request", "timeout", "does not hold: error.code"),
        (6, "another", "a third", "it is refused again, in other words"),
        (6, "model_not_found", "timeout", "does not hold: error.code"),
    ],
)
def test_an_edit_of_any_part_of_a_reply_is_found(run, index, old, new, where):
    write_requests()
    run("batch -i in.jsonl -o out.jsonl --max-tokens 99")
    replace_in("out.jsonl", index, old, new)
    status, said = run("verify -i in.jsonl -o out.jsonl")
    assert status == 1 and "6 of 7 rows hold" in said
    assert f"output line {index + 1} (input line {index + 1}, custom_id 'r{index}')" in said
    assert where in said


def test_an_edit_inside_details_is_found(run):
    run('batch -i in.jsonl -o out.csv --body {"n":2}')
    edit_rows(
        "out.csv", lambda rows: rows[0].update(details=rows[0]["details"].replace('.1"', '.2"'))
    )
    assert "does not hold: details.choices[1].text" in run("verify -i in.jsonl -o out.csv")[1]


MOVES = {
    "missing": (lambda rows: rows.pop(2), "input line 3: missing", "5 of 6 rows hold, 1 missing\n"),
    "cut": (lambda rows: rows.pop(), "input line 6: missing", "5 of 6 rows hold, 1 missing\n"),
    "twice": (
        lambda rows: rows.insert(4, rows[1]),
        ": duplicated: input line ",
        "hold, 1 duplicated\n",
    ),
    "extra": (
        lambda rows: rows.insert(1, {**rows[0], "prompt": "Mine"}),
        ": extra",
        "6 of 6 rows hold, 1 extra\n",
    ),
    "moved": (
        lambda rows: rows.insert(1, rows.pop(4)),
        "line 5): out of order",
        "hold, 1 out of order\n",
    ),
    "prompt": (
        lambda rows: rows[3].update(prompt="Mine"),
        "line 4): does not hold: prompt",
        "5 of 6",
    ),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(
    ("suffix", "alike"), [(".jsonl", True), (".csv", False), (".parquet", False)]
)
def test_one_row_out_of_place_is_one_finding(run, move, suffix, alike):
    change, finding, summary = MOVES[move]
    if alike:  # then only their replies tell the rows apart
        write_jsonl(Path("in.jsonl"), [{"prompt": "Again"}] * 6)
    run(f"batch -i in.jsonl -o out{suffix}")
    edit_rows(f"out{suffix}", change)
    status, said = run(f"verify -i in.jsonl -o out{suffix}")
    first, second = said.splitlines(keepends=True)[:2]
    assert status == 1 and finding in first and summary in second, said


def test_among_equal_rows_the_edited_one_is_named(run, cluster):
    cluster.backend.script = "Always blue"
    write_jsonl(Path("in.jsonl"), [{"prompt": "Again"}] * 6)
    run("batch -i in.jsonl -o out.jsonl")
    replace_in("out.jsonl", 1, "blue", "grey")
    said = run("verify -i in.jsonl -o out.jsonl")[1]
    assert (
        said.startswith("output line 2 (input line 2): does not")
        and "hold, 1 do not hold\n" in said
    )


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        (".jsonl", lambda data: data[:-9], "output line 6 (input line 6): does not hold: the line"),
        (".jsonl", lambda data: b"", "0 of 6 rows hold, 6 missing"),
        (".csv", lambda data: data.replace(b"finish_reason", b"end"), "no column finish_reason"),
        (".csv", lambda data: b"mine\n", "has no header"),
        (".parquet", lambda data: data[:-9], "cannot be read as Parquet"),
    ],
)
def test_a_damaged_output_does_not_hold(run, suffix, damage, words):
    run(f"batch -i in.jsonl -o out{suffix}")
    Path(f"out{suffix}").write_bytes(damage(Path(f"out{suffix}").read_bytes()))
    status, said = run(f"verify -i in.jsonl -o out{suffix}")
    assert status == 1 and words in said


def test_it_needs_the_state_or_the_seed_that_the_job_printed(run):
    job = "-i in.jsonl -o out.jsonl"
    seed = run(f"batch {job} --max-tokens 20")[1].partition("Seed ")[2].partition(",")[0]
    assert run(f"verify {job} --max-tokens 20 --seed {seed}")[0] == 0
    for flag in ("--seed 1", "--max-tokens 9", "--chat", "--temperature 0"):
        status, said = run(f"verify {job} {flag}")
        assert status == 2 and "the job ran with" in said
    os.remove("out.jsonl.state")
    status, said = run(f"verify {job} --max-tokens 20")
    assert status == 2 and "out.jsonl.state" in said and "--seed" in said
    assert run(f"verify {job} --max-tokens 20 --seed {seed}")[0] == 0
    status, said = run(f"verify {job} --seed {seed}")
    assert status == 1 and "Without the job's state" in said
    assert not Path("out.jsonl.state").exists()


def test_what_cannot_be_verified_is_refused(run):
    job = "-i in.jsonl -o out.jsonl"
    assert run(f"verify {job} --seed 1")[0] == 2
    run(f"batch {job}")
    for other in ({}, {"eos": "<|im_start|>"}):
        bundle = scripted_bundle(max_model_len=64, **other)
        with serving(scripted_layer(bundle=bundle).layer) as shorter:
            status, said = run(f"verify {job}", shorter)
        assert status == 2 and "--max-model-len 2048" in said
    with contextlib.closing(State(Path("out.jsonl.state"))):
        assert run(f"verify {job}") == (2, "lockstep: another job is writing out.jsonl\n")


@pytest.mark.parametrize("has_state", [True, False])
def test_rows_of_another_fingerprint_are_not_wrong_and_not_run(run, cluster, has_state):
    write_jsonl(Path("in.jsonl"), [{"body": {"prompt": "Hi"}}] * 3)
    job = "-i in.jsonl -o out.jsonl --seed 1"
    run(f"batch {job}")
    if not has_state:
        os.remove("out.jsonl.state")
    cluster.backend.fingerprint, cluster.backend.script = "fp_later", "Other words"
    cluster.backend.submissions.clear()
    status, said = run(f"verify {job}")
    assert said.startswith(
        "output line 1 (input line 1) to output line 3 (input line 3): cannot be checked: made "
        f"under the fingerprint '{FINGERPRINT}', and this model has 'fp_later'\n"
        "out.jsonl: 0 of 3 rows hold, 3 cannot be checked\n"
    )
    assert status == 1 and "no fault was found" in said and not cluster.backend.submissions


@pytest.mark.parametrize(("version", "source"), [(1, "in"), (2, "rows"), (3, "rows")])
def test_a_job_that_an_earlier_release_began(run, cluster, version, source):
    shutil.copytree(FORMATS / f"format_{version}", ".", dirs_exist_ok=True)
    cluster.backend.script = lambda submission: f"s{submission.task.seed}"
    job, before, on_record = f"-i {source}.jsonl -o out.jsonl", files(), version == 3
    said = run(f"verify {job}")[1]
    assert f"{0 if on_record else 2} of 4 rows hold, 2 missing" in said and "not finished" in said
    assert files() == before  # so the state is still of its own format
    run(f"batch {job}")
    assert run(f"verify {job}")[0] == on_record
    for index in (0, 3):
        replace_in("out.jsonl", index, '"generated_text":"s', '"generated_text":"z')
    first, *_, last, _ = run(f"verify {job}")[1].partition("out.jsonl: ")[0].split("\n")
    assert "cannot be checked" in first and "line 4): does not hold" in last


def test_where_replies_may_vary_a_difference_proves_nothing(run, cluster):
    cluster.backend.fingerprint = "fp_0_varies"
    run("batch -i in.jsonl -o out.jsonl")
    replace_in("out.jsonl", 0, "blue", "grey")
    said = run("verify -i in.jsonl -o out.jsonl")[1]
    assert "replies vary under" in said and "5 of 6 rows hold, 1 cannot be checked" in said


def test_a_row_that_fails_only_now_or_is_too_long_to_read_is_not_wrong(run, cluster, monkeypatch):
    write_jsonl(Path("in.jsonl"), [{"prompt": "a"}, {"prompt": "b", "pad": "x" * 999}])
    run("batch -i in.jsonl -o out.jsonl")
    cluster.backend.script = [GenerationError("the card fell out")]
    monkeypatch.setattr(entries, "MAX_ROW_CHARS", 999)
    said = run("verify -i in.jsonl -o out.jsonl")[1]
    assert "the card fell out" in said and "0 of 2 rows hold, 2 cannot be checked" in said


def test_a_template_that_reads_the_clock_leaves_only_chats_in_doubt(run):
    write_jsonl(Path("in.jsonl"), [{"messages": HELLO}, {"prompt": "Hi"}, {"messages": HELLO}])
    bundle = scripted_bundle(chat_template="{{ strftime_now('%%') }}{{ messages[0].content }}")
    with serving(scripted_layer(story, bundle=bundle).layer) as dated:
        run("batch -i in.jsonl -o out.jsonl", dated)
        for index in (0, 1):
            replace_in("out.jsonl", index, "blue", "grey")
        status, said = run("verify -i in.jsonl -o out.jsonl", dated)
    assert status == 1 and "line 1): cannot be checked: the chat template reads the clock" in said
    assert "1 of 3 rows hold, 1 do not hold, 1 cannot be checked" in said


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_lower_limits_than_the_job_s_make_no_row_wrong(run, cluster, monkeypatch, suffix):
    bodies = [{"logprobs": 50}, {"prompt": "long " * 40}, {}, {"n": 2}, {"max_tokens": 2}]
    write_jsonl(Path("in.jsonl"), [{"body": {"prompt": "Hi", **body}} for body in bodies])
    job = f"-i in.jsonl -o out{suffix}"
    with serving(scripted_layer(story, RequestConfig(max_logprobs=50)).layer) as larger:
        assert "0 errors" in run(f"batch {job} --max-tokens 99", larger)[1]
    monkeypatch.setattr(cluster.backend, "max_sequence_tokens", 8)
    status, said = run(f"verify {job}")
    assert status == 1 and "1 of 5 rows hold, 4 cannot be checked" in said, said
    assert "--max-logprobs" in said and "ends it sooner now" in said


def test_rows_that_copy_no_column_are_paired_though_they_are_not_run(run, cluster):
    write_jsonl(Path("in.jsonl"), [{"body": {"prompt": "Hi"}}] * 3)
    run("batch -i in.jsonl -o out.csv")
    cluster.backend.fingerprint = "fp_later"
    assert "0 of 3 rows hold, 3 cannot be checked\n" in run("verify -i in.jsonl -o out.csv")[1]


def test_more_tokens_than_a_row_asked_for_do_not_hold(run):
    run("batch -i in.jsonl -o out.jsonl --max-tokens 2")
    replace_in("out.jsonl", 0, '"completion_tokens":2', '"completion_tokens":3')
    assert "5 of 6 rows hold, 1 do not hold" in run("verify -i in.jsonl -o out.jsonl")[1]


@pytest.mark.parametrize("heading", ["two\nlines", "Completion Tokens", " =odd", 'a;b;"c', ""])
def test_a_csv_with_any_heading_holds_and_its_column_is_compared(run, heading):
    write_jsonl(Path("in.jsonl"), [{heading: "mine", "prompt": "Hi"}])
    run("batch -i in.jsonl -o out.csv")
    assert run("verify -i in.jsonl -o out.csv")[0] == 0
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().replace(b"mine", b"ours"))
    assert "0 of 1 rows hold, 1 do not hold" in run("verify -i in.jsonl -o out.csv")[1]


def test_with_only_the_seed_a_plain_row_differs_and_is_not_called_wrong(run):
    job = "-i in.jsonl -o out.csv --seed 1"
    run(f"batch {job}")
    os.remove("out.csv.state")
    replace_in("out.csv", 0, "blue", "grey")
    status, said = run(f"verify {job}")
    assert status == 1 and "(input line 1): differs: generated_text" in said
    assert "5 of 6 rows hold, 1 differ\n" in said and "not hold" not in said


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(("column", "expected"), [("prompt", 1), ("topic", 0)])
def test_a_renamed_column_is_named(run, suffix, column, expected):
    write_jsonl(Path("in.jsonl"), [{"prompt": "Hi", "topic": "sky"}])
    run(f"batch -i in.jsonl -o out{suffix}")
    edit_rows(f"out{suffix}", lambda rows: rows[0].update(mine=rows[0].pop(column) + "!"))
    status, said = run(f"verify -i in.jsonl -o out{suffix}")
    assert status == expected and f"no column '{column}', so it was not compared" in said


def test_a_row_that_left_both_the_input_and_the_output_is_missing(run):
    run("batch -i in.jsonl -o out.jsonl")
    for name in ("in.jsonl", "out.jsonl"):
        edit_rows(name, list.pop)
    status, said = run("verify -i in.jsonl -o out.jsonl")
    assert status == 1 and "row 6 of the job: missing" in said


def test_a_long_cell_needs_no_earlier_reader_of_csv(run):
    write_jsonl(Path("in.jsonl"), [{"prompt": "Hi", "pad": "x" * 200_000}])
    Path("out.csv").touch()
    before = csv.field_size_limit(131_072)  # as in a new process
    try:
        assert "0 of 1 rows hold, 1 missing" in run("verify -i in.jsonl -o out.csv --seed 1")[1]
    finally:
        csv.field_size_limit(before)


@pytest.mark.cluster
@pytest.mark.slow
def test_a_job_of_other_ranks_and_another_instruction_set(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    bodies = [{"prompt": f"Row {n} of the job", "logprobs": 2, "n": 1 + n % 2} for n in range(6)]
    write_jsonl(Path("in.jsonl"), [{"body": body} for body in (*bodies, {"messages": HELLO})])
    job = ["-i", "in.jsonl", "-o", "out.jsonl", "--device", "cpu", "-q", "int8", "--model"]
    batch = ["batch", *job, tiny_checkpoint(), "-tp", "2", "--max-tokens", "24"]
    environment = {**os.environ, isa.ISA_VARIABLE: "portable"}
    subprocess.run([sys.executable, "-m", "lockstep", *batch], env=environment, check=True)

    verify = ["verify", *job, str(shutil.copytree(tiny_checkpoint(), tmp_path / "copy"))]
    assert main(verify) == 0, capsys.readouterr().out
    replace_in("out.jsonl", 3, '"text":"', '"text":"Edited ')
    assert main(verify) == 1
    said = capsys.readouterr().out
    assert "(input line 4): does not hold: response.body.choices[0].text, character 1" in said
    assert "6 of 7 rows hold" in said
    assert main([*verify, "--dtype", "bfloat16"]) == 1
    assert "7 cannot be checked\nSince the job, dtype has changed" in capsys.readouterr().out
