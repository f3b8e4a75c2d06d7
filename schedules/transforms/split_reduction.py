"""Splits a long reduction into partial reductions and a final reduction of their results.

The parts can run in parallel, and a short chain of additions has less rounding error than a long one.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

from stridec.schedules.analysis.contraction import Contraction
from stridec.schedules.emit.loops import Tiling
from stridec.schedules.ir import Axis, Load, Reduce, Stage, Tensor, apply, extents, find_nodes, reduce_over, substitute
from stridec.targets.dtype import DType

# The rounding errors of a sum of equal or offset terms do not average out: n additions in a row can lose n / 2^25.
MAX_BIASED_CHAIN = 256


def is_float32_sum(reduction: Reduce) -> bool:
    return reduction.reducer.op == "add" and reduction.dtype == DType.FLOAT32


def is_statistic(contraction: Contraction) -> bool:
    """Return whether it is a float32 sum or inner product, whose terms are often similar, not a matrix product."""
    is_matrix_product = contraction.b and (contraction.rows or contraction.columns)
    return is_float32_sum(contraction.reduction) and not is_matrix_product


def split_reduction(stage: Stage, max_terms: int) -> list[Stage]:
    """Return partial reductions of at most `max_terms` terms each, followed by the final reduction."""
    reduction = stage.reduction
    assert reduction and reduction.reducer.op and reduction.length > max_terms
    (source,), op = reduction.sources, reduction.reducer.op

    def get_max_stride(axis: Axis) -> int:
        return max((abs(load.address.factor(axis)) for load in find_nodes(Load, source)), default=0)

    inner = sorted(reduction.axes, key=get_max_stride, reverse=True)
    outer: list[Axis] = []
    while prod(extents(inner)) > max_terms:
        outer.append(inner.pop(0))
    *outer, tiled = outer
    limit = max_terms // prod(extents(inner))
    # A size that divides the extent needs one kernel instead of two.
    even_size = next((size for size in range(limit, limit // 2, -1) if tiled.extent % size == 0), limit)
    tiling = Tiling.balanced(tiled.extent, even_size)

    largest, output_axes = _choose_layout(stage)
    leading = [axis for axis in output_axes if abs(largest.address.factor(axis)) > get_max_stride(tiled)]
    trailing = [axis for axis in output_axes if axis not in leading]
    shape = (*extents(outer), *extents(leading), tiling.count, *extents(trailing))
    partial = Tensor(f"{stage.output.name}/partial", shape, source.dtype)

    stages = []
    for run in tiling.runs:
        tile, step = Axis("part", run.stop - run.first), Axis(tiled.name, run.size)
        term = substitute(source, {tiled: run.get_start(tile.index + run.first) + step})
        target = partial[*outer, *leading, tile.index + run.first, *trailing]
        stages.append(Stage((*outer, *leading, tile, *trailing), target, reduce_over(op, (step, *inner), term)))
    tile = Axis("part", tiling.count)
    total = reduce_over(op, (*outer, tile), partial[*outer, *leading, tile, *trailing])
    return [*stages, stage.replace_reduction(total)]


def accumulate_rows(stage: Stage, images: Sequence[Axis], row: Axis) -> tuple[Stage, Stage, Stage]:
    """Return stages that initialize a partial result per image, accumulate each `row` into it, and reduce those."""
    reduction = stage.reduction
    assert reduction and reduction.reducer.op
    (source,), (identity,), op = reduction.sources, reduction.reducer.identities, reduction.reducer.op
    axes = *images, *_choose_layout(stage)[1]
    partial = Tensor(f"{stage.name}/partial", extents(axes), source.dtype)[axes]
    row_total = reduce_over(op, [axis for axis in reduction.axes if axis not in (*images, row)], source)
    return (
        Stage(axes, partial, identity),
        Stage((*axes, row), partial, apply(op, partial, row_total)),
        replace(stage, body=substitute(stage.body, {reduction: reduce_over(op, images, partial)})),
    )


def shorten_axes(axes: Sequence[Axis], ratio: int) -> tuple[Axis, ...]:
    """Return shorter axes, the outermost shortened first, with at least `1 / ratio` of the points."""
    shortened, fraction = [], 1 / ratio
    for axis in axes:
        shortened.append(Axis(axis.name, min(axis.extent, ceil(axis.extent * fraction))))
        fraction *= axis.extent / shortened[-1].extent
    return tuple(shortened)


def _choose_layout(stage: Stage) -> tuple[Load, list[Axis]]:
    """Return the reduction's largest load, and the output axes in its memory order, so that all stages vectorize."""
    assert stage.reduction
    largest = max(find_nodes(Load, stage.reduction), key=lambda load: load.tensor.size, default=stage.target)
    output_axes = [axis for axis in stage.axes if axis in stage.reduction.free_axes]
    return largest, sorted(output_axes, key=lambda axis: -abs(largest.address.factor(axis) or largest.tensor.size))
