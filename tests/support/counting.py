"""Counts work, for tests of how it grows. Unlike a time, a count is the same on any machine."""

import cProfile
import gc
import pstats


def count_calls(work):
    """How many functions `work` calls, built-in ones included."""
    # A collection would add the calls of finalizers, and of Hypothesis's own callback.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with cProfile.Profile() as profile:
            work()
    finally:
        if was_enabled:
            gc.enable()
    return pstats.Stats(profile).total_calls
