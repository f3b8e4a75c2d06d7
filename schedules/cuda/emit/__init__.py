"""Emits the TIR of CUDA kernels."""
