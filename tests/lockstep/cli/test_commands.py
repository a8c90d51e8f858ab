"""The commands as a user types them, against one served cluster."""

import io
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from lockstep.cli.main import main
from tests.support.cluster.clusters import get, until
from tests.support.models.checkpoints import chat_model
from tests.support.surface.reports import check_format

KEY = ["--api-key", "sesame"]


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, "-m", "lockstep.entrypoints.openai.api_server", *KEY]
    command += ["--model", chat_model(), "--port", "0", "--grpc-port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"HTTP (\S+), gRPC \S+:(\d+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            process.http, process.grpc = ["--url", found[1], *KEY], ["--grpc-port", found[2], *KEY]
            yield process
        finally:
            process.terminate()


@pytest.mark.cluster
class TestAgainstAServer:
    def test_generate(self, server, capsys):
        asked = ["--chat", "What is the capital of France?", "--temperature", "0"]
        assert main(["generate", *asked, *server.grpc]) == 0
        assert "Paris" in capsys.readouterr().out
        assert main(["generate", *asked, *server.grpc[:2]]) == 1
        assert "API key" in capsys.readouterr().err

    def test_a_seed_repeats_a_reply(self, server, capsys):
        replies = []
        for seed in "112":
            asked = ["Once", "--max-tokens", "8", "--temperature", "2", "--seed", seed]
            assert main(["generate", *asked, *server.grpc]) == 0
            replies.append(capsys.readouterr().out)
        assert replies[0] == replies[1] != replies[2]

    def test_chat_remembers_and_survives_a_refused_turn(self, server, capsys, monkeypatch):
        turns = ["My name is Anna.", "word " * 9000, "What is my name?"]
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(turns)))
        assert main(["chat", "--temperature", "0", "--max-tokens", "12", *server.grpc]) == 0
        shown = capsys.readouterr()
        assert "Anna" in shown.out.splitlines()[-1]
        assert "8192" in shown.err

    def test_at_a_terminal_ctrl_c_ends_a_reply_and_sigterm_the_chat(self, server):
        endless = ["--min-tokens", "4000", "--max-tokens", "4000"]
        command = [sys.executable, "-m", "lockstep", "chat", *endless, *server.grpc]
        keyboard, terminal = os.openpty()

        def running():
            report = json.loads(get(server.http[1] + "/status", KEY[1])[1])
            return report["groups"][0]["running"]

        with subprocess.Popen(command, stdin=terminal, stdout=subprocess.DEVNULL) as chat:
            for ending in (signal.SIGINT, signal.SIGTERM):
                os.write(keyboard, b"Tell a story.\n")
                until(running, "the reply begins")
                chat.send_signal(ending)
                until(lambda: not running(), "the request is freed")
        os.close(keyboard)
        os.close(terminal)
        assert chat.returncode == 130

    def test_status_at_the_grpc_port_says_so(self, server, capsys):
        assert main(["status", "--port", server.grpc[1]]) == 1
        assert capsys.readouterr().err.rstrip().isprintable()

    def test_status(self, server, capsys):
        assert main(["status", "--json", *server.http]) == 0
        (group,) = json.loads(capsys.readouterr().out)["groups"]
        assert main(["status", *server.http]) == 0
        assert re.search(rf"g0 +ready .* pid {group['ranks'][0]['pid']}", capsys.readouterr().out)

    def test_scale_reports_a_refusal(self, server, capsys):
        assert main(["scale", "0", *server.http]) == 1
        assert "replicas" in capsys.readouterr().err

    @pytest.mark.parametrize("door", ["http", "grpc"])
    def test_bench(self, server, door, tmp_path):
        target = server.http if door == "http" else ["--grpc", f"127.0.0.1:{server.grpc[1]}", *KEY]
        shape = [
            "--num-prompts",
            "5",
            "--input-len",
            "6",
            "--output-len",
            "4",
            "--length-spread",
            "0",
        ]
        files = ["--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.png")]
        assert main(["bench", *target, *shape, "--request-rate", "50", *files]) == 0
        check_format(tmp_path / "r.json", "serving")
        report = json.loads((tmp_path / "r.json").read_text())
        assert (report["completed"], report["errors"]) == (5, {})
        assert report["output_tokens_per_s"] * report["duration_s"] == pytest.approx(20)
        assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")

    def test_stop_ends_it_quietly(self, server, capsys):
        assert main(["stop", *server.http]) == 0
        log = server.stderr.read()
        assert server.wait() == 0
        assert all(line.startswith("INFO") for line in log.splitlines()), log
        assert "sesame" not in log
        assert main(["status", *server.http]) == 1
        assert "no cluster answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve", "model is required"),
        ("serve a --model b", "two models"),
        ("serve a -tp zero", "tensor_parallel_size"),
        ("serve a --skip-tokenizer-init", "skip_tokenizer_init"),
        ("serve a --config missing.yaml", "missing.yaml"),
        ("generate hi -tp 2", "--tensor-parallel-size needs --model"),
        ("generate hi --port 8001", "give --grpc-port"),
        ("generate hi --temperature -1", "temperature"),
        ("generate hi --seed x", "seed='x'"),
        ("bench --url http://127.0.0.1:1 --seed x", "seed='x'"),
        ("serve --served-model-name a b", "before any flag that takes a list"),
        ("status --port 65536", "port=65536"),
        ("status --url a", "expected http://"),
        ("stop --port 1 --name x", "give one of"),
        ("bench --model a --request-rate 3", "--request-rate is for --url"),
        ("bench --url http://127.0.0.1:1 -tp 2", "is for an offline run"),
        ("bench --model a --json no/such/folder.json", "--json"),
    ],
)
def test_bad_usage_is_one_line(words, message, capsys):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve a --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("batch -i a -o b --temprature=0", "did you mean --temperature?"),
        ("chat gpt2", "[--model MODEL]"),
    ],
)
def test_an_unknown_argument_gets_advice(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 2
    assert "hold a conversation" in capsys.readouterr().err


def test_the_command_line_imports_nothing_heavy():
    script = (
        "import sys, lockstep.cli.main as m; m.build_parser().format_help();"
        "print(*{'torch', 'ray', 'grpc', 'transformers', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
