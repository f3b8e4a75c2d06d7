"""Normalization by stored statistics or by those of the input."""

from collections.abc import Sequence

from tvm import te

from stridec.ops.elementwise import elementwise
from stridec.ops.movement import reshape
from stridec.ops.reductions import mean
from stridec.ops.stages import declare_stage, get_shape, require_float_dtype, require_integer, require_shape, tag_stage
from stridec.targets.errors import Error


def batch_norm(
    x: te.Tensor,
    mean: te.Tensor,
    variance: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> te.Tensor:
    """As `torch.nn.functional.batch_norm` in inference mode, unless `train_step` puts it in training mode."""
    require_float_dtype("batch_norm", x, mean, variance, weight, bias)
    axis = x.ndim - 1 if channels_last else 1
    vectors = {"mean": mean, "variance": variance, "weight": weight, "bias": bias}
    channels = _check_channel_shape("batch_norm", x, axis, **vectors)
    scale = declare_stage(
        "scale", channels, lambda c: (1 if weight is None else weight(*c)) / te.sqrt(variance(*c) + eps)
    )
    if _is_computed_from(mean, x):  # the variance may be 0, and then `x * scale` would be huge and cancel
        y = declare_stage(
            "batch_norm",
            get_shape(x),
            lambda i: (x(*i) - mean(i[axis])) * scale(i[axis]) + (0 if bias is None else bias(i[axis])),
        )
    else:
        shift = declare_stage("shift", channels, lambda c: (0 if bias is None else bias(*c)) - mean(*c) * scale(*c))
        y = declare_stage("batch_norm", get_shape(x), lambda i: x(*i) * scale(i[axis]) + shift(i[axis]))
    return tag_stage(y, "batch_norm", x=x, axis=axis, momentum=float(momentum), eps=float(eps), **vectors)


def _is_computed_from(tensor: te.Tensor, source: te.Tensor) -> bool:
    pending, visited = [tensor], {tensor}
    while pending and source not in visited:
        operands = set(pending.pop().op.input_tensors) - visited
        pending += operands
        visited |= operands
    return source in visited


def compute_moments(x: te.Tensor, axes: Sequence[int]) -> tuple[te.Tensor, te.Tensor]:
    """Return the mean and the variance over `axes`, which keep extent 1. Two passes, since E[x²] - E[x]² cancels."""
    x_mean = mean(x, axes, keepdims=True)
    squares = elementwise("square", lambda v, m: (v - m) * (v - m), x, x_mean)
    return x_mean, mean(squares, axes, keepdims=True)


def standardize(x: te.Tensor, axes: Sequence[int], eps: float) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """Return `x` with mean 0 and variance 1 over `axes`, its mean, and its inverse standard deviation."""
    x_mean, variance = compute_moments(x, axes)
    inverse_std = elementwise("factor", lambda v: 1 / te.sqrt(v + eps), variance)
    return elementwise("standardize", lambda v, m, f: (v - m) * f, x, x_mean, inverse_std), x_mean, inverse_std


def apply_affine(x: te.Tensor, weight: te.Tensor | None, bias: te.Tensor | None) -> te.Tensor:
    x = x if weight is None else elementwise("weight", lambda v, w: v * w, x, weight)
    return x if bias is None else elementwise("bias", lambda v, b: v + b, x, bias)


def layer_norm(
    x: te.Tensor, weight: te.Tensor | None = None, bias: te.Tensor | None = None, *, eps: float = 1e-5
) -> te.Tensor:
    """Normalize over the last `weight.ndim` axes, or over the last axis if `weight` is None."""
    require_float_dtype("layer_norm", x, weight, bias)
    axes = range(-1 if weight is None else -weight.ndim, 0)
    return apply_affine(standardize(x, axes, eps)[0], weight, bias)


def group_norm(
    x: te.Tensor, groups: int, weight: te.Tensor | None = None, bias: te.Tensor | None = None, *, eps: float = 1e-5
) -> te.Tensor:
    """As `torch.nn.functional.group_norm`. With a group for each channel, this is instance normalization."""
    require_float_dtype("group_norm", x, weight, bias)
    (channels,) = _check_channel_shape("group_norm", x, 1, weight=weight, bias=bias)
    if channels % require_integer("groups", groups, minimum=1):
        raise Error(f"group_norm cannot divide {channels} channels into {groups} groups")
    batch, _, *sizes = shape = get_shape(x)
    grouped = x if groups == channels else reshape(x, (batch, groups, channels // groups, *sizes))
    y = reshape(standardize(grouped, range(2, grouped.ndim), eps)[0], shape)
    weight, bias = (None if v is None else reshape(v, [channels] + [1] * len(sizes)) for v in (weight, bias))
    return apply_affine(y, weight, bias)


def _check_channel_shape(operator: str, x: te.Tensor, axis: int, **vectors: te.Tensor | None) -> tuple[int]:
    shape = get_shape(x)
    if len(shape) < 2:
        raise Error(f"{operator} needs batch and channel axes, not shape {shape}")
    for name, vector in vectors.items():
        require_shape(f"{operator}'s {name} for an input of shape {shape}", vector, (shape[axis],))
    return (shape[axis],)
