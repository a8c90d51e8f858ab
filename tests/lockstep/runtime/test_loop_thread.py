import asyncio
import signal
import threading

import pytest

from lockstep.protos.errors import UnavailableError
from lockstep.runtime.loop_thread import LoopThread


def test_a_thread_that_stopping_waits_for_may_itself_stop_the_loop():
    stopped = threading.Event()

    async def on_stop():
        engine.join()
        stopped.set()

    engine = threading.Thread(target=LoopThread(on_stop).stop, name="lockstep-engine", daemon=True)
    engine.start()
    assert stopped.wait(60)


def test_an_interrupted_caller_cancels_its_coroutine_and_the_loop_goes_on():
    loop, cancelled = LoopThread(lambda: asyncio.sleep(0)), threading.Event()

    async def wait_for_ever():
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        loop.run(wait_for_ever())
    assert cancelled.wait(60) and loop.run(asyncio.sleep(0, "next")) == "next"
    loop.stop()


def test_callers_in_flight_and_later_ones_are_told_why_it_stopped():
    loop = LoopThread(lambda: asyncio.sleep(0))

    async def wait_for_ever():
        threading.Thread(target=loop.stop, args=["the supervisor died"]).start()
        await asyncio.Event().wait()

    for _ in range(2):
        with pytest.raises(UnavailableError, match="the supervisor died"):
            loop.run(wait_for_ever())
