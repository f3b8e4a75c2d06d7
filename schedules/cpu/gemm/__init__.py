"""The GEMM core for CPUs, and the algorithms built on it."""
