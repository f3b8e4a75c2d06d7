"""A training step, compiled ahead of time."""

from stridec.training.api import train_step
from stridec.training.onnx_files import with_parameters
from stridec.training.optimizers import SGD, Adam

__all__ = ["SGD", "Adam", "train_step", "with_parameters"]
