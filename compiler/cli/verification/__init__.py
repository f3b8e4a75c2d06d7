"""Compares a compiled model with ONNX Runtime."""
