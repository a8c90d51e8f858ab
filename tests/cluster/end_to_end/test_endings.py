"""Every other way in which `lockstep serve` ends."""

import os
import shutil
import signal

import pytest

from tests.support.cluster.clusters import Served, rank_pids, until
from tests.support.models.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.cluster


def titled(served, title):
    return [process for process in served.traces.processes() if title in process.name()]


def test_ctrl_c_while_the_ranks_start(tmp_path):
    with Served(tmp_path, tiny_checkpoint(), "-tp", 2) as served:
        until(lambda: titled(served, "ray::Rank"), "a rank starts")
        assert served.traces.note_files()
        os.killpg(served.process.pid, signal.SIGINT)  # as a terminal does
        served.wait_clean_exit()
        assert served.traces.files() == []
        assert [line for line in served.log().splitlines() if not line.startswith("INFO ")] == []


def test_sigkill_of_the_launcher_leaves_nothing_not_even_a_stopped_rank(tmp_path):
    with Served(tmp_path, tiny_checkpoint()) as served:
        served.wait_ready()
        os.kill(rank_pids(served.status())[0], signal.SIGSTOP)
        served.process.kill()
        until(lambda: not served.traces.processes(), "every process is gone")
        assert served.traces.files() == []


@pytest.mark.parametrize(
    ("title", "words"), [("ray::Superviso", "supervisor died"), ("gcs_server", "gcs_server died")]
)
def test_losing_the_supervisor_or_the_head_ends_it_with_an_error(tmp_path, title, words):
    with Served(tmp_path, tiny_checkpoint()) as served:
        served.wait_ready()
        (victim,) = titled(served, title)
        victim.kill()
        assert served.wait_clean_exit() == 1
        (logs,) = served.traces.files()
        shutil.rmtree(logs)
        assert words in served.log().splitlines()[-1]
        assert str(logs) in served.log().splitlines()[-1]
        assert "Traceback" not in served.log()


def test_a_bad_model_is_one_line_and_does_not_wait_for_ray(tmp_path):
    (tmp_path / "empty").mkdir()
    with Served(tmp_path, tmp_path / "empty") as served:
        assert served.wait_clean_exit() != 0
        (line,) = served.log().splitlines()
        assert "config.json" in line
