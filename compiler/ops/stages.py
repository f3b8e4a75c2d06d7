"""Helpers for declaring operators: static shapes, argument validation and named stages."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from tvm import te, tirx

from stridec.targets.dtype import DType
from stridec.targets.errors import Error

Shape = tuple[int, ...]
Expr = Any  # one of TVM's scalar expressions, or a Python number
Index = Sequence[Expr]

MAX_ELEMENTS = 2**33

_prefix: ContextVar[str] = ContextVar("prefix", default="")


@contextmanager
def name_scope(prefix: str) -> Iterator[None]:
    """Name the stages that are declared in this context `prefix/stage`."""
    with _prefix.set(f"{prefix}/"):
        yield


def declare_stage(
    name: str, shape: Sequence[int], element: Callable[[Index], Expr], axes: Sequence[str] = ()
) -> te.Tensor:
    """Call `te.compute`, passing the index to `element` as one tuple. `axes` names the axes in printed formulas."""
    name = _prefix.get() + name
    check_size(name, shape)
    return te.compute(tuple(shape), lambda *index: element(index), name, varargs_names=list(axes) or None)


def rename_stage(x: te.Tensor, name: str) -> te.Tensor:
    return te._ffi_api.ComputeOp(name, x.op.tag, x.op.attrs, x.op.axis, x.op.body).output(x.value_index)


def tag_stage(x: te.Tensor, tag: str, /, **arguments: Any) -> te.Tensor:
    """Return a copy of the stage `x` with `tag` and the `arguments` of the call that declared it."""
    return te._ffi_api.ComputeOp(x.op.name, tag, arguments, x.op.axis, x.op.body).output(0)


def find_placeholders(tensors: Iterable[te.Tensor]) -> set[te.PlaceholderOp]:
    pending, visited = [x.op for x in tensors], set()
    while pending:
        if (op := pending.pop()) not in visited:
            visited.add(op)
            pending += [x.op for x in op.input_tensors]
    return {op for op in visited if isinstance(op, te.PlaceholderOp)}


def check_size(name: str, shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0:
        raise Error(f"{name!r} would have the negative shape {tuple(shape)}")
    if math.prod(extent or 1 for extent in shape) > MAX_ELEMENTS:
        raise Error(f"{name!r} has shape {tuple(shape)}, over the limit of {MAX_ELEMENTS:,} elements")


def make_reduce_axes(extents: Sequence[int], name: str = "k") -> list[tirx.IterVar]:
    return [te.reduce_axis((0, extent), f"{name}{axis}") for axis, extent in enumerate(extents)]


def replace_at(index: Index, axis: int, value: Expr) -> tuple[Expr, ...]:
    return (*index[:axis], value, *index[axis + 1 :])


def get_shape(x: te.Tensor) -> Shape:
    if not isinstance(x, te.Tensor):
        raise Error(f"expected a te.Tensor, not {type(x).__name__}")
    if not all(isinstance(extent, tirx.IntImm) for extent in x.shape):
        extents = ", ".join(str(extent) for extent in x.shape)
        raise Error(f"{x.name!r} has the symbolic shape ({extents}); every extent must be a constant")
    return tuple(extent.value for extent in x.shape)


def get_dtype(x: te.Tensor) -> DType:
    get_shape(x)
    if (name := str(x.dtype.dtype)) not in DType:
        raise Error(f"{x.name!r} has type {name}, which is not supported")
    return DType(name)


def get_expr_dtype(value: Expr) -> DType:
    return DType(str(value.ty.dtype))


def is_float(x: te.Tensor) -> bool:
    return get_dtype(x).is_float


def require_same_dtype(operator: str, *tensors: te.Tensor | None) -> DType:
    dtypes = [get_dtype(x) for x in tensors if x is not None]
    if len(set(dtypes)) > 1:
        found = ", ".join(f"{x.name!r} is {get_dtype(x)}" for x in tensors if x is not None)
        raise Error(f"{operator} needs operands of one dtype, but {found}")
    return dtypes[0]


def require_float_dtype(operator: str, *tensors: te.Tensor | None) -> DType:
    dtype = require_same_dtype(operator, *tensors)
    if not dtype.is_float:
        raise Error(f"{operator} needs floating-point operands, not {dtype}")
    return dtype


def require_shape(label: str, x: te.Tensor | None, shape: Shape) -> None:
    if x is not None and get_shape(x) != shape:
        raise Error(f"{label} must have shape {shape}, not {get_shape(x)}")


def require_integer(label: str, value: object, minimum: int) -> int:
    if isinstance(value, tirx.IntImm):
        value = value.value
    if not isinstance(value, Integral) or int(value) < minimum:
        raise Error(f"{label} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index."""
    if not isinstance(axis, Integral) or not -rank <= axis < rank:
        raise Error(f"axis {axis!r} is out of range for a tensor with {rank} axes")
    return int(axis) % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    positive = [normalize_axis(axis, rank) for axis in axes]
    if len(set(positive)) < len(positive):
        raise Error(f"axes {tuple(axes)} contain a duplicate")
    return positive
