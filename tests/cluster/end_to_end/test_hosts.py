"""What a real host does to a cluster."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep import Client, SamplingParams
from lockstep.cluster.supervision.processes import raise_file_limit
from tests.support.batches import prompts, write_jsonl
from tests.support.cluster.clusters import (
    FEW_FILES,
    PATIENCE_S,
    Served,
    Traces,
    all_ready,
    get,
    rank_pids,
    until,
)
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")]

PARAMS = SamplingParams(max_tokens=8, temperature=0)


def test_a_group_is_rebuilt_with_memory_short_no_token_file_and_a_crowd_of_idle_clients(tmp_path):
    raise_file_limit()
    memory_short = {"RAY_memory_usage_threshold": "0.001"}
    with contextlib.ExitStack() as stack:
        served = Served(tmp_path, tiny_checkpoint(), environment=memory_short, prefix=FEW_FILES)
        stack.enter_context(served).wait_ready()
        client = stack.enter_context(Client(served.grpc_address))
        expected = client.generate("Hi", PARAMS).outputs[0].token_ids
        status = served.status()
        assert resource.prlimit(status["router"]["pid"], resource.RLIMIT_NOFILE) == (1024, 1024)
        ours, its = (
            Path(f"/proc/{p}/oom_score_adj") for p in ("self", status["supervisor"]["pid"])
        )
        assert int(its.read_text()) <= max(0, int(ours.read_text()))

        (scratch,) = (path for path in served.traces.files() if path.is_dir())
        (scratch / "token").unlink()
        for address in [served.http_url, served.grpc_address] * 1100:
            port = int(address.rpartition(":")[2])
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        os.kill(rank_pids(status)[0], signal.SIGKILL)

        (group,) = all_ready(served, 1, newer_than=1)["groups"]
        assert group["epoch"] == 2
        assert get(served.http_url + "/health")[0] == 200
        assert client.generate("Hi", PARAMS).outputs[0].token_ids == expected
        assert "cap of 192 connections" in served.log()
        served.process.terminate()
        assert served.wait_clean_exit() == 0


@pytest.mark.slow
def test_a_batch_job_that_loses_its_own_supervisor_ends_with_the_cause(tmp_path):
    source, out, traces = write_jsonl(tmp_path / "in.jsonl", prompts(9999)), "out.jsonl", Traces()
    words = ["batch", "-i", source, "-o", out, "--model", tiny_checkpoint(), "--device", "cpu"]
    words += ["-tp", 2, "--max-in-flight", 1, "--max-tokens", 16]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    with subprocess.Popen(
        [sys.executable, "-m", "lockstep", *map(str, words)],
        cwd=tmp_path,
        env=inherited | traces.environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            until(lambda: job.poll() is not None or (tmp_path / out).exists(), "a row is saved")
            traces.note_files()
            (supervisor,) = (p for p in traces.processes() if "ray::Superviso" in p.name())
            supervisor.kill()
            log = job.communicate(timeout=PATIENCE_S)[1]
        finally:
            job.kill()
    for path in traces.files():
        shutil.rmtree(path)
    assert job.returncode == 1
    assert (
        "supervisor died, and the cluster with it: it crashed or was killed" in log.splitlines()[-1]
    )
    assert "rows are saved" in log and "TLS" not in log and "Traceback" not in log
