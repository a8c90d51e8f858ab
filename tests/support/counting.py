"""Counts work, for tests of how it grows. Unlike a time, a count is the same on any machine."""

import gc
import sys


def count_calls(work):
    """How many functions `work` calls, built-in ones included."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    # A collection would add the calls of finalizers, and of Hypothesis's own callback.
    was_enabled, profiler = gc.isenabled(), sys.getprofile()
    gc.disable()
    sys.setprofile(count)  # from Python 3.12 on, cProfile counts other threads' calls too
    try:
        work()
    finally:
        sys.setprofile(profiler)
        if was_enabled:
            gc.enable()
    return calls
