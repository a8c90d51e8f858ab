import threading
import time
from dataclasses import replace
from queue import SimpleQueue

from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling
from lockstep.workers.engine.thread import EngineThread
from tests.support.engine.fake_engine import FakeModel, expected_output, fake_engine, fake_limits

SUBMISSION = Submission(
    0, TokenPrompt((1, 2, 3)), TokenSampling(10, temperature=1.0, ignore_eos=True)
)
PATIENCE_S = 60


class HeldModel(FakeModel):
    def __init__(self):
        super().__init__(fake_limits())
        self.entered, self.released = threading.Event(), threading.Event()

    def forward(self, inputs):
        self.entered.set()
        assert self.released.wait(PATIENCE_S)
        super().forward(inputs)


def test_submissions_from_many_threads_each_get_their_tokens():
    events, closed = SimpleQueue(), threading.Event()
    thread = EngineThread(fake_engine(on_close=closed.set), events.put, events.put)
    submissions = [replace(SUBMISSION, sequence_id=n, choice=n) for n in range(16)]
    for submission in submissions:
        threading.Thread(target=thread.submit, args=([submission],)).start()
    tokens = dict.fromkeys(range(16), ())
    while any(len(output) < 10 for output in tokens.values()):
        for update in events.get(timeout=PATIENCE_S).updates:
            tokens[update.sequence_id] += update.token_ids
    thread.stop()
    assert list(tokens.values()) == list(map(expected_output, submissions))
    assert closed.is_set()


def test_a_stuck_step_shows_as_a_stall_and_an_abort_lands_right_after_it():
    events, model = SimpleQueue(), HeldModel()
    thread = EngineThread(fake_engine(model=model), events.put, events.put)
    assert thread.stalled_s() == 0
    thread.submit([SUBMISSION])
    assert model.entered.wait(PATIENCE_S)
    time.sleep(0.02)
    assert thread.stalled_s() >= 0.02
    thread.abort_all()
    model.released.set()
    assert events.get(timeout=PATIENCE_S).load.running == 1
    last = events.get(timeout=PATIENCE_S)
    assert (last.updates, last.load.running, last.load.used_pages) == ((), 0, 0)
    while thread.stalled_s():
        time.sleep(0.001)
    thread.stop()
    assert model.batches == 1 and events.empty()


def test_a_failure_of_the_model_is_reported_once():
    class BrokenModel(FakeModel):
        def forward(self, inputs):
            raise ConnectionError("a rank died")

    events = SimpleQueue()
    thread = EngineThread(fake_engine(model=BrokenModel(fake_limits())), events.put, events.put)
    thread.submit([SUBMISSION])
    assert isinstance(events.get(timeout=PATIENCE_S), ConnectionError)
    thread.submit([SUBMISSION])
    thread.stop()
    assert events.empty()
