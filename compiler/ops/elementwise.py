"""Elementwise operators and broadcasting."""

from collections.abc import Callable

import numpy as np
from tvm import te, tirx

from stridec.ops.stages import Expr, Index, Shape, declare_stage, get_dtype, get_shape, normalize_axis, require_shape
from stridec.targets.errors import Error


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(extents) - {1} for extents in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(extents) > 1 for extents in columns):
        raise Error(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(extents, default=1) for extents in columns)


def broadcast_index(shape: Shape, index: Index) -> list[Expr]:
    trailing = index[len(index) - len(shape) :]
    return [0 if extent == 1 else i for extent, i in zip(shape, trailing, strict=True)]


def elementwise(name: str, function: Callable[..., Expr], *operands: te.Tensor) -> te.Tensor:
    """Apply `function` to the elements of `operands`, which broadcast as in NumPy."""
    shapes = [get_shape(x) for x in operands]
    shape = broadcast_shapes(*shapes)

    def element(index: Index) -> Expr:
        reads = zip(operands, shapes, strict=True)
        return function(*(x(*(index if x_shape == shape else broadcast_index(x_shape, index))) for x, x_shape in reads))

    return declare_stage(name, shape, element)


def const_like(value: Expr, number: float) -> Expr:
    """Return `number` as a constant with the dtype of `value`."""
    return te.const(number, str(value.ty.dtype))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """Unlike `te.if_then_else`, this may evaluate both sides, so it needs no branch."""
    return tirx.Select(condition, if_true, if_false)


def cast(x: te.Tensor, dtype: str) -> te.Tensor:
    if dtype == get_dtype(x):
        return x
    if dtype == "bool":
        return elementwise("cast", lambda v: tirx.Not(v.equal(const_like(v, 0))), x)  # NaN is true
    return elementwise("cast", lambda v: v.astype(dtype), x)


def full(shape: Shape, value: np.generic | np.ndarray) -> te.Tensor:
    return declare_stage("full", shape, lambda _: te.const(value.item(), value.dtype.name))


def add_bias(x: te.Tensor, bias: te.Tensor | None, axis: int) -> te.Tensor:
    if bias is None:
        return x
    shape = get_shape(x)
    require_shape("the bias", bias, (shape[normalize_axis(axis, len(shape))],))
    return declare_stage("bias", shape, lambda i: x(*i) + bias(i[axis]))
