"""What `lockstep generate` and `lockstep chat` read and print, over a scripted model."""

import io
import sys

import pytest

from lockstep.cli.main import main
from lockstep.protos.config import RequestConfig
from tests.support.backends import scripted_layer
from tests.support.doors import serving


@pytest.fixture(scope="module")
def target():
    script, config = "<think>Hm\x1b[2J</think>Yes\x07\tno", RequestConfig(reasoning_parser="qwen3")
    with serving(scripted_layer(script, config).layer) as site:
        yield ["--grpc-port", str(site.doors.grpc_port)]


@pytest.mark.parametrize(("command", "status"), [("generate -", 1), ("chat", 0)])
def test_input_that_does_not_decode_is_refused(target, command, status, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nHi\n"), "utf-8"))
    assert main([*command.split(), *target]) == status
    shown = capsys.readouterr()
    assert shown.err.startswith("lockstep: ")
    assert ("Yes" in shown.out) == (command == "chat")


@pytest.mark.parametrize(
    ("terminal", "expected"),
    [("stdout", ("Yes\\x07\tno\n", "Hm\x1b[2J")), ("stderr", ("Yes\x07\tno\n", "Hm\\x1b[2J"))],
)
def test_only_a_terminal_is_spared_control_characters(
    target, terminal, expected, monkeypatch, capsys
):
    monkeypatch.setattr(getattr(sys, terminal), "isatty", lambda: True)
    assert main(["generate", "--chat", "Hi", *target]) == 0
    assert tuple(capsys.readouterr()) == expected
