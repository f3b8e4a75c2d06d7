"""Writes low-level TIR: explicit vectors, flat addresses and serial loops, which need no lowering pipeline."""
