"""The figures of `lockstep status --watch`, from real expositions."""

import json
import time

import pytest

from lockstep.cli import control
from lockstep.cli.main import main
from lockstep.cli.watch import WINDOW_S, Window, figures_table
from lockstep.cluster.stats import catalog
from lockstep.cluster.stats.exposition import Exposition
from lockstep.protos.config import CacheConfig
from lockstep.protos.errors import UnavailableError
from lockstep.protos.stats import Gauges

GAUGES = Gauges(running=3, waiting=2, used_pages=1, num_pages=8)


def scrape(generated, gaps_s=(), prefix="lockstep"):
    totals = {"generation_tokens": generated, catalog.INTER_TOKEN.sum_key: sum(gaps_s) * 10**9}
    for key in map(catalog.INTER_TOKEN.key_for, gaps_s):
        totals[key] = totals.get(key, 0) + 1
    exposition = Exposition(prefix, "a: model")
    return (exposition.gauges(GAUGES, CacheConfig()) + exposition.totals(totals)).decode()


@pytest.mark.parametrize("prefix", ["lockstep", "vllm"])
def test_figures_are_of_the_window_alone(prefix):
    window, before = Window(), [30.0] * 500
    assert window.add(scrape(1000, before, prefix), 50.0)["per_second"] == {}
    gaps_s = [0.004] * 80 + [0.02] * 18 + [100.0] * 2
    figures = window.add(scrape(1100, before + gaps_s, prefix), 52.0)
    assert figures["per_second"]["generated_tokens"] == 50
    expected = {"mean": pytest.approx(sum(gaps_s) / 100), "p50": 0.005, "p90": 0.025, "p99": None}
    assert figures["latency_s"] == {"between_tokens": expected}
    table = " ".join(figures_table(figures).split())
    assert "3 running, 2 waiting (0 in the router), KV cache 12.5%" in table
    assert "between tokens 2.007 s <= 5 ms <= 25 ms off scale" in table


def test_old_traffic_leaves_the_window_and_a_restart_gives_no_negative_rate():
    window = Window()
    window.add(scrape(0), 0.0)
    window.add(scrape(100), 1.0)
    assert window.add(scrape(100), 1 + WINDOW_S)["per_second"]["generated_tokens"] == 0
    assert window.add(scrape(5), 2 + WINDOW_S)["per_second"] == {}


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_an_outage_is_shown_and_waited_out(form, monkeypatch, capsys):
    group = {"id": "g0", "state": "failed", "running": 0, "waiting": 0, "ranks": []}
    report = {"router": {"pid": 1}, "stats": {"pid": 2}, "groups": [group | {"last_error": "x\ny"}]}
    answers = iter([report, UnavailableError("gone"), report, KeyboardInterrupt()])

    def status(_):
        if isinstance(answer := next(answers), BaseException):
            raise answer
        return dict(answer)

    monkeypatch.setattr(control.ControlClient, "status", status)
    monkeypatch.setattr(control.ControlClient, "metrics", lambda _: scrape(0))
    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert main(["status", "--watch", "--port", "1", *form]) == 130
    shown = capsys.readouterr().out
    if form:
        assert [json.loads(line).get("error") for line in shown.splitlines()] == [
            None,
            "gone",
            None,
        ]
    else:
        assert (shown.count(r"last error: 'x\ny'"), shown.count("gone")) == (2, 1)


@pytest.mark.parametrize("seconds", ["0", "nan", "1e9"])
def test_the_interval_has_a_range(seconds, capsys):
    assert main(["status", "--watch", seconds, "--port", "1"]) == 2
    assert "0.1 to 3600" in capsys.readouterr().err
