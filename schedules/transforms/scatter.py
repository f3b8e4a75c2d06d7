"""Runs `out[i] = reduce(value[r] if index[r] == i else identity for r)` as `out[index[r]] += value[r]`.

The time is O(updates), not O(updates * table size). Threads partition the axes that are not scattered,
and each applies its updates in order, so the result is bitwise reproducible.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.emit.loops import Tiling, ceil_div, emit_loop_nest, emit_point_loops
from stridec.schedules.emit.statements import StatementBuilder
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    INDEX_TYPE,
    TRUE,
    Apply,
    Axis,
    Expr,
    Index,
    Load,
    Reduce,
    Stage,
    Within,
    as_index,
    cast,
    conjuncts,
    define_stage,
    extents,
    find_nodes,
    flatten_reads,
    ravel,
    substitute,
    try_as_index,
    unravel,
    weighted_sum,
)

Point = dict[Axis, Index]


@dataclass(frozen=True)
class ScatterIndex:
    """`condition` holds, and an update applies, only where the row-major position in `axes` equals `index`."""

    condition: Expr
    axes: tuple[Axis, ...]
    index: Index

    @classmethod
    def from_condition(cls, condition: Expr, stage: Stage, reduction: Reduce) -> ScatterIndex | None:
        difference = _get_difference(condition)
        if difference is None:
            return None
        terms = [(axis, step) for axis in stage.axes if (step := difference.stride(axis))]
        terms.sort(key=lambda pair: -abs(pair[1]))
        axes, rest = tuple(axis for axis, _ in terms), difference - weighted_sum(terms)
        if terms and not rest.free_axes.isdisjoint(reduction.axes):
            for sign in (1, -1):
                if weighted_sum(terms) is ravel(axes, extents(axes)) * sign:
                    return cls(condition, axes, rest * -sign)
        return None


def _get_difference(condition: Expr) -> Index | None:
    """Return an index that is 0 exactly when the integer equality `condition` holds, or None for other conditions."""
    match condition:
        case Apply("eq", [left, right]) if try_as_index(left) or try_as_index(right):
            return as_index(cast(left, INDEX_TYPE)) - cast(right, INDEX_TYPE)
        case Within(index, low, high) if min(high, index.bounds[1] + 1) - max(low, index.bounds[0]) == 1:
            return index - max(low, index.bounds[0])
    return None


def find_scatter_indices(stage: Stage) -> list[ScatterIndex]:
    """Return the scatter indices of `stage`, or an empty list if it is not a scatter."""
    indices: list[ScatterIndex] = []
    match reduction := stage.reduction:
        case Reduce(reducer, _, [Apply("select", [guard, _, fill])]) if reducer.op and fill in reducer.identities:
            for condition in conjuncts(guard):
                scatter_index = ScatterIndex.from_condition(condition, stage, reduction)
                if scatter_index and not any(_are_dependent(scatter_index, other) for other in indices):
                    indices.append(scatter_index)
    return indices


def _are_dependent(first: ScatterIndex, second: ScatterIndex) -> bool:
    return bool(first.condition.free_axes & set(second.axes) or second.condition.free_axes & set(first.axes))


class ScatterLoops:
    """Vectors of `width` lanes run along `row`, the innermost axis, if no scatter index depends on it."""

    def __init__(self, stage: Stage, width: int) -> None:
        stage = Stage(stage.axes, stage.target, flatten_reads(stage.body))  # clamps the load indices
        self.stage, self.width, self.indices = stage, width, find_scatter_indices(stage)
        if not self.indices or not self.stage.reduction:
            raise NotApplicableError("the reduction's guard does not compare a computed index with an output axis")
        self.reduction = self.stage.reduction
        self.inputs = [load.tensor for load in find_nodes(Load, self.reduction)]
        address = self.stage.target.address
        self.order = sorted(self.stage.axes, key=lambda axis: -abs(address.factor(axis)))
        self.scattered = [axis for axis in self.order if any(axis in index.axes for index in self.indices)]
        self.parallel_axes = [axis for axis in self.order if axis not in self.scattered and axis.extent > 1]
        row = next(reversed(self.parallel_axes), None)
        is_vectorizable = width > 1 and not any(row in index.index.free_axes for index in self.indices)
        self.row = row if row and address.stride(row) == 1 and is_vectorizable else None

    def split_epilogue(self) -> tuple[Load, list[Stage]]:
        """Return the target of the accumulation, and the stage, if any, that then applies the epilogue."""
        stage = self.stage
        if stage.body is self.reduction:
            return stage.target, []
        totals = define_stage(f"{stage.output.name}/scattered", self.order, self.reduction).target
        return totals, [stage.replace_reduction(totals)]

    def emit(self, code: StatementBuilder, target: Load, tasks: int) -> None:
        tilings = {axis: Tiling.regular(axis.extent, 1) for axis in self.parallel_axes}
        if self.row:  # the longest range that still gives every task work, in full cache lines
            row_tile_count = ceil_div(tasks, prod(extents(self.parallel_axes[:-1])))
            tilings[self.row] = Tiling.regular(self.row.extent, ceil_div(self.row.extent, 16 * row_tile_count) * 16)
        for spans in emit_loop_nest(code, tilings, tasks):
            work_item = {axis: start for axis, (start, _) in spans.items()}
            length = spans[self.row][1] if self.row else 1
            for point in emit_point_loops(code, self.scattered):
                for element in self._emit_row_loop(code, work_item | point, length):
                    code.assign(substitute(target, element), self.reduction.reducer.identities[0])
            for update in emit_point_loops(code, self.reduction.axes):
                for point in self._resolve_indices(code, work_item | update, self.indices):
                    for element in self._emit_row_loop(code, point, length):
                        self._emit_update(code, substitute(target, element), element)

    def _resolve_indices(self, code: StatementBuilder, point: Point, remaining: list[ScatterIndex]) -> Iterator[Point]:
        """Yield `point` extended with the scattered axes, in a branch where the scatter indices are in bounds."""
        if not remaining:
            yield point
            return
        axes = remaining[0].axes
        for index in code.emit_if_in_range(substitute(remaining[0].index, point), 0, prod(extents(axes))):
            yield from self._resolve_indices(code, point | unravel(index, axes), remaining[1:])

    def _emit_row_loop(self, code: StatementBuilder, point: Point, length: int) -> Iterator[Point]:
        for start, size in Tiling.regular(length, self.width).emit_loops(code):
            yield point | ({self.row: point[self.row] + start + lanes(size)} if self.row else {})

    def _emit_update(self, code: StatementBuilder, total: Load, point: Point) -> None:
        (source,) = self.reduction.sources
        term = substitute(substitute(source, {index.condition: TRUE for index in self.indices}), point)
        code.assign(total, self.reduction.reducer.fold(total, term))
