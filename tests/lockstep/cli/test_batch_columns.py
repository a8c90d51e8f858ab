"""`lockstep batch` from columns to typed columns, with its retries, and `lockstep verify` after."""

import gzip
import json
import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep.cli import progress
from lockstep.cli.main import main
from lockstep.cluster.batch.storage.state import Totals
from tests.support.backends import byte_level_tokenizer, scripted_layer
from tests.support.batches import read_output, write_jsonl
from tests.support.doors import serving

SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"enum": ["good", "bad"]},
        "stars": {"type": "integer"},
        "score": {"type": "number"},
        "sure": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "more": {"type": "object", "properties": {"any": {}}},
    },
}
FIELDS = {"stars": -2, "score": 1.0, "sure": True, "tags": ["a"], "more": {"any": [1]}}
JOB = "-i reviews --prompt-template 'Rate {Review}, of {zip}' --schema schema.json"
OUTPUTS = ["out.jsonl", "out.csv", "out.parquet", "out/ --shard-rows 2"]
OUTPUTS += [f"{OUTPUTS[-1]} --output-format {name}" for name in ("jsonl", "csv")]


def reviewer(submission):
    """A reply that is long if the prompt asks for it."""
    prompt = byte_level_tokenizer().decode(submission.prompt.ids)
    return json.dumps({"label": "good", **FIELDS}) + " " * 200 * ("long" in prompt)


@pytest.fixture(scope="module")
def cluster():
    served = scripted_layer(reviewer, tokens_per_update=512)
    with serving(served.layer) as site:
        site.backend = served.backend
        yield site


@pytest.fixture
def run(cluster, tmp_path, monkeypatch, capsys):
    """Runs a command among gzipped shards as Excel saves them. Gives its status and its words."""
    monkeypatch.chdir(tmp_path)
    Path("schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    Path("reviews").mkdir()
    Path("reviews/_SUCCESS").touch()
    shards = [
        'zip,review,label\r\n007,"Fine, {zip}",x\r\n1e5,long,\r\n'.encode("utf-8-sig"),
        "Review\r\n\r\nreview;zip;city\r\nété;01234;Nîmes\r\nbien;1,50;\r\nlong;0;\r\n".encode(
            "cp1252"
        ),
    ]
    for number, content in enumerate(shards):
        Path(f"reviews/{number}.csv.gz").write_bytes(gzip.compress(content))

    def run(words):
        capsys.readouterr()
        cluster.backend.submissions.clear()
        status, said = main([*shlex.split(words), "--grpc", cluster.address]), capsys.readouterr()
        return status, said.out + said.err

    return run


@pytest.mark.parametrize("out", ["out.parquet", "out"])
def test_a_folder_of_spreadsheets_becomes_typed_parquet(run, cluster, out):
    assert run(f"batch {JOB} -o {out} --max-tokens 999")[0] == 0
    submissions = cluster.backend.submissions
    assert "Rate Fine, {zip}, of 007" in [
        byte_level_tokenizer().decode(s.prompt.ids) for s in submissions
    ]
    assert all("stars" in str(submission.task.grammar) for submission in submissions)
    table = pq.read_table(out)
    assert [(field.name, field.type) for field in table.schema][:11] == [
        *((name, pa.string()) for name in ("zip", "review", "label", "city", "label_2")),
        ("stars", pa.int64()),
        ("score", pa.float64()),
        ("sure", pa.bool_()),
        ("tags", pa.list_(pa.string())),
        ("more", pa.struct({"any": pa.string()})),
        ("generated_text", pa.string()),
    ]
    assert table.select(list(FIELDS)).to_pylist() == [{**FIELDS, "more": {"any": "[1]"}}] * 5
    frame = pd.read_parquet(out)
    assert list(frame["zip"]) == ["007", "1e5", "01234", "1,50", "0"]
    assert (frame["review"][2], frame["city"][2], frame["stars"].sum()) == ("été", "Nîmes", -10)


def test_text_formats_hold_the_fields_too(run):
    for out in ("out.jsonl", "out.csv"):
        run(f"batch {JOB} -o {out}")
    assert FIELDS.items() <= read_output(Path("out.jsonl"))[0].items()
    row = read_output(Path("out.csv"))[0]
    assert (row["stars"], row["sure"], row["tags"]) == ("-2", "true", '["a"]')


@pytest.mark.parametrize("out", OUTPUTS)
def test_rows_that_are_cut_short_fail_and_only_they_are_tried_again(run, cluster, out):
    job, path = f"{JOB} -o {out}", Path(out.split()[0])
    assert (
        "5 rows, 2 errors, 0 empty replies, 2 cut short" in run(f"batch {job} --max-tokens 150")[1]
    )
    before = read_output(path)
    assert before[1]["error"].startswith("reviews/0.csv.gz, line 3: the reply was cut short")
    assert before[1]["finish_reason"] == "length" and not before[1]["stars"]
    whole_shard = [(p, p.stat().st_mtime_ns) for p in path.glob("part-00001*")]
    assert "5 of 5 rows hold" in run(f"verify -i reviews -o {path}")[1]

    status, said = run(f"batch {job} --max-tokens 999")
    assert status == 2 and "give --retry-errors" in said
    for flags in ("--max-tokens 149", "--max-tokens 999 --temperature 0"):
        assert run(f"batch {job} --retry-errors {flags}")[0] == 2
    assert (
        "2 errors, 0 empty replies, 2 cut" in run(f"batch {job} --retry-errors --max-tokens 160")[1]
    )
    assert "5 of 5 rows hold" in run(f"verify -i reviews -o {path}")[1]
    assert (
        "0 errors, 0 empty replies, 0 cut" in run(f"batch {job} --retry-errors --max-tokens 999")[1]
    )
    assert [submission.task.max_tokens for submission in cluster.backend.submissions] == [999] * 2
    after = read_output(path)
    assert [after[n] for n in (0, 2, 3)] == [before[n] for n in (0, 2, 3)]
    assert int(after[1]["stars"]) == int(after[4]["stars"]) == -2
    assert whole_shard == [(p, p.stat().st_mtime_ns) for p, _ in whole_shard]
    assert "5 of 5 rows hold" in run(f"verify -i reviews -o {path}")[1]
    assert run(f"batch {job} --max-tokens 150")[0] == 0 and not cluster.backend.submissions


def test_verify_names_the_shard_and_the_field(run):
    run(f"batch {JOB} -o out --shard-rows 2 --output-format jsonl --max-tokens 999 --seed 1")
    shard = Path("out/part-00001-of-00003.jsonl")
    shard.write_text(shard.read_text().replace('"stars":-2', '"stars":5', 1))
    Path("out/part-00002-of-00003.jsonl").unlink()
    status, said = run("verify -i reviews -o out")
    assert status == 1 and "3 of 5 rows hold, 1 do not hold, 1 missing" in said
    assert (
        f"output {shard.name}, line 1 (input reviews/1.csv.gz, line 4): does not hold: stars"
        in said
    )
    assert "the job ran with shard_rows=2" in run("verify -i reviews -o out --shard-rows 3")[1]
    Path("out/.lockstep").rename("state")
    assert "3 of 5 rows hold" in run(f"verify {JOB} -o out --max-tokens 999 --seed 1")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--prompt-template {reveiw}", "0.csv.gz has no header .* did you mean 'review'"),
        ("--prompt-template {zip}{reveiw}", "0.csv.gz has no column 'reveiw'.* mean 'review'"),
        ("--prompt-template {zip}{label}", "1.csv.gz has no column 'label'"),
        ("-i rows.jsonl --prompt-template {review}", "rows.jsonl has no column .* 'reviews'"),
        ("--prompt-template {{review}}", "names no column"),
        ("--prompt-template {zip} --prompt-column zip", "does not go with prompt_column"),
        ("--prompt-column zip --schema absent.json", "--schema: cannot read absent.json"),
        ("--prompt-column zip --schema rows.jsonl", "rows.jsonl is not valid JSON.* line 2"),
        ("--prompt-column zip --schema odd.json", "the schema is refused"),
        ("--prompt-column zip --retry-errors", "needs an earlier job's state"),
        ("--prompt-column zip --shard-rows 5", "--shard-rows is for a folder"),
        ("--prompt-column zip --embed", "--embed needs a model that gives vectors"),
        ("--prompt-column zip --embed --max-tokens 5", "--max-tokens does not go with --embed"),
        ("--prompt-column zip --embed --chat", "embed does not go with chat"),
        ("--prompt-column zip --image-column photo", "0.csv.gz has no column 'photo'"),
    ],
)
def test_what_is_refused_before_any_work(run, cluster, words, cause):
    write_jsonl(Path("rows.jsonl"), [{"reviews": "a"}] * 2)
    Path("odd.json").write_text('{"type": "word"}')
    status, said = run(f"batch -i reviews -o out.csv {words}")
    assert status == 2 and re.search(cause, said), said
    assert not cluster.backend.submissions and not Path("out.csv").exists()


def test_one_of_a_cluster_s_models_is_picked_by_name(run):
    job = "batch -i reviews -o out.csv --prompt-column zip --served-model-name"
    status, said = run(f"{job} absent")
    assert status == 1 and "'absent' is not served" in said
    assert run(f"{job} scripted")[0] == 0


def test_a_log_gets_whole_lines_of_progress(monkeypatch, caplog):
    clock = iter([0, 5, 20, 21])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with caplog.at_level(logging.INFO, "lockstep"), progress.progress(Totals(100), 900) as show:
        for totals in (Totals(110), Totals(300, 2), Totals(1000, 3)):
            show(totals)
    assert caplog.messages == [
        "300 of 1000 rows, 2 errors, 10.0 rows/s, 0:01:10 left",
        "1000 of 1000 rows, 3 errors, 42.9 rows/s, 0:00:00 left",
    ]


@pytest.mark.parametrize(
    ("command", "chosen"), [("batch", None), ("verify", None), ("batch", "mimalloc")]
)
def test_arrow_takes_the_system_s_allocator_unless_the_user_chose_one(
    run, cluster, command, chosen, monkeypatch
):
    flags = f"{JOB} -o out/"
    if command == "verify":
        run(f"batch {flags}")
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    if chosen:
        monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", chosen)
    script = (
        "import sys; from lockstep.cli.main import main; main(sys.argv[1:]); "
        "print(sys.modules['pyarrow'].default_memory_pool().backend_name)"
    )
    arguments = [command, *shlex.split(flags), "--grpc", cluster.address]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert printed.split()[-1] == (chosen or "system")
