"""`lockstep serve` with tenants and several doors, on a real Ray."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from lockstep import Client, SamplingParams, Server, UnavailableError
from tests.support.cluster.clusters import PATIENCE_S, Served, get, listen, until
from tests.support.cluster.scrapes import samples
from tests.support.cluster.shared_ray import run_as_driver
from tests.support.cluster.traffic import check_each_is_of_one_edition, replies_to, streaming
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.poolers import random_pooler
from tests.support.tenants import key_of

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(sys.platform != "linux", reason="shares ports"),
]

PARAMS = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
ADMIN = key_of("admin")


def write_tenants(path, *names):
    path.write_text("tenants:\n" + "".join(f"- {{name: {n}, key: {key_of(n)}}}\n" for n in names))


def client_at(address, who, door_pid):
    """A client whose connection the kernel gave to this door."""
    port = int(address.rpartition(":")[2])

    def peers():
        found = psutil.Process(door_pid).net_connections("tcp")
        return {each.raddr for each in found if each.laddr.port == port and each.raddr}

    def connect():
        before, client = peers(), Client(address, key_of(who))
        try:
            client.model_info()
        except UnavailableError:  # The kernel gave it to a door that was dying.
            return client.close()
        return client if peers() - before else client.close()

    return until(connect, "a connection reaches that door")


@pytest.mark.parametrize("loses_router", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_doors_come_back_and_follow_the_tenants_file_and_no_key_is_shown(tmp_path, loses_router):
    write_tenants(tenants := tmp_path / "tenants.yaml", "ann")
    words = ("--tenants", tenants.name, "--api-server-count", 2, "--enable-log-requests")
    environment = {"LOCKSTEP_ADMIN_KEY": ADMIN}
    with Served(tmp_path, tiny_checkpoint(), *words, environment=environment) as served:
        served.wait_ready()

        def status():
            code, text = get(served.http_url + "/status", ADMIN)
            return json.loads(text) if code == 200 else {"doors": [{"pid": None}]}

        def door_pids(without):
            pids = {door["pid"] for door in status()["doors"]}
            return pids.isdisjoint({None, *without}) and pids

        def admits(name):
            return {get(served.http_url + "/v1/models", key_of(name))[0] for _ in range(8)} == {200}

        def has_counted(tokens):
            return f'tenant="ann"}} {tokens}.0' in get(served.http_url + "/metrics", ADMIN)[1]

        lost, kept = door_pids([])
        with client_at(served.grpc_address, "ann", lost) as doomed:
            expected = listen(doomed, "Hi", PARAMS).token_ids
            until(lambda: has_counted(8), "the router has the door's counts")
            os.kill(lost, signal.SIGKILL)
        with client_at(served.grpc_address, "ann", kept) as survivor:
            heard = listen(survivor, "Hi", PARAMS)
        assert heard.token_ids == expected
        pids = until(lambda: door_pids([lost]), "the door is back")
        assert kept in pids

        write_tenants(tenants, "ann", "bob")
        until(lambda: "2 tenants" in served.log(), "the change is seen")
        assert admits("bob")
        tenants.write_text(f"tenants:\n- name: eve\n  key:{key_of('eve')}\n  weight: 1\n")
        until(lambda: "stay as they were" in served.log(), "the broken file is seen")
        served.process.send_signal(signal.SIGHUP)
        until(lambda: served.log().count("stay as they were") == 2, "SIGHUP reads it again")

        if loses_router:
            os.kill(status()["router"]["pid"], signal.SIGKILL)
            until(lambda: door_pids(pids), "the new router has doors")
        assert admits("bob") and [row["name"] for row in status()["tenants"]] == ["ann", "bob"]
        until(lambda: has_counted(16), "both replies are counted")
        metrics = get(served.http_url + "/metrics", ADMIN)[1]

        (scratch,) = (path for path in served.traces.files() if path.is_dir())
        logs = [p for p in Path(scratch).rglob("*") if p.is_file() and "logs" in p.parts]
        shown = [served.log(), metrics, json.dumps(status())]
        shown += [log.read_text(errors="replace") for log in logs]
        assert any("door1#" in text for text in shown)
        assert not any("-0123456789" in text for text in shown)

        stop = [sys.executable, "-m", "lockstep", "stop", "--url", served.http_url]
        assert (
            subprocess.run([*stop, "--api-key", key_of("ann")], timeout=PATIENCE_S).returncode == 1
        )
        subprocess.run([*stop, "--admin-key", ADMIN], check=True, timeout=PATIENCE_S)
        assert served.wait_clean_exit() == 0


@pytest.mark.slow
def test_new_weights_a_rollout_and_an_embedder_reach_every_door(tmp_path):
    write_tenants(tenants := tmp_path / "tenants.yaml", "ann", "bob")
    requests = [(f"Story {n}:", replace(PARAMS, logprobs=0)) for n in range(2)]
    options = {"tenants": tenants, "admin_key": ADMIN, "api_server_count": 2, "device": "cpu"}
    options |= {"served_model_name": "chat", "enable_training_routes": True, "num_threads": 1}
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        server = enter(Server(tiny_checkpoint(), port=0, grpc_port=0, **options))
        one, other = (door["pid"] for door in server.status()["doors"])
        places = (("ann", one), ("bob", other), ("admin", other))
        ann, bob, admin = (enter(client_at(server.grpc_address, *place)) for place in places)
        told = {"ann": 0, "bob": 0}

        def replies():
            anns, bobs = (replies_to(client, requests, "chat") for client in (ann, bob))
            assert anns == bobs
            return anns

        for change in (
            lambda: admin.training("chat").update_weights(str(tiny_checkpoint(seed=1))),
            lambda: server.deploy(tiny_checkpoint(seed=2), served_model_name="chat"),
        ):
            before = replies()
            with streaming(ann, requests, "chat") as anns, streaming(bob, requests, "chat") as bobs:
                change()
            after = replies()
            assert before[0].fingerprints != after[0].fingerprints
            for name, heard in (("ann", anns), ("bob", bobs)):
                check_each_is_of_one_edition(heard, before, after)
                told[name] += PARAMS.max_tokens * (2 * len(requests) + sum(map(len, heard)))
        counted = samples(get(server.http_url + "/metrics", ADMIN)[1].encode())
        assert {name: counted[f"tenant_generation_tokens_total/{name}"] for name in told} == told

        server.deploy(random_pooler("bert")[0], served_model_name="embed")
        texts = [f"Text {n}" for n in range(3)]
        anns, bobs = (
            [each.outputs.embedding for each in client.embed(texts, model="embed")]
            for client in (ann, bob)
        )
        assert anns == bobs and len(set(map(tuple, anns))) == len(texts)


@pytest.mark.slow
def test_a_detached_cluster_follows_the_file_and_spreads_its_doors(tmp_path, ray_address):
    write_tenants(tenants := tmp_path / "tenants.yaml", "ann")
    # The nodes are on loopback, and the doors would take every address of a real one.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lockstep.options.configure._EVERY_ADDRESS", ("127.0.0.1",))
        server = Server(
            tiny_checkpoint(),
            device="cpu",
            port=0,
            grpc_port=0,
            name="team",
            address=ray_address,
            detach=True,
            tenants=tenants,
            admin_key=ADMIN,
            api_server_count=2,
            spread_api_servers=True,
        )
    try:
        write_tenants(tenants, "bob")
        until(lambda: get(server.http_url + "/version", key_of("ann"))[0] == 401, "ann is out")
        with Client(server.grpc_address, key_of("bob")) as client:
            assert len(client.generate("Hi", PARAMS).outputs[0].token_ids) == 8
        code = """
            from ray._private.state import actors
            print(json.dumps([a for a in actors().values() if "team/" in a["Name"]], default=str))
        """
        actors = run_as_driver(ray_address, code)
        nodes = {actor["Address"]["NodeID"] for actor in actors if "/door" in actor["Name"]}
        assert len(nodes) == 2 and "-0123456789" not in json.dumps(actors)
    finally:
        server.stop()
    with pytest.raises(UnavailableError):
        server.status()
