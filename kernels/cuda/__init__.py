"""The CUDA back end: Triton kernels, cuBLAS, FlashAttention and CUDA graphs."""
