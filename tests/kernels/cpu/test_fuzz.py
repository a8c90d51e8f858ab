"""No call from Python may take the native code out of bounds, whatever its arguments and order."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.kernels.cpu import _native
from tests.support.cpu.native_fuzz import exchange_memory, play, rank_calls
from tests.support.fuzzing import fuzz

# Of casts that lose a value, and of objects that were never initialised.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SEEDS = st.integers(0, 2**32)
# They take no memory from their caller, and are too slow to call at random. See test_boundary.py.
PROBES = {"Device.measure_read_bytes_per_s", "Device.measure_fma_flops_per_s"}


def bindings():
    for name, value in vars(_native).items():
        if name.startswith("_") or (inspect.isclass(value) and issubclass(value, Enum | Exception)):
            continue
        yield name
        if inspect.isclass(value):
            yield from (f"{name}.{member}" for member in vars(value) if not member.startswith("_"))


def test_every_binding_is_reached_and_refuses_something():
    """A new binding fails here until the fuzzer calls it."""
    accepted, refused, ran = play(seed=0, sessions=1200)
    assert accepted == set(bindings()) - PROBES
    assert refused == accepted - {"supported_isas"}
    assert ran == {name for name in accepted if name.startswith("Program.")} - {"Program.run"}


@fuzz(examples=10)
@given(SEEDS)
def test_random_calls(seed):
    accepted, _, _ = play(seed, sessions=50)
    assert "Program.run" in accepted


@fuzz(examples=15)
@given(SEEDS, st.integers(2, 4))
def test_ranks_that_disagree_all_return(seed, size):
    memory = exchange_memory(size)
    with ThreadPoolExecutor(size) as pool:
        links = [_native.Exchange(memory, rank, size) for rank in range(size)]
        list(pool.map(lambda rank: rank_calls(links[rank], rank, size, seed), range(size)))
    with pytest.raises(_native.ExchangeClosedError):
        links[0].broadcast(b"", 0)
