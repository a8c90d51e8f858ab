import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from lockstep.kernels.cuda.device import probe
from lockstep.kernels.cuda.device.errors import GpuUnusableError


def test_a_gpu_is_found_by_its_device_node_unless_it_is_hidden(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert "no NVIDIA GPU" in probe._why_no_gpu(tmp_path)
    (tmp_path / "dev/nvidia3").touch()
    assert probe._why_no_gpu(tmp_path) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hides every GPU" in probe._why_no_gpu(tmp_path)


def test_without_a_gpu_auto_is_the_cpu_and_torch_is_not_imported(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = (
        "import sys; from lockstep.kernels.cuda.device.probe import choose_device;"
        "assert choose_device('auto') == 'cpu' and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(GpuUnusableError, match="--device cuda was given"):
        probe.choose_device("cuda")


@pytest.mark.parametrize(("built_for", "message"), [(None, "without CUDA"), ("13.0", "CUDA 13.0")])
def test_a_gpu_that_torch_cannot_use_is_never_a_quiet_cpu(monkeypatch, built_for, message):
    monkeypatch.setattr(probe, "_why_no_gpu", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(GpuUnusableError, match=f"{message}.*--device cpu"):
        probe.choose_device("auto")
    assert probe.choose_device("cpu") == "cpu"


@pytest.mark.parametrize(
    ("driver", "fix"),
    [("470.256.02", "525 or newer"), ("550.54.15", "cu126"), ("580.159", "CUDA 13")],
)
def test_the_fix_follows_the_driver(tmp_path, driver, fix):
    version = tmp_path / "version"
    version.write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue Mar  5 2024")
    assert fix in probe._torch_fix(version) and driver in probe._torch_fix(version)


@pytest.mark.parametrize(
    ("major", "gib", "tokens"),
    [(8, 48, 2048), (8, 79, 2048), (9, 79, 8192), (12, 32, 2048), (None, 0, 2048)],
    ids=["A6000", "A100", "H100", "RTX 5090", "on another host"],
)
def test_the_token_budget_follows_the_card(monkeypatch, major, gib, tokens):
    card = SimpleNamespace(major=major, total_memory=gib * 2**30)
    monkeypatch.setattr(probe, "_why_no_gpu", lambda: None if major else "there is none")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert probe.default_step_tokens() == tokens


def test_a_card_older_than_ampere_is_refused():
    probe.check_capability("A6000", (8, 6))
    with pytest.raises(GpuUnusableError, match=r"T4 has compute capability 7\.5"):
        probe.check_capability("T4", (7, 5))
