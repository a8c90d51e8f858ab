"""`lockstep batch` as a user types it."""

import contextlib
import io
import json
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from lockstep.cli.main import main
from lockstep.cluster.batch.job import BatchJob
from lockstep.cluster.batch.storage.state import State, state_path
from lockstep.protos.errors import ConfigError
from tests.support.batches import prompts, read_output, seed_teller, write_jsonl
from tests.support.doors import serving, wait_until
from tests.support.models.checkpoints import tiny_checkpoint


@pytest.fixture
def files(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", prompts(100))
    return lambda name="out.jsonl": ["batch", "-i", str(source), "-o", str(tmp_path / name)]


def test_killed_and_run_again(files, tmp_path, capsys):
    model = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    flags = ["--model", str(model), "--device", "cpu", "--seed", "3", "--max-tokens", "24"]
    out = tmp_path / "out.jsonl"
    assert main([*files("whole.jsonl"), *flags]) == 0
    assert "100 rows, 0 errors" in capsys.readouterr().out

    slowly = ["--max-in-flight", "1", "--num-threads", "1"]
    with subprocess.Popen([sys.executable, "-m", "lockstep", *files(), *flags, *slowly]) as job:
        try:
            wait_until(lambda: job.poll() is not None or (out.exists() and out.stat().st_size))
        finally:
            job.kill()
    assert main([*files(), *flags]) == 0
    assert "saved by an earlier run" in capsys.readouterr().out
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()

    assert main([*files(), *flags, "--dtype", "bfloat16"]) == 2
    assert "dtype has changed" in capsys.readouterr().err
    weights = load_file(model / "model.safetensors")
    save_file({name: w * 2 for name, w in weights.items()}, model / "model.safetensors")
    assert main([*files(), *flags]) == 2
    assert "weights has changed" in capsys.readouterr().err


def test_a_job_resumes_with_the_encoding_that_its_state_names(tmp_path, capsys):
    source, out = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_bytes("prompt\nété\n".encode("cp850"))  # which passes for Windows-1252
    with serving(seed_teller().layer) as site:
        command = ["batch", "-i", str(source), "-o", str(out), "--grpc", site.address]
        assert main([*command, "--encoding", "cp850"]) == 0
        assert main(command) == 0
        assert "1 rows were saved by an earlier run" in capsys.readouterr().out
        assert [row["prompt"] for row in read_output(out)] == ["été"]

        out.unlink()  # a finished job may then be replaced, and is not resumed
        assert main(command) == 0
        assert [row["prompt"] for row in read_output(out)] == ["\u201at\u201a"]


def test_a_hint_is_logged_once(files, caplog):
    flags = ["--model", str(tiny_checkpoint()), "--max-tokens", "1", "--swap-space", "4"]
    assert main([*files(), *flags]) == 0
    assert caplog.text.count("swap_space has no effect") == 1


@pytest.mark.parametrize(
    ("flags", "by_first_release", "parser"),
    [
        ("", False, None),
        ("", True, "none"),
        ("--tool-call-parser mistral", True, "mistral"),
        ("--tool-call-parser none", False, "none"),
    ],
)
def test_a_resumed_job_keeps_its_parsers(
    files, tmp_path, monkeypatch, flags, by_first_release, parser
):
    command, started = [*files(), "--model", str(tiny_checkpoint()), "--device", "cpu"], []

    def stop(args):
        started.append(args.tool_call_parser)
        raise ConfigError("no engine is needed")

    monkeypatch.setattr("lockstep.runtime.service.Runtime", stop)
    monkeypatch.setattr(BatchJob, "_holds_work", lambda _: True)
    main([*command, *flags.split()])
    with contextlib.closing(State(state_path(tmp_path / "out.jsonl"))) as state:
        later = ("parsers_from_template", "enable_auto_tool_choice") * by_first_release
        state.put(settings={k: v for k, v in state.get("settings").items() if k not in later})
    for again in ("", flags, "--tool-call-parser hermes"):  # the last is refused
        main([*command, *again.split()])
    assert started[1:] == [parser, parser]


def test_against_a_cluster_that_restarts(files, tmp_path, capsys):
    first, second = seed_teller(), seed_teller()
    first.backend.step_s = 0.05
    with serving(first.layer, api_key="sesame") as site:
        assert main([*files(), "--grpc", site.address]) == 1
        assert "API key" in capsys.readouterr().err
        command = [*files(), "--grpc", site.address, "--api-key", "sesame", "--max-in-flight", "4"]
        job = subprocess.Popen([sys.executable, "-m", "lockstep", *command])
        wait_until(lambda: job.poll() is not None or len(first.backend.submissions) >= 8)
    with serving(second.layer, api_key="sesame", grpc_port=site.doors.grpc_port):
        assert job.wait() == 0
    rows = read_output(tmp_path / "out.jsonl")
    assert [(row["number"], row["error"]) for row in rows] == [(n, None) for n in range(100)]
    assert {submission.priority for submission in second.backend.submissions} == {1000}


def test_dry_run(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("id;Prompt\n1;Hi\n2;\n")
    assert main(["batch", "-i", str(tmp_path / "in.csv"), "--dry-run", "--chat"]) == 1
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["body"]["messages"] == [{"role": "user", "content": "Hi"}]
    assert second["error"].startswith("line 3: ")


def test_a_locale_that_lacks_the_letters(tmp_path, monkeypatch):
    source, out = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Zürich"}]), tmp_path / "é.csv"
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["batch", "-i", str(source), "--dry-run"]) == 0
    assert json.loads(printed.getvalue())["body"]["prompt"] == "Zürich"
    with serving(seed_teller().layer) as site:
        assert main(["batch", "-i", str(source), "-o", str(out), "--grpc", site.address]) == 0
    sys.stdout.flush()
    assert b"\\xe9.csv: 1 rows" in printed.getvalue()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--model"),
        (["--model", "m", "--temperature", "-1"], "temperature"),
        (["--model", "m", "--body", '{"top_q": 1}'], "top_q"),
        (["--model", "m", "--body", "{"], "--body"),
        (["--model", "m", "--priority", "1"], "--priority needs --grpc"),
        (["--model", "m", "--max-in-flight", "0"], "--max-in-flight"),
        (["--model", "m", "--max-in-flight", "65537"], "from 1 to 65536"),
        (["--model", "m", "--system-prompt", "\udce9"], "--system-prompt"),
        (["--model", "m", "--encoding", "runes"], "--encoding"),
        (["--model", "m", "-o", "out.xlsx"], ".parquet"),
        (["--model", "m", "-i", "absent.csv"], "cannot read absent.csv"),
        (["--model", "m", "--grpc", "127.0.0.1:0"], "--model does not go with --grpc"),
    ],
)
def test_bad_usage(files, capsys, flags, cause):
    assert main([*files(), *flags]) == 2
    assert cause in capsys.readouterr().err
