"""The launcher's waits end even if its driver hangs."""

import subprocess
import sys
import threading
from multiprocessing import Pipe

import pytest

from lockstep.cluster.launch import driver, handle
from lockstep.cluster.supervision.messages import Beat, LaunchOrder
from lockstep.protos.config import ClusterConfig, ModelConfig
from lockstep.protos.errors import StartupError
from tests.support.cluster.clusters import PATIENCE_S

ORDER = LaunchOrder(None, "a", ClusterConfig(ModelConfig("m")))


@pytest.fixture
def hung_drivers(monkeypatch, tmp_path):
    started = []

    def start(descriptor, scratch):
        command = [sys.executable, "-c", "import signal; signal.pause()"]
        started.append(subprocess.Popen(command, pass_fds=[descriptor], start_new_session=True))
        return started[-1]

    monkeypatch.setattr(handle, "_start_driver", start)
    monkeypatch.setattr(handle, "make_scratch", lambda: tmp_path)
    yield started
    for process in started:
        process.kill()


def test_a_start_ends_when_its_driver_is_silent(hung_drivers, monkeypatch):
    monkeypatch.setattr(handle, "DRIVER_SILENCE_S", 0.05)
    cluster = handle.ClusterHandle(ORDER)
    cluster.call("set_bundle", 0, bytes(2**24))  # more than the socket holds
    with pytest.raises(StartupError, match=r"silent for 0\.05 s: it was stopped, or it hung"):
        cluster.ready.result(PATIENCE_S)
    assert hung_drivers[0].poll() is not None


def test_a_stop_that_has_to_kill_says_so(hung_drivers, monkeypatch, caplog):
    monkeypatch.setattr(handle, "_STOP_MARGIN_S", 0.01)
    monkeypatch.setattr(handle, "_CLOSE_TIMEOUT_S", 0.01)
    cluster = handle.ClusterHandle(ORDER)
    cluster.stop(0)
    assert "did not stop the cluster in 0.01 s, so it was killed" in caplog.text
    assert cluster.wait(PATIENCE_S) and hung_drivers[0].poll() is not None


def test_a_driver_is_not_silent_during_a_long_start(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "_CHECK_INTERVAL_S", 0.001)
    monkeypatch.setattr(driver.Driver, "_end", lambda *_: None)
    ours, theirs = Pipe()
    listening = threading.Thread(target=driver.Driver(theirs, tmp_path)._listen, daemon=True)
    listening.start()
    with ours:
        assert [ours.poll(PATIENCE_S) and ours.recv() for _ in range(3)] == [Beat()] * 3
    listening.join()
