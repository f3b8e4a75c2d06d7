"""Emits the TIR of CPU kernels."""
