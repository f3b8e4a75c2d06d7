"""Data movement operators. Each is an index expression, which the compiler fuses into an adjacent stage."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tvm import te

from stridec.ops.stages import (
    Expr,
    Index,
    Shape,
    declare_stage,
    get_dtype,
    get_shape,
    normalize_axes,
    normalize_axis,
    replace_at,
    require_integer,
    require_same_dtype,
)
from stridec.targets.errors import Error


def ravel(index: Index, shape: Sequence[int]) -> Expr:
    """Return the row-major offset of `index` in `shape`."""
    offset: Expr = te.const(0, "int32" if math.prod(shape) < 2**31 else "int64")
    for i, extent in zip(index, shape, strict=True):
        offset = offset * extent + i
    return offset


def unravel(offset: Expr, shape: Sequence[int]) -> list[Expr]:
    quotients = [offset // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return quotients[:1] + [q % extent for q, extent in zip(quotients[1:], shape[1:], strict=True)]


def _match_axis_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the smallest groups of consecutive axes with equal sizes in `old` and `new`. Skips axes of extent 1."""
    old_axes, new_axes = (iter([axis for axis, n in enumerate(shape) if n != 1]) for shape in (old, new))
    for first in old_axes:
        old_group, new_group = [first], [next(new_axes)]
        while excess := math.prod(old[axis] for axis in old_group) - math.prod(new[axis] for axis in new_group):
            if excess > 0:
                new_group.append(next(new_axes))
            else:
                old_group.append(next(old_axes))
        yield old_group, new_group


def reshape(x: te.Tensor, shape: Sequence[int]) -> te.Tensor:
    """One extent of `shape` may be -1."""
    old = get_shape(x)
    size, known_size = math.prod(old), math.prod(require_integer("an extent", n, -1) for n in shape if n != -1)
    new = tuple(size // known_size if n == -1 and known_size else int(n) for n in shape)
    if list(shape).count(-1) > 1 or -1 in new or math.prod(new) != size:
        raise Error(f"cannot reshape {old}, which has {size} elements, to {tuple(shape)}")
    if new == old:
        return x

    def element(index: Index) -> Expr:
        source: dict[int, Expr] = {}
        for old_group, new_group in _match_axis_groups(old, new) if size else ():
            offset = ravel([index[axis] for axis in new_group], [new[axis] for axis in new_group])
            source.update(zip(old_group, unravel(offset, [old[axis] for axis in old_group]), strict=True))
        return x(*(source.get(axis, 0) for axis in range(len(old))))

    return declare_stage("reshape", new, element)


def flatten(x: te.Tensor, axis: int = 1) -> te.Tensor:
    """Reshape `x` to a matrix whose rows are indexed by the axes before `axis`."""
    shape = get_shape(x)
    axis = axis if axis == len(shape) else normalize_axis(axis, len(shape))
    return reshape(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


def transpose(x: te.Tensor, order: Sequence[int]) -> te.Tensor:
    shape = get_shape(x)
    axes = normalize_axes(order, len(shape))
    if len(axes) != len(shape):
        raise Error(f"order {tuple(order)} is not a permutation of the axes of shape {shape}")
    inverse_order = [axes.index(axis) for axis in range(len(shape))]
    return declare_stage("transpose", [shape[axis] for axis in axes], lambda i: x(*(i[axis] for axis in inverse_order)))


def slice_axes(x: te.Tensor, ranges: dict[int, range]) -> te.Tensor:
    """Slice `x`. `ranges` maps an axis to the indices to keep along it."""
    full_ranges = [range(extent) for extent in get_shape(x)]
    selected = [ranges.get(axis, full_range) for axis, full_range in enumerate(full_ranges)]
    if selected == full_ranges:
        return x

    def element(index: Index) -> Expr:
        return x(*(i * r.step + r.start if len(r) > 1 else r.start for i, r in zip(index, selected, strict=True)))

    return declare_stage("slice", [len(r) for r in selected], element)


def split(x: te.Tensor, sizes: Sequence[int], axis: int) -> list[te.Tensor]:
    shape = get_shape(x)
    axis = normalize_axis(axis, len(shape))
    if sum(sizes) != shape[axis] or min(sizes) < 0:
        raise Error(f"cannot split axis {axis} of shape {shape} into {tuple(sizes)}")
    return [slice_axes(x, {axis: range(end - n, end)}) for n, end in zip(sizes, accumulate(sizes), strict=True)]


def concat(tensors: Sequence[te.Tensor], axis: int) -> te.Tensor:
    require_same_dtype("concat", *tensors)
    shapes = [get_shape(x) for x in tensors]
    axis = normalize_axis(axis, len(shapes[0]))
    if len({(len(shape), replace_at(shape, axis, 0)) for shape in shapes}) > 1:
        raise Error(f"cannot concatenate shapes {', '.join(map(str, shapes))} along axis {axis}")
    nonempty = [x for x, shape in zip(tensors, shapes, strict=True) if shape[axis]] or [tensors[0]]
    if len(nonempty) == 1:
        return nonempty[0]
    starts = [0, *accumulate(get_shape(x)[axis] for x in nonempty)]

    def select_input(index: Index, first: int, end: int) -> Expr:
        # Bisection makes the expression depth logarithmic in the number of inputs.
        if end - first == 1:
            return nonempty[first](*replace_at(index, axis, index[axis] - starts[first]))
        middle = (first + end) // 2
        lower, upper = select_input(index, first, middle), select_input(index, middle, end)
        return te.if_then_else(index[axis] < starts[middle], lower, upper)

    output_shape = replace_at(shapes[0], axis, starts[-1])
    return declare_stage("concat", output_shape, lambda index: select_input(index, 0, len(nonempty)))


def clamp_index(i: Expr, extent: int) -> Expr:
    return te.max(te.min(i, extent - 1), 0)


def _reflect_index(i: Expr, extent: int) -> Expr:
    period = max(1, 2 * extent - 2)
    return te.min(i % period, period - i % period)


def _mirror_index(i: Expr, extent: int) -> Expr:
    return te.min(i % (2 * extent), 2 * extent - 1 - i % (2 * extent))


BORDER_MODES = {
    "edge": clamp_index,
    "reflect": _reflect_index,
    "symmetric": _mirror_index,
    "wrap": lambda i, extent: i % extent,
}


def pad(x: te.Tensor, widths: Sequence[Sequence[int]], *, mode: str = "constant", value: Expr = 0) -> te.Tensor:
    """`widths` holds a (before, after) pair for every axis, and the modes are NumPy's."""
    shape = get_shape(x)
    if len(widths) != len(shape) or any(not hasattr(pair, "__len__") or len(pair) != 2 for pair in widths):
        raise Error(f"padding {widths!r} must hold one (before, after) pair for each axis of shape {shape}")
    if mode != "constant" and mode not in BORDER_MODES:
        raise Error(f"the padding mode must be constant, {', '.join(BORDER_MODES)}, not {mode!r}")
    axes = [
        (require_integer("padding", lo, 0), n, require_integer("padding", hi, 0))
        for (lo, hi), n in zip(widths, shape, strict=True)
    ]
    if not any(lo or hi for lo, _, hi in axes):
        return x
    if mode != "constant" and 0 in shape:
        raise Error(f"padding mode {mode!r} needs a non-empty input, not shape {shape}")

    def pad_constant(index: Index) -> Expr:
        index_axes = list(zip(index, axes, strict=True))
        inside = [i >= lo for i, (lo, _, _) in index_axes if lo] + [i < lo + n for i, (lo, n, hi) in index_axes if hi]
        outside = value() if isinstance(value, te.Tensor) else te.const(value, get_dtype(x))
        return te.if_then_else(te.all(*inside), x(*(i - lo for i, (lo, _, _) in index_axes)), outside)

    def pad_border(index: Index) -> Expr:
        index_axes = zip(index, axes, strict=True)
        return x(*(BORDER_MODES[mode](i - lo, n) if lo or hi else i for i, (lo, n, hi) in index_axes))

    return declare_stage("pad", [sum(axis) for axis in axes], pad_constant if mode == "constant" else pad_border)
