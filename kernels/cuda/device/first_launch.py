"""One trivial Triton launch, which shows before any weight is loaded that kernels can be built."""

import logging
import shutil
import sys
import sysconfig
from os import environ
from pathlib import Path

import torch
import triton
import triton.language as tl

from lockstep.kernels.cuda.device.errors import GpuUnusableError

logger = logging.getLogger(__name__)

# Attention's kernel passes `disable_licm` to `tl.range`, which no older Triton takes.
OLDEST_TRITON = (3, 5)


@triton.jit
def _add_one(x):  # type: ignore[no-untyped-def]
    tl.store(x, tl.load(x) + 1)


def check_first_launch(device: torch.device) -> None:
    """Refuse a host where Triton cannot run, since every kernel would fall back and crawl."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        logger.warning(
            "Attention will be slow, as its kernel needs Triton 3.5 or newer and this is %s. "
            "Install torch 2.9 or newer, which brings its own.",
            triton.__version__,
        )
    x = torch.ones(1, dtype=torch.int32, device=device)
    try:
        _add_one[(1,)](x)
        if (two := x.item()) != 2:
            raise ArithmeticError(f"1 + 1 gave {two}")
    except Exception as error:
        raise GpuUnusableError(
            f"Triton {triton.__version__} cannot build or run a kernel ({type(error).__name__}: "
            f"{error}). {_remedy()} To do without it, slowly, pass --kernel-backend reference."
        ) from error


def _remedy() -> str:
    # Triton builds its launchers as C extensions, and looks for a compiler in this order.
    compilers = [environ["CC"]] if "CC" in environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"It needs a C compiler, and {' or '.join(compilers)} was not found: install one "
            "(`apt install gcc`), or name one in CC."
        )
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"It needs {header}: install Python's headers (`apt install python{version}-dev`)."
    return (
        "Check that `ldconfig -p` lists libcuda.so.1, that TRITON_CACHE_DIR (by default under "
        "~/.triton) can be written to and run from, and that this Triton is the one for this torch."
    )
