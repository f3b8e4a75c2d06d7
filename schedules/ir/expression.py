"""Values: constants, tensor reads, conditions on indices, and operations on those.

An index outside its tensor is clamped (see `flatten_reads`), so both sides of a `select` may be evaluated.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import gcd, prod
from typing import Any

import numpy as np

from stridec.targets.dtype import DType

from .index import INDEX_TYPE, Axis, Index, IndexLike, Quotient, as_index, clamp, index_max, index_min, ravel
from .node import UNBOUNDED, Expr, rewrite

COMPARISONS = ("lt", "le", "eq", "ne")
_PREDICATES = (*COMPARISONS, "and", "or", "not", "isnan")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dense row-major array. A layout is a choice of shape, so there are no strides."""

    name: str
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def create_axes(self) -> tuple[Axis, ...]:
        """Return a new axis for each dimension."""
        return tuple(Axis(f"i{dimension}", extent) for dimension, extent in enumerate(self.shape))

    def __getitem__(self, indices: IndexLike | tuple[IndexLike, ...]) -> Load:
        return Load(self, tuple(map(as_index, indices if isinstance(indices, tuple) else (indices,))))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Any
    dtype: DType

    @property
    def bounds(self) -> tuple[int, int]:
        return (self.value, self.value) if self.dtype.is_integer else super().bounds


TRUE, FALSE = Const(True, DType.BOOL), Const(False, DType.BOOL)


@dataclass(frozen=True, eq=False)
class Variable(Expr):
    """A value that is supplied later, such as either operand of a reducer."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """One index for each dimension, or a single flat index that the caller keeps in bounds."""

    tensor: Tensor
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def rebuild(self, children: tuple[Any, ...]) -> Load:
        return Load(self.tensor, children)

    @cached_property
    def tensors(self) -> frozenset[Tensor]:
        return frozenset((self.tensor,)).union(*(index.tensors for index in self.indices))

    @cached_property
    def address(self) -> Index:
        """The offset in elements from the start of the tensor."""
        return self.indices[0] if len(self.indices) == 1 else ravel(self.indices, self.tensor.shape)

    @property
    def in_bounds(self) -> Expr:
        """The condition that each index is within its dimension."""
        return all_of(*(within(index, 0, size) for index, size in zip(self.indices, self.tensor.shape, strict=True)))


@dataclass(frozen=True, eq=False)
class Within(Expr):
    """`low <= index < high`, with an open end at UNBOUNDED. Construct it with `within`."""

    index: Index
    low: int
    high: int
    dtype = DType.BOOL

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.index,)

    def rebuild(self, children: tuple[Any, ...]) -> Expr:
        return within(children[0], self.low, self.high)


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An operation, by name. Construct it with `apply`, `cast` or `select`. `max` and `min` propagate NaN."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuild(self, children: tuple[Any, ...]) -> Expr:
        return apply(self.op, *children, dtype=self.dtype)


def constant(value: Any, dtype: DType) -> Const:
    return Const(np.asarray(value).astype(dtype.container).item(), dtype)


def within(index: IndexLike, low: int = -UNBOUNDED, high: int = UNBOUNDED) -> Expr:
    index = as_index(index)
    first, last = index.bounds
    low, high = max(low, first), min(high, last + 1)
    if low >= high:
        return FALSE
    if low == first and high == last + 1:
        return TRUE
    if index.terms[0][1] < 0:
        return within(-index, 1 - high, 1 - low)
    divisor_gcd = gcd(*(factor for _, factor in index.terms))
    if divisor_gcd > 1 or index.offset:
        normalized = Index(tuple((atom, factor // divisor_gcd) for atom, factor in index.terms), 0)
        return within(normalized, -((index.offset - low) // divisor_gcd), -((index.offset - high) // divisor_gcd))
    match index.terms:
        case [(Quotient(dividend, divisor), 1)]:
            return within(dividend, low * divisor, high * divisor)
    return Within(index, low if low > first else -UNBOUNDED, high if high <= last else UNBOUNDED)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if isinstance(condition, Apply) and condition.op == "and":
        return tuple(part for arg in condition.args for part in conjuncts(arg))
    return () if condition is TRUE else (condition,)


def all_of(*conditions: Expr) -> Expr:
    """Return the conjunction of `conditions`, merging the ranges of the same index."""
    parts: dict[Expr, Expr] = {}
    for part in (part for condition in conditions for part in conjuncts(condition)):
        key = part.index if isinstance(part, Within) else part
        previous = parts.get(key)
        if isinstance(part, Within) and isinstance(previous, Within):
            part = within(key, max(part.low, previous.low), min(part.high, previous.high))
        if part is FALSE:
            return FALSE
        parts[key] = part
    merged = tuple(parts.values())
    return Apply("and", merged, DType.BOOL) if len(merged) > 1 else merged[0] if merged else TRUE


def negate(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return FALSE if value else TRUE
        case Within(index, low, high) if low == -UNBOUNDED:
            return within(index, high)
        case Within(index, low, high) if high == UNBOUNDED:
            return within(index, high=low)
        case Apply("not", [inner]):
            return inner
    return Apply("not", (condition,), DType.BOOL)


def select(condition: Expr, true_value: Expr, false_value: Expr) -> Expr:
    if condition is TRUE or true_value is false_value:
        return true_value
    if condition is FALSE:
        return false_value
    match condition, true_value:
        case Apply("not", [inner]), _:
            return select(inner, false_value, true_value)
        case _, Apply("select", [inner, value, rest]) if rest is false_value:
            return select(all_of(condition, inner), value, false_value)
        case Within(), Const() if not isinstance(false_value, Const) and isinstance(negate(condition), Within):
            return select(negate(condition), false_value, true_value)  # canonical form: the padding value is last
    return Apply("select", (condition, true_value, false_value), true_value.dtype)


def select_first(cases: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Return the value of the first case whose condition holds. The last case is the default."""
    *others, (_, last) = cases
    return reduce(lambda rest, case: select(case[0], case[1], rest), reversed(others), last)


def try_as_index(value: Expr) -> Index | None:
    """Return the integer `value` as an index, or None if it is data-dependent or may have overflowed."""
    match value:
        case Index() | Axis():
            return as_index(value)
        case Const(number, dtype) if dtype.is_integer and abs(number) < UNBOUNDED:
            return as_index(number)
        case Apply("cast", [Index() as index], dtype) if dtype.is_integer:
            return index if dtype.can_represent(*index.bounds) else None
    return None


def cast(value: Expr, dtype: DType) -> Expr:
    index = try_as_index(value)
    if index is not None:
        if not index.terms:
            return constant(index.offset, dtype)
        return index if dtype == INDEX_TYPE else Apply("cast", (index,), dtype)
    if isinstance(value, Const):
        return constant(value.value, dtype)
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)


def _apply_to_indices(op: str, left: Index, right: Index) -> Expr | None:
    rules: dict[str, Callable[[Index, Index], Expr]] = {
        "add": operator.add,
        "sub": operator.sub,
        "min": index_min,
        "max": index_max,
        "lt": lambda a, b: within(a - b, high=0),
        "le": lambda a, b: within(a - b, high=1),
        "eq": lambda a, b: within(a - b, 0, 1),
        "ne": lambda a, b: negate(within(a - b, 0, 1)),
    }
    if op in rules:
        return rules[op](left, right)
    if op == "mul" and not (left.terms and right.terms):
        return left * right.offset if left.terms else right * left.offset
    if not right.terms and right.offset > 0:
        if op == "floordiv" or (op == "div" and left.bounds[0] >= 0):
            return left // right.offset
        if op == "floormod" or (op == "mod" and left.bounds[0] >= 0):
            return left % right.offset
    return None


def apply(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """Construct an operation, simplified only in ways that cannot change a floating-point result."""
    dtype = dtype or (DType.BOOL if op in _PREDICATES else args[-1].dtype)
    match op:
        case "cast":
            return cast(args[0], dtype)
        case "select":
            return select(*args)
        case "and":
            return all_of(*args)
        case "or":
            return negate(all_of(*map(negate, args)))
        case "not":
            return negate(args[0])
    if len(args) == 2 and (left := try_as_index(args[0])) and (right := try_as_index(args[1])):
        result = _apply_to_indices(op, left, right)
        if result is not None:
            return cast(result, dtype)
    return Apply(op, args, dtype)


def binary(op: str, left: Expr, right: Expr | float) -> Expr:
    return apply(op, left, right if isinstance(right, Expr) else constant(right, left.dtype))


add, subtract, multiply, divide = (partial(binary, op) for op in ("add", "sub", "mul", "div"))


def flatten_reads(value: Expr) -> Expr:
    """Give each load one flat index, clamped in every dimension where it may be out of bounds."""

    def flatten_load(node: Expr) -> Expr:
        if not isinstance(node, Load) or len(node.indices) != len(node.tensor.shape):
            return node
        pairs = zip(node.indices, node.tensor.shape, strict=True)
        return node.tensor[ravel([clamp(index, 0, size - 1) for index, size in pairs], node.tensor.shape)]

    return rewrite(value, flatten_load)
