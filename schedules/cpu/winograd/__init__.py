"""Winograd convolution for CPUs."""
