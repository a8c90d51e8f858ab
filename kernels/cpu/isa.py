"""The choice of instruction set. No torch."""

import os

from lockstep.kernels.cpu import _native

ISA_VARIABLE = "LOCKSTEP_CPU_ISA"


def supported_isas() -> list[str]:
    """The instruction sets that this CPU runs, best first."""
    return _native.supported_isas()


def choose_isa() -> str:
    """The one that LOCKSTEP_CPU_ISA names, or else the best."""
    supported = supported_isas()
    name = os.environ.get(ISA_VARIABLE) or supported[0]
    if name not in supported:
        raise ValueError(f"{ISA_VARIABLE} is {name!r}, but this CPU runs {', '.join(supported)}")
    return name
