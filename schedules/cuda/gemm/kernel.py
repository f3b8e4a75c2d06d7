"""The GEMM core. A block streams tiles of A and B through a multistage circular buffer in shared memory.

Its warps then reduce their accumulators in the same memory. That sums the slices of K, and lets adjacent
threads store adjacent vectors, with the epilogue emitted once rather than for every register.
"""

from functools import cached_property, reduce
from math import prod

from stridec.schedules.cuda.emit.builder import FLOAT_BYTES, VECTOR_WIDTH, Point, ThreadBuilder
from stridec.schedules.cuda.gemm.matrices import Matrix, MatrixProduct
from stridec.schedules.cuda.gemm.tiles import CudaGemmConfig, SharedTile
from stridec.schedules.cuda.gemm.warps import FmaWarp, Fragment
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    Load,
    Stage,
    add,
    all_of,
    constant,
    define_stage,
    reduce_over,
    substitute,
    within,
)
from stridec.targets.cuda.description import WARP_SIZE
from stridec.targets.dtype import DType

_MAX_UNROLLED_SUMS = 64  # with more, ptxas runs out of registers as it loads the next step's fragments early
_EPILOGUES_IN_FLIGHT = 4  # their loads are issued before the first store, since loads cannot move above it


class Gemm:
    def __init__(self, product: MatrixProduct, a: Matrix, b: Matrix, tiles: CudaGemmConfig, warp: FmaWarp) -> None:
        self.product, self.config, self.warp = product, tiles, warp
        self.a, self.b = SharedTile(a, tiles.rows, tiles.depth), SharedTile(b, tiles.columns, tiles.depth)
        groups, rows, columns, depth = product.sizes
        self.grid = groups, tiles.splits, ceil_div(rows, tiles.rows), ceil_div(columns, tiles.columns)
        self.k_iterations = ceil_div(depth, tiles.depth * tiles.splits)
        self.thread_rows = tiles.warp_rows // warp.row_lanes
        self.thread_columns = tiles.warp_columns // warp.column_lanes
        self.stage_size = self.a.size + self.b.size
        # Consecutive rows are offset by the number of banks that one row's lanes access.
        self.accumulator_pitch = tiles.columns + WARP_SIZE // warp.row_lanes
        self.split_axis = Axis("split", tiles.splits)

    @property
    def shared_bytes(self) -> int:
        return FLOAT_BYTES * self.shared_floats

    @property
    def shared_floats(self) -> int:
        operand_size = min(self.config.stages, self.k_iterations) * self.stage_size
        return max(operand_size, self.config.slices * self.config.rows * self.accumulator_pitch)

    @cached_property
    def stages(self) -> list[Stage]:
        """The stage that the kernel computes, followed by the split-K reduction stage if K is split."""
        product, stage = self.product, self.product.contraction.stage
        if self.config.splits == 1:
            return [stage]
        axes = (self.split_axis, *product.a.groups, *product.a.rows, *product.b.rows)
        partial = define_stage(f"{stage.output.name}/partial", axes, product.contraction.reduction)
        return [partial, stage.replace_reduction(reduce_over("add", [self.split_axis], partial.target))]

    def emit(self, code: ThreadBuilder) -> None:
        _ThreadEmitter(self, code).emit()


class _ThreadEmitter:
    """Holds a thread's coordinates in the grid, its block and its warp, and emits its program."""

    def __init__(self, gemm: Gemm, code: ThreadBuilder) -> None:
        self.gemm, self.code, self.config, self.warp = gemm, code, gemm.config, gemm.warp
        tiles, (groups, splits, row_tiles, column_tiles) = gemm.config, gemm.grid
        block, self.thread = code.configure_launch(prod(gemm.grid), tiles.thread_count)
        group, self.split, row, column = code.split_index(
            block, group=groups, split=splits, tile_row=row_tiles, tile_column=column_tiles
        )
        slices, row_warps, column_warps = tiles.warp_grid
        self.slice, warp_row, warp_column, lane = code.split_index(
            self.thread, slice=slices, warp_row=row_warps, warp_column=column_warps, lane=WARP_SIZE
        )
        self.group = code.unravel_point(group, gemm.product.a.groups)
        # The origin of its block's tile, and that of its warp's tile within the block's.
        self.row, self.column = row * tiles.rows, column * tiles.columns
        self.warp_row, self.warp_column = warp_row * tiles.warp_rows, warp_column * tiles.warp_columns
        self.lane = self.warp.locate_lane(code, lane)
        self.shared = code.allocate_dynamic_shared(gemm.shared_floats)
        shape = gemm.thread_rows, self.warp.results_per_column, gemm.thread_columns
        self.accumulators = code.allocate_array("accumulators", shape)

    def emit(self) -> None:
        code, lookahead = self.code, self.config.stages - 1
        for index in code.unrolled_loop(self.accumulators.size):
            code.assign(self.accumulators[index], constant(0, DType.FLOAT32))
        for index in code.loop(0, lookahead, "stage", unroll=False):
            self._fetch_tiles(index)
        for index in code.loop(0, self.gemm.k_iterations, "k_iteration", unroll=False):
            code.emit_ptx("cp.async.wait_group", lookahead - 1)
            code.emit_barrier()  # this iteration's tiles are complete, and no thread still reads the previous slot
            self._fetch_tiles(index + lookahead)
            self._multiply_tiles(code.bind_index(self._get_slot_offset(index) // VECTOR_WIDTH, "slot") * VECTOR_WIDTH)
        code.emit_barrier()
        self._reduce_in_shared_memory()
        code.emit_barrier()
        self._emit_epilogue()

    def _get_slot_offset(self, index: Index) -> Index:
        return index % self.config.stages * self.gemm.stage_size

    def _fetch_tiles(self, index: Index) -> None:
        code, gemm = self.code, self.gemm
        for iteration in code.emit_if_in_range(index, 0, gemm.k_iterations):
            start = self._get_slot_offset(iteration)
            k = (self.split * gemm.k_iterations + iteration) * self.config.depth
            gemm.a.emit_copies(code, self.shared[start], self.thread, self.group, (self.row, k))
            gemm.b.emit_copies(code, self.shared[start + gemm.a.size], self.thread, self.group, (self.column, k))
        code.emit_ptx("cp.async.commit_group")  # even if empty, since wait_group counts groups

    def _multiply_tiles(self, slot: Index) -> None:
        code, gemm, warp, slice_depth = self.code, self.gemm, self.warp, self.config.depth // self.config.slices

        def load_fragment(
            name: str, tile: SharedTile, start: Index, first: Index, lane: Index, lanes: int, rows: int
        ) -> Fragment:
            along_depth = tile.matrix.along_depth
            registers = code.allocate_array(name, (rows, VECTOR_WIDTH) if along_depth else (VECTOR_WIDTH, rows))

            def get_register(row: Expr | int, k: Expr | int) -> Load:
                return registers[(row, k) if along_depth else (k, row)]

            for index in code.unrolled_loop(rows, "vector"):
                row = index if along_depth else index // VECTOR_WIDTH * VECTOR_WIDTH
                k = 0 if along_depth else index % VECTOR_WIDTH
                address = start + tile.get_address(first + tile.get_thread_row(lane, lanes, row), depth + k)
                code.copy_vector(get_register(row, k), self.shared[address], VECTOR_WIDTH)
            return get_register

        is_unrolled = self.accumulators.size <= _MAX_UNROLLED_SUMS
        for step in code.loop(0, slice_depth // warp.step, "step", is_unrolled):
            depth = self.slice * slice_depth + step * warp.step + self.lane.depth
            lane, start = self.lane, slot + gemm.a.size
            a = load_fragment("a", gemm.a, slot, self.warp_row, lane.row, warp.row_lanes, gemm.thread_rows)
            b = load_fragment("b", gemm.b, start, self.warp_column, lane.column, warp.column_lanes, gemm.thread_columns)
            warp.multiply_fragments(code, self.accumulators, a, b)

    def _get_shared_sum(self, part: Index | int, line: Index, column: Index) -> Load:
        return self.shared[(line + part * self.config.rows) * self.gemm.accumulator_pitch + column]

    def _reduce_in_shared_memory(self) -> None:
        """Store the accumulators so that adjacent lanes write adjacent lines, regardless of which rows they hold."""
        code, gemm = self.code, self.gemm
        width = 1 if gemm.b.matrix.along_depth else VECTOR_WIDTH
        for row in code.unrolled_loop(gemm.thread_rows, "i"):
            line = self.warp_row + row * self.warp.row_lanes + self.lane.row
            for side, lane in enumerate(self.lane.result_lanes):
                for index in code.unrolled_loop(gemm.thread_columns // width, "j"):
                    column = self.warp_column + gemm.b.get_thread_row(lane, self.warp.column_lanes, index * width)
                    target = self._get_shared_sum(self.slice, line, column)
                    code.copy_vector(target, self.accumulators[row, side, index * width], width)

    def _emit_epilogue(self) -> None:
        code, tiles, product, stage = self.code, self.config, self.gemm.product, self.gemm.stages[0]
        _, rows, columns, _ = product.sizes
        last = next(reversed(product.b.rows), None)
        is_dense = last and last.extent % VECTOR_WIDTH == 0 and stage.target.address.factor(last) == 1
        lane = Axis("lane", VECTOR_WIDTH if is_dense else 1)
        count = tiles.rows * tiles.columns // (lane.extent * tiles.thread_count)
        batch_size = min(count, _EPILOGUES_IN_FLIGHT)

        def locate_output(index: Index) -> tuple[Point, Expr, Expr]:
            """Return the point of an output vector, its sum, and its bounds condition."""
            position = index * tiles.thread_count + self.thread
            line, vector = code.split_index(position, line=tiles.rows, vector=tiles.columns // lane.extent)
            lanes, local_line = self.warp.row_lanes, line % tiles.warp_rows
            local_row = self.gemm.a.get_thread_row(local_line % lanes, lanes, local_line // lanes)
            row = code.bind_index(self.row + (line // tiles.warp_rows * tiles.warp_rows + local_row), "row")
            column = self.column + vector * lane.extent
            point = code.unravel_point(row, product.a.rows)
            point |= code.unravel_point(column // lane.extent, product.b.rows, lane)
            local_column = vector * lane.extent + lane
            parts: list[Expr] = [self._get_shared_sum(part, line, local_column) for part in range(tiles.slices)]
            in_bounds = all_of(within(row, high=rows), within(column, high=columns))
            return point | self.group | {self.gemm.split_axis: self.split}, reduce(add, parts), in_bounds

        for batch in code.loop(0, count // batch_size, "batch", unroll=False):
            results = code.allocate_array("results", (batch_size, lane.extent), stage.output.dtype)
            for index in code.unrolled_loop(batch_size):
                point, total, _ = locate_output(batch * batch_size + index)
                value = substitute(stage.body, {**point, product.contraction.reduction: total})
                code.assign_lanes(results[index, lane], value, lane)
            for index in code.unrolled_loop(batch_size):
                point, _, in_bounds = locate_output(batch * batch_size + index)
                for _ in code.emit_if(in_bounds):
                    code.assign_lanes(substitute(stage.target, point), results[index, lane], lane)
