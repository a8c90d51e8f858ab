"""Python's garbage collector, set for a process that streams tokens."""

import asyncio
import gc

# A step makes a few short-lived objects per stream. At Python's default threshold the collector
# runs in mid-step and promotes them, which takes a tenth of the time at 1,000 streams.
_GC_ALLOCATIONS = 50_000
_FULL_COLLECTION_S = 30


def tune_collector() -> None:
    """Call this once, on the event loop, when the process has started."""
    gc.freeze()
    gc.set_threshold(_GC_ALLOCATIONS)
    _collect_garbage(0)


def thaw_soon() -> None:
    """An edition that was frozen at the start would otherwise keep its tokenizer for ever."""
    asyncio.get_running_loop().call_later(1, _thaw)


def _thaw() -> None:
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _collect_garbage(seconds: int) -> None:
    """The collector counts objects, not bytes, and an error's cycle may hold a huge prompt."""
    gc.collect(1 if seconds % _FULL_COLLECTION_S else 2)
    asyncio.get_running_loop().call_later(1, _collect_garbage, seconds + 1)
