"""A model in the form that a training step imports."""

from dataclasses import dataclass, field

import onnx


@dataclass(frozen=True)
class TrainingModel:
    """An ONNX graph, and the roles of its initializers."""

    proto: onnx.ModelProto
    parameters: list[str]  # those that are trained by default
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the other names of a tied parameter
    buffer_updates: dict[str, str] = field(default_factory=dict)  # the tensor that replaces a buffer in each step
    frozen_statistics: frozenset[str] = frozenset()  # of the batch norms that stay in inference mode
    has_inactive_dropout: bool = False  # whether it has dropout, but was exported in inference mode
