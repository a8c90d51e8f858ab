"""All that a soak does to its cluster. Each fault returns once the cluster is whole again."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from soaking.menu import ADAPTERS, CHAT, RARE, write_tenants

from lockstep import Client, SamplingParams
from lockstep.protos.text.sampling import StructuredOutputsParams
from tests.support.cluster.clusters import CHECKOUT, get, listen, rank_pids, until
from tests.support.tenants import key_of
from tests.support.together.asks import ADMIN
from tests.support.together.play import QUITTER, damage_pages

KILLS = ("kill leader", "kill follower", "stop rank", "kill stats", "kill router")
OF_THE_HOST = (
    "remove token file",
    "crowd of idle clients",
    "change weights and scale",
    "kill grammar checker",
    "kill thrice under a request",
    "rewrite tenants",
)
OF_EVERYTHING = (
    "damage pages",
    "remove pages",
    "load adapter again",
    "wake a parked model",
    "kill door",
    "roll to new weights",
    "roll to new options",
)
# These need a launch of their own, which a test makes.
OF_A_LAUNCH = {
    "hub token on a shared Ray": "tests/cluster/end_to_end/test_shared_ray.py::"
    "test_ranks_get_the_launcher_s_hub_settings_and_no_log_has_the_token",
    "new LLM in a forked worker": "tests/lockstep/runtime/test_fork.py",
    "batch job loses its supervisor": "tests/cluster/end_to_end/test_hosts.py::"
    "test_a_batch_job_that_loses_its_own_supervisor_ends_with_the_cause",
}


def stage_launch(fault, report):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "--tb=short", OF_A_LAUNCH[fault]]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    report.events.append(fault)
    if done.returncode:
        report.problems.append(f"{fault}: {done.stdout}{done.stderr}")


def door_pids(status):
    return [door["pid"] for door in status.get("doors", ())]


def actor_pids(status):
    services = (status[name]["pid"] for name in ("router", "stats", "supervisor"))
    return {*rank_pids(status), *door_pids(status), *services}


class Faults:
    """A fault is the method of its name. One that cannot be staged here returns False."""

    def __init__(self, served, folder, menu, traffic, report, rng):
        self._served, self._folder, self._chat = served, folder, menu[CHAT]
        self._traffic, self._report, self._rng = traffic, report, rng
        self._edition, self.ranks = 0, self._chat.options["tensor_parallel_size"]

    def stage(self, fault):
        with self._traffic.disturbed():
            if getattr(self, fault.replace(" ", "_"))(self.healthy_status()) is not False:
                self._report.events.append(fault)

    def status(self):
        """None while no door or no supervisor answers."""
        code, text = get(self._served.http_url + "/status", key_of(ADMIN))
        return json.loads(text) if code == 200 else None

    def healthy_status(self):
        def healthy():
            time.sleep(0.25)
            if not (status := self.status()) or None in actor_pids(status):
                return None
            roles = [group["role"] for group in status["groups"] if group["model"] == CHAT]
            is_whole = roles.count("prefill") == self._chat.options.get("prefill_replicas", 0)
            return is_whole and all(g["state"] == "ready" for g in status["groups"]) and status

        return until(healthy, "the cluster is whole")

    def kill_leader(self, status):
        self._signal(self._some_ranks(status)[0])

    def kill_follower(self, status):
        self._signal(self._some_ranks(status)[-1])

    def stop_rank(self, status):
        self._signal(self._rng.choice(self._some_ranks(status)), signal.SIGSTOP)

    def kill_stats(self, status):
        self._signal(status["stats"]["pid"])

    def kill_router(self, status):
        with self._traffic.outage():
            self._signal(status["router"]["pid"])

    def kill_door(self, status):
        with self._traffic.outage():
            self._signal(self._rng.choice(door_pids(status)))

    def remove_token_file(self, status):
        """A group must be rebuilt without it. It can be removed only once."""
        if not (found := [p for p in self._served.traces.files() if (p / "token").is_file()]):
            return False
        (found[0] / "token").unlink()
        self.kill_leader(status)
        return True

    def crowd_of_idle_clients(self, status):
        """A group must be rebuilt while they stay."""
        port = int(self._served.http_url.rpartition(":")[2])
        with contextlib.ExitStack() as crowd:
            for _ in range(1100):
                crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
            until(self.status, "the door has taken the whole crowd")
            self._signal(self._some_ranks(status)[0])

    def change_weights_and_scale(self, status):
        """The running ranks may have the file mapped, so it is replaced and not written to."""
        if "tokenizer" not in self._chat.options:  # The model is the user's own.
            return False
        weights = Path(self._chat.weights[self._edition]) / "model.safetensors"
        kept = weights.rename(weights.with_suffix(".kept"))
        data = bytearray(kept.read_bytes())
        data[-2] ^= 1
        weights.write_bytes(data)
        self._command("scale", self._chat.options["replicas"] + 1)
        known = {(group["id"], group["model"]) for group in status["groups"]}

        def verdict():
            groups = until(self.status, "it answers")["groups"]
            [added] = (g for g in groups if g["model"] == CHAT and (g["id"], CHAT) not in known)
            return added.get("last_error") or (added["state"] == "ready" and "it serves")

        if "differs" not in (found := until(verdict, "the new group has tried to start")):
            self._report.problems.append(f"a group with other weights: {found}")
        self._command("scale", self._chat.options["replicas"])
        kept.replace(weights)
        return True

    def kill_grammar_checker(self, status):
        """The checkers are stopped first, so that one holds a new schema when it is killed."""
        parents = map(psutil.Process, door_pids(status) or [status["router"]["pid"]])
        children = [child for parent in parents for child in parent.children()]
        checkers = [child for child in children if "grammars.trial" in " ".join(child.cmdline())]
        schema = StructuredOutputsParams(json={"const": time.time_ns() // 10**6})
        with self._client(QUITTER) as client, ThreadPoolExecutor(1) as pool:
            for checker in checkers:
                checker.suspend()
            reply = pool.submit(listen, client, "Hi", SamplingParams(structured_outputs=schema))
            time.sleep(1)
            for checker in checkers:
                checker.kill()
            if error := reply.result().error:
                self._report.problems.append(f"a schema whose checker was killed: {error!r}")
        return bool(checkers)

    def kill_thrice_under_a_request(self, _):
        """Two deaths put it on trial, and the third must not convict it."""
        request, struck = ("Hi", SamplingParams(max_tokens=480, seed=1, ignore_eos=True)), set()

        def strike(_):
            for group in self.status()["groups"] if len(struck) < 3 else ():
                if group["running"] and group["epoch"] not in struck:
                    struck.add(group["epoch"])
                    return os.kill(group["ranks"][0]["pid"], signal.SIGKILL)

        with self._traffic.paused(), self._client(QUITTER) as client:
            expected = listen(client, *request)
            heard = listen(client, *request, on_tokens=strike)
            until(
                lambda: struck.isdisjoint(g["epoch"] for g in self.healthy_status()["groups"]),
                "they are replaced",
            )
            if expected.error or not heard == listen(client, *request) == expected:
                self._report.problems.append(f"a request that met three kills: {heard!r:.2000}")
        return len(struck) == 3

    def rewrite_tenants(self, _):
        write_tenants(self._folder, self._rng)

    def damage_pages(self, _):
        damage_pages(Path(self._chat.options["kv_cache_dir"]))

    def remove_pages(self, _):
        shutil.rmtree(self._chat.options["kv_cache_dir"], ignore_errors=True)

    def load_adapter_again(self, _):
        name, _, path = self._chat.options["lora_modules"][0].partition("=")
        with self._client(ADMIN) as client:
            client.training(CHAT).load_lora_adapter(name, path, load_inplace=True)
            client.training(CHAT).load_lora_adapter(f"not {ADAPTERS[0]}", path)
            client.training(CHAT).unload_lora_adapter(f"not {ADAPTERS[0]}")

    def wake_a_parked_model(self, _):
        def ask(seed):
            self._traffic.send(self._traffic.answered, RARE, random.Random(seed))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, [self._rng.random() for _ in range(16)]))

        def is_parked():
            return all(group["model"] != RARE for group in self.healthy_status()["groups"])

        until(is_parked, "it is parked again")

    def roll_to_new_weights(self, _):
        self._edition = 1 - self._edition
        self._traffic.editions[CHAT] = frozenset({0, 1})
        self._deploy()
        self._traffic.editions[CHAT] = frozenset({self._edition})

    def roll_to_new_options(self, _):
        self.ranks = 3 - self.ranks
        self._deploy()

    def _deploy(self):
        self._command("deploy", self._chat.weights[self._edition], "-tp", self.ranks)
        self.healthy_status()

    def _some_ranks(self, status):
        return [rank["pid"] for rank in self._rng.choice(status["groups"])["ranks"]]

    def _signal(self, pid, number=signal.SIGKILL):
        os.kill(pid, number)
        until(lambda: pid not in actor_pids(self.healthy_status()), "it is replaced")

    def _client(self, who):
        return Client(self._served.grpc_address, key_of(who), model=CHAT)

    def _command(self, *words):
        command = [sys.executable, "-m", "lockstep", *map(str, words), "--served-model-name", CHAT]
        command += ["--url", self._served.http_url, "--admin-key", key_of(ADMIN)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
