"""Draws of features on a real Ray, deployed in turn on one cluster that has two doors."""

import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import Client, Server
from tests.support.cluster.clusters import until
from tests.support.tenants import key_of
from tests.support.together.asks import ADMIN
from tests.support.together.draws import all_pairs, name_of, plain_options
from tests.support.together.play import EVERYONE, NAME, play

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.slow,  # Each rank takes seconds to start.
    pytest.mark.skipif(sys.platform != "linux", reason="shares ports"),
]

# As many features at once as two ranks can have.
CROWDED = {
    "family": "qwen3_5",
    "weights": "ct-nvfp4",
    "pages": "fp8_e4m3",
    "ranks": (1, 1),
    "speculation": "mtp",
    "adapters": True,
    "system prompt": True,
    "cache": "folder and memory",
    "room": "tight",
    "groups": "prefill",
    "audits": True,
    "rollout": None,
    "fault": None,
    "seed": 0,
}
# A lone group's requests are refused while it is rebuilt, and it cannot be drained.
OTHERS = [
    draw | {"groups": "two"} if draw["fault"] in ("kill", "drain") else draw
    for draw in all_pairs(os.environ.get("LOCKSTEP_FUZZ_SEED", "on Ray"))[::4]
]


class OnRay:
    """What `play` needs of a cluster."""

    def __init__(self, server):
        self._server = server
        self.http_url, self.grpc_address = server.http_url, server.grpc_address

    def deploy(self, options):
        self._server.deploy(served_model_name=NAME, reset=True, **options)
        groups = options.get("replicas", 1) + (options.get("prefill_replicas") or 0)
        until(lambda: self._states() == ["ready"] * groups, "its prefill groups serve too")

    def undeploy(self):
        if any(model["name"] == NAME for model in self._server.status()["models"]):
            self._server.undeploy(NAME)

    @contextlib.contextmanager
    def suffering(self, fault):
        """The fault comes once a group is seen at work, or else at the block's end."""
        is_over = threading.Event()

        def strike():
            while not (busy := [group for group in self._groups() if group["running"]]):
                if is_over.wait(0.005):
                    break
            if fault == "kill":
                os.kill((busy or self._groups())[0]["ranks"][-1]["pid"], signal.SIGKILL)
            else:
                self._server.scale(1, NAME)

        with ThreadPoolExecutor(1) as striker:
            struck = fault and striker.submit(strike)
            try:
                yield
            finally:
                is_over.set()
        if struck:
            struck.result()

    def reset_prefix_cache(self):
        with Client(self.grpc_address, key_of(ADMIN)) as client:
            client.training(NAME).reset_prefix_cache()

    def is_auditing(self):
        audits = self._server.status().get("audits", {})
        return audits.get("pending") or audits.get("open_cases")

    def _groups(self):
        return self._server.status()["groups"]

    def _states(self):
        return [group["state"] for group in self._groups()]


@pytest.fixture(scope="module")
def cluster(ray_address, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("together") / "tenants.yaml"
    entries = (f"- {{name: {name}, key: {key_of(name)}}}\n" for name in EVERYONE)
    tenants.write_text("tenants:\n" + "".join(entries))
    parked = plain_options(CROWDED | {"adapters": False}) | {"replicas": 0, "min_replicas": 0}
    doors = {"api_server_count": 2, "port": 0, "grpc_port": 0, "enable_training_routes": True}
    doors |= {"tenants": tenants, "admin_key": key_of(ADMIN)}
    with Server(**parked, **doors, address=ray_address, name="together") as server:
        yield OnRay(server)


@pytest.mark.parametrize("draw", [CROWDED, *OTHERS], ids=name_of)
def test_a_draw(draw, cluster, tmp_path):
    rose = play(draw, cluster, tmp_path)
    assert bool(rose["audits_total"]) == draw["audits"]
