"""Real clusters for tests and for the soak: starting them, watching them, and what they leave."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from lockstep.options.args import ServerArgs
from lockstep.options.configure import cluster_config as config_of
from lockstep.protos.errors import LockstepError

# Only a failing test waits this long, unless its host is starved.
PATIENCE_S = int(os.environ.get("LOCKSTEP_TEST_PATIENCE_S", "180"))
CHECKOUT = Path(__file__).parents[3]
# This prefix runs a command under a low limit on open files.
FEW_FILES = ("sh", "-c", 'ulimit -Sn 512 && ulimit -Hn 1024 && exec "$@"', "sh")

_MARK = "LOCKSTEP_TEST_MARK"
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def cluster_config(model, router=None, **options):
    """A config on free ports, from `lockstep serve`'s options."""
    config = config_of(ServerArgs(model=str(model), device="cpu", port=0, grpc_port=0, **options))
    return dataclasses.replace(config, router=router) if router else config


def until(condition, what):
    """The first true value of `condition()`."""
    deadline, pause_s = time.monotonic() + PATIENCE_S, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause_s := min(1.2 * pause_s, 0.4))  # asking often slows what is awaited
    return value


def get(url, api_key=None):
    """The HTTP status and body; status 0 if nothing answers."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with _HTTP.open(urllib.request.Request(url, headers=headers), timeout=PATIENCE_S) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def scrape(http_url):
    """Counters and gauges by name, each summed over its labels; histograms count as counters."""
    status, text = get(http_url + "/metrics")
    assert status == 200, text
    counters, gauges = Counter(), Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            kind = gauges if family.type == "gauge" else counters
            kind[sample.name.removeprefix("lockstep:")] += sample.value
    return counters, dict(gauges)


def billed(http_url):
    counters, _ = scrape(http_url)
    return counters["prompt_tokens_total"], counters["generation_tokens_total"]


def all_ready(cluster, replicas, newer_than=0):
    """The status, once just `replicas` groups serve and one has an epoch past `newer_than`."""

    def ready():
        status = cluster.status()
        groups = status["groups"]
        serving = [group["state"] for group in groups] == ["ready"] * replicas
        return serving and newest_epoch(status) > newer_than and status

    status = until(ready, f"{replicas} groups are ready")
    until(
        lambda: scrape(cluster.http_url)[1]["num_groups_serving"] == replicas, "the router has them"
    )
    return status


def newest_epoch(status):
    return max(group["epoch"] for group in status["groups"])


def rank_pids(status):
    return [rank["pid"] for group in status["groups"] for rank in group["ranks"]]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Heard:
    """One stream as its client heard it."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    finish_reasons: list = field(default_factory=list)
    usage: object = field(default=None, compare=False)
    metrics: object = field(default=None, compare=False)
    error: LockstepError | None = None
    longest_pause_s: float = field(default=0.0, compare=False)


def listen(client, prompt, params, request_id=None, on_tokens=None):
    """Read a stream to its end, or until `on_tokens(heard)` is true, which cancels it."""
    heard, last_s = Heard(), None
    try:
        with contextlib.closing(client.stream(prompt, params, request_id)) as deltas:
            for delta in deltas:
                now_s = time.monotonic()
                if heard.token_ids:
                    heard.longest_pause_s = max(heard.longest_pause_s, now_s - last_s)
                last_s = now_s
                for choice in delta.choices:
                    heard.token_ids += choice.token_ids
                    heard.logprobs += choice.logprobs or []
                    heard.text += choice.text
                    heard.finish_reasons += [choice.finish_reason] * bool(choice.finish_reason)
                heard.usage, heard.metrics = delta.usage, delta.metrics
                if heard.token_ids and on_tokens and on_tokens(heard):
                    break
    except LockstepError as error:
        heard.error = error
    return heard


def listen_to_all(client, requests, midway=None):
    """Run (prompt, params) pairs at once. `midway()` is called once 3 in 4 have begun to answer."""
    begun, once = set(), threading.Lock()

    def on_tokens(heard):
        begun.add(id(heard))
        if midway and 4 * len(begun) >= 3 * len(requests) and once.acquire(blocking=False):
            midway()

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda pair: listen(client, *pair, on_tokens=on_tokens), requests))


def usage_of(streams):
    return (
        sum(heard.usage.prompt_tokens for heard in streams),
        sum(heard.usage.completion_tokens for heard in streams),
    )


class Traces:
    """Finds what a launch left behind, by a mark in the environment that all its processes get."""

    def __init__(self):
        self.mark = uuid.uuid4().hex
        self.environment = {_MARK: self.mark}
        self._sessions = set()
        self._files = set()

    def processes(self):
        """Ray's workers overwrite their environment with their title, but keep their session."""
        everyone = [p for p in psutil.process_iter() if p.pid != os.getpid()]
        found = []
        for by_mark in (True, False):
            for process in everyone:
                with contextlib.suppress(psutil.Error, OSError):
                    session = os.getsid(process.pid)
                    if by_mark and process.environ().get(_MARK) == self.mark:
                        self._sessions |= {session} - {os.getsid(0)}
                    elif not by_mark and session in self._sessions and not is_gone(process.pid):
                        found.append(process)
        return found

    def note_files(self):
        """Remember the scratch folder and the shared memory that are in use now."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error, OSError):
                self._files |= set(re.findall(r"/\S*/lockstep-\w{8}$", " ".join(process.cmdline())))
                maps = Path(f"/proc/{process.pid}/maps").read_text()
                self._files |= set(re.findall(r"/dev/shm/\S+", maps))
        return self._files

    def files(self):
        return [Path(path) for path in self._files if os.path.exists(path)]


class Served:
    """`lockstep serve` in a process of its own, on a local Ray."""

    def __init__(self, folder, *arguments, environment=None, prefix=(), python=sys.executable):
        self.traces = Traces()
        self._log = folder / "serve.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        command = [*prefix, python, "-m", "lockstep", "serve", *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--device", "cpu", "--port", "0", "--grpc-port", "0"],
                cwd=folder,
                env={**inherited, **self.traces.environment, **(environment or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
                # A shell's background job ignores SIGINT, and so would its children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.traces.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def log(self):
        return self._log.read_text()

    def wait_ready(self):
        def addresses():
            assert self.process.poll() is None, self.log()
            return re.search(r"HTTP (http://\S+:\d+).* gRPC (\S+:\d+)", self.log())

        self.http_url, self.grpc_address = until(addresses, "it serves").groups()
        self.traces.note_files()

    def status(self):
        return json.loads(get(self.http_url + "/status")[1])

    def wait_clean_exit(self):
        """Its exit status, having checked that nothing outlives it."""
        status = self.process.wait(PATIENCE_S)
        assert self.traces.processes() == []
        return status
