"""Random operators, which only a training step supports."""

import numpy as np
import onnx
from tvm import te

from stridec.frontends.onnx.registry import Ints, Node, operator
from stridec.frontends.onnx.values import Value, get_compute_dtype, get_value_dtype, get_value_shape
from stridec.ops.elementwise import cast, elementwise
from stridec.ops.stages import get_shape, require_float_dtype
from stridec.ops.training import declare_dropout_scale, declare_random_uniform
from stridec.targets.errors import Error

_TRAINING_REMARK = "random only in a training step, from its `seed`"


def _require_training(node: Node) -> None:
    if not node.is_training:
        raise Error("it is random, as in training mode; export the model in inference mode, or use train_step")


@operator("Dropout", remark=_TRAINING_REMARK)
def dropout(
    x: Value, ratio: float = 0.5, training_mode: int | None = None, *, seed: int = 0, node: Node
) -> tuple[Value, Value | np.ndarray]:
    if training_mode is None:  # in opsets 7 to 11, the runtime selects the mode
        training_mode = node.is_training and node.opset < 12
    if not (training_mode and ratio):
        return x, np.broadcast_to(True, get_value_shape(x))
    _require_training(node)
    x = node.to_tensor(x)
    scale = declare_dropout_scale(get_shape(x), ratio, require_float_dtype("Dropout", x))
    return elementwise("dropout", lambda v, factor: v * factor, x, scale), elementwise("mask", lambda v: v > 0, scale)


@operator("RandomUniform", remark=_TRAINING_REMARK)
def random_uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0.0, node: Node
) -> te.Tensor:
    _require_training(node)
    samples = cast(declare_random_uniform(tuple(shape)), get_compute_dtype(dtype))
    return elementwise("uniform", lambda v: v * (high - low) + low, samples)


@operator("RandomUniformLike", remark=_TRAINING_REMARK)
def random_uniform_like(
    x: Value, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0.0, node: Node
) -> te.Tensor:
    element_type = dtype or onnx.helper.np_dtype_to_tensor_dtype(np.dtype(get_value_dtype(x)))
    return random_uniform(shape=list(get_value_shape(x)), dtype=element_type, low=low, high=high, node=node)


@operator("Bernoulli", remark=_TRAINING_REMARK)
def bernoulli(x: te.Tensor, *, dtype: int | None = None, seed: float = 0.0, node: Node) -> te.Tensor:
    """Return 1 with probability `x`, as the specification's text says. Its function body returns the complement."""
    ones = elementwise("bernoulli", lambda sample, p: sample < p, random_uniform_like(x, node=node), x)
    return cast(ones, get_compute_dtype(dtype) if dtype else get_value_dtype(x))
