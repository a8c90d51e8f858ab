"""Randomness as a function of (seed, choice, position), so that it has no state to lose."""

_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _splitmix64(key: int, counter: int) -> int:
    """Output number `counter` of the SplitMix64 generator that starts at `key`."""
    z = (key + (counter + 1) * _GOLDEN_GAMMA) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)


def random_key(seed: int, choice: int) -> int:
    """The key of one choice's stream. Neighbouring seeds and choices get unrelated ones."""
    return _splitmix64(_splitmix64(seed, 0), choice)


def uniform(key: int, position: int) -> float:
    """The number in [0, 1) that picks the token at `position`."""
    return (_splitmix64(key, position) >> 11) * 2.0**-53
