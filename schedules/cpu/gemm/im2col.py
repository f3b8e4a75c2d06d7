"""im2col: copies each window into a row of a matrix, MC x KC at a time, so that it stays in cache.

Where A already is such a matrix, as in a 1x1 convolution, nothing is copied.
"""

from math import prod

from stridec.schedules.algorithm import Problem
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.gemm.blocking import Blocking, Orientation
from stridec.schedules.cpu.gemm.cost import OperandAccess
from stridec.schedules.cpu.gemm.kernel import Gemm
from stridec.schedules.cpu.gemm.micro_kernel import Row
from stridec.schedules.cpu.gemm.position import DepthBlock, RowTile, WorkItem
from stridec.schedules.cpu.gemm.search_space import GemmAlgorithm
from stridec.schedules.cpu.loop_nest.general import LoopNest
from stridec.schedules.ir import Axis, Index, IndexLike, Load, Stage, Tensor, extents, substitute, unravel
from stridec.targets.cpu.description import Cpu


def _needs_copy(orientation: Orientation) -> bool:
    return bool(orientation.a.window_axes) or _copies_along_rows(orientation)


def _copies_along_rows(orientation: Orientation) -> bool:
    """Return whether a tile's rows are adjacent in A, as in a weight gradient. The copy then keeps them adjacent."""
    a, line = orientation.a, orientation.contiguous_rows
    is_dense = bool(line) and abs(a.stride(line[-1])) == 1 and not a.guard.free_axes.intersection(line)
    return is_dense and not orientation.is_channelwise and not _follows_output(orientation)


def _follows_output(orientation: Orientation) -> bool:
    """Return whether tiles follow the output's order, for contiguous stores if taps are innermost, as in filters."""
    contraction = orientation.contraction
    innermost = contraction.rows[-1:]
    return (
        contraction.output_stride(orientation.column) != 1
        and innermost != orientation.rows[-1:]
        and not orientation.is_channelwise
        and bool(orientation.a.window_axes)
    )


class _Matrix:
    """The copy of one block of A: `[tile, row, k]`, or `[tile, k, row]` if it keeps a tile's rows adjacent."""

    def __init__(self, blocking: Blocking) -> None:
        self._orientation = orientation = blocking.orientation
        self._lane_axes = (orientation.column,) if orientation.is_channelwise else ()
        inner = (*blocking.depth.block_shape, *extents(self._lane_axes))
        shape = self._order_dimensions(blocking.tiles_per_block, blocking.line_tiles.size, inner)
        self.tensor = Tensor("columns", shape, orientation.a.fill.dtype)

    def _order_dimensions(self, slot: IndexLike, row: IndexLike, inner: tuple) -> tuple:
        return (slot, *inner, row) if _copies_along_rows(self._orientation) else (slot, row, *inner)

    def get_element(self, slot: IndexLike, row: IndexLike, block: DepthBlock) -> Load:
        return self.tensor[self._order_dimensions(slot, row, (*block.axes, *self._lane_axes))]

    def define_copy(self, slot: IndexLike, row: Axis, indices: dict[Axis, Index], block: DepthBlock) -> Stage:
        """Return the stage that fills tile `slot` from the rows of A at `indices`, which depend on `row`."""
        body = substitute(self._orientation.a.value, {**indices, **block.values})
        return Stage((row, *block.axes, *self._lane_axes), self.get_element(slot, row, block), body)


class Im2colGemm(Gemm):
    def allocate_buffers(self, code: Builder) -> None:
        self.matrix = _Matrix(self.blocking) if _needs_copy(self.orientation) else None
        if self.matrix:
            code.bind_to_scratch(self.matrix.tensor)

    def prepare_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> None:
        if not self.matrix:
            return
        for tile in self.loop_tiles(code, item):
            row = Axis("row", tile.height)
            copy = self.matrix.define_copy(tile.slot, row, tile.get_indices(row.index), block)
            LoopNest.select_best(copy, self.cpu).emit(code)

    def get_row(self, tile: RowTile, row_index: int, block: DepthBlock) -> Row:
        if not self.matrix:
            return super().get_row(tile, row_index, block)
        return Row(self.matrix.tensor[self.matrix.get_element(tile.slot, row_index, block).address])


class Im2col(GemmAlgorithm):
    name = "im2col"
    core = Im2colGemm

    def get_line_axes(self, orientation: Orientation) -> tuple[Axis, ...]:
        if _follows_output(orientation):
            return orientation.contraction.rows
        return orientation.contiguous_rows if _copies_along_rows(orientation) else orientation.rows

    def estimate_access(self, blocking: Blocking, problem: Problem[Cpu]) -> OperandAccess:
        orientation = blocking.orientation
        if not _needs_copy(orientation):
            return OperandAccess(row_cycles=0 if blocking.line == orientation.contiguous_rows else 3)
        return OperandAccess(copied_elements=prod(extents(orientation.a.axes)))

    def estimate_copy_cycles(self, blocking: Blocking, problem: Problem[Cpu]) -> float:
        row = Axis("row", blocking.line_tiles.size)
        start = Axis("start", prod(extents(blocking.line)) - row.extent + 1)
        ((_, block), *_) = blocking.depth.enumerate_runs()
        copy = _Matrix(blocking).define_copy(0, row, unravel(start.index + row, blocking.line), block)
        repeats = blocking.row_tile_count * prod(blocking.depth.shape) * prod(extents(blocking.orientation.groups))
        return problem.cost_model.estimate_inlined(problem, copy) * repeats
