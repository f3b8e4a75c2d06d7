"""Index arithmetic: sums of axes times integers, kept in one normal form.

Knowing each axis's range removes most divisions: `(8 * i + j) // 8` is `i` when `j < 8`.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd
from operator import attrgetter
from typing import Any

from stridec.targets.dtype import DType

from .node import Expr, Interned

INDEX_TYPE = DType.INT64

_serials = itertools.count()


class _Unique(Interned):
    def __call__(cls, *fields: Any) -> Any:
        return type.__call__(cls, *fields)


@dataclass(frozen=True, eq=False)
class Axis(Expr, metaclass=_Unique):
    """A variable that ranges over `0 .. extent - 1`. Two axes of the same name are still two axes."""

    name: str
    extent: int
    serial: int = field(default_factory=lambda: next(_serials), repr=False)
    dtype = INDEX_TYPE

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @cached_property
    def free_axes(self) -> frozenset[Axis]:
        return frozenset((self,))

    @cached_property
    def sort_key(self) -> tuple[Any, ...]:
        return ([self.serial],)

    @property
    def index(self) -> Index:
        return as_index(self)


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """`offset + sum(atom * factor)`. An atom is an axis, one of the classes below, or a data-dependent integer."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int
    dtype = INDEX_TYPE

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        return tuple([atom for atom, _ in self.terms])

    def rebuild(self, children: tuple[Any, ...]) -> Index:
        return weighted_sum(zip(children, [factor for _, factor in self.terms], strict=True), self.offset)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, factor in self.terms:
            first, last = atom.bounds if factor > 0 else atom.bounds[::-1]
            low, high = low + first * factor, high + last * factor
        return low, high

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.children)

    def factor(self, axis: Axis) -> int:
        return dict(self.terms).get(axis, 0)

    def stride(self, axis: Axis) -> int | None:
        """Return the change in this index per step of `axis`, or None if it is not constant."""
        if any(atom is not axis and axis in atom.free_axes for atom in self.children):
            return None
        return self.factor(axis)

    def __add__(self, other: IndexLike) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other if isinstance(other, int) else weighted_sum([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, scale: int) -> Index:
        terms = tuple([(atom, factor * scale) for atom, factor in self.terms]) if scale else ()
        return Index(terms, self.offset * scale)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        return self._divmod(divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return self._divmod(divisor)[1]

    def _split_multiples(self, unit: int) -> tuple[Index, Index]:
        """Return `quotient` and `rest` such that `self == quotient * unit + rest`."""
        quotient = tuple((atom, factor // unit) for atom, factor in self.terms if factor % unit == 0)
        rest = Index(tuple(term for term in self.terms if term[1] % unit), self.offset % unit)
        return Index(quotient, self.offset // unit), rest

    def _divmod(self, divisor: int) -> tuple[Index, Index]:
        exact_quotient, rest = self._split_multiples(divisor)
        low, high = (end // divisor for end in rest.bounds)
        if low == high:
            return exact_quotient + low, rest - low * divisor

        # (4 * a + b) // 8 is a // 2 when 0 <= b < 4.
        for unit in sorted({gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            coarse, fine = rest._split_multiples(unit)
            low, high = (end // unit for end in fine.bounds)
            if low == high:
                quotient, remainder = (coarse + low)._divmod(divisor // unit)
                return exact_quotient + quotient, remainder * unit + fine - low * unit

        quotient, remainder = as_index(Quotient(rest, divisor)), as_index(Remainder(rest, divisor))
        match rest.terms, rest.offset:
            case [(Quotient(inner, inner_divisor), 1)], offset:
                quotient = (inner + offset * inner_divisor) // (inner_divisor * divisor)
            case [(Remainder(inner, inner_divisor), 1)], 0 if inner_divisor % divisor == 0:
                quotient, remainder = inner // divisor % (inner_divisor // divisor), inner % divisor
        return exact_quotient + quotient, remainder


IndexLike = Expr | int


@dataclass(frozen=True, eq=False)
class Division(Expr):
    """The quotient or remainder of a floor division by a positive constant."""

    dividend: Index
    divisor: int
    dtype = INDEX_TYPE

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.dividend,)


class Quotient(Division):
    def rebuild(self, children: tuple[Any, ...]) -> Index:
        return children[0] // self.divisor

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = self.dividend.bounds
        return low // self.divisor, high // self.divisor


class Remainder(Division):
    def rebuild(self, children: tuple[Any, ...]) -> Index:
        return children[0] % self.divisor

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1


@dataclass(frozen=True, eq=False)
class Minimum(Expr):
    left: Index
    right: Index
    dtype = INDEX_TYPE

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.left, self.right

    def rebuild(self, children: tuple[Any, ...]) -> Index:
        return index_min(*children)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = map(min, self.left.bounds, self.right.bounds, strict=True)
        return low, high


def as_index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, int):
        return Index((), value)
    low, high = value.bounds
    return Index((), low) if low == high else Index(((value, 1),), 0)


def weighted_sum(terms: Iterable[tuple[IndexLike, int]], offset: int = 0) -> Index:
    factors: dict[Expr, int] = {}
    for term, weight in terms:
        if type(term) is Axis and term.extent > 1:  # the common case needs no `Index`
            factors[term] = factors.get(term, 0) + weight
            continue
        index = as_index(term)
        offset += index.offset * weight
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    atoms = sorted(factors, key=attrgetter("sort_key"))
    return _recombine_divmod(Index(tuple([(atom, factors[atom]) for atom in atoms if factors[atom]]), offset))


def _recombine_divmod(index: Index) -> Index:
    """Simplify `x // c * c + x % c` to `x`, so that consecutive reshapes cancel."""
    for atom, factor in index.terms:
        if isinstance(atom, Remainder):
            quotient = atom.dividend // atom.divisor
            quotient_terms = (quotient * (factor * atom.divisor)).terms
            if quotient_terms and set(quotient_terms) <= set(index.terms):
                others = [term for term in index.terms if term[0] is not atom and term not in quotient_terms]
                quotient_offset = quotient.offset * factor * atom.divisor
                return weighted_sum([*others, (atom.dividend, factor)], index.offset - quotient_offset)
    return index


def index_min(left: IndexLike, right: IndexLike) -> Index:
    left, right = as_index(left), as_index(right)
    low, high = (left - right).bounds
    return left if high <= 0 else right if low >= 0 else as_index(Minimum(left, right))


def index_max(left: IndexLike, right: IndexLike) -> Index:
    return -index_min(-as_index(left), -as_index(right))


def clamp(index: IndexLike, low: int, high: int) -> Index:
    first, last = (index := as_index(index)).bounds
    return index if low <= first and last <= high else index_min(index_max(index, low), high)


def ravel(indices: Sequence[IndexLike], shape: Sequence[int]) -> Index:
    """Return the row-major position of `indices` in `shape`."""
    terms, stride = [], 1
    for index, extent in zip(reversed(indices), reversed(shape), strict=True):
        terms.append((index, stride))
        stride *= extent
    return weighted_sum(terms)


def unravel(position: IndexLike, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """Return the value of each axis at the row-major `position`, which must be in range."""
    rest, values = as_index(position), {}
    for axis in reversed(axes[1:]):
        rest, values[axis] = rest // axis.extent, rest % axis.extent
    return {axes[0]: rest, **values} if axes else {}


def enumerate_points(axes: Sequence[Axis]) -> Iterator[dict[Axis, Index]]:
    """Yield the value of each axis at every position, in row-major order."""
    for values in itertools.product(*(range(axis.extent) for axis in axes)):
        yield dict(zip(axes, map(as_index, values), strict=True))


def get_covering_range(indices: Sequence[Index]) -> range:
    """Return a strided range that contains every value of `indices`."""
    low, high = min(index.bounds[0] for index in indices), max(index.bounds[1] for index in indices)
    step = gcd(*(factor for index in indices for _, factor in index.terms), *(index.offset - low for index in indices))
    return range(low, high + 1, step or 1)


def extents(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)
