"""A group in a process of its own: the real stream and engine, over a model that costs nothing."""

import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

from lockstep.cluster.views import GroupInfo
from lockstep.workers.engine.thread import EngineThread
from lockstep.workers.group.stream import GroupServer
from tests.support.engine.fake_engine import FakeModel, fake_engine, fake_limits

SECRET = "a secret of this cluster"
GROUP_FINGERPRINT = "fp_fake"
SLOW_STEP_S = 0.2
# The step of a prompt that is only one of these tokens never ends, or raises.
HANG, CRASH = 62, 63


class GroupProcess:
    """Its steps are slow until `hurry`, so that a test can act in the middle of replies."""

    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.engine.group_process"],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._hello = None

    def info(self, slot, epoch=1, draining=False):
        """Waits until it listens."""
        self._hello = self._hello or pickle.load(self.process.stdout)
        return GroupInfo(slot, epoch, *self._hello, draining, GROUP_FINGERPRINT)

    def hurry(self):
        self.process.stdin.write(b"hurry\n")
        self.process.stdin.flush()

    def kill(self):
        self.process.kill()
        self.process.communicate()


class _SlowModel(FakeModel):
    hurry = threading.Event()

    def forward(self, inputs):
        alone = inputs.token_ids.tolist() if inputs.seq_lens.tolist() == [1] else []
        if CRASH in alone:
            raise MemoryError("out of memory: \N{SNOWMAN}")
        if HANG in alone:
            threading.Event().wait()
        self.hurry.wait(SLOW_STEP_S)
        super().forward(inputs)


def _serve():
    limits = fake_limits(page_size=16, max_seqs=8, max_tokens=64, max_model_len=4096)
    engine = fake_engine(2048, limits, model=_SlowModel(limits), clock=time.monotonic)
    server = GroupServer(SECRET, "127.0.0.1")
    address = server.start(EngineThread(engine, server.on_report, server.on_failure))
    sys.stdout.buffer.write(pickle.dumps((address, engine.capacity)))
    sys.stdout.flush()
    for _ in sys.stdin:  # until the parent is gone
        _SlowModel.hurry.set()


if __name__ == "__main__":
    _serve()
