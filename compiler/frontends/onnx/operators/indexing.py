"""Gather operators. An out-of-range index is an error: at compile time if constant, otherwise at run time."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import te

from stridec import ops
from stridec.frontends.onnx.registry import Node, lookup_option, operator
from stridec.frontends.onnx.values import Constant, Value, get_value_dtype, get_value_shape
from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.movement import clamp_index, slice_axes
from stridec.ops.reductions import reduce
from stridec.ops.sorting import top_k
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_dtype,
    get_shape,
    normalize_axis,
    replace_at,
    require_shape,
)
from stridec.targets.errors import Error


def check_indices(node: Node, indices: Value, extents: int | Sequence[int]) -> np.ndarray | None:
    """Return constant `indices` normalized to be non-negative. Otherwise add a run-time check and return None.

    A sequence of `extents` has one for each position along the last axis of `indices`.
    """
    if "int" not in get_value_dtype(indices):
        raise Error(f"indices must be integers, not {get_value_dtype(indices)}")
    if isinstance(indices, Constant):
        array, limits = indices.array.astype(np.int64), np.asarray(extents)
        if (invalid := (array < -limits) | (array >= limits)).any():
            raise Error(f"the index {array[invalid].flat[0]} is out of range for an extent of {extents}")
        return array % limits
    if isinstance(extents, int):
        node.require_range(indices, -extents, extents - 1)
    else:
        for column, extent in enumerate(extents):
            coordinates = slice_axes(indices, {indices.ndim - 1: range(column, column + 1)})
            node.require_range(coordinates, -extent, extent - 1, f"coordinate {column} of an index")
    return None


def normalize_index(i: Expr, extent: int) -> Expr:
    i = i.astype("int64")
    return clamp_index(select(i < 0, i + extent, i), extent).astype("int32" if extent < 2**31 else "int64")


def _make_index_lookup(node: Node, indices: Value, extent: int) -> Callable[[Index], Expr]:
    array = check_indices(node, indices, extent)
    if array is not None and array.size:
        # Affine indices, such as a slice or the frames of a signal, need no table.
        origin = int(array.flat[0])
        steps = [int(np.take(array, min(1, n - 1), axis).flat[0]) - origin for axis, n in enumerate(array.shape)]
        if np.array_equal(array, origin + np.tensordot(steps, np.indices(array.shape), 1)):
            return lambda index: sum((i * step for i, step in zip(index, steps, strict=True)), origin)
    table = node.to_tensor(indices)
    return lambda index: normalize_index(table(*index), extent)


@operator("Gather")
def gather(x: te.Tensor, indices: Value, *, axis: int = 0, node: Node) -> te.Tensor:
    shape, index_shape = get_shape(x), get_value_shape(indices)
    axis = normalize_axis(axis, x.ndim)
    source, end = _make_index_lookup(node, indices, shape[axis]), axis + len(index_shape)
    output_shape = shape[:axis] + index_shape + shape[axis + 1 :]
    return declare_stage("gather", output_shape, lambda i: x(*i[:axis], source(i[axis:end]), *i[end:]))


def check_index_shape(x: te.Tensor, indices: Value, axis: int) -> None:
    shape, index_shape = get_shape(x), get_value_shape(indices)
    other_extents = replace_at(index_shape, axis, 0)
    if len(index_shape) != len(shape) or any(p > n for p, n in zip(other_extents, shape, strict=True)):
        raise Error(f"indices of shape {index_shape} do not match data of shape {shape} along axis {axis}")


@operator("GatherElements")
def gather_elements(x: te.Tensor, indices: Value, *, axis: int = 0, node: Node) -> te.Tensor:
    axis = normalize_axis(axis, x.ndim)
    check_index_shape(x, indices, axis)
    source = _make_index_lookup(node, indices, get_shape(x)[axis])
    return declare_stage("gather", get_value_shape(indices), lambda index: x(*replace_at(index, axis, source(index))))


@operator("GatherND")
def gather_nd(x: te.Tensor, indices: Value, *, batch_dims: int = 0, node: Node) -> te.Tensor:
    shape, (*index_shape, depth) = get_shape(x), get_value_shape(indices)
    extents = shape[batch_dims : batch_dims + depth]
    batches = zip(shape[:batch_dims], index_shape, strict=False)
    if len(extents) < depth or not 0 <= batch_dims <= len(index_shape) or any(n not in (1, p) for n, p in batches):
        raise Error(f"indices of shape {get_value_shape(indices)} do not match data of shape {shape}")
    check_indices(node, indices, extents)
    table = node.to_tensor(indices)

    def element(index: Index) -> Expr:
        outer, inner = index[: len(index_shape)], index[len(index_shape) :]
        batch = (i % n for i, n in zip(outer, shape[:batch_dims], strict=False))
        return x(*batch, *(normalize_index(table(*outer, d), n) for d, n in enumerate(extents)), *inner)

    return declare_stage("gather", (*index_shape, *shape[batch_dims + depth :]), element)


@operator("OneHot")
def one_hot(indices: te.Tensor, depth: int, values: te.Tensor, *, axis: int = -1) -> te.Tensor:
    require_shape("the values", values, (2,))
    shape, classes = get_shape(indices), cast(indices, "int64")
    axis = normalize_axis(axis, len(shape) + 1)

    def element(index: Index) -> Expr:
        label = classes(*index[:axis], *index[axis + 1 :])
        return select(select(label < 0, label + depth, label).equal(index[axis].astype("int64")), values(1), values(0))

    return declare_stage("one_hot", (*shape[:axis], depth, *shape[axis:]), element)


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: te.Tensor,
    labels: te.Tensor,
    weight: te.Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    node: Node,
) -> te.Tensor:
    """ONNX's function body gathers by the label, which would count a negative one from the end."""
    batch, class_count, *sizes = get_shape(x)
    require_shape("the labels", labels, shape := (batch, *sizes))
    if weight is not None:
        require_shape("the weights", weight, (class_count,))
    labels, zero = cast(labels, "int64"), te.const(0, get_dtype(x))

    def unless_ignored(label: Expr, value: Expr, otherwise: Expr) -> Expr:
        return value if ignore_index is None else select(label.equal(const_like(label, ignore_index)), otherwise, value)

    def declare_weighted(name: str, term: Callable[[Index, Expr], Expr]) -> te.Tensor:
        def element(index: Index) -> Expr:
            label = normalize_index(labels(*index), class_count)
            value = term(index, label)
            return unless_ignored(labels(*index), value if weight is None else value * weight(label), zero)

        return declare_stage(name, shape, element)

    counted = elementwise("labels", lambda label: unless_ignored(label, label, const_like(label, 0)), labels)
    node.require_range(counted, 0, class_count - 1, "a label")
    losses = declare_weighted("loss", lambda index, label: x(index[0], label, *index[1:]) * -1)
    if not lookup_option("reduction", reduction, {"none": False, "sum": True, "mean": True}):
        return losses
    total, total_weight = (
        reduce(te.sum, terms, range(len(shape)), keepdims=False)
        for terms in (losses, declare_weighted("weight", lambda *_: const_like(zero, 1)))
    )
    return total if reduction == "sum" else elementwise("mean", lambda a, b: a / b, total, total_weight)


@operator("ReverseSequence")
def reverse_sequence(
    x: te.Tensor, lengths: te.Tensor, *, batch_axis: int = 1, time_axis: int = 0, node: Node
) -> te.Tensor:
    shape = get_shape(x)
    require_shape("the lengths", lengths, (shape[batch_axis],))
    node.require_range(lengths, 0, shape[time_axis], "a sequence length")

    def element(index: Index) -> Expr:
        t, length = index[time_axis].astype("int64"), lengths(index[batch_axis])
        source = normalize_index(select(t < length, length - 1 - t, t), shape[time_axis])
        return x(*replace_at(index, time_axis, source))

    return declare_stage("reverse", shape, element)


@operator("TopK")
def top_k_(x: te.Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[te.Tensor, ...]:
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k <= get_shape(x)[axis]:
        raise Error(f"cannot take {k} elements from axis {axis} of shape {get_shape(x)}")
    permutation = replace_at(replace_at(range(x.ndim), axis, x.ndim - 1), x.ndim - 1, axis)
    results = top_k(ops.transpose(x, permutation), max(k, 1), largest=bool(largest))
    return tuple(slice_axes(ops.transpose(result, permutation), {axis: range(k)}) for result in results)
