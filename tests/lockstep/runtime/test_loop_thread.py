import threading

from lockstep.runtime.loop_thread import LoopThread


def test_a_thread_that_stopping_waits_for_may_itself_stop_the_loop():
    stopped = threading.Event()

    async def on_stop():
        engine.join()
        stopped.set()

    engine = threading.Thread(target=LoopThread(on_stop).stop, name="lockstep-engine", daemon=True)
    engine.start()
    assert stopped.wait(60)
