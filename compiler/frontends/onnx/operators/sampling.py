"""Operators that interpolate at positions which depend on the data."""

import math
from typing import Any

from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.convolution import make_onnx_window
from stridec.frontends.onnx.registry import Ints, lookup_option, operator
from stridec.ops.elementwise import add_bias, elementwise
from stridec.ops.movement import unravel
from stridec.ops.resampling import InterpolationTaps, interpolate_at
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_shape,
    require_float_dtype,
    require_integer,
    require_shape,
)
from stridec.targets.errors import Error

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


@operator("GridSample")
def grid_sample(
    x: te.Tensor, grid: te.Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> te.Tensor:
    require_float_dtype("GridSample", x, grid)
    batch, channels, *sizes = get_shape(x)
    points = get_shape(grid)[1:-1]
    require_shape(f"a grid for an input of shape {get_shape(x)}", grid, (batch, *points, len(sizes)))
    borders = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    mode, border = lookup_option("mode", mode, _MODES), lookup_option("padding_mode", padding_mode, borders)

    def make_samples(axis: int, extent: int) -> InterpolationTaps:
        def position(index: Index) -> Expr:
            v = grid(*index, len(sizes) - 1 - axis)  # the grid has x first
            return (v + 1) * 0.5 * (extent - 1) if align_corners else ((v + 1) * extent - 1) * 0.5

        positions = declare_stage("positions", (batch, *points), position)
        return InterpolationTaps.from_positions(positions, extent, mode, border)

    axes = [make_samples(axis, extent) for axis, extent in enumerate(sizes)]
    shape = (batch, channels, *points)
    return declare_stage("grid_sample", shape, lambda i: interpolate_at(x, i[:2], axes, (i[0], *i[2:])))


@operator("DeformConv")
def deform_conv(
    x: te.Tensor,
    w: te.Tensor,
    offset: te.Tensor,
    bias: te.Tensor | None = None,
    mask: te.Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> te.Tensor:
    """Interpolate every tap into a column matrix, to which the filters apply as a 1x1 convolution."""
    dtype = require_float_dtype("DeformConv", x, w, offset, bias, mask)
    (batch, channels, *sizes), (filters, _, *kernel) = get_shape(x), get_shape(w)
    window, rank, count = make_onnx_window(x, kernel_shape or kernel, **geometry), len(sizes), math.prod(kernel)
    if channels % require_integer("offset_group", offset_group, minimum=1):
        raise Error(f"offset_group={offset_group} does not divide {channels} channels")
    require_shape("the offsets", offset, (batch, offset_group * count * rank, *window.output_sizes))
    require_shape("the mask", mask, (batch, offset_group * count, *window.output_sizes))

    def make_samples(axis: int) -> InterpolationTaps:
        def position(index: Index) -> Expr:
            n, g, tap, *output = index
            regular = window.get_input_index(output, unravel(tap, kernel))[axis] - window.padding[axis][0]
            return regular.astype(dtype) + offset(n, (g * count + tap) * rank + axis, *output)

        positions = declare_stage("positions", (batch, offset_group, count, *window.output_sizes), position)
        return InterpolationTaps.from_positions(positions, sizes[axis], "linear", "zeros")

    axes, group_size = [make_samples(axis) for axis in range(rank)], channels // offset_group

    def column(index: Index) -> Expr:
        n, g, c, *rest = index
        return interpolate_at(x, (n, g * group_size + c), axes, (n, g, *rest))

    columns = declare_stage("columns", (batch, offset_group, group_size, count, *window.output_sizes), column)
    if mask is not None:
        masks = ops.reshape(mask, (batch, offset_group, 1, count, *window.output_sizes))
        columns = elementwise("mask", lambda v, m: v * m, columns, masks)
    columns = ops.reshape(columns, (batch, -1, *window.output_sizes))
    return add_bias(ops.conv(columns, ops.reshape(w, (filters, -1, *[1] * rank)), groups=group), bias, 1)
