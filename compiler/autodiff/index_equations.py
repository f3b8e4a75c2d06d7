"""Solves index equations over bounded integers, to convert a scatter into a gather.

Given `index(axes) == coordinate`, some axes become functions of the coordinate, and the rest are summed over.
"""

from collections.abc import Collection, Iterator, Sequence
from math import gcd

from stridec.autodiff.terms import Term
from stridec.schedules.ir import (
    FALSE,
    Axis,
    Division,
    Expr,
    Index,
    Quotient,
    Within,
    as_index,
    conjuncts,
    rewrite,
    substitute,
    weighted_sum,
    within,
)

Unknowns = list[tuple[Axis, int]]  # each axis with its coefficient in one equation


def solve_equations(
    equations: Sequence[Index], term: Term, axes: Sequence[Axis], spatial: Collection[Axis]
) -> tuple[Term, list[Axis]]:
    """Return a term and axes whose sum equals that of `term` over the points of `axes` where all `equations` are 0."""
    system = _EquationSystem(term, axes, spatial)
    for equation in (*equations, *_find_equalities(term.guard, axes)):
        system.add(equation)
    while system.equations and system.term.guard is not FALSE:
        system.equations.sort(key=lambda equation: len(system.find_unknowns(equation)))
        system.eliminate(system.equations.pop(0))
    system.narrow_axes()
    return system.term, system.axes


def _find_equalities(guard: Expr, axes: Sequence[Axis]) -> Iterator[Index]:
    """Yield the affine equalities in `guard` that relate several `axes`, as in a sum that expresses a scatter."""
    for conjunct in conjuncts(guard):
        match conjunct:
            case Within(index, low, high) if high - low == 1 and index.is_affine and len(index.free_axes & {*axes}) > 1:
                yield index - low


def select_pivot(unknowns: Unknowns, spatial: Collection[Axis]) -> tuple[Axis, int]:
    """Select the axis to solve for, which leaves the shortest sum: in a window, the position and not the tap."""
    return max(unknowns, key=lambda pair: pair[0].extent * (abs(pair[1]) if pair[0] in spatial else 1))


def cancel_divisions(index: Index) -> Index:
    """Rewrite each division in `index` as a quotient of axes only, so that the divisions of a reshape cancel."""

    def build_quotient(dividend: Index, divisor: int) -> Index:
        for atom, factor in dividend.terms:  # (a + b // c) // d is (a * c + b) // (c * d)
            if isinstance(atom, Quotient) and factor == 1:
                return build_quotient((dividend - atom) * atom.divisor + atom.dividend, atom.divisor * divisor)
        return dividend // divisor

    def expand(atom: Expr) -> Index:
        if not isinstance(atom, Division):
            return as_index(atom)
        dividend = cancel_divisions(atom.dividend)
        floor_quotient = build_quotient(dividend, atom.divisor)
        return floor_quotient if isinstance(atom, Quotient) else dividend - floor_quotient * atom.divisor

    return weighted_sum(((expand(atom), factor) for atom, factor in index.terms), index.offset)


class _EquationSystem:
    def __init__(self, term: Term, axes: Sequence[Axis], spatial: Collection[Axis]) -> None:
        self.term, self.spatial = term, spatial
        self.axes = [axis for axis in axes if axis.extent > 1]
        self.equations: list[Index] = []
        self.divisions: dict[tuple[Index, int], tuple[Index, Index]] = {}

    def add(self, equation: Index) -> None:
        self.equations.append(rewrite(equation, self._replace_division))

    def _replace_division(self, node: Expr) -> Expr:
        """Replace `x // d` and `x % d` by two new unknowns, with `x == d * quotient + remainder`."""
        if not isinstance(node, Division) or node.free_axes.isdisjoint(self.axes):
            return node
        dividend, divisor = key = node.dividend, node.divisor
        if key not in self.divisions:
            low, high = (end // divisor for end in dividend.bounds)
            name = max(dividend.free_axes, key=lambda axis: (axis.extent, axis.serial)).name
            outer, inner = Axis(f"{name}_outer", high - low + 1), Axis(f"{name}_inner", divisor)
            self.axes += [outer, inner]
            self.divisions[key] = outer.index + low, inner.index
            self.equations.append(dividend - (outer.index + low) * divisor - inner)
        return self.divisions[key][0 if isinstance(node, Quotient) else 1]

    def find_unknowns(self, equation: Index) -> Unknowns:
        return [(axis, factor) for axis in self.axes if (factor := equation.stride(axis))]

    def assign(self, axis: Axis, value: Index, *new_axes: Axis) -> None:
        index = self.axes.index(axis)
        self.axes[index : index + 1] = [new for new in new_axes if new.extent > 1]
        self.term = self.term.substitute_axes({axis: value}).add_guards(within(value, 0, axis.extent))
        self.equations = [substitute(equation, {axis: value}) for equation in self.equations]

    def require_zero(self, expression: Index) -> None:
        self.term = self.term.add_guards(within(expression, 0, 1))

    def eliminate(self, equation: Index) -> None:
        unknowns = self.find_unknowns(equation)
        if not unknowns:
            self.require_zero(equation)
            return
        known = equation - weighted_sum(unknowns)
        axis, factor = max(unknowns, key=lambda pair: abs(pair[1]))
        rest = weighted_sum(pair for pair in unknowns if pair[0] is not axis)
        if factor < 0:
            factor, rest, known = -factor, -rest, -known
        low, high = rest.bounds
        has_gaps = len(unknowns) == 2 and rest.terms[0][1] not in (1, -1)  # a dilated window of any size
        if high - low < factor and not has_gaps:  # the other unknowns are the lower digits of a mixed-radix number
            self.equations.append(rest - low - (-known - low) % factor)
            self.assign(axis, (-known - low) // factor)
        else:
            self._solve_sliding_window(equation, unknowns)

    def _solve_sliding_window(self, equation: Index, unknowns: Unknowns) -> None:
        """Solve `stride * position + dilation * tap + known == 0` for position. Windows overlap, so tap is summed."""
        position, stride = select_pivot(unknowns, self.spatial)
        if stride < 0:
            equation, stride = -equation, -stride
        rest = equation - position.index * stride
        if len(unknowns) == 2:
            (tap,) = (axis for axis, _ in unknowns if axis is not position)
            value, step = _find_contributing_taps(tap, rest, stride)
            if not step.extent:
                self.require_zero(as_index(1))
                return
            self.assign(tap, value, step)
            rest = substitute(rest, {tap: value})
        self.require_zero(rest % stride)
        self.assign(position, -rest // stride)

    def narrow_axes(self) -> None:
        """Shrink each reduction axis to the range that the guard allows."""
        for condition in conjuncts(self.term.guard):
            match condition:
                case Within(Index([(Axis() as axis, 1)]), low, high) if axis in self.axes:
                    first = max(low, 0)
                    narrowed = Axis(axis.name, min(high, axis.extent) - first)
                    self.assign(axis, narrowed.index + first, narrowed)
                    return self.narrow_axes()
        return None


def _find_contributing_taps(tap: Axis, offset: Index, stride: int) -> tuple[Index, Axis]:
    """Return the evenly spaced values of `tap` at which `stride` divides `offset`, and the new axis that indexes them.

    They are ordered by increasing position, which rotates a filter by 180 degrees.
    """
    dilation = offset.factor(tap)
    divisor = gcd(stride, dilation)
    spacing = stride // divisor
    first = -(offset - tap.index * dilation) // divisor * pow(dilation // divisor, -1, spacing) % spacing
    step = Axis(tap.name, len(range(first.bounds[0], tap.extent, spacing)))
    return first + (step.extent - 1 - step.index if dilation > 0 else step.index) * spacing, step
