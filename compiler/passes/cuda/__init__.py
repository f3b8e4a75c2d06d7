"""The passes of the CUDA back end."""
