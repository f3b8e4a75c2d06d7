"""Chooses the axes along which the members of a fusion group are tiled. A rank does not count dimensions of size 1."""

from collections.abc import Sequence

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.ir import Axis, Load, Stage, find_nodes


def has_data_reuse(stage: Stage) -> bool:
    """Return whether `stage` reduces more terms than any operand has elements, as a matrix product does."""
    reduction = stage.reduction
    return bool(reduction and stage.size * reduction.length > max((t.size for t in reduction.tensors), default=0))


def find_window_rank(stage: Stage) -> int | None:
    """Return the number of image and row dimensions, if `stage` slides a window down the rows of each channel."""
    if reduction := stage.reduction:
        for load in find_nodes(Load, reduction):
            rank = next((n for n, index in enumerate(load.indices, 1) if index.free_axes & {*reduction.axes}), 0)
            is_channelwise = 0 < rank < len(load.indices) - 1 and load.indices[-1].free_axes <= {*stage.axes}
            if is_channelwise and len(load.indices[rank - 1].free_axes & {*stage.axes}) == 1:
                return sum(size > 1 for size in load.tensor.shape[:rank])
    return None


def find_leading_axes(stages: Sequence[Stage], rank: int) -> list[tuple[Axis, ...]]:
    """Return, for each of `stages`, its axes in the first `rank` dimensions of an intermediate that it accesses."""
    intermediates, tiled_axes = {stage.output for stage in stages[:-1]}, []
    for stage in stages:
        access = next((load for load in (*stage.loads, stage.target) if load.tensor in intermediates), stage.target)
        indices = [index for index, size in zip(access.indices, access.tensor.shape, strict=False) if size > 1]
        axes = [[axis for axis in stage.axes if axis in index.free_axes] for index in indices[:rank]]
        if len(axes) < rank or not axes[-1] or max(map(len, axes)) > 1:
            raise NotApplicableError("a member's images or rows are not whole dimensions")
        tiled_axes.append(tuple(axis for dimension in axes for axis in dimension))
    return tiled_axes


def find_outermost_axis(stage: Stage) -> tuple[Axis]:
    """Return the axis with the largest stride in the result."""
    if not stage.target.address.terms:
        raise NotApplicableError("a member's result is a scalar")
    return (max(stage.axes, key=stage.target.address.factor),)


def find_image_row_axes(stage: Stage) -> tuple[Axis, ...]:
    """Return the axes in all but the last two dimensions of the largest tensor that is accessed without a window."""
    for access in sorted((stage.target, *stage.loads), key=lambda load: -load.tensor.size):
        leading = [index for index in access.indices[:-2] if index.terms]
        if leading and all(index.is_affine and len(index.terms) == 1 for index in leading):
            return tuple(axis for index in leading for axis in index.free_axes)
    raise NotApplicableError("a member accesses no tensor row by row")
