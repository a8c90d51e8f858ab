"""The reference back end, and the plain PyTorch formulas that CUDA also falls back to."""

from lockstep.kernels.reference.backend import ReferenceKernels, ReferenceWeight

__all__ = ["ReferenceKernels", "ReferenceWeight"]
