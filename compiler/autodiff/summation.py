"""Builds the sum of a term in the form that schedules recognize."""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod

from stridec.autodiff.rules import Number
from stridec.autodiff.terms import Tape, Term
from stridec.schedules.ir import (
    TRUE,
    Apply,
    Axis,
    Expr,
    Load,
    all_of,
    conjuncts,
    constant,
    extents,
    find_nodes,
    reduce_over,
)
from stridec.targets.dtype import DType


def build_sum(term: Term, axes: Sequence[Axis], sum_axes: Sequence[Axis], name: str, tape: Tape) -> Expr:
    """Return the sum of `term` over `sum_axes`, at `axes`. Invariant factors and guards are hoisted out.

    That leaves a pure contraction, and lets gradients that differ by an invariant factor reuse one sum.
    """
    if not sum_axes:
        return term.node

    def is_varying(node: Expr) -> bool:
        return not node.free_axes.isdisjoint(sum_axes)

    inner_guards = [guard for guard in conjuncts(term.guard) if is_varying(guard) or not guard.tensors]
    outer_guards = [guard for guard in conjuncts(term.guard) if guard not in inner_guards]
    # A data-dependent guard may keep a factor finite, so no factor is hoisted across one.
    factors = [term.value] if any(guard.tensors for guard in inner_guards) else list(_split_factors(term.value))
    inner, outer = [f for f in factors if is_varying(f)], [f for f in factors if not is_varying(f)]

    if any(load.in_bounds is not TRUE for load in find_nodes(Load, *outer)):  # inner guards may keep these in bounds
        outer_guards += [guard for guard in inner_guards if not is_varying(guard)]

    source = _multiply_guarded(inner, inner_guards, term.value.dtype)
    used = [axis for axis in sum_axes if axis in source.free_axes]
    repeat_count = constant(prod(extents(axis for axis in sum_axes if axis not in used)), source.dtype)
    result = tape.store(name, axes, reduce_over("add", used, source)) if used else source
    return Term(all_of(*outer_guards), _multiply_factors([result, repeat_count, *outer], source.dtype)).node


def _split_factors(node: Expr) -> Iterator[Expr]:
    # The depth is limited, since repeated squaring has exponentially many factors.
    if isinstance(node, Apply) and node.op == "mul" and node.depth < 12:
        for arg in node.args:
            yield from _split_factors(arg)
    else:
        yield node


def _multiply_factors(factors: Sequence[Expr], dtype: DType) -> Expr:
    return reduce(Number.__mul__, map(Number, factors), Number(constant(1, dtype))).node


def _multiply_guarded(factors: Sequence[Expr], guards: Sequence[Expr], dtype: DType) -> Expr:
    """If `guards` only keep loads in bounds, express each factor as a load from a zero-padded tensor."""
    ranges = [conjuncts(factor.in_bounds) for factor in factors if isinstance(factor, Load)]
    if len(ranges) == len(factors) and set(guards) == set().union(*ranges):
        padded = [Term(all_of(*conditions), factor).node for factor, conditions in zip(factors, ranges, strict=True)]
        return _multiply_factors(padded, dtype)
    return Term(all_of(*guards), _multiply_factors(factors, dtype)).node
