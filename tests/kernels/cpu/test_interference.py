"""Kernels run without the GIL, so Python can change or drop their arguments under them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.arguments import NO_PICTURES, NO_TABLES
from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.inputs import LogitEdits, TokenMasks
from tests.support.cpu.native_fuzz import exchange_memory
from tests.support.cpu.steps import floats, ints, randn, sampling_inputs


@contextmanager
def meddling(change):
    """Another thread calls `change` over and over."""
    done = threading.Event()

    def meddle():
        while not done.is_set():
            change()
            time.sleep(0)

    with ThreadPoolExecutor(1) as pool:
        meddler = pool.submit(meddle)
        try:
            yield
        finally:
            done.set()
        meddler.result()


def one_token_step(device):
    step = _native.Step(device, 1, 1, 1, 1, 1)
    step.load(
        ints([0]),
        ints([0, 1]),
        ints([1]),
        ints([[0]]),
        ints([]),
        ints([]),
        NO_TABLES,
        ints([]),
        ints([]),
        ints([]),
        NO_PICTURES,
    )
    return step


@contextmanager
def stalled(device, pool):
    """A program that has begun to run on `device`, and waits for another rank until the end."""
    memory, step, program = exchange_memory(2), one_token_step(device), _native.Program(device)
    link = _native.Exchange(memory, 0, 2)
    program.all_reduce(step, False, link, floats([[1]]))
    running = pool.submit(program.run)
    try:
        while not memory.any():
            time.sleep(0.001)
        yield program, step
    finally:
        link.close()
    assert isinstance(running.exception(), _native.ExchangeClosedError)


def test_indices_that_change_after_their_check_are_not_used():
    kernels, logits = CpuKernels(1), randn(2, 40)
    edits = LogitEdits(ints([0, 0, 1]), ints([7]), floats([99]), floats([1]), floats([0]))
    masks = TokenMasks(ints([-1, 0]), ints([[-1, -1]]))
    with ThreadPoolExecutor(2) as pool:
        # Until the change comes after the check. Before it, it is refused.
        for delay_s in (0.02, 0.2, 2, 20):
            inputs = sampling_inputs(2, edits, masks, forced_ids=[3, -1], num_logprobs=1)
            indices = [inputs.forced_ids, inputs.num_logprobs, edits.starts, edits.token_ids]
            saved = [(array, array.copy()) for array in [*indices, masks.index]]
            with stalled(kernels._device, pool):
                sampling = pool.submit(kernels.sample, logits, inputs)
                time.sleep(delay_s)
                for array, _ in saved:
                    array[-1] = 2**30
            if sampling.exception() is None:
                break
            for array, values in saved:
                array[:] = values
    assert sampling.result().token_ids.tolist() == [3, 7]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 900, "top_p": 0.9}])
def test_logits_that_change_during_a_pick_give_tokens_of_the_row(kernels, options):
    logits = randn(8, 20_001)
    view, states = logits.numpy(), [logits.numpy().copy(), -9.0, np.nan, 9.0]
    inputs = sampling_inputs(8, num_logprobs=50, **options)

    def change():
        states.append(states.pop(0))
        view[:] = states[0]

    with meddling(change):
        for _ in range(40):
            samples = kernels.sample(logits, inputs)
            for ids in (samples.token_ids, samples.top_ids):
                assert ids.min() >= 0 and ids.max() < 20_001


def test_recording_never_waits_for_a_run():
    """It holds the GIL, so waiting would stop the thread that could end the run."""
    device, x = _native.Device(1, "portable"), floats([[1]])
    with ThreadPoolExecutor(1) as pool, stalled(device, pool) as (running, step):
        _native.Program(device).softcap(step, False, x, 1)
        with pytest.raises(ValueError, match="cannot grow while it runs"):
            running.softcap(step, False, x, 1)


def test_a_program_holds_the_memory_and_not_only_the_object():
    device, memory = _native.Device(1, "portable"), bytearray(floats([[50, 50]]).tobytes())
    program, view = _native.Program(device), memoryview(memory).cast("f", (1, 2))
    program.softcap(one_token_step(device), False, view, 1)
    with suppress(BufferError):
        view.release()
    with pytest.raises(BufferError):
        memory.clear()
    program.run()
    assert np.frombuffer(memory, np.float32).tolist() == [1, 1]
