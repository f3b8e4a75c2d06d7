"""Operators that affect only gradients and training steps. In inference they are the identity."""

from numbers import Real

from tvm import te

from stridec.frontends.te.reader import STOP_GRADIENT
from stridec.ops.elementwise import elementwise
from stridec.ops.stages import Expr, Shape, declare_stage, get_shape, require_float_dtype, tag_stage
from stridec.targets.errors import Error

RANDOM_UNIFORM = "stridec.random_uniform"  # the tag of a tensor that a training step fills with samples from [0, 1)


def stop_gradient(x: te.Tensor) -> te.Tensor:
    """As `torch.Tensor.detach`: the values of `x`, through which no gradient flows."""
    return tag_stage(elementwise("stop_gradient", lambda v: v, x), STOP_GRADIENT)


def declare_random_uniform(shape: Shape) -> te.Tensor:
    """Return float32 samples from [0, 1), new in each training step. Outside a step, every element is 1."""
    return tag_stage(declare_stage("random", shape, lambda _: te.const(1, "float32")), RANDOM_UNIFORM)


def declare_dropout_scale(shape: Shape, probability: float, dtype: str) -> te.Tensor:
    """Return 0 with the given `probability`, else `1 / (1 - probability)`. Outside a step, every element is 1."""
    if not isinstance(probability, Real) or not 0 <= probability <= 1:
        raise Error(f"the dropout probability must be from 0 to 1, not {probability!r}")
    scale = 1 / (1 - probability) if probability < 1 else 0
    zero, kept, one = (te.const(float(value), dtype) for value in (0, scale, 1))

    def select_scale(sample: Expr) -> Expr:
        return te.if_then_else(sample < float(probability), zero, te.if_then_else(sample < 1, kept, one))

    return elementwise("dropout_scale", select_scale, declare_random_uniform(shape))


def dropout(x: te.Tensor, p: float = 0.5) -> te.Tensor:
    """As `torch.nn.functional.dropout`: active in `train_step`, and the identity elsewhere."""
    scale = declare_dropout_scale(get_shape(x), p, require_float_dtype("dropout", x))
    return elementwise("dropout", lambda v, factor: v * factor, x, scale)
