import pytest

from lockstep.kernels.cpu.backend import CpuKernels
from lockstep.kernels.cpu.isa import ISA_VARIABLE, supported_isas


@pytest.fixture(params=supported_isas())
def isa(request, monkeypatch):
    """Runs the test once for each instruction set that this CPU has."""
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture
def kernels(isa):
    chosen = CpuKernels(2)
    assert isa in chosen.description
    return chosen
