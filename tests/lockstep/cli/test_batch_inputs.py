"""`lockstep batch` drops no input, mixes no models, and counts the rows that it cut short."""

import dataclasses
import datetime
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lockstep.cli.main import build_parser, main
from lockstep.protos.model import Adapter, FileDigest, TokenizerSpec
from lockstep.workers.loading.version import model_version
from tests.support.backends import scripted_bundle, scripted_layer
from tests.support.batches import prompts, read_output, seed_teller, write_jsonl
from tests.support.doors import serving

DAY = datetime.date(2020, 1, 2)


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """Runs the command in `tmp_path` against a scripted cluster, and returns its status."""
    monkeypatch.chdir(tmp_path)

    def run(words, served=None):
        with serving((served or seed_teller()).layer) as site:
            return main(["batch", *words.split(), "--grpc", site.address])

    return run


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.parquet"])
def test_every_input_is_read_in_turn_and_the_job_resumes(batch, capsys, out):
    pq.write_table(pa.table({"prompt": ["a", "b"], "kind": ["x", "y"]}), "a.parquet")
    Path("b.csv").write_bytes("prompt,city\nété,Nîmes\n,Paris\n".encode("cp1252"))
    Path("empty.jsonl").touch()
    write_jsonl(Path("c.jsonl"), [{"prompt": "c"}])
    words = f"-i a.parquet -i b.csv empty.jsonl --input-file=c.jsonl -o {out}"
    assert batch(words) == 0
    rows = read_output(Path(out))
    assert [row["prompt"] for row in rows] == ["a", "b", "été", "", "c"]
    assert (rows[1]["kind"], rows[2]["city"]) == ("y", "Nîmes")
    assert rows[3]["error"].startswith("b.csv, line 3: ")
    assert len({row["generated_text"] for row in rows}) == 5  # no two rows share a seed
    assert batch(words) == 0 and "5 rows were saved" in capsys.readouterr().out
    assert batch(f"-i c.jsonl b.csv empty.jsonl a.parquet -o {out}") == 2
    assert "the input has changed" in capsys.readouterr().err


def test_parquet_files_keep_the_types_on_which_they_agree(batch):
    one = {"prompt": ["a"], "day": [DAY], "size": pa.array([1], pa.int8()), "mixed": [1]}
    two = {"mixed": ["x"], "size": [2**40], "day": [None], "prompt": ["b"], "tags": [[1]]}
    pq.write_table(pa.table(one), "a.parquet")
    pq.write_table(pa.table(two), "b.parquet")
    assert batch("-i a.parquet -i b.parquet -o out.parquet") == 0
    kept = pq.read_table("out.parquet", columns=["day", "size", "mixed", "tags"]).to_pydict()
    assert list(kept.values()) == [[DAY, None], [1, 2**40], ["1", "x"], [None, [1]]]


@pytest.mark.parametrize(
    ("second", "words", "cause"),
    [
        ({"custom_id": 1, "prompt": "b"}, "b.jsonl", "a.jsonl: line 1 and b.jsonl: line 1 have"),
        ({"body": {"prompt": "b"}}, "b.jsonl", "b.jsonl holds OpenAI's requests"),
        ({"text": "b"}, "b.jsonl", "b.jsonl: no row has a value"),
        ({"prompt": "b"}, "b.jsonl a.jsonl", "a.jsonl is given twice"),
        ({"prompt": "b"}, "c.jsonl", "cannot read c.jsonl"),
        ({"prompt": "b"}, "b.jsonl -o b.jsonl", "b.jsonl is the input"),
    ],
)
def test_inputs_that_do_not_go_together_are_refused(batch, capsys, second, words, cause):
    write_jsonl(Path("a.jsonl"), [{"custom_id": 1, "prompt": "a"}])
    write_jsonl(Path("b.jsonl"), [second])
    assert batch(f"-o out.jsonl -i a.jsonl {words}") == 2
    assert cause in capsys.readouterr().err


def test_no_repeated_flag_drops_a_value_in_silence(batch, capsys):
    parse = build_parser().parse_args
    words = 'serve --lora-modules a=x --lora-modules b=y c=z --hf-overrides {"a":1} '
    given = parse((words + '--hf-overrides {"b":2} --port 1 --port 1').split())
    assert (given.lora_modules, given.hf_overrides) == (["a=x", "b=y", "c=z"], {"a": 1, "b": 2})
    assert not capsys.readouterr().err
    assert parse(["serve", "--api-key", "sesame", "--api_key=simsim"]).api_key == "simsim"
    said = capsys.readouterr().err
    assert "--api-key is given more than once" in said and "sesame" not in said

    write_jsonl(Path("in.jsonl"), prompts(1))
    served = seed_teller()
    assert batch('-i in.jsonl -o o.csv --body {"top_p":0.5} --body {"min_p":0.25}', served) == 0
    assert [(s.task.top_p, s.task.min_p) for s in served.backend.submissions] == [(0.5, 0.25)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "retrained"}, "other weights"),
        ({"adapters": {"poet": Adapter("poet", None, "retrained")}}, "adapters has changed"),
    ],
)
def test_a_cluster_with_other_weights_does_not_resume_a_job(batch, capsys, change, cause):
    write_jsonl(Path("in.jsonl"), prompts(3))
    first = dataclasses.replace(scripted_bundle(), adapters={"poet": Adapter("poet", None, "1")})
    for bundle, status in [(first, 0), (dataclasses.replace(first, **change), 2), (first, 0)]:
        assert batch("-i in.jsonl -o out.jsonl", scripted_layer(bundle=bundle)) == status
    assert cause in capsys.readouterr().err


def test_the_digest_that_stored_jobs_hold_never_changes():
    tokenizer = TokenizerSpec("{}", {"default": "t"}, {"eos_token": "e"}, 0)
    digest = model_version(scripted_bundle().model, tokenizer, [FileDigest("w", "1", (0, 0, 0, 0))])
    assert digest[:16] == "babf883c8200adf9"


def test_the_summary_counts_rows_that_were_cut_short(batch, capsys):
    limits = [{"max_tokens": 1}, {"max_tokens": 1, "n": 2}, {"max_tokens": 99}, {"max_tokens": 0}]
    write_jsonl(Path("in.jsonl"), [{"body": {"prompt": "a", **limit}} for limit in limits])
    for _ in ("run", "resumed"):
        assert batch("-i in.jsonl -o out.jsonl") == 0
        assert "0 errors, 1 empty replies, 2 cut short\n" in capsys.readouterr().out


def test_the_summary_counts_lines_that_were_skipped(batch, capsys):
    Path("in.csv").write_text("March\nprompt\na\nprompt\nb\n")
    assert batch("-i in.csv -o out.jsonl") == 0
    assert "2 lines of the input were skipped" in capsys.readouterr().out


def test_an_earlier_release_s_rows_are_not_claimed_to_be_whole(batch, capsys):
    shutil.copytree(Path(__file__).parents[2] / "cluster/batch/format_2", ".", dirs_exist_ok=True)
    assert batch("-i rows.jsonl -o out.jsonl") == 0
    assert "(not counting 2 rows that an earlier release saved)" in capsys.readouterr().out
