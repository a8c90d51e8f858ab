"""Two jobs that a scheduler such as Slurm put on one node, each with a CPU of its own."""

import contextlib
import os
import signal
import sys

import pytest

from lockstep import Client, SamplingParams
from tests.support.cluster.clusters import Served, until
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity"),
]

MAX_LOG_BYTES = 20_000


def cpus_in_use(served):
    cpus = set()
    for process in served.traces.processes():
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                cpus |= os.sched_getaffinity(thread.id)
    return cpus


@pytest.mark.slow
def test_each_keeps_to_its_ports_and_cpus_and_its_logs_are_bounded(tmp_path_factory):
    allowed = sorted(os.sched_getaffinity(0))
    cpus = (allowed[0], allowed[-1])
    with contextlib.ExitStack() as stack:
        first, second = jobs = [
            stack.enter_context(
                Served(
                    tmp_path_factory.mktemp("job"),
                    tiny_checkpoint(),
                    "--enable-log-requests",
                    prefix=("taskset", "--cpu-list", str(cpu)),
                    environment={"RAY_ROTATION_MAX_BYTES": str(MAX_LOG_BYTES)},
                )
            )
            for cpu in cpus
        ]
        for job, cpu in zip(jobs, cpus, strict=True):
            job.wait_ready()
            assert cpus_in_use(job) == {cpu}
            assert "1 thread" in job.log()
        first.process.send_signal(signal.SIGTERM)
        assert first.wait_clean_exit() == 0

        with Client(second.grpc_address) as client:
            for _ in range(100):
                client.generate("word " * 200, SamplingParams(max_tokens=1))
        (scratch,) = (path for path in second.traces.files() if path.is_dir())
        pattern = f"session_latest/logs/worker-*-{second.status()['router']['pid']}*.err*"
        until(lambda: len(list(scratch.glob(pattern))) == 3, "the router's log has rotated")
        assert sum(path.stat().st_size for path in scratch.glob(pattern)) <= 3 * MAX_LOG_BYTES
        second.process.send_signal(signal.SIGTERM)
        assert second.wait_clean_exit() == 0
