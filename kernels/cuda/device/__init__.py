"""The card itself: finding it, and every call into the CUDA runtime."""
