"""The golden hashes, under the version of the arithmetic that gives them."""

from lockstep.kernels.arithmetic import ARITHMETIC_VERSION
from tests.support.cpu import golden
from tests.support.surface import pins


def listing():
    """Earlier versions are no longer computed, so they stay as they were pinned."""
    pinned = pins.read("arithmetic").items()
    earlier = {name: hashes for name, hashes in pinned if int(name.split()[0]) < ARITHMETIC_VERSION}
    return earlier | {
        f"{ARITHMETIC_VERSION} {case}": [f"{kind} {digest}" for kind, digest in hashes.items()]
        for case, hashes in golden.recorded().items()
    }
