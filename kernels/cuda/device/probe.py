"""Choose between CPU and GPU. A host with no NVIDIA GPU never pays for importing torch."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from lockstep.kernels.cuda.device.errors import GpuUnusableError

OLDEST_CAPABILITY = (8, 0)
_OR_CPU = "To run on the CPU instead, pass --device cpu."


def choose_device(requested: Literal["auto", "cpu", "cuda"]) -> Literal["cpu", "cuda"]:
    """The device to run on. A GPU that is there but cannot be used is an error, even for auto."""
    if requested == "cpu":
        return "cpu"
    absence = _why_no_gpu()
    if absence is None:
        check_software()
        return "cuda"
    if requested == "cuda":
        raise GpuUnusableError(f"--device cuda was given, but {absence}. {_OR_CPU}")
    return "cpu"


def default_step_tokens() -> int:
    """The token budget that suits this host's first GPU. It makes no CUDA context.

    Every stream waits for a whole step, so only a card of the H100's class gets the large budget.
    A host with no GPU, which starts groups on others, assumes the slower cards.
    """
    if _why_no_gpu() is None:
        import torch

        if torch.cuda.is_available():
            card = torch.cuda.get_device_properties(0)
            if card.major >= 9 and card.total_memory >= 70 * 2**30:
                return 8192
    return 2048


def check_software() -> None:
    """Refuse a torch that cannot drive this host's GPUs. It makes no CUDA context."""
    import torch

    if torch.version.cuda is None:
        problem = f"torch {torch.__version__} was built without CUDA"
    elif not torch.cuda.is_available():
        problem = f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use it"
    elif find_spec("triton") is None:
        raise GpuUnusableError(f"The GPU kernels need Triton: run `pip install triton`. {_OR_CPU}")
    else:
        return
    raise GpuUnusableError(f"This host has an NVIDIA GPU, but {problem}. {_torch_fix()} {_OR_CPU}")


def check_capability(name: str, capability: tuple[int, int]) -> None:
    """Refuse a card older than the kernels."""
    if capability < OLDEST_CAPABILITY:
        raise GpuUnusableError(
            f"{name} has compute capability {capability[0]}.{capability[1]}, and the kernels need "
            f"8.0 (A100, A6000) or newer. Pick another card with CUDA_VISIBLE_DEVICES. {_OR_CPU}"
        )


def _why_no_gpu(root: Path = Path("/")) -> str | None:
    # Device nodes, unlike /proc and the PCI list, show only the cards that a container was given.
    native = any((root / "dev").glob("nvidia[0-9]*"))
    under_wsl = (root / "dev/dxg").exists() and (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    if not (native or under_wsl):
        return "this host shows no NVIDIA GPU (there is no /dev/nvidia0; see `nvidia-smi`)"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    return None


def _torch_fix(version_file: Path = Path("/proc/driver/nvidia/version")) -> str:
    install = "pip install --force-reinstall torch"
    try:
        found = re.search(r"\b(\d{3})\.\d+(?:\.\d+)?\b", version_file.read_text())
    except OSError:
        found = None
    if found is None:
        return f"Check `nvidia-smi`, then install a torch built for its CUDA version: `{install}`."
    driver, major = found[0], int(found[1])
    if major < 525:
        return f"Driver {driver} is older than CUDA 12: update it to 525 or newer."
    if major < 580:
        return (
            f"Driver {driver} runs CUDA 12 at most: update it to 580 or newer, or run "
            f"`{install} --index-url https://download.pytorch.org/whl/cu126`."
        )
    return f"Driver {driver} runs CUDA 13: check `nvidia-smi` and run `{install}`."
