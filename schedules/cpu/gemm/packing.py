"""Packs B in the order that the micro-kernel reads it: `[group, block of K, panel, k, column]`."""

from collections.abc import Sequence

from stridec.schedules.cpu.gemm.blocking import Blocking
from stridec.schedules.cpu.gemm.position import DepthBlock
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import Axis, Index, IndexLike, Stage, Tensor, extents, index_min, select, substitute, within


def define_panel_stage(
    blocking: Blocking, packed: Tensor, position: Sequence[IndexLike], block: DepthBlock, start: Index, width: int
) -> Stage:
    """Return a stage that copies `width` columns from `start` to `packed[position]`, zero-padded to full vectors."""
    b, column = blocking.orientation.b, Axis("column", ceil_div(width, blocking.lanes) * blocking.lanes)
    assert b
    value = substitute(b.value, {**block.values, blocking.orientation.column: start + index_min(column, width - 1)})
    body = select(within(column, high=width), value, b.fill)
    return Stage((*block.axes, column), packed[*position, *block.axes, column], body)


def define_packing_stages(blocking: Blocking) -> list[Stage]:
    """Return the stages that pack all of B into one tensor."""
    b, groups, depth = blocking.orientation.b, blocking.orientation.groups, blocking.depth
    assert b
    shape = (*extents(groups), *depth.shape, blocking.panels.count, *depth.block_shape, blocking.panel_width)
    packed, stages = Tensor(f"{b.tensor.name}/packed", shape, b.tensor.dtype), []
    for block_axes, block in depth.enumerate_runs():
        for run in blocking.panels.runs:
            axis = Axis("panel", run.stop - run.first)
            panel = axis.index + run.first
            position = (*groups, *block.position, panel)
            stage = define_panel_stage(blocking, packed, position, block, run.get_start(panel), run.size)
            stages.append(Stage((*groups, *block_axes, axis, *stage.axes), stage.target, stage.body))
    return stages
