"""Convolution and im2col."""

import math
from collections.abc import Callable
from operator import mul

from tvm import te

from stridec.ops.elementwise import add_bias
from stridec.ops.movement import reshape
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_shape,
    make_reduce_axes,
    require_float_dtype,
    require_integer,
)
from stridec.ops.window import Layout, Padding, PerAxis, Window
from stridec.targets.errors import Error


def conv(
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> te.Tensor:
    """As `torch.nn.functional.conv1d` to `conv3d`: `w` is [filters, channels / groups, *kernel].

    `padding=(1, 2)` is per axis, and `((1, 2), (0, 3))` gives a (before, after) pair per axis.
    """
    require_float_dtype("conv", x, w, bias)
    y = correlate(x, w, stride, padding, dilation, groups, channels_last)
    return add_bias(y, bias, -1 if channels_last else 1)


def correlate(
    x: te.Tensor,
    w: te.Tensor,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    channels_last: bool,
    term: Callable[[Expr, Expr], Expr] = mul,
    fill: Expr = 0,
) -> te.Tensor:
    """Return the sum of `term(pixel, weight)` over each window. Padding reads as `fill`."""
    layout = Layout(channels_last)
    batch, channels, sizes = layout.get_extents("conv", x)
    filters, depth, kernel = get_filter_extents("conv", x, w)
    groups = require_integer("groups", groups, minimum=1)
    if channels != depth * groups or filters % groups:
        raise Error(
            f"conv with groups={groups} cannot apply weights {get_shape(w)} to the input {get_shape(x)}: it "
            f"needs {depth * groups} channels, not {channels}, and a filter count that is divisible by groups"
        )
    window = Window.from_arguments(sizes, kernel, stride, padding, dilation)
    padded = window.pad_input(x, layout, fill)
    c, k = te.reduce_axis((0, depth), "c"), make_reduce_axes(kernel)

    def element(index: Index) -> Expr:
        n, f, position = layout.split(index)
        channel = c if groups == 1 else f // (filters // groups) * depth + c
        pixel = padded(*layout.join(n, channel, window.get_input_index(position, k)))
        return te.sum(term(pixel, w(f, c, *k)), axis=[c, *k])

    shape = layout.join(batch, filters, window.output_sizes)
    return declare_stage("conv", shape, element, layout.get_axis_names("f", len(sizes)))


def im2col(
    x: te.Tensor, kernel: PerAxis, *, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> te.Tensor:
    """As `torch.nn.functional.unfold`, with any spatial axes: [batch, channels * taps, windows]."""
    layout = Layout(channels_last=False)
    batch, channels, sizes = layout.get_extents("im2col", x)
    window = Window.from_arguments(sizes, kernel, stride, padding, dilation)
    padded, end = window.pad_input(x, layout), 2 + len(sizes)
    shape = (batch, channels, *window.kernel, *window.output_sizes)
    patches = declare_stage("im2col", shape, lambda i: padded(*i[:2], *window.get_input_index(i[end:], i[2:end])))
    return reshape(patches, (batch, -1, math.prod(window.output_sizes)))


def get_filter_extents(operator: str, x: te.Tensor, w: te.Tensor) -> tuple[int, int, tuple[int, ...]]:
    shape = get_shape(w)
    if len(shape) != x.ndim or 0 in shape:
        raise Error(f"{operator} cannot apply weights of shape {shape} to an input of shape {get_shape(x)}")
    return shape[0], shape[1], shape[2:]
