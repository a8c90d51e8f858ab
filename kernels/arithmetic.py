"""The version of the arithmetic that docs/kernels.md specifies, and its scalar functions. No torch.

`math.log` and `**` call the host's maths library, whose last bits differ between hosts. `decimal`
works in integers, and rounds its logarithms and exponentials correctly.
"""

from decimal import ROUND_HALF_EVEN, Context, Decimal
from functools import lru_cache

# Part of every fingerprint. It rises with each change that alters a bit of any logit or sample.
ARITHMETIC_VERSION = 2


def _context() -> Context:
    """One that takes nothing from the defaults, which the caller's program may have changed."""
    return Context(40, ROUND_HALF_EVEN, Emin=-9999, Emax=9999, clamp=0, traps=[])


def log(x: float) -> float:
    """The natural logarithm, with the same bits on every host."""
    return float(_context().ln(Decimal.from_float(x)))


@lru_cache(maxsize=1024)
def power(base: float, exponent: float) -> float:
    """`base ** exponent` for a positive base, with the same bits on every host."""
    context = _context()
    logarithm = context.ln(Decimal.from_float(base))
    return float(context.exp(context.multiply(logarithm, Decimal.from_float(exponent))))


def exp(x: float) -> float:
    """The exponential, with the same bits on every host."""
    return float(_context().exp(Decimal.from_float(x)))
