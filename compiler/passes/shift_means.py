"""Computes the mean in `x - mean(x)` as `pivot + mean(x - pivot)`, so that it is exact for a constant `x`.

A normalization divides the deviations by `sqrt(variance + eps)`. With no variance, that multiplies the rounding error
of the mean by `eps ** -0.5`, which is 316 by default. No plain float32 sum is accurate enough for that.

The pass follows differentiation, which would otherwise send a gradient to the pivot.
"""

from collections.abc import Iterable
from math import isclose, prod

from stridec.schedules.ir import (
    Apply,
    Axis,
    Const,
    Expr,
    Load,
    Reduce,
    Stage,
    Tensor,
    add,
    as_index,
    binary,
    define_stage,
    extents,
    find_nodes,
    multiply,
    reduce_over,
    substitute,
    subtract,
)
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.split_reduction import shorten_axes

# One element is at most sqrt(n) standard deviations from the mean of n, so as a pivot it can add that factor to the
# rounding error. A longer mean takes the mean of a sample as its pivot, which is at most sqrt(_SAMPLING_RATIO) away.
_MAX_TERMS_FOR_ONE_PIVOT = 4096
_SAMPLING_RATIO = 64
_MAX_PIVOT = 2.0**100  # an infinite pivot would turn an infinite mean into NaN


def shift_means(graph: Graph) -> Graph:
    subtractions = _find_subtractions(stage.body for stage in graph.stages)
    summed_subtractions = _find_subtractions(stage.reduction for stage in graph.stages if stage.reduction)
    stages = []
    for stage in graph.stages:
        term = _match_mean(stage)
        if stage.reduction and term and (term.tensor, stage.output) in subtractions:
            # With a variance, an infinite element makes the whole result NaN anyway.
            clamp = (term.tensor, stage.output) not in summed_subtractions
            *pivot_stages, last = _define_shifted_mean(stage.name, stage.axes, stage.reduction.axes, term, clamp=clamp)
            stages += [*pivot_stages, Stage(stage.axes, stage.target, last.body)]
        else:
            stages.append(stage)
    return graph.with_stages(stages)


def _find_subtractions(roots: Iterable[Expr]) -> set[tuple[Tensor, Tensor]]:
    """Return the pairs of tensors whose elements are subtracted one from the other."""
    operands = (node.args for node in find_nodes(Apply, *roots) if node.op == "sub")
    return {
        (left.tensor, right.tensor) for left, right in operands if isinstance(left, Load) and isinstance(right, Load)
    }


def _match_mean(stage: Stage) -> Load | None:
    """Return the load whose floating-point mean `stage` computes, or None."""
    match stage.body:
        case Apply("mul" | "div" as op, [Reduce(reducer, _, [Load() as term]) as reduction, Const(scale)], dtype):
            expected = reduction.length if op == "div" else 1 / reduction.length
            if reducer.op == "add" and dtype.is_float and isclose(scale, expected, rel_tol=1e-7):
                return term
    return None


def _define_shifted_mean(
    name: str, axes: tuple[Axis, ...], reduced: tuple[Axis, ...], term: Expr, *, clamp: bool
) -> list[Stage]:
    """Return the stages of any sampled pivots, and then that of the mean of `term` over `reduced`."""
    count = prod(extents(reduced))
    if count <= _MAX_TERMS_FOR_ONE_PIVOT:
        stages, pivot = [], substitute(term, dict.fromkeys(reduced, as_index(0)))
    else:
        sample = shorten_axes(reduced, _SAMPLING_RATIO)
        sampled_term = substitute(term, {old: new.index for old, new in zip(reduced, sample, strict=True)})
        stages = _define_shifted_mean(f"{name}/pivot", axes, sample, sampled_term, clamp=clamp)
        pivot = stages[-1].target
    if clamp:
        pivot = binary("max", binary("min", pivot, _MAX_PIVOT), -_MAX_PIVOT)
    mean = add(multiply(reduce_over("add", reduced, subtract(term, pivot)), 1 / count), pivot)
    return [*stages, define_stage(name, axes, mean)]
