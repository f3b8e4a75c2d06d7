"""Activation functions."""

from collections.abc import Callable

from tvm import te

from stridec import ops
from stridec.frontends.onnx.registry import Node, operator
from stridec.frontends.onnx.values import Constant, Value
from stridec.ops.activations import tanh_of_softplus
from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.reductions import arg_reduce
from stridec.ops.stages import declare_stage, get_shape, normalize_axis

operator("Elu")(ops.elu)
operator("Gelu")(ops.gelu)
operator("HardSwish")(ops.hard_swish)
operator("Mish")(ops.mish)
operator("PRelu")(ops.prelu)
operator("Relu")(ops.relu)
operator("Sigmoid")(ops.sigmoid)
operator("Softplus")(ops.softplus)


@operator("Tanh")
def tanh(x: te.Tensor) -> te.Tensor:
    """Match Tanh(Softplus(x)), since exporters decompose Mish before opset 18."""
    return tanh_of_softplus(x.op.attrs["x"]) if x.op.tag == "softplus" else ops.tanh(x)


@operator("Clip")
def clip(x: te.Tensor, min: Value | float | None = None, max: Value | float | None = None, *, node: Node) -> te.Tensor:
    low, high = (bound.array.item() if isinstance(bound, Constant) else bound for bound in (min, max))
    if not isinstance(low, te.Tensor) and not isinstance(high, te.Tensor):
        return ops.clip(x, low, high)
    for limit, bound in ((te.max, min), (te.min, max)):
        x = x if bound is None else elementwise("clip", limit, x, node.to_tensor(bound))
    return x


@operator("LeakyRelu")
def leaky_relu(x: te.Tensor, *, alpha: float = 0.01) -> te.Tensor:
    return ops.leaky_relu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: te.Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> te.Tensor:
    return ops.hard_sigmoid(x, alpha, beta)


@operator("Selu")
def selu(x: te.Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> te.Tensor:
    return elementwise("selu", lambda v: v * gamma, ops.elu(x, alpha))


@operator("Celu")
def celu(x: te.Tensor, *, alpha: float = 1.0) -> te.Tensor:
    return elementwise("celu", lambda v: select(v > 0, v, (te.exp(v / alpha) - 1) * alpha), x)


@operator("Swish")
def swish(x: te.Tensor, *, alpha: float = 1.0) -> te.Tensor:
    return elementwise("swish", lambda v: v * te.sigmoid(v * alpha), x)


@operator("Softsign")
def softsign(x: te.Tensor) -> te.Tensor:
    return elementwise("softsign", lambda v: v / (te.abs(v) + 1), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: te.Tensor, *, alpha: float = 1.0) -> te.Tensor:
    return elementwise("threshold", lambda v: select(v > alpha, v, const_like(v, 0)), x)


def _hardmax(x: te.Tensor, axis: int) -> te.Tensor:
    argmax = arg_reduce(te.max, x, axis)
    positions = declare_stage("indices", get_shape(x), lambda index: index[axis].astype("int64"))
    return elementwise("hardmax", lambda i, j: i.equal(j).astype(x.dtype), positions, argmax)


def _make_axis_converter(function: Callable[[te.Tensor, int], te.Tensor]) -> Callable[..., te.Tensor]:
    def convert(x: te.Tensor, *, axis: int | None = None, node: Node) -> te.Tensor:
        if node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Earlier opsets flatten all axes from `axis` on into one.
        shape = get_shape(x)
        first = normalize_axis(1 if axis is None else axis, len(shape))
        return ops.reshape(function(ops.reshape(x, (*shape[:first], -1)), -1), shape)

    return convert


operator("Softmax")(_make_axis_converter(ops.softmax))
operator("LogSoftmax")(_make_axis_converter(ops.log_softmax))
operator("Hardmax")(_make_axis_converter(_hardmax))
