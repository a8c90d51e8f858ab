"""Clusters on a Ray that already runs, and that outlives them."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lockstep import Client, SamplingParams
from lockstep.cluster.launch.launcher import attach, launch
from lockstep.protos.errors import ModelError, StartupError
from tests.support.cluster.clusters import (
    Served,
    all_ready,
    cluster_config,
    is_gone,
    listen,
    listen_to_all,
    rank_pids,
    until,
)
from tests.support.cluster.shared_ray import run_as_driver
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.cluster

REQUESTS = [
    (
        "The user asks a question. " * (1 + 5 * n),
        SamplingParams(max_tokens=24, ignore_eos=True, logprobs=3, temperature=n % 2, seed=n),
    )
    for n in range(8)
]

LEFT_ON_RAY = """
    tables = ray.util.placement_group_table().values()
    held = [table["name"] for table in tables if table["state"] != "REMOVED"]
    print(json.dumps(sorted(held + ray.util.list_named_actors())))
"""


@pytest.fixture(scope="module")
def detached(ray_address):
    """One rank, whose launcher has gone."""
    config = cluster_config(tiny_checkpoint(), address=ray_address, name="one", detach=True)
    launch(config).close()
    with attach(ray_address, "one") as cluster:
        yield cluster
        cluster.stop()


@pytest.fixture(scope="module")
def expected(detached):
    with Client(detached.grpc_address) as client:
        streams = [listen(client, *request) for request in REQUESTS]
    assert all(len(heard.logprobs) == 24 for heard in streams)
    return streams


@pytest.mark.parametrize(
    ("size", "threads", "link"),
    [
        (2, None, "shared memory"),
        pytest.param(3, None, "shared memory", marks=pytest.mark.slow),
        (2, 2, "gloo"),
    ],
)
def test_tokens_and_logprobs_are_those_of_one_rank(
    ray_address, expected, size, threads, link, caplog
):
    """Ranks that claim two CPUs each cannot share a node."""
    caplog.set_level("INFO", "lockstep")
    config = cluster_config(
        tiny_checkpoint(), address=ray_address, tensor_parallel_size=size, num_threads=threads
    )
    with launch(config) as cluster, Client(cluster.grpc_address) as client:
        assert listen_to_all(client, REQUESTS) == expected
        assert listen_to_all(client, REQUESTS) == expected  # cached
        pids = rank_pids(cluster.status())
    assert f"{size} ranks over {link}" in caplog.text
    until(lambda: all(map(is_gone, pids)), "the ranks are gone")


def test_refusals_say_why(ray_address, detached, tmp_path):
    broken = shutil.copytree(tiny_checkpoint(), tmp_path / "broken")
    (broken / "config.json").write_text(
        (broken / "config.json")
        .read_text()
        .replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )

    def launching(model=None, **options):
        config = cluster_config(model or tiny_checkpoint(), address=ray_address, **options)
        return pool.submit(launch, config)

    with ThreadPoolExecutor(4) as pool:
        refusals = {
            "'one' already runs": (StartupError, launching(name="one")),
            "No cluster named 'two'.* do: .*one": (
                StartupError,
                pool.submit(attach, ray_address, "two"),
            ),
            "need 6 CPU.* has 6.* only 2 of them fit": (
                StartupError,
                launching(name="big", replicas=3, num_threads=2),
            ),
            r"layers\.2\.": (ModelError, launching(broken, name="broken", detach=True)),
        }
        for words, (kind, refusal) in refusals.items():
            with pytest.raises(kind, match=words):
                refusal.result()
    left = run_as_driver(ray_address, LEFT_ON_RAY)
    assert left == [
        f"one/g0#0 ({tiny_checkpoint()})",
        "one/g0/rank0#1",
        "one/router#1",
        "one/stats#1",
        "one/supervisor",
    ]


def test_a_caller_s_own_ray_is_used_and_too_few_gpus_are_refused_with_both_numbers(ray_address):
    code = f"""
        from lockstep.cluster.launch.launcher import launch
        from lockstep.protos import config as c
        from lockstep.protos.errors import StartupError
        try:
            launch(c.ClusterConfig(
                c.ModelConfig({str(tiny_checkpoint())!r}),
                c.GroupConfig(3, c.DeviceConfig("cuda")),
                doors=c.DoorConfig(port=0, grpc_port=0),
                deployment=c.DeploymentConfig(replicas=3),
            ))
        except StartupError as error:
            print(json.dumps([str(error), ray.cluster_resources()["GPU"]]))
    """
    message, gpus_after = run_as_driver(ray_address, code)
    assert "need 9 GPU(s), 1 each, and Ray has 8" in message
    assert gpus_after == 8


def test_groups_trade_seats_for_nvlink_peers_and_give_them_all_back(ray_address):
    """Ray's own bundles and GPU ids, with bridges (0-3, 1-2) that cut across its order."""
    code = """
        import asyncio, dataclasses
        from lockstep.cluster.supervision.placement.nvlink import read_gpu
        from lockstep.cluster.supervision.placement.placer import Placer
        from lockstep.cluster.supervision.placement.resources import RankDemand

        def probe():
            gpu = read_gpu()
            return dataclasses.replace(gpu, peers=frozenset({str(3 - int(gpu.id))}))

        def held():
            tables = ray.util.placement_group_table().values()
            return sum(t["name"].startswith("gpus/") and t["state"] != "REMOVED" for t in tables)

        async def main():
            ray.util.placement_group([{"GPU": 4}], name="other").wait(240)  # leaves one node
            placer = Placer("gpus", RankDemand("GPU", 1), 2, probe)
            reserved = [placer.reserve(slot) for slot in range(2)]
            await placer.wait_placed(sum(reserved, []), patient=True)
            groups = await placer.pair(reserved)
            task = ray.remote(num_cpus=0, num_gpus=1)(probe)
            ids = [
                sorted([(await task.options(scheduling_strategy=s.strategy).remote()).id for s in g])
                for g in groups
            ]
            placer.release(groups[0])
            again = placer.reserve(0)
            counts = [held()]
            placer.release(again)
            placer.release(groups[1])
            print(json.dumps([sorted(ids), again == groups[0], counts + [held()]]))

        asyncio.run(main())
    """  # noqa: E501
    assert run_as_driver(ray_address, code) == [[["0", "3"], ["1", "2"]], True, [2, 0]]


def test_a_detached_cluster_grows_without_its_launcher_and_stops_clean(ray_address, detached):
    detached.scale(2)
    status = all_ready(detached, 2)
    attach(ray_address, "one").stop()
    assert detached.wait()
    assert run_as_driver(ray_address, LEFT_ON_RAY) == []
    pids = [*rank_pids(status), *(status[k]["pid"] for k in ("router", "stats", "supervisor"))]
    until(lambda: all(map(is_gone, pids)), "every actor is gone")


def test_ranks_get_the_launcher_s_hub_settings_and_no_log_has_the_token(ray_address, tmp_path):
    """The model is in no cache but the launcher's, which is named by a relative path."""
    repo, commit, token = tmp_path / "hf/hub/models--nobody--tiny", "a" * 40, "hf_" + "secret" * 5
    shutil.copytree(tiny_checkpoint(), repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    settings = {"HF_HOME": "hf", "HF_HUB_CACHE": "hf/hub", "HF_HUB_OFFLINE": "1", "HF_TOKEN": token}
    ours = {k: v for k, v in os.environ.items() if k.startswith("RAY_")} | settings
    arguments = ("nobody/tiny", "--address", ray_address, "--name", "hub")
    with Served(
        tmp_path, *arguments, environment=ours | {"LOCKSTEP_LOGGING_LEVEL": "DEBUG"}
    ) as served:
        served.wait_ready()
        served.process.terminate()
        assert served.wait_clean_exit() == 0
    logs = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).parent.glob("session_latest/logs/**/*")
    texts = [served.log(), *(path.read_text(errors="replace") for path in logs if path.is_file())]
    assert len(texts) > 5 and not any(token in text for text in texts)
