"""The GEMM core for GPUs, and the algorithms that use it."""
