"""Reductions and scans over entire axes."""

import math
from collections.abc import Callable, Sequence

from tvm import te

from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_expr_dtype,
    get_shape,
    is_float,
    make_reduce_axes,
    normalize_axes,
    normalize_axis,
    replace_at,
)
from stridec.targets.dtype import DType

product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), name="product")

_SCAN_BLOCK = 4


def get_min_value(dtype: DType) -> float:
    """Return the identity of `max` for `dtype`."""
    return -math.inf if dtype.is_float else dtype.limits[0]


def get_max_value(dtype: DType) -> float:
    return math.inf if dtype.is_float else dtype.limits[1]


def reduce(reducer: Callable[..., Expr], x: te.Tensor, axes: Sequence[int], *, keepdims: bool) -> te.Tensor:
    """`reducer` is `te.sum`, `te.max` or any other `te.comm_reducer`."""
    shape = get_shape(x)
    axes = sorted(normalize_axes(axes, len(shape)))
    if not axes:
        return x
    kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
    reduction_axes = make_reduce_axes([shape[axis] for axis in axes])

    def element(index: Index) -> Expr:
        source = dict(zip(kept, index, strict=True)) | dict(zip(axes, reduction_axes, strict=True))
        return reducer(x(*(source[axis] for axis in range(len(shape)))), axis=reduction_axes)

    return declare_stage("reduce", [1 if axis in axes else shape[axis] for axis in kept], element)


def mean(x: te.Tensor, axes: Sequence[int], *, keepdims: bool) -> te.Tensor:
    totals = reduce(te.sum, x, axes, keepdims=keepdims)
    count = math.prod(get_shape(x)[axis] for axis in axes)
    if is_float(x):
        return elementwise("mean", lambda total: total * (1 / count), totals)
    return elementwise("mean", lambda total: te.truncdiv(total, const_like(total, count)), totals)


def is_extreme(value: Expr, extreme: Expr) -> Expr:
    """Return whether `value` is the source of `extreme`, a NaN-propagating maximum or minimum."""
    if get_expr_dtype(value).is_float:
        return te.any(value.equal(extreme), te.isnan(value))
    return value.equal(extreme)


def arg_reduce(reducer: Callable[..., Expr], x: te.Tensor, axis: int, *, last: bool = False) -> te.Tensor:
    """Return the int64 index of the first (or `last`) `te.max` or `te.min` along `axis`, which keeps extent 1."""
    shape = get_shape(x)
    axis = normalize_axis(axis, len(shape))
    extreme = reduce(reducer, x, [axis], keepdims=True)
    (k,) = make_reduce_axes([shape[axis]])
    select_index, sentinel = (te.max, -1) if last else (te.min, shape[axis])

    def element(index: Index) -> Expr:
        found = is_extreme(x(*replace_at(index, axis, k)), extreme(*index))
        return select_index(select(found, k.var, const_like(k.var, sentinel)), axis=k)

    positions = declare_stage("position", replace_at(shape, axis, 1), element)
    return elementwise("widen", lambda p: p.astype("int64"), positions)


def scan_axis(
    reducer: Callable[..., Expr], combine: Callable[[Expr, Expr], Expr], x: te.Tensor, axis: int, *, exclusive: bool
) -> te.Tensor:
    """Scan `axis` in linear time: scan each short block, and combine it with the scan of the block totals.

    `combine` is the binary operation of `reducer`.
    """
    shape = get_shape(x)
    (k,) = make_reduce_axes([size := min(_SCAN_BLOCK, shape[axis])])

    def scan_block(index: Index) -> Expr:
        i = index[axis]
        return reducer(x(*replace_at(index, axis, i // size * size + k)), axis=k, where=k < i % size + 1 - exclusive)

    if shape[axis] <= size:
        return declare_stage("scan", shape, scan_block) if size else x
    blocks = replace_at(shape, axis, -(-shape[axis] // size))

    def block_total(index: Index) -> Expr:
        i = index[axis] * size + k
        return reducer(x(*replace_at(index, axis, i)), axis=k, where=i < shape[axis])

    scans = declare_stage("block_scan", shape, scan_block)
    prefixes = scan_axis(reducer, combine, declare_stage("totals", blocks, block_total), axis, exclusive=True)
    return declare_stage("scan", shape, lambda i: combine(prefixes(*replace_at(i, axis, i[axis] // size)), scans(*i)))
