"""Serves one draw on a cluster, and holds its replies and its counters to the promises."""

import contextlib
import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tests.support.cluster.clusters import get, until
from tests.support.tenants import key_of
from tests.support.together.asks import ADMIN, MOST_TOKENS, TENANTS, draw_asks, plain_answers
from tests.support.together.callers import abandon, send
from tests.support.together.draws import options_of, plain_options

NAME = "m"
QUITTER = "eve"  # The tenant whose requests are abandoned, and who is never told their usage.
EVERYONE = (*TENANTS, QUITTER)

_ONE_RANK = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "replicas": 1}
_ONE_RANK |= dict.fromkeys(
    ("prefill_replicas", "prefill_min_tokens", "prefill_tensor_parallel_size")
)
_SAMPLE = re.compile(r"^lockstep:(\w+)\{(.*)\} (\S+)$", re.MULTILINE)


def metrics_of(server):
    """Each value but the buckets', summed over the models: under its name, and `name/label`."""
    status, text = get(server.http_url + "/metrics", key_of(ADMIN))
    assert status == 200, text
    found = Counter()
    for name, labels, value in _SAMPLE.findall(text):
        if not name.endswith("_bucket"):
            own = re.findall(r'(?<!model_name)="([^"]*)"', labels)
            for key in {name, "/".join([name, *own])}:
                found[key] += float(value)
    return found


def usage_of(asks, answers):
    """What the tenants' counters must rise by."""
    told = Counter()
    for ask, answer in zip(asks, answers, strict=True):
        tenant = "default" if ask.who == ADMIN else ask.who
        told[f"tenant_prompt_tokens_total/{tenant}"] += answer.prompt_tokens
        told[f"tenant_generation_tokens_total/{tenant}"] += answer.completion_tokens
    return told


def play(draw, cluster, folder, apis=None):
    """Send a request through so many `apis` at once, twice, and give how much each counter rose."""
    adapters = ("adapter0", "adapter1") * draw["adapters"]
    asks = draw_asks(random.Random(draw["seed"]), draw["family"], adapters)[:apis]
    expected, told = plain_answers(plain_options(draw), asks), Counter()
    options = options_of(draw, folder, max(each.prompt_tokens for each in expected) + MOST_TOKENS)

    def wave(abandoned=()):
        with ThreadPoolExecutor(len(asks) + len(abandoned)) as callers:
            leaving = [callers.submit(abandon, cluster, NAME, ask) for ask in abandoned]
            answers = list(callers.map(lambda ask: send(cluster, NAME, ask), asks))
        for each in leaving:
            each.result()
        told.update(usage_of(asks, answers))
        return answers

    def check(answers, when):
        for ask, answer, plain in zip(asks, answers, expected, strict=True):
            assert answer == plain, f"{when}, {ask}\ngot {answer}\nand not {plain}"

    before = metrics_of(cluster)
    try:
        if draw["rollout"] == "new options":
            cluster.deploy(plain_options(draw))
            with ThreadPoolExecutor(1) as deployer:
                check(wave(), "before the rollout")  # The new groups are examined on these.
                deploying = deployer.submit(cluster.deploy, options)
                check(wave(), "during the rollout")
                deploying.result()
        else:
            if draw["rollout"] == "new weights":  # They leave their pages in the folder.
                cluster.deploy(options | _ONE_RANK | {"model": plain_options(draw, 1)["model"]})
                assert wave()[0].fingerprint != expected[0].fingerprint
            cluster.deploy(options)

        abandoned = [replace(ask, who=QUITTER) for ask in asks if draw["fault"] == "cancel"]
        with cluster.suffering(draw["fault"] if not abandoned else None):
            check(wave(abandoned), "at first")
        if draw["cache"] == "damaged folder":
            damage_pages(folder)
        if draw["cache"] in ("folder", "damaged folder"):
            cluster.reset_prefix_cache()
        check(wave(), "the second time")
        until(lambda: not cluster.is_auditing(), "the audits are done")
        return _check_counters(cluster, before, told, draw)
    finally:
        cluster.undeploy()


def damage_pages(folder):
    """Flip a bit of every third record. Its group may meanwhile sweep it away."""
    for path in sorted(folder.glob("*/[!n]*/*"))[::3]:
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            data = file.read()
            file.seek(-1, os.SEEK_END)
            file.write(bytes([data[-1] ^ 0x40]))


def _check_counters(cluster, before, told, draw):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")

    def settled():
        now = metrics_of(cluster)
        rose = now - before
        is_idle = not any(now[name] for name in gauges[: 2 if draw["system prompt"] else 3])
        return is_idle and not told - rose and rose

    rose = until(settled, "all is counted, and no page is held")
    assert {name: rose[name] for name in told} == told
    for kind in ("prompt", "generation"):
        assert rose[f"{kind}_tokens_total"] == rose[f"tenant_{kind}_tokens_total"]
    assert not rose["audit_mismatches_total"] and not rose["kv_pages_not_loaded_total/foreign"]
    assert rose["group_failures_total"] <= (draw["fault"] == "kill")
    assert draw["cache"] == "damaged folder" or not rose["kv_pages_not_loaded_total/damaged"]
    return rose
