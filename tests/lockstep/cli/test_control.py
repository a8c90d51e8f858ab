"""The commands that show and change a cluster, against real doors with no cluster behind."""

import pytest

from lockstep.cli.main import main
from lockstep.cli.status import status_table
from tests.support.backends import scripted_layer
from tests.support.doors import serving

FILE = """\
port: 1
max-num-seqs: 7
models:
  - {model: a, served-model-name: chat, seed: 1}
  - {model: b}
"""


@pytest.fixture
def site():
    with serving(scripted_layer().layer) as site:
        yield site


@pytest.fixture
def run(site):
    return lambda *words: main([*map(str, words), "--url", site.url])


def test_a_deploy_sends_only_the_options_that_were_given(site, run, capsys):
    assert run("deploy", "org/a", "--served-model-name", "chat", "-tp", 2, "--reset") == 0
    assert run("deploy", "--served-model-name", "chat", "--no-enable-prefix-caching") == 0
    assert run("undeploy", "chat") == run("scale", 2, "--served-model-name", "chat") == 0
    assert site.monitor.changes == [
        ({"model": "org/a", "served_model_name": ["chat"], "tensor_parallel_size": 2}, True),
        ({"served_model_name": ["chat"], "enable_prefix_caching": False}, False),
        "chat",
    ]
    assert site.monitor.scaled_model == "chat" and "m: edition 2" in capsys.readouterr().out


def test_a_deploy_takes_one_entry_of_a_config_file(site, run, tmp_path, capsys):
    (path := tmp_path / "team.yaml").write_text(FILE)
    assert run("deploy", "--config", path) == 2
    assert "give --served-model-name chat or b" in capsys.readouterr().err
    assert run("deploy", "--config", path, "--served-model-name", "chat", "--seed", 2) == 0
    sent = {"model": "a", "served_model_name": ["chat"], "seed": 2, "max_num_seqs": 7}
    assert site.monitor.changes == [(sent, False)]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["broken"], 1, "was rolled back: no weights"),
        ([], 2, "give MODEL"),
        (["a", "--grpc-port", "1"], 2, "grpc_port is the same for the whole cluster"),
        (["a", "--replicas", "x"], 2, "replicas='x'"),
    ],
)
def test_a_deploy_that_fails_says_why(run, words, status, message, capsys):
    assert run("deploy", *words) == status
    assert message in capsys.readouterr().err


def test_status_shows_models_editions_and_tenants_and_their_text_stays_text():
    edition = {"edition": 1, "source": "org/a\x1b[2J", "version": "0123456789abcdef"}
    model = {"name": "chat", "state": "deploying", "replicas": 1, "queued": 3, **edition}
    model |= {"rollout": {**edition, "edition": 2, "step": "draining"}, "last_error": "a\nb"}
    group = {"state": "ready", "running": 0, "waiting": 0, "ranks": [], "model": "chat"}
    tenant = {"name": "search", "weight": 3.0, "in_flight": 5, "models": None}
    table = status_table(
        {
            "router": {"pid": 1},
            "stats": {"pid": 2},
            "groups": [{**group, "id": f"g{n}", "edition": n} for n in (1, 2)],
            "models": [model],
            "tenants": [{**tenant, "max_concurrent_requests": 8, "tokens_per_minute": None}],
        }
    )
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert "g2 ready 0 0 - (chat, edition 2)" in lines and "search 3 5 8 - all" in lines
    assert r"chat deploying 1 3 1 0123456789ab 'org/a\x1b[2J'" in lines
    assert any(line.startswith("rollout: draining (edition 2") for line in lines)
    assert all(line.isprintable() for line in lines)
