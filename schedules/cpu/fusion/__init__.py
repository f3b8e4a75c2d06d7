"""Kernels that run several stages on a CPU."""
