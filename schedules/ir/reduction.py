"""Reductions over axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from math import inf, prod
from typing import Any

from stridec.targets.dtype import DType

from .expression import Const, Variable, apply
from .index import Axis, enumerate_points, extents
from .node import Expr, substitute

_MAX_UNROLLED_TERMS = 16


def get_reducer_operand(side: str, slot: int, dtype: DType) -> Variable:
    return Variable(f"{side}{slot}", dtype)


@dataclass(frozen=True)
class Reducer:
    """Folds tuples of values. `op` is "add", "mul", "max" or "min", or None for a user-defined `comm_reducer`."""

    op: str | None
    identities: tuple[Expr, ...]
    updates: tuple[Expr, ...]  # over the operands "total0", "total1", ... and "next0", "next1", ...

    def combine(self, totals: Sequence[Expr], values: Sequence[Expr]) -> list[Expr]:
        operands = {
            get_reducer_operand(side, slot, value.dtype): value
            for side, group in (("total", totals), ("next", values))
            for slot, value in enumerate(group)
        }
        return [substitute(update, operands) for update in self.updates]

    def fold(self, total: Expr, term: Expr) -> Expr:
        """`combine`, for a reducer of single values."""
        (result,) = self.combine([total], [term])
        return result


@cache
def get_standard_reducer(op: str, dtype: DType) -> Reducer:
    if dtype.is_float:
        identities: dict[str, Any] = {"add": 0.0, "mul": 1.0, "max": -inf, "min": inf}
    elif dtype == DType.BOOL:
        identities = {"add": False, "mul": True, "max": False, "min": True}
    else:
        identities = {"add": 0, "mul": 1, "max": dtype.limits[0], "min": dtype.limits[1]}
    update = apply(op, get_reducer_operand("total", 0, dtype), get_reducer_operand("next", 0, dtype))
    return Reducer(op, (Const(identities[op], dtype),), (update,))


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """Member `slot` of the fold of `sources` over `axes`, in row-major order unless the reducer is standard."""

    reducer: Reducer
    axes: tuple[Axis, ...]
    sources: tuple[Expr, ...]
    slot: int

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.sources[self.slot].dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.sources

    def rebuild(self, children: tuple[Any, ...]) -> Reduce:
        return Reduce(self.reducer, self.axes, children, self.slot)

    @cached_property
    def free_axes(self) -> frozenset[Axis]:
        return frozenset().union(*(source.free_axes for source in self.sources)) - set(self.axes)

    @property
    def length(self) -> int:
        return prod(extents(self.axes))

    @property
    def is_unrollable(self) -> bool:
        """Whether it is a standard reduction with few enough terms to unroll."""
        return bool(self.reducer.op) and self.length <= _MAX_UNROLLED_TERMS

    def unroll(self) -> Expr:
        """Return a standard reduction as one expression, with its terms in order."""
        return reduce(self.reducer.fold, (substitute(self.sources[0], point) for point in enumerate_points(self.axes)))


def reduce_over(op: str, axes: Sequence[Axis], source: Expr) -> Expr:
    """Construct a standard reduction, or return `source` if all `axes` have extent 1."""
    reduced = tuple(axis for axis in axes if axis.extent != 1)
    return Reduce(get_standard_reducer(op, source.dtype), reduced, (source,), 0) if reduced else source
