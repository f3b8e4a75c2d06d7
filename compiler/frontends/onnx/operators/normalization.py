"""Normalizations."""

from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.arithmetic import raise_to_power
from stridec.frontends.onnx.operators.reductions import declare_p_norm
from stridec.frontends.onnx.registry import Ints, Node, operator
from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.normalization import apply_affine, compute_moments, standardize
from stridec.ops.reductions import mean, reduce
from stridec.ops.stages import (
    declare_stage,
    get_shape,
    make_reduce_axes,
    normalize_axis,
    replace_at,
    require_float_dtype,
    require_integer,
)
from stridec.ops.window import split_padding
from stridec.targets.errors import Error


@operator("BatchNormalization")
def batch_normalization(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor,
    mean: te.Tensor,
    variance: te.Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    node: Node,
) -> te.Tensor | tuple[te.Tensor, ...]:
    shape = get_shape(x)
    if len(shape) == 1 or (not spatial and mean.ndim > 1):  # each element of a sample is a channel
        vectors = (ops.reshape(v, [-1]) for v in (mean, variance, weight, bias))
        return ops.reshape(ops.batch_norm(ops.flatten(x), *vectors, eps=epsilon), shape)
    if not training_mode:
        if node.output_count > 1:
            raise Error("it is in training mode, in a form from before opset 14; export the model in inference mode")
        return ops.batch_norm(x, mean, variance, weight, bias, momentum=1 - momentum, eps=epsilon)
    current = [ops.reshape(moment, [-1]) for moment in compute_moments(x, [0, *range(2, x.ndim)])]
    running = (
        elementwise("running", lambda old, new: old * momentum + new * (1 - momentum), stored, moment)
        for stored, moment in zip((mean, variance), current, strict=True)
    )
    return ops.batch_norm(x, current[0], current[1], weight, bias, eps=epsilon), *running


@operator("InstanceNormalization")
def instance_normalization(x: te.Tensor, weight: te.Tensor, bias: te.Tensor, *, epsilon: float = 1e-5) -> te.Tensor:
    return ops.group_norm(x, get_shape(weight)[0], weight, bias, eps=epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: te.Tensor, weight: te.Tensor, bias: te.Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> te.Tensor:
    channels = get_shape(x)[1]

    def expand_to_channels(v: te.Tensor) -> te.Tensor:  # opset 18 has per-group values
        if get_shape(v) != (num_groups,):
            return v
        return declare_stage("expand", (channels,), lambda c: v(c[0] // max(1, channels // num_groups)))

    return ops.group_norm(x, num_groups, expand_to_channels(weight), expand_to_channels(bias), eps=epsilon)


@operator("LayerNormalization")
def layer_normalization(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[te.Tensor, ...]:
    require_float_dtype("LayerNormalization", x, weight, bias)
    y, center, factor = standardize(x, range(normalize_axis(axis, x.ndim), x.ndim), epsilon)
    return apply_affine(y, weight, bias), center, factor


@operator("RMSNormalization")
def rms_normalization(
    x: te.Tensor, weight: te.Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> te.Tensor:
    require_float_dtype("RMSNormalization", x, weight)
    axes = range(normalize_axis(axis, x.ndim), x.ndim)
    squares = mean(elementwise("square", lambda v: v * v, x), axes, keepdims=True)
    factor = elementwise("factor", lambda v: 1 / te.sqrt(v + epsilon), squares)
    return elementwise("rms_norm", lambda v, f, w: v * f * w, x, factor, weight)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: te.Tensor, *, axes: Ints | None = None, epsilon: float = 1e-9) -> te.Tensor:
    center, variance = compute_moments(x, [0, 2, 3] if axes is None else axes or range(x.ndim))
    return elementwise("standardize", lambda v, m, s: (v - m) / (te.sqrt(s) + epsilon), x, center, variance)


@operator("LpNormalization")
def lp_normalization(x: te.Tensor, *, axis: int = -1, p: int = 2) -> te.Tensor:
    norm = declare_p_norm(x, p, lambda powers: reduce(te.sum, powers, [axis], keepdims=True))
    return elementwise("normalize", lambda v, n: select(n.equal(const_like(n, 0)), n, v / n), x, norm)


@operator("LRN")
def local_response_normalization(
    x: te.Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> te.Tensor:
    channel_padding = split_padding(require_integer("size", size, minimum=1) - 1, larger_first=False)
    widths = replace_at([(0, 0)] * x.ndim, 1, channel_padding)
    squares, (k,) = ops.pad(elementwise("square", lambda v: v * v, x), widths), make_reduce_axes([size])
    sums = declare_stage("window_sum", get_shape(x), lambda i: te.sum(squares(*replace_at(i, 1, i[1] + k)), axis=k))
    return elementwise("lrn", lambda v, total: v * raise_to_power(total * (alpha / size) + bias, -beta), x, sums)
