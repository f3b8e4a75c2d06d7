"""Conversion between TE tensors and stages."""
