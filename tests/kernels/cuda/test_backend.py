"""Runs the checks that need Triton. Its mode is fixed at import, so each has its own process."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("folder", ["interpreted", "compiled"])
def test_checks(folder):
    files = sorted((HERE / folder).glob("check_*.py"))
    assert files
    done = python("-m", "pytest", "-q", *files, TRITON_INTERPRET=str(int(folder == "interpreted")))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_gpu_check_runs_without_ray_or_the_native_module(tmp_path):
    (tmp_path / "tests").mkdir()  # a stray package must not hide ours
    (tmp_path / "tests/__init__.py").touch()
    absent = ("ray", "msgspec", "pydantic", "llguidance", "psutil", "lockstep.kernels.cpu")
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        f"sys.path.append({str(tmp_path)!r});"
        "runpy.run_path('scripts/gpu-check', run_name='__main__')"
    )
    done = python("-c", script, "--interpret")
    assert done.returncode == 0 and done.stdout.count("\nPASS ") == 6, done.stdout + done.stderr
