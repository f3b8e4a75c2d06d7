"""NVIDIA GPU descriptions, code generation, library builds and execution."""
