import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.cpu.limits import measure_limits
from tests.support.cpu.steps import (
    ints,
    linear,
    nans,
    randn,
    sampling_inputs,
    step_inputs,
    token_rows,
)

X, WEIGHT = randn(3, 256), randn(700, 256, seed=1)


def started_threads(start):
    """The result of `start`, and the ids of the threads that it left running."""
    before = set(os.listdir("/proc/self/task"))
    result = start()
    return result, {int(thread) for thread in set(os.listdir("/proc/self/task")) - before}


def test_many_small_jobs_on_more_threads_than_cores():
    """A task that is lost, or that runs late, leaves a NaN or a stale value."""
    expected = linear(CpuKernels(1), X, WEIGHT).numpy()

    def work(threads):
        kernels, out = CpuKernels(threads), nans(3, 700)
        rows, packed, view = token_rows(kernels, 3), kernels.pack(WEIGHT), out.numpy()
        replay = kernels.record(rows.step, lambda: kernels.linear(rows, X, packed, out))
        for _ in range(500):
            view[:] = torch.nan
            replay()
            assert (view == expected).all()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [2, 3, 17]))


def test_callers_that_share_kernels_take_turns():
    kernels, x, out = CpuKernels(3), randn(40, 256), nans(40, 700)
    rows, packed = token_rows(kernels, 40), kernels.pack(WEIGHT, quantization="int8")
    adapters, update = kernels.new_adapters(1, 4, 700, 256), (randn(4, 256), torch.zeros(700, 4))
    batch = replace(step_inputs([(0, 40, [0])]), adapter_slots=ints([0]))

    def forward():
        kernels.linear(rows, x, packed, out)
        kernels.adapt(rows, x, adapters, out)

    replay = kernels.record(rows.step, forward)
    calls = [
        replay,
        replay,
        lambda: rows.step.load(batch),
        lambda: adapters.load(0, update),
        lambda: adapters.load(0, None),
        lambda: kernels.pack(WEIGHT),
        lambda: kernels.sample(WEIGHT, sampling_inputs(9, temperature=1)),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(), calls * 10))
    assert torch.equal(out, linear(kernels, x, WEIGHT, quantization="int8"))


def test_idle_threads_sleep_and_end_with_their_kernels():
    kernels, workers = started_threads(lambda: CpuKernels(4))
    assert len(workers) == 3
    linear(kernels, X, WEIGHT)
    while any(psutil.Process(worker).status() != psutil.STATUS_SLEEPING for worker in workers):
        time.sleep(0.01)
    switches = [psutil.Process(worker).num_ctx_switches() for worker in workers]
    time.sleep(0.2)
    assert [psutil.Process(worker).num_ctx_switches() for worker in workers] == switches
    del kernels
    gc.collect()
    while any(os.path.exists(f"/proc/self/task/{worker}") for worker in workers):
        time.sleep(0.01)


def test_exit_is_clean_while_a_daemon_thread_is_in_native_code():
    script = """
import threading, time
from lockstep.kernels.cpu import _native

def replay(program):
    while True:
        program.run()

program = _native.Program(_native.Device(2, "portable"))
threading.Thread(target=replay, args=(program,), daemon=True).start()
time.sleep(0.05)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.measures
def test_limits_are_physically_possible():
    limits = measure_limits(1)
    # A loop that the compiler dropped, or reads served from the cache, would exceed these.
    assert 0 < limits.read_bytes_per_s < 200e9
    assert 0 < limits.fma_flops_per_s < 500e9
