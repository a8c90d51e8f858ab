"""Runs the checks that need Triton. Its mode is fixed at import, so each has its own process."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.marks import slow

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton runs only on Linux")


def python(*args, **env):
    return subprocess.run(
        [sys.executable, *args],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | env,
        capture_output=True,
        text=True,
    )


@pytest.mark.timeout(1500)  # Each of the checks inside has the usual limit.
@pytest.mark.parametrize("folder", ["interpreted", "compiled"])
@pytest.mark.parametrize("marks", ["not slow", slow("slow")], ids=["quick", "slow"])
def test_checks(folder, marks):
    files = sorted((HERE / folder).glob("check_*.py"))
    assert files
    interpret = str(int(folder == "interpreted"))
    done = python("-m", "pytest", "-q", "-m", marks, *files, TRITON_INTERPRET=interpret)
    assert done.returncode == 0, done.stdout + done.stderr


def gpu_check(folder, customization, *args):
    """Run the script with some Python run first in each of its processes."""
    (folder / "sitecustomize.py").write_text(customization)
    return python("scripts/gpu-check", "--interpret", *args, PYTHONPATH=str(folder))


def test_a_stage_that_crashes_or_fails_hides_no_later_one(tmp_path):
    stages = (
        "import os, sys, types\n"
        "def passes(stage, toy):\n"
        "    if stage == 'kernels': os.kill(os.getpid(), 9)\n"
        "    return stage != 'models'\n"
        "sys.modules['tests.support.cuda.stages'] = types.SimpleNamespace(passes=passes)\n"
    )
    done = gpu_check(tmp_path, stages, "--only", "kernels", "models", "graphs")
    verdicts = re.findall(r"^(?:PASS|FAIL) \w+", done.stdout, re.M)
    assert verdicts == ["FAIL kernels", "FAIL models", "PASS graphs"], done.stderr
    assert done.returncode == 1 and "signal 9" in done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_gpu_check_runs_without_ray_or_the_native_module(tmp_path):
    (tmp_path / "tests").mkdir()  # a stray package must not hide ours
    (tmp_path / "tests/__init__.py").touch()
    absent = ("ray", "msgspec", "pydantic", "llguidance", "psutil", "lockstep.kernels.cpu")
    done = gpu_check(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    assert done.returncode == 0 and done.stdout.count("\nPASS ") == 6, done.stdout + done.stderr


@pytest.mark.slow
def test_gpu_check_tunes_first(tmp_path):
    done = gpu_check(tmp_path, "", "--tune", "--only", "models")
    verdicts = re.findall(r"^(?:PASS|FAIL) \w+", done.stdout, re.M)
    assert verdicts == ["PASS tune", "PASS models"], done.stdout + done.stderr
    assert "Using the tuned tiles in" in done.stdout
