"""Scatter operators, declared as gathers: each output element selects the updates that target it."""

import math
from collections.abc import Callable

import numpy as np
from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.convolution import pair_pads
from stridec.frontends.onnx.operators.indexing import check_index_shape, check_indices, normalize_index
from stridec.frontends.onnx.registry import Ints, Node, lookup_option, operator
from stridec.frontends.onnx.values import Value, get_value_shape
from stridec.ops.elementwise import const_like, elementwise, full, select
from stridec.ops.movement import clamp_index, ravel, unravel
from stridec.ops.reductions import get_max_value, get_min_value, product
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_dtype,
    get_shape,
    is_float,
    make_reduce_axes,
    normalize_axis,
    replace_at,
    require_same_dtype,
    require_shape,
)
from stridec.ops.window import normalize_padding, normalize_per_axis
from stridec.targets.errors import Error

_REDUCERS = {"none": None, "add": te.sum, "mul": product, "max": te.max, "min": te.min, "mean": te.sum}


def _scatter_rows(
    node: Node, x: te.Tensor, targets: te.Tensor | np.ndarray, updates: te.Tensor, reduction: str
) -> te.Tensor:
    """Scatter row `k` of `updates` to row `targets[k]` of `x`. Without a reduction, a row keeps its last update."""
    dtype, (rows, width), (count, _) = require_same_dtype("a scatter", x, updates), get_shape(x), get_shape(updates)
    reducer = lookup_option("reduction", reduction, _REDUCERS)
    if not count:
        return x
    if reduction == "mean":
        ones = (full((n, 1), np.ones((), dtype)) for n in (rows, count))
        counts = _scatter_rows(node, next(ones), targets, next(ones), "add")
        divide = (lambda total, n: total / n) if is_float(x) else te.floordiv
        return elementwise("mean", divide, _scatter_rows(node, x, targets, updates, "add"), counts)
    if reducer is None:
        writers = _find_last_writers(node, targets, rows)
        return declare_stage(
            "scatter",
            (rows, width),
            lambda i: select(writers(i[0]) < 0, x(*i), updates(clamp_index(writers(i[0]), count), i[1])),
        )
    table = node.declare_table("targets", targets.astype(np.int32)) if isinstance(targets, np.ndarray) else targets
    identity = {"add": 0, "mul": 1, "max": get_min_value(dtype), "min": get_max_value(dtype)}[reduction]
    (k,) = make_reduce_axes([count])

    def reduce_updates(i: Index) -> Expr:
        return reducer(select(table(k).equal(i[0]), updates(k, i[1]), te.const(identity, dtype)), axis=k)

    return elementwise("scatter", reducer, x, declare_stage("reduced_updates", (rows, width), reduce_updates))


def _find_last_writers(node: Node, targets: te.Tensor | np.ndarray, rows: int) -> te.Tensor:
    """Return the index of the last update to each row, or -1 if there is none."""
    if isinstance(targets, np.ndarray):
        node.reserve_bytes((rows,), "int32")
        writers = np.full(rows, -1, np.int32)
        np.maximum.at(writers, targets, np.arange(len(targets), dtype=np.int32))
        return node.declare_table("writers", writers)
    (k,) = make_reduce_axes(get_shape(targets))
    return declare_stage(
        "writers", (rows,), lambda i: te.max(select(targets(k).equal(i[0]), k.var, const_like(k.var, -1)), axis=k)
    )


def _ravel_targets(count: int, extents: Ints, coordinates: Callable[[Expr], Index]) -> te.Tensor:
    if math.prod(extents) >= 2**31:
        raise Error(f"it scatters into {math.prod(extents):,} positions, over the limit of 2^31")
    return declare_stage("targets", (count,), lambda k: ravel(coordinates(k[0]), extents))


@operator("ScatterND")
def scatter_nd(x: te.Tensor, indices: Value, updates: te.Tensor, *, reduction: str = "none", node: Node) -> te.Tensor:
    shape, (*index_shape, depth) = get_shape(x), get_value_shape(indices)
    extents, count, width = list(shape[:depth]), math.prod(index_shape), math.prod(shape[depth:])
    if depth > len(shape):
        raise Error(f"indices of shape {get_value_shape(indices)} do not match data of shape {shape}")
    require_shape("the updates", updates, (*index_shape, *shape[depth:]))
    if (array := check_indices(node, indices, extents)) is not None:
        targets = np.ravel_multi_index(tuple(array.reshape(count, depth).T), extents)
    else:
        table = ops.reshape(indices, (count, depth))
        targets = _ravel_targets(
            count, extents, lambda k: [normalize_index(table(k, d), n) for d, n in enumerate(extents)]
        )
    rows = _scatter_rows(node, ops.reshape(x, (-1, width)), targets, ops.reshape(updates, (count, width)), reduction)
    return ops.reshape(rows, shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: te.Tensor, indices: Value, updates: te.Tensor, *, axis: int = 0, reduction: str = "none", node: Node
) -> te.Tensor:
    shape, index_shape, axis = get_shape(x), get_value_shape(indices), normalize_axis(axis, x.ndim)
    check_index_shape(x, indices, axis)
    require_shape("the updates", updates, index_shape)
    count = math.prod(index_shape)

    def coordinates(k: Expr) -> Index:
        index = unravel(k, index_shape)
        return replace_at(index, axis, normalize_index(node.to_tensor(indices)(*index), shape[axis]))

    if (array := check_indices(node, indices, shape[axis])) is not None:
        targets = np.ravel_multi_index(replace_at(np.indices(index_shape, sparse=True), axis, array), shape).ravel()
    else:
        targets = _ravel_targets(count, list(shape), coordinates)
    rows = _scatter_rows(node, ops.reshape(x, (-1, 1)), targets, ops.reshape(updates, (count, 1)), reduction)
    return ops.reshape(rows, shape)


@operator("MaxUnpool")
def max_unpool(
    x: te.Tensor,
    indices: Value,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: Node,
) -> te.Tensor:
    batch, channels, *sizes = get_shape(x)
    if get_value_shape(indices) != get_shape(x):
        raise Error(f"indices of shape {get_value_shape(indices)} do not match values of shape {get_shape(x)}")
    kernel = normalize_per_axis("kernel", kernel_shape, len(sizes), minimum=1)
    stride = normalize_per_axis("stride", strides or 1, len(sizes), minimum=1)
    axes = zip(sizes, stride, kernel, normalize_padding(pair_pads(pads) if pads else 0, len(sizes)), strict=True)
    shape = output_shape or [batch, channels, *((n - 1) * s + k - sum(p) for n, s, k, p in axes)]
    node.require_range(node.to_tensor(indices), 0, math.prod(shape) - 1)
    zeros = full((math.prod(shape),), np.zeros((), get_dtype(x)))
    flat = scatter_elements(zeros, ops.reshape(node.to_tensor(indices), [-1]), ops.reshape(x, [-1]), node=node)
    return ops.reshape(flat, shape)
