"""Runs the checks that need Triton. Its mode is fixed at import, so each has its own process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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


def run_folder(folder):
    files = sorted((HERE / folder).glob("check_*.py"))
    assert files
    return python("-m", "pytest", "-q", *files, TRITON_INTERPRET=str(int(folder == "interpreted")))


def run_gpu_check(stray):
    (stray / "tests").mkdir()
    (stray / "tests/__init__.py").touch()
    absent = ("ray", "msgspec", "pydantic", "llguidance", "psutil", "lockstep.kernels.cpu")
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        f"sys.path.append({str(stray)!r});"
        "runpy.run_path('scripts/gpu-check', run_name='__main__')"
    )
    return python("-c", script, "--interpret")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each process keeps one core busy, so they run side by side."""
    with ThreadPoolExecutor() as pool:
        folders = {name: pool.submit(run_folder, name) for name in ("interpreted", "compiled")}
        yield folders | {"gpu-check": pool.submit(run_gpu_check, tmp_path_factory.mktemp("stray"))}


@pytest.mark.parametrize("folder", ["interpreted", "compiled"])
def test_checks(runs, folder):
    done = runs[folder].result()
    assert done.returncode == 0, done.stdout + done.stderr


def test_gpu_check_runs_without_ray_or_the_native_module(runs):
    done = runs["gpu-check"].result()
    assert done.returncode == 0 and done.stdout.count("\nPASS ") == 6, done.stdout + done.stderr
