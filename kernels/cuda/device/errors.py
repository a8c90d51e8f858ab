"""What the CUDA back end raises. Each message names the fix."""


class GpuUnusableError(RuntimeError):
    """There is no GPU, or the installed software cannot run on it."""


class GpuMemoryError(RuntimeError):
    """The model or its context does not fit."""


class UnsupportedOnCudaError(ValueError):
    """An option or a shape that this back end does not run."""
