"""Chooses and builds a rank's kernels."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lockstep.kernels.cuda.device.errors import (
    GpuMemoryError,
    GpuUnusableError,
    UnsupportedOnCudaError,
)
from lockstep.kernels.interface import Kernels
from lockstep.protos.config import CacheConfig, DeviceConfig, DType, KVDType
from lockstep.protos.errors import StartupError
from lockstep.workers.rank.host import HostShare, usable_cpus
from lockstep.workers.rank.numa import advise_lone_rank

_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def build_kernels(config: DeviceConfig, dtype: DType, host: HostShare) -> Kernels:
    """The configured back end. Only its own modules are imported."""
    device = (
        torch.device("cpu") if config.device == "cpu" else torch.device("cuda", host.cuda_index)
    )
    # Not from OMP_NUM_THREADS, which Ray sets to 1.
    num_threads = config.num_threads or host.cpus or max(1, usable_cpus() // host.ranks_on_host)
    if config.kernel_backend == "reference":
        from lockstep.kernels.reference import ReferenceKernels

        torch.set_num_threads(num_threads)
        return ReferenceKernels(device)
    if config.device == "cuda":
        from lockstep.kernels.cuda.backend import CudaKernels

        return CudaKernels(
            device,
            torch_dtype(dtype),
            attention_backend=config.attention_backend,
            deterministic=config.deterministic,
            enforce_eager=config.enforce_eager,
            cpu_offload_gb=config.cpu_offload_gb,
        )
    from lockstep.kernels.cpu.backend import CpuKernels

    if host.ranks_on_host > 1:
        # A step's only torch work is a gloo collective's copies, after which torch's threads
        # would spin on the other ranks' cores. A lone rank may share its process, and leaves it be.
        torch.set_num_threads(1)
    elif not config.num_threads:
        advise_lone_rank()
    return CpuKernels(num_threads, config.pack_weights)


def return_memory(config: DeviceConfig) -> None:
    """Give back to the system what a closed engine held, so that other processes can use it."""
    gc.collect()  # the weights may sit in a cycle
    if config.device == "cuda":
        torch.cuda.empty_cache()


def kv_dtype_of(cache: CacheConfig, device: DeviceConfig, model_dtype: DType) -> torch.dtype:
    """The type of cached K and V."""
    return torch_dtype(cache.dtype_on(device.device, model_dtype))


def card_of(config: DeviceConfig, cuda_index: int = 0) -> str | None:
    """A rank's GPU, with the compiler of its kernels. A CPU has no part in a fingerprint."""
    if config.device == "cpu":
        return None
    import triton

    return f"{torch.cuda.get_device_name(cuda_index)}, Triton {triton.__version__}"


def torch_dtype(name: KVDType) -> torch.dtype:
    """The torch type of this name."""
    return _DTYPES[name]


@contextmanager
def startup_errors() -> Iterator[None]:
    """Raise a back end's refusals as `StartupError`."""
    try:
        yield
    except (GpuUnusableError, GpuMemoryError, UnsupportedOnCudaError) as error:
        raise StartupError(str(error)) from error
