"""Merges the stride phases that alternate within a row of memory, so that they store full vectors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.ir import Axis, Expr, Index, Stage, define_stage, select_first, substitute, weighted_sum, within


def get_store_positions(index: Index) -> range:
    """Return the positions that a stage with store index `index` writes along one dimension."""
    match index.terms:
        case []:
            return range(index.offset, index.offset + 1)
        case [(Axis() as axis, step)] if step > 0:
            return range(index.offset, index.offset + step * axis.extent, step)
    raise NotApplicableError("a store index is not a constant or one axis with a positive stride")


def get_row_dimension(stage: Stage) -> int:
    return max((dimension for dimension, size in enumerate(stage.output.shape) if size > 1), default=0)


def merge_row_phases(phases: Sequence[Stage]) -> list[Stage]:
    """Merge the `phases` of each row. A short sum is unrolled; a longer one is first stored to a temporary."""
    last, rows = get_row_dimension(phases[0]), defaultdict(list)
    for phase in phases:
        rows[tuple(map(get_store_positions, phase.target.indices[:last]))].append(phase)
    return [stage for row in rows.values() for stage in _merge_row(row, last)]


def _merge_row(phases: Sequence[Stage], last: int) -> Iterator[Stage]:
    phases, period = sorted(phases, key=lambda phase: phase.target.indices[last].offset), len(phases)
    ranges = [get_store_positions(phase.target.indices[last]) for phase in phases]
    leading = phases[0].target.indices[:last]
    row = range(ranges[0].start, ranges[0].start + sum(map(len, ranges)))
    if ranges != [row[n::period] for n in range(period)]:
        raise NotApplicableError("the phases do not alternate along a row")

    column, values = Axis("column", len(row)), list[Expr]()
    counts = [*(weighted_sum((axis, 1) for axis in index.free_axes) for index in leading), column.index // period]
    for phase in phases:
        indices = phase.target.indices
        axes = [axis for index in indices for axis in index.free_axes]
        if phase.reduction and phase.reduction.is_unrollable:
            phase = phase.replace_reduction(phase.reduction.unroll())
        elif phase.reduction:
            yield (dense := define_stage(f"{phase.output.name}/phase", axes, phase.reduction))
            phase = phase.replace_reduction(dense.target)
        pairs = zip(indices[: last + 1], counts, strict=True)
        renamed = {axis: new for index, new in pairs for axis in index.free_axes}
        # Loads at the store index keep that index, so that the output can still alias the loaded tensor.
        store_index = {indices[last]: column.index + row.start} if indices[last].terms else {}
        values.append(substitute(phase.body, {**renamed, **store_index}))

    body = select_first([(within(column.index % period, n, n + 1), value) for n, value in enumerate(values)])
    target = phases[0].output[*leading, column.index + row.start, *phases[0].target.indices[last + 1 :]]
    yield Stage((*(axis for index in leading for axis in index.free_axes), column), target, body)
