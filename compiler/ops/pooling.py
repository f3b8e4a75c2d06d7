"""Pooling. Arguments and defaults are those of `torch.nn.functional`, for any number of spatial axes."""

import math
from collections.abc import Callable

from tvm import te

from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.movement import ravel, unravel
from stridec.ops.reductions import get_min_value, is_extreme, mean, reduce
from stridec.ops.stages import Expr, Index, declare_stage, get_dtype, get_shape, make_reduce_axes, require_float_dtype
from stridec.ops.window import Layout, Padding, PerAxis, Window
from stridec.targets.errors import Error


def max_pool(
    x: te.Tensor,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> te.Tensor:
    """Padding is ignored, and NaN propagates."""
    layout = Layout(channels_last)
    sizes = layout.get_extents("max_pool", x)[2]
    if get_dtype(x) == "bool":
        raise Error("max_pool needs a numeric dtype, not bool")
    window = Window.from_arguments(sizes, kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
    return pool("max_pool", te.max, x, window, layout, get_min_value(get_dtype(x)))


def avg_pool(
    x: te.Tensor,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> te.Tensor:
    """In `ceil_mode`, taps beyond the padding are never counted in the divisor."""
    dtype = require_float_dtype("avg_pool", x)
    layout = Layout(channels_last)
    sizes = layout.get_extents("avg_pool", x)[2]
    window = Window.from_arguments(sizes, kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
    totals = pool("window_sum", te.sum, x, window, layout, 0)
    if not any(window.overhang) and (count_include_pad or window.padded_sizes == sizes):
        return elementwise("avg_pool", lambda total: total * (1 / math.prod(window.kernel)), totals)

    def inverse_count(position: Index) -> Expr:
        counts = [_count_taps(window, axis, o, count_include_pad) for axis, o in enumerate(position)]
        return te.const(1, dtype) / te.max(math.prod(counts), 1).astype(dtype)

    inverse_counts = declare_stage("inverse_count", window.output_sizes, inverse_count)
    return declare_stage("avg_pool", get_shape(totals), lambda i: totals(*i) * inverse_counts(*layout.split(i)[2]))


def global_avg_pool(x: te.Tensor, *, channels_last: bool = False) -> te.Tensor:
    """The spatial axes are kept, with extent 1."""
    require_float_dtype("global_avg_pool", x)
    return mean(x, _get_spatial_axes("global_avg_pool", x, channels_last), keepdims=True)


def global_max_pool(x: te.Tensor, *, channels_last: bool = False) -> te.Tensor:
    """The spatial axes are kept, with extent 1."""
    return reduce(te.max, x, _get_spatial_axes("global_max_pool", x, channels_last), keepdims=True)


def pool(
    name: str, reducer: Callable[..., Expr], x: te.Tensor, window: Window, layout: Layout, identity: float
) -> te.Tensor:
    batch, channels, _ = layout.split(get_shape(x))
    padded, k = window.pad_input(x, layout, identity), make_reduce_axes(window.kernel)

    def element(index: Index) -> Expr:
        n, c, position = layout.split(index)
        return reducer(padded(*layout.join(n, c, window.get_input_index(position, k))), axis=k)

    shape = layout.join(batch, channels, window.output_sizes)
    return declare_stage(name, shape, element, layout.get_axis_names("c", len(k)))


def locate_maxima(x: te.Tensor, maxima: te.Tensor, window: Window) -> Callable[[Index], list[Expr]]:
    """Return a map from an index of `maxima`, the max pool of a channels-first `x`, to its first maximum in `x`."""
    padded, k = window.pad_input(x, Layout(channels_last=False)), make_reduce_axes(window.kernel)

    def remove_padding(position: Index) -> list[Expr]:
        return [p - before for p, (before, _) in zip(position, window.padding, strict=True)]

    def first_tap(index: Index) -> Expr:
        position = window.get_input_index(index[2:], k)
        inside = [te.all(p >= 0, p < size) for p, size in zip(remove_padding(position), window.sizes, strict=True)]
        is_maximum = te.all(*inside, is_extreme(padded(*index[:2], *position), maxima(*index)))
        tap = ravel([axis.var for axis in k], window.kernel)
        return te.min(select(is_maximum, tap, const_like(tap, math.prod(window.kernel) - 1)), axis=k)

    first = declare_stage("first_tap", get_shape(maxima), first_tap)
    return lambda index: remove_padding(window.get_input_index(index[2:], unravel(first(*index), window.kernel)))


def _count_taps(window: Window, axis: int, output: Expr, with_padding: bool) -> Expr:
    before, dilation = window.padding[axis][0], window.dilation[axis]
    low, high = (0, window.padded_sizes[axis]) if with_padding else (before, before + window.sizes[axis])

    def count_taps_below(bound: int) -> Expr:
        distance = te.max(bound - output * window.stride[axis], 0)
        return te.min((distance + dilation - 1) // dilation, window.kernel[axis])

    return count_taps_below(high) - count_taps_below(low)


def _get_spatial_axes(operator: str, x: te.Tensor, channels_last: bool) -> tuple[int, ...]:
    layout = Layout(channels_last)
    layout.get_extents(operator, x)
    return layout.split(range(x.ndim))[2]
