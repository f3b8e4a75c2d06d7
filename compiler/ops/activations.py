"""Activation functions. All of them propagate NaN."""

import math
from collections.abc import Callable

from tvm import te, tirx

from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.reductions import reduce
from stridec.ops.stages import Expr, require_float_dtype, tag_stage
from stridec.targets.errors import Error

SOFTPLUS_THRESHOLD = 40.0  # from here on, log(1 + e^x) rounds to x even in float64; e^2x still fits float32


def _apply_activation(name: str, function: Callable[..., Expr], *operands: te.Tensor) -> te.Tensor:
    require_float_dtype(name, *operands)
    return elementwise(name, function, *operands)


def _clamp_to_unit(v: Expr) -> Expr:
    return te.min(te.max(v, const_like(v, 0)), const_like(v, 1))


def relu(x: te.Tensor) -> te.Tensor:
    return elementwise("relu", lambda v: te.max(v, const_like(v, 0)), x)


def clip(x: te.Tensor, low: float | None = None, high: float | None = None) -> te.Tensor:
    def clip_element(v: Expr) -> Expr:
        v = v if low is None else te.max(v, const_like(v, low))
        return v if high is None else te.min(v, const_like(v, high))

    return elementwise("clip", clip_element, x)


def relu6(x: te.Tensor) -> te.Tensor:
    return clip(x, 0, 6)


def leaky_relu(x: te.Tensor, slope: float = 0.01) -> te.Tensor:
    return _apply_activation("leaky_relu", lambda v: select(v > 0, v, v * slope), x)


def prelu(x: te.Tensor, slope: te.Tensor) -> te.Tensor:
    """`slope` broadcasts against `x` as in NumPy."""
    return _apply_activation("prelu", lambda v, a: select(v > 0, v, v * a), x, slope)


def elu(x: te.Tensor, alpha: float = 1.0) -> te.Tensor:
    return _apply_activation("elu", lambda v: select(v > 0, v, (te.exp(v) - 1) * alpha), x)


def sigmoid(x: te.Tensor) -> te.Tensor:
    return _apply_activation("sigmoid", te.sigmoid, x)


def tanh(x: te.Tensor) -> te.Tensor:
    return _apply_activation("tanh", te.tanh, x)


def silu(x: te.Tensor) -> te.Tensor:
    return _apply_activation("silu", lambda v: v * te.sigmoid(v), x)


def hard_sigmoid(x: te.Tensor, slope: float = 1 / 6, offset: float = 0.5) -> te.Tensor:
    return _apply_activation("hard_sigmoid", lambda v: _clamp_to_unit(v * slope + offset), x)


def hard_swish(x: te.Tensor) -> te.Tensor:
    return _apply_activation("hard_swish", lambda v: v * _clamp_to_unit(v * (1 / 6) + 0.5), x)


def gelu(x: te.Tensor, approximate: str = "none") -> te.Tensor:
    formulas = {
        "none": lambda v: te.erf(v * math.sqrt(0.5)),
        "tanh": lambda v: te.tanh((v + v * v * v * 0.044715) * math.sqrt(2 / math.pi)),
    }
    if approximate not in formulas:
        raise Error(f'gelu\'s approximate must be "none" or "tanh", not {approximate!r}')
    return _apply_activation("gelu", lambda v: v * 0.5 * (formulas[approximate](v) + 1), x)


def softplus(x: te.Tensor) -> te.Tensor:
    def element(v: Expr) -> Expr:
        return select(v > SOFTPLUS_THRESHOLD, v, tirx.log1p(te.exp(te.min(v, const_like(v, SOFTPLUS_THRESHOLD)))))

    return tag_stage(_apply_activation("softplus", element, x), "softplus", x=x)


def _tanh_of_softplus(v: Expr) -> Expr:
    """tanh(log(1 + e)) = n / (n + 2), where n = (1 + e)^2 - 1: one exponential and no logarithm."""
    e = te.exp(te.min(v, const_like(v, SOFTPLUS_THRESHOLD)))
    n = e * (e + 2)
    return n / (n + 2)


def tanh_of_softplus(x: te.Tensor) -> te.Tensor:
    return _apply_activation("tanh", _tanh_of_softplus, x)


def mish(x: te.Tensor) -> te.Tensor:
    return _apply_activation("mish", lambda v: v * _tanh_of_softplus(v), x)


def _reduce_max(name: str, x: te.Tensor, axis: int) -> te.Tensor:
    require_float_dtype(name, x)
    return reduce(te.max, x, [axis], keepdims=True)


def softmax(x: te.Tensor, axis: int = -1) -> te.Tensor:
    exponentials = elementwise("exp", lambda v, m: te.exp(v - m), x, _reduce_max("softmax", x, axis))
    totals = reduce(te.sum, exponentials, [axis], keepdims=True)
    # The reciprocal takes one division per row.
    return elementwise("softmax", lambda v, total: v * (const_like(v, 1) / total), exponentials, totals)


def log_softmax(x: te.Tensor, axis: int = -1) -> te.Tensor:
    maximum = _reduce_max("log_softmax", x, axis)

    def sum_terms(term: Callable[[Expr, Expr], Expr]) -> te.Tensor:
        return reduce(te.sum, elementwise("term", term, x, maximum), [axis], keepdims=True)

    # The maximum's term, 1, is excluded from the sum, where it would round away a probability's distance from 1.
    remainder = sum_terms(lambda v, m: te.exp(v - m) - (v - m >= 0).astype(v.ty))
    max_count = sum_terms(lambda v, m: (v >= m).astype("int32"))
    logs = elementwise("log", lambda r, n: tirx.log1p(r + (n - 1).astype(r.ty)), remainder, max_count)
    return elementwise("log_softmax", lambda v, m, log: v - m - log, x, maximum, logs)
