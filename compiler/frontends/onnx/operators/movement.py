"""Operators that rearrange elements by a rule known at compile time."""

import math

from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.convolution import pair_pads
from stridec.frontends.onnx.registry import Ints, Node, lookup_option, operator
from stridec.frontends.onnx.values import Constant, Value
from stridec.ops.elementwise import broadcast_index, broadcast_shapes, const_like, select
from stridec.ops.movement import slice_axes
from stridec.ops.stages import Expr, Index, declare_stage, get_shape, normalize_axes, normalize_axis, require_integer
from stridec.targets.errors import Error

operator("Flatten")(ops.flatten)


@operator("Reshape")
def reshape(x: te.Tensor, shape: Ints, *, allowzero: int = 0) -> te.Tensor:
    x_shape = get_shape(x)
    extents = [x_shape[i] if n == 0 and not allowzero and i < len(x_shape) else n for i, n in enumerate(shape)]
    return ops.reshape(x, extents)


@operator("Squeeze")
def squeeze(x: te.Tensor, axes: Ints | None = None) -> te.Tensor:
    shape = get_shape(x)
    dropped = normalize_axes(axes, x.ndim) if axes else [axis for axis, n in enumerate(shape) if n == 1]
    if any(shape[axis] != 1 for axis in dropped):
        raise Error(f"axes {axes} of shape {shape} are not all of size 1")
    return ops.reshape(x, [n for axis, n in enumerate(shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: te.Tensor, axes: Ints) -> te.Tensor:
    shape = list(get_shape(x))
    for axis in sorted(normalize_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@operator("Transpose")
def transpose(x: te.Tensor, *, perm: Ints | None = None) -> te.Tensor:
    return ops.transpose(x, perm or range(x.ndim)[::-1])


@operator("Concat")
def concat(*tensors: te.Tensor, axis: int) -> te.Tensor:
    return ops.concat([x for x in tensors if get_shape(x) != (0,)] or tensors, axis)


def compute_chunk_sizes(extent: int, size: int) -> Ints:
    return [min(size, extent - start) for start in range(0, extent, require_integer("the split size", size, minimum=1))]


@operator("Split")
def split(
    x: te.Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, node: Node
) -> tuple[te.Tensor, ...]:
    extent, count = get_shape(x)[normalize_axis(axis, x.ndim)], num_outputs or node.output_count
    return tuple(ops.split(x, split or compute_chunk_sizes(extent, -(-extent // count)), axis))


@operator("Slice")
def slice_(x: te.Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> te.Tensor:
    shape, ranges = get_shape(x), {}
    axes = normalize_axes(axes or range(len(starts)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        # With a negative step and a start below -extent, Python selects nothing and ONNX selects the first element.
        ranges[axis] = range(shape[axis])[max(start, -shape[axis]) : end : step]
    return slice_axes(x, ranges)


@operator("Pad")
def pad(
    x: te.Tensor, pads: Ints, value: Value | float = 0, axes: Ints | None = None, *, mode: str = "constant"
) -> te.Tensor:
    shape, axes = get_shape(x), normalize_axes(axes or range(x.ndim), x.ndim)
    if len(pads) != 2 * len(axes):
        raise Error(f"pads {pads} must hold a beginning and an end for each of {len(axes)} axes")
    widths = dict.fromkeys(range(x.ndim), (0, 0)) | dict(zip(axes, pair_pads(pads), strict=True))
    padding = [(max(0, lo), max(0, hi)) for lo, hi in widths.values()]
    if any(shape[axis] + lo + hi < 0 for axis, (lo, hi) in widths.items()):
        raise Error(f"pads {pads} crop more than the extents of shape {shape}")

    def crop(y: te.Tensor) -> te.Tensor:
        return slice_axes(y, {a: range(max(0, -lo), get_shape(y)[a] - max(0, -hi)) for a, (lo, hi) in widths.items()})

    if mode != "constant":  # these modes pad the cropped tensor
        return ops.pad(crop(x), padding, mode=mode)
    if isinstance(value, Constant):
        value = value.array.item() if value.array.size else 0
    return crop(ops.pad(x, padding, value=ops.reshape(value, ()) if isinstance(value, te.Tensor) else value))


@operator("Expand")
def expand(x: te.Tensor, shape: Ints) -> te.Tensor:
    x_shape = get_shape(x)
    y_shape = broadcast_shapes(x_shape, tuple(shape))
    return x if y_shape == x_shape else declare_stage("expand", y_shape, lambda i: x(*broadcast_index(x_shape, i)))


@operator("Tile")
def tile(x: te.Tensor, repeats: Ints) -> te.Tensor:
    shape = get_shape(x)
    if len(repeats) != len(shape):
        raise Error(f"repeats {repeats} must hold one count for each axis of shape {shape}")
    tiled = [extent * count for extent, count in zip(shape, repeats, strict=True)]
    return declare_stage("tile", tiled, lambda index: x(*(i % n for i, n in zip(index, shape, strict=True))))


def _get_block_order(mode: str) -> Ints:
    """Return the positions of [n, c, h, row, w, column] after the channel axis is split into three axes."""
    return lookup_option("mode", mode, {"DCR": [0, 3, 4, 1, 5, 2], "CRD": [0, 1, 4, 2, 5, 3]})


@operator("DepthToSpace")
def depth_to_space(x: te.Tensor, *, blocksize: int, mode: str = "DCR") -> te.Tensor:
    n, channels, h, w = get_shape(x)
    c = channels // require_integer("blocksize", blocksize, minimum=1) ** 2
    order, block_shape = _get_block_order(mode), (n, c, h, blocksize, w, blocksize)
    blocks = ops.reshape(x, [block_shape[order.index(axis)] for axis in range(6)])
    return ops.reshape(ops.transpose(blocks, order), (n, c, h * blocksize, w * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: te.Tensor, *, blocksize: int, mode: str = "DCR") -> te.Tensor:
    n, c, height, width = get_shape(x)
    h, w = (extent // require_integer("blocksize", blocksize, minimum=1) for extent in (height, width))
    order, blocks = _get_block_order(mode), ops.reshape(x, (n, c, h, blocksize, w, blocksize))
    return ops.reshape(ops.transpose(blocks, [order.index(axis) for axis in range(6)]), (n, -1, h, w))


@operator("Trilu")
def trilu(x: te.Tensor, k: int = 0, *, upper: int = 1) -> te.Tensor:
    max_offset = math.prod(get_shape(x)[-2:])
    diagonal = max(-max_offset, min(k, max_offset))

    def element(index: Index) -> Expr:
        offset, v = index[-1] - index[-2], x(*index)
        return select(offset >= diagonal if upper else offset <= diagonal, v, const_like(v, 0))

    return declare_stage("trilu", get_shape(x), element)
