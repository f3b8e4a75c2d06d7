"""The GEMM core: cache blocks around the micro-kernel. Algorithms differ only in how they access A.

for each work item (a group, MC rows, NC columns):  partitioned among threads
    for each block of K:                            pack the operands that are packed per block
        for each panel, for each tile of rows:      or in the opposite order
            sum the block from zero, and add the earlier blocks' sum
            store the partial sum, or its epilogue after the last block
"""

from collections.abc import Iterator, Sequence
from math import prod

from stridec.schedules.algorithm import Lowering
from stridec.schedules.cpu.emit.builder import Builder, define_kernel
from stridec.schedules.cpu.gemm import prefetch
from stridec.schedules.cpu.gemm.blocking import Blocking
from stridec.schedules.cpu.gemm.epilogue import store_tile
from stridec.schedules.cpu.gemm.micro_kernel import MicroKernel, PrefetchRange, Row, Terms
from stridec.schedules.cpu.gemm.packing import define_packing_stages, define_panel_stage
from stridec.schedules.cpu.gemm.paired_micro_kernel import PairedMicroKernel
from stridec.schedules.cpu.gemm.position import DepthBlock, Panel, RowTile, TilePosition, WorkItem
from stridec.schedules.cpu.loop_nest.general import LoopNest
from stridec.schedules.emit.loops import Tiling, ceil_div, emit_point_loops
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Index,
    Load,
    Stage,
    Tensor,
    as_index,
    define_stage,
    negate,
    ravel,
    select,
    substitute,
    unravel,
    within,
)
from stridec.targets.cpu.description import Cpu


class Gemm:
    """Reads A in place. A subclass replaces `a_row`, or overrides the operand access methods."""

    def __init__(self, blocking: Blocking, cpu: Cpu) -> None:
        self.blocking, self.cpu = blocking, cpu
        self.orientation, self.config = blocking.orientation, blocking.config
        self.contraction, self.a = self.orientation.contraction, self.orientation.a
        self.a_row = Row(self.a.tensor[self.a.address], self.a.guard)
        self.sources = [self.a.tensor]
        self.pre_stages: list[Stage] = []  # stages that run before the kernel
        self.packed: Tensor | None = None
        self.fill: Tensor | None = None
        if self.config.packing == "whole":
            self.pre_stages += define_packing_stages(blocking)
            self.packed = self.pre_stages[-1].output
        if self.a.guard is not TRUE:
            self.pre_stages.append(self._define_padding_row())
            self.fill = self.pre_stages[-1].output

    def _define_padding_row(self) -> Stage:
        """Return the stage for a padding row as long as the range of A that a row reads per padding check."""
        varying_axes = [self.orientation.column]
        for axis in reversed(self.orientation.depth):
            if axis in self.a.guard.free_axes and axis in self.blocking.depth.inner:
                break
            varying_axes.append(axis)
        length = 1 + sum(abs(self.a.stride(axis)) * (axis.extent - 1) for axis in varying_axes)
        return define_stage("padding", [Axis("i", length)], self.a.fill)

    def lower(self, staging: Sequence[Stage], tasks: int) -> Lowering:
        b = self.orientation.b
        inputs = [*self.sources, *([b.tensor] if b and not self.packed else [])]
        inputs += [stage.output for stage in self.pre_stages]
        inputs += [load.tensor for load in self.contraction.epilogue_reads]
        main = define_kernel(self.contraction.stage.output, inputs, self.cpu, lambda code: self.emit(code, tasks))
        return Lowering((*staging, *self.pre_stages, main))

    # Operand access

    def get_line_tiling(self) -> Tiling:
        return self.blocking.line_tiles

    def allocate_buffers(self, code: Builder) -> None:
        """Allocate the scratch memory that the operand access needs."""

    def prepare_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> None:
        """Emit the code that precedes the tiles of `item` for `block`."""

    def get_row(self, tile: RowTile, row_index: int, block: DepthBlock) -> Row:
        return self.a_row.substitute({**tile.get_indices(row_index), **block.values})

    # Loops

    def emit(self, code: Builder, tasks: int) -> None:
        blocking, dtype = self.blocking, self.contraction.reduction.dtype
        self.tiling = self.get_line_tiling()
        self.allocate_buffers(code)
        if prod(blocking.depth.shape) > 1:
            shape = (blocking.panels_per_block, blocking.tiles_per_block, blocking.line_tiles.size)
            self.partial_sums = code.allocate_scratch("sums", (*shape, blocking.panel_width), dtype)
        if self.config.packing == "block" and (b := self.orientation.b):
            block_shape = (blocking.panels_per_block, *blocking.depth.block_shape, blocking.panel_width)
            self.packed_block = code.allocate_scratch("b", block_shape, b.tensor.dtype)

        for item in self._loop_work_items(code, tasks):
            for block in self._loop_depth_blocks(code):
                self.prepare_block(code, item, block)
                if self.config.packing == "block":
                    self._pack_block(code, item, block)
                for rows, panel in self.loop_block(code, item, block):
                    self._emit_tile(code, TilePosition(item, block, rows, panel))

    def loop_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> Iterator[tuple[RowTile, Panel]]:
        if self.config.rows_outer:
            return ((tile, panel) for tile in self.loop_tiles(code, item) for panel in self.loop_panels(code, item))
        return ((tile, panel) for panel in self.loop_panels(code, item) for tile in self.loop_tiles(code, item))

    def _loop_work_items(self, code: Builder, tasks: int) -> Iterator[WorkItem]:
        blocking, b = self.blocking, self.orientation.b
        rows, columns = Axis("rows", blocking.row_block_count), Axis("columns", blocking.column_block_count)
        # A thread runs consecutive work items, so the outer axis partitions the larger operand among threads.
        order = [columns, rows] if b and b.size > self.a.size else [rows, columns]
        row_stride = max((abs(self.a.stride(axis)) for axis in self.orientation.rows), default=0)
        for axis in self.orientation.groups:
            order.insert(order.index(rows) + (abs(self.a.stride(axis)) < row_stride), axis)
        for index in code.parallel_for(blocking.item_count, tasks):
            indices = unravel(index, order)
            tiles, panels = (
                (indices[axis] * total // axis.extent, (indices[axis] + 1) * total // axis.extent)
                for axis, total in ((rows, blocking.row_tile_count), (columns, blocking.panels.count))
            )
            yield WorkItem({axis: indices[axis] for axis in self.orientation.groups}, tiles, panels)

    def _loop_depth_blocks(self, code: Builder) -> Iterator[DepthBlock]:
        depth = self.blocking.depth
        for index in code.loop(0, prod(depth.shape[:-1])):
            outer = unravel(index, depth.outer)
            for run in depth.tiling.runs:
                for split_index in code.loop(run.first, run.stop, "block"):
                    yield depth.get_block([outer[axis] for axis in depth.outer], split_index, run)

    def loop_tiles(self, code: Builder, item: WorkItem) -> Iterator[RowTile]:
        for index in code.loop(*item.tiles, "tile"):
            outer = item.group | unravel(index // self.tiling.count, self.blocking.outer_rows)
            for start, height in self.tiling.emit_branches(code, index % self.tiling.count):
                yield RowTile(index - item.tiles[0], outer, self.blocking.line, start, height)

    def loop_panels(self, code: Builder, item: WorkItem) -> Iterator[Panel]:
        for index in code.loop(*item.panels, "panel"):
            for start, width in self.blocking.panels.emit_branches(code, index):
                yield Panel(index - item.panels[0], index, start, width)

    def _pack_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> None:
        """Pack `block` of B in memory order: if its columns are contiguous, K is outside the loop over panels."""
        b = self.orientation.b
        outer = block.axes if b and b.stride(self.orientation.column) == 1 else ()
        for point in emit_point_loops(code, outer):
            for panel in self.loop_panels(code, item):
                position = [panel.slot]
                stage = define_panel_stage(self.blocking, self.packed_block, position, block, panel.start, panel.width)
                target, body = (substitute(part, {**item.group, **point}) for part in (stage.target, stage.body))
                LoopNest.select_best(Stage(stage.axes[len(outer) :], target, body), self.cpu).emit(code)

    # Micro-kernel

    def read_b(self, item: WorkItem, block: DepthBlock, panel: Panel, column: Axis) -> Expr | None:
        b = self.orientation.b
        if self.packed:
            load = self.packed[*item.group.values(), *block.position, panel.index, *block.axes, column]
        elif self.config.packing == "block":
            load = self.packed_block[panel.slot, *block.axes, column]
        else:
            values = {**item.group, **block.values, self.orientation.column: panel.start + column}
            return substitute(b.value, values) if b else None
        return load.tensor[load.address]

    def get_next_panel(self, tile: TilePosition) -> Index:
        """Return the next panel's index in packed B. The next layer's weights follow the last panel."""
        assert self.packed
        item, block, panel = tile.item, tile.block, tile.panel
        position, count = [*item.group.values(), *block.position, panel.index], self.blocking.panels.count
        step = select(within(panel.index + 1 - item.panels[1], 0), count - panel.slot, as_index(1))
        return ravel(position, self.packed.shape[: len(position)]) + select(self._is_last(block), as_index(1), step)

    def partition_prefetch(
        self, start: Load, size: int, block: DepthBlock, tile_index: Index, tile_count: int
    ) -> PrefetchRange:
        """Return one K step's prefetch range, with `size` elements from `start` split among `tile_count` tiles."""
        shape = self.blocking.depth.block_shape
        return PrefetchRange.from_partition(start, size, tile_index, tile_count, ravel(block.axes, shape), prod(shape))

    def get_prefetch_ranges(self, tile: TilePosition) -> Iterator[PrefetchRange]:
        """Yield this tile's prefetch ranges for the next panel and the next block of K."""
        blocking, b, block, rows, panel = self.blocking, self.orientation.b, tile.block, tile.rows, tile.panel
        tiles, steps = blocking.row_tile_count // blocking.row_block_count, prod(blocking.depth.block_shape)
        if self.packed and not self.config.rows_outer:
            size = steps * blocking.panel_width
            yield self.partition_prefetch(self.packed[self.get_next_panel(tile) * size], size, block, rows.slot, tiles)

        panels = blocking.panels.count // blocking.column_block_count
        tile_index = rows.slot * panels + panel.slot if self.config.rows_outer else panel.slot * tiles + rows.slot
        for operand in [self.a] if self.packed or not b else [self.a, b]:
            if size := blocking.get_stream_stride(operand):
                start = substitute(operand.address, {**tile.item.group, **block.values})
                start = substitute(start, dict.fromkeys([*block.axes, self.orientation.column], as_index(0)))
                taps = {axis for axis in operand.window_axes if operand.stride(axis) > 0}
                last_tap = {axis: as_index((axis.extent - 1) * (axis in taps)) for axis in self.orientation.rows}
                start = substitute(start, last_tap)  # the last tap reads each element first
                yield self.partition_prefetch(operand.tensor[start + size], size, block, tile_index, tiles * panels)

    def _is_last(self, block: DepthBlock) -> Expr:
        shape = self.blocking.depth.shape
        return within(ravel(block.position, shape), prod(shape) - 1)

    def get_stream_ranges(self, code: Builder, tile: TilePosition) -> Iterator[tuple[Load, int]]:
        """Yield (start, length) of this tile's part of each requested range, or else of each streamed tensor."""
        blocking = self.blocking
        if code.context.is_nested:
            tile_index = (tile.item.tiles[0] + tile.rows.slot) * blocking.panels.count + tile.panel.index
            for start, length in code.context.prefetches:
                chunk = ceil_div(length, blocking.row_tile_count * blocking.panels.count)
                yield start.tensor[start.address + tile_index * chunk], chunk
        else:
            operands = code.context.epilogue.operands if code.context.epilogue else ()
            extra_reads = [tensor[self.contraction.stage.target.address] for tensor in operands]
            accesses = [self.a.tensor[self.a.address], *self.contraction.epilogue_accesses, *extra_reads]
            yield from prefetch.compute_stream_ranges(blocking, self.cpu, tile, accesses)

    def select_micro_kernel(self, widths: Sequence[int]) -> type[MicroKernel]:
        instruction = self.contraction.product.select_instruction(self.cpu)
        is_paired = instruction.rows == 2 and instruction.intrinsic and not self.orientation.is_channelwise
        return PairedMicroKernel if is_paired and set(widths) == {self.blocking.lanes} else MicroKernel

    def emit_k_loop(self, kernel: MicroKernel, tile: TilePosition) -> None:
        """Accumulate the terms of `tile.block` into the accumulators of `kernel`."""
        block, in_panel = tile.block, {self.orientation.column: tile.panel.start + kernel.column}
        a = tuple(self.get_row(tile.rows, index, block).substitute(in_panel) for index in range(tile.rows.height))
        ranges = list(self.get_prefetch_ranges(tile)) if self.config.prefetch else []
        for start, length in self.get_stream_ranges(kernel.code, tile):
            ranges.append(self.partition_prefetch(start, length, block, as_index(0), 1))
        if not kernel.code.context.is_nested:
            ranges += prefetch.compute_window_prefetches(self.blocking, self.cpu, tile)
        b = self.read_b(tile.item, block, tile.panel, kernel.column)
        kernel.emit_reduction(block.axes, Terms(a, b, tuple(ranges)))

    def _emit_tile(self, code: Builder, tile: TilePosition) -> None:
        blocking, block, rows, panel = self.blocking, tile.block, tile.rows, tile.panel
        # Packed weights are padded to whole vectors. Nothing else may be read past its last column.
        is_padded = self.config.packing != "none" and not self.orientation.is_channelwise
        starts = range(0, panel.width, blocking.lanes)
        widths = [blocking.lanes if is_padded else min(blocking.lanes, panel.width - start) for start in starts]
        vectors = [lanes(width) + start for start, width in zip(starts, widths, strict=True)]
        column = Axis("column", max(2, sum(widths)))

        reducer, product = self.contraction.reduction.reducer, self.contraction.product
        kernel = self.select_micro_kernel(widths)(
            code, self.cpu, reducer, rows.height, column, vectors, widths, self.fill, product, self.config.unroll
        )
        if not (code.context.is_nested or self.config.rows_outer):
            for load in prefetch.compute_plane_prefetches(blocking, self.cpu, tile):
                code.prefetch(load)
        self.emit_k_loop(kernel, tile)

        def pair_partial_sums() -> Iterator[tuple[Load, Load]]:
            for index, accumulators in enumerate(kernel.accumulators):
                for accumulator, vector in zip(accumulators, vectors, strict=True):
                    yield accumulator, self.partial_sums[panel.slot, rows.slot, index, vector]

        def map_indices(row: Index, column_index: Index) -> dict[Axis, Index]:
            return {**rows.get_indices(row), self.orientation.column: panel.start + column_index}

        for _ in code.emit_if(within(ravel(block.position, blocking.depth.shape), 1)):
            for accumulator, saved in pair_partial_sums():
                kernel.accumulate(accumulator, saved)
        for _ in code.emit_if(negate(self._is_last(block))):
            for accumulator, saved in pair_partial_sums():
                code.assign(saved, accumulator)
        for _ in code.emit_if(self._is_last(block)):
            store_tile(code, self.contraction, kernel.accumulators, panel.width, map_indices)
