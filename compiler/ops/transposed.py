"""Transposed convolution and col2im, which are derived from convolution and im2col as gradients are."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tvm import te

from stridec import autodiff  # it imports this package in turn, so its names are looked up on use
from stridec.frontends.te.reader import DEFINITION_TAG
from stridec.ops.convolution import correlate, get_filter_extents, im2col
from stridec.ops.elementwise import add_bias
from stridec.ops.movement import slice_axes
from stridec.ops.stages import (
    Expr,
    Index,
    Shape,
    check_size,
    declare_stage,
    get_dtype,
    get_shape,
    make_reduce_axes,
    require_float_dtype,
    require_integer,
    tag_stage,
)
from stridec.ops.window import Layout, Padding, PerAxis, Window, normalize_padding, normalize_per_axis
from stridec.targets.errors import Error

Crops = Sequence[tuple[int, int]]


def conv_transpose(
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> te.Tensor:
    """As `torch.nn.functional.conv_transpose1d` to `3d`: `w` is [channels, filters / groups, *kernel]."""
    layout = Layout(channels_last)
    window = make_transposed_window(x, w, layout, stride, dilation)
    rank = len(window.sizes)
    extra = normalize_per_axis("output_padding", output_padding, rank, minimum=0)
    if any(e >= max(s, d) for e, s, d in zip(extra, window.stride, window.dilation, strict=True)):
        raise Error(f"output_padding {extra} must be below the stride {window.stride} or dilation {window.dilation}")
    crops = [(before, after - e) for (before, after), e in zip(normalize_padding(padding, rank), extra, strict=True)]
    return conv_transpose_cropped(x, w, bias, window, crops, groups, layout)


def make_transposed_window(x: te.Tensor, w: te.Tensor, layout: Layout, stride: PerAxis, dilation: PerAxis) -> Window:
    """Return the window over the uncropped output of a transposed convolution."""
    sizes, kernel = layout.get_extents("conv_transpose", x)[2], get_filter_extents("conv_transpose", x, w)[2]
    strides = normalize_per_axis("stride", stride, len(sizes), minimum=1)
    dilations = normalize_per_axis("dilation", dilation, len(sizes), minimum=1)
    axes = zip(sizes, strides, kernel, dilations, strict=True)
    output_sizes = tuple((n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes)
    return Window.from_arguments(output_sizes, kernel, strides, 0, dilations)


def conv_transpose_cropped(
    x: te.Tensor, w: te.Tensor, bias: te.Tensor | None, window: Window, crops: Crops, groups: int, layout: Layout
) -> te.Tensor:
    """Return a transposed convolution, with a (before, after) pair in `crops` per axis. A negative after adds zeros."""
    require_float_dtype("conv_transpose", x, w, bias)
    channels, expected = layout.split(get_shape(x))[1], get_shape(w)[0]
    if channels != expected or channels % require_integer("groups", groups, minimum=1):
        raise Error(
            f"conv_transpose with groups={groups} cannot apply weights {get_shape(w)} to the input "
            f"{get_shape(x)}: it needs {expected} channels, not {channels}, which the groups must divide"
        )
    sizes = tuple(size - sum(crop) for size, crop in zip(window.sizes, crops, strict=True))
    if min(sizes) < 1:
        raise Error(f"padding {tuple(crops)} crops conv_transpose's output from size {window.sizes} to {sizes}")

    def forward(image: te.Tensor) -> te.Tensor:
        """Its adjoint has one sum per stride phase. Trailing zeros come from the elements that it does not read."""
        padding = [(before, max(after, 0)) for before, after in crops]
        y = correlate(image, w, window.stride, padding, window.dilation, groups, layout.channels_last)
        return slice_axes(y, dict(enumerate(map(range, get_shape(x)))))

    y = _apply_adjoint(forward, layout.join(get_shape(x)[0], get_shape(w)[1] * groups, sizes), x)
    definition = _declare_definition(x, w, window, crops, groups, layout, get_shape(y))
    return add_bias(tag_stage(y, DEFINITION_TAG, definition=definition), bias, -1 if layout.channels_last else 1)


def _declare_definition(
    x: te.Tensor, w: te.Tensor, window: Window, crops: Crops, groups: int, layout: Layout, shape: Shape
) -> te.Tensor:
    """Declare the form to differentiate. It is slow, but each gradient is one convolution, not one per phase."""
    channels, filters = get_shape(w)[0] // groups, get_shape(w)[1]
    c = te.reduce_axis((0, channels), "c")
    q, k = make_reduce_axes(layout.split(get_shape(x))[2], "q"), make_reduce_axes(window.kernel)

    def element(index: Index) -> Expr:
        n, f, position = layout.split(index)
        channel = f // filters * channels + c
        reads = window.get_input_index(q, k)
        matches = (o + before == read for o, (before, _), read in zip(position, crops, reads, strict=True))
        term = x(*layout.join(n, channel, q)) * w(channel, f % filters, *k)
        return te.sum(term, axis=[c, *q, *k], where=te.all(*matches))

    return declare_stage("transposed", shape, element, layout.get_axis_names("f", len(q)))


def col2im(
    columns: te.Tensor,
    output_size: Sequence[int],
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> te.Tensor:
    """As `torch.nn.functional.fold`: the transpose of `im2col`, in which overlapping windows add up."""
    require_float_dtype("col2im", columns)
    shape, rank = get_shape(columns), len(output_size) if isinstance(output_size, Sequence) else 2
    sizes = normalize_per_axis("output_size", output_size, rank, minimum=1)
    window = Window.from_arguments(sizes, kernel, stride, padding, dilation)
    tap_count, window_count = math.prod(window.kernel), math.prod(window.output_sizes)
    if len(shape) != 3 or shape[1] % tap_count or shape[2] != window_count:
        raise Error(f"col2im to {sizes} needs [batch, channels * {tap_count}, {window_count}], not shape {shape}")
    forward = partial(im2col, kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    return _apply_adjoint(forward, (shape[0], shape[1] // tap_count, *sizes), columns)


def _apply_adjoint(linear: Callable[[te.Tensor], te.Tensor], shape: Shape, y: te.Tensor) -> te.Tensor:
    """Apply to `y` the transpose of `linear`, a linear map from tensors of `shape`."""
    check_size("the result", shape)
    x = te.placeholder(shape, get_dtype(y), name="image")
    (transposed,) = autodiff.grad(linear(x), [x], y)
    return declare_stage("transposed", shape, lambda index: transposed(*index))
