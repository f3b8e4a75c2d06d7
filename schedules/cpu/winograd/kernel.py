"""The loops of a Winograd convolution. Transformed inputs and products stay in the cache.

for each work item (a group, a block of tiles, NC columns):
    V[product, tile, channel] = the input transform of each tile
    for each panel:
        M[product, tile, column] = V[product] @ U[panel, product]       the GEMM micro-kernel
        for each tile of M: take its output transform, recompute what is inaccurate, and store the epilogue
"""

from collections.abc import Callable, Iterator
from functools import partial

from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.gemm.epilogue import store_tile
from stridec.schedules.cpu.gemm.micro_kernel import MicroKernel, PrefetchRange, Row, Terms
from stridec.schedules.cpu.machine import pad_to_odd_lines
from stridec.schedules.cpu.winograd.plan import Plan
from stridec.schedules.cpu.winograd.recomputation import TileRecomputation, enumerate_probes
from stridec.schedules.cpu.winograd.transform import (
    Point,
    TileDimension,
    TilePosition,
    TileReader,
    apply_matrix,
    get_intermediate_shapes,
    get_line_positions,
    iterate_tile_lines,
    pair_with_positions,
)
from stridec.schedules.emit.loops import Tiling
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    IndexLike,
    Load,
    Tensor,
    all_of,
    as_index,
    extents,
    multiply,
    negate,
    ravel,
    select,
    substitute,
    unravel,
    within,
)
from stridec.schedules.transforms.phases import TapMask
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType


class WinogradKernel:
    def __init__(self, code: Builder, plan: Plan, cpu: Cpu, weights: Tensor, zeros: Tensor) -> None:
        self.code, self.plan, self.cpu, self.weights = code, plan, cpu, weights
        self.shape, self.orientation = plan.convolution, plan.convolution.orientation
        dimensions, dtype = self.shape.dimensions, self.orientation.contraction.reduction.dtype
        self.depth = self.orientation.a.elements_per_term
        self.pitch = self.shape.channel.extent * plan.panel_width  # between consecutive products' weights
        tile_dims = [
            TileDimension(dim.matrices.inputs, dim.window.coordinate, dim.tile_axis, dim.get_input_index)
            for dim in dimensions
        ]
        self.reader = TileReader(code, cpu, self.orientation.a, tile_dims, zeros)
        self.v = self._allocate_products("v", zeros.size, zeros.dtype)
        self.m = self._allocate_products("m", plan.panel_width, dtype)
        self.output_shapes = get_intermediate_shapes([dim.matrices.outputs for dim in dimensions])
        self.intermediates = [
            code.allocate_scratch("pass", [*shape, plan.panel_width], dtype) for shape in self.output_shapes[1:]
        ]
        self.recomputation: TileRecomputation | None = None  # integer sums are exact

    def enable_recomputation(self, weights: Tensor, tap_mask: TapMask) -> None:
        self.recomputation = TileRecomputation(self.code, self.plan, self.reader, weights, tap_mask)

    def _allocate_products(self, name: str, length: int, dtype: DType) -> Callable[[Index, Index, IndexLike], Load]:
        """Allocate a scratch buffer and return its accessor by tile, product and channel."""
        pitch = pad_to_odd_lines(self.plan.blocks.size * length, dtype)
        tensor = self.code.allocate_scratch(name, [self.shape.product_count * pitch], dtype)
        return lambda tile, product, channel: tensor[product * pitch + tile * length + channel]

    def emit(self, tasks: int) -> None:
        code, plan, groups = self.code, self.plan, self.orientation.groups
        blocks, columns = Axis("block", plan.blocks.count), Axis("columns", plan.column_block_count)
        for item in code.parallel_for(plan.work_item_count, tasks):
            indices = unravel(item, [*groups, columns, blocks])
            group = {axis: indices[axis] for axis in groups}
            first, stop = (plan.blocks.get_origin(indices[blocks] + n) for n in (0, 1))
            for slot, tile in self._iterate_tiles(first, stop):
                self.reader.transform_tile({**group, **tile}, partial(self.v, slot))
            panels = [(indices[columns] + n) * plan.panels.count // columns.extent for n in (0, 1)]
            for panel in code.loop(panels[0], panels[1], "panel"):
                flat_panel = ravel([*group.values(), panel], (*extents(groups), plan.panels.count))
                panel_index = self._prepare_panel(flat_panel)
                for start, width in plan.panels.emit_branches(code, panel):
                    for _, count in plan.blocks.emit_branches(code, indices[blocks]):
                        self._multiply_panel(panel_index, count, width)
                    for slot, tile in self._iterate_tiles(first, stop):
                        self._transform_output({**group, **tile}, slot, panel_index, start, width)

    def _prepare_panel(self, panel: Index) -> Index:
        """Return the index in `weights` of the transformed `panel`."""
        return panel

    def _iterate_tiles(self, first: Index, stop: Index) -> Iterator[tuple[Index, Point]]:
        for index in self.code.loop(first, stop, "tile"):
            yield index - first, unravel(self.code.assume_range(index, 0, self.shape.tile_count), self.shape.tile_axes)

    def _multiply_panel(self, panel: Index, count: int, width: int) -> None:
        code, plan, k = self.code, self.plan, self.shape.channel
        rows, size = Tiling.balanced(count, plan.config.rows), k.extent * plan.panel_width
        vectors = [lanes(plan.lane_count) + start for start in range(0, width, plan.lane_count)]
        column, reducer = Axis("column", plan.panel_width), self.orientation.contraction.reduction.reducer
        term, widths = self.orientation.contraction.product, [plan.lane_count] * len(vectors)
        for product in code.loop(0, self.shape.product_count, "product"):
            matrix = (panel * self.shape.product_count + product) * self.pitch
            b = term.read(self.weights[(matrix + k.index * plan.panel_width + column) * self.depth])
            for run in rows.runs:
                for index in code.loop(run.first, run.stop, "rows"):
                    slots = [run.get_start(index) + row for row in range(run.size)]
                    next_matrix = self.weights[matrix + size]
                    prefetch = PrefetchRange.from_partition(next_matrix, size, index, rows.count, k.index, k.extent)
                    micro_kernel = MicroKernel(code, self.cpu, reducer, run.size, column, vectors, widths, product=term)
                    a = tuple(Row(self.v(slot, product, k.index * self.depth)) for slot in slots)
                    micro_kernel.emit_k_loop([k], Terms(a, b, (prefetch,)))
                    for slot, accumulators in zip(slots, micro_kernel.accumulators, strict=True):
                        for vector, accumulator in zip(vectors, accumulators, strict=True):
                            code.assign(self.m(slot, product, vector), accumulator)

    def _transform_output(self, tile: Point, slot: Index, panel: Index, start: Index, width: int) -> None:
        code, n_lanes, recomputation = self.code, self.plan.lane_count, self.recomputation
        last, columns = len(self.intermediates), range(0, width, n_lanes)

        def read_source(dimension: int, position: TilePosition, column: int) -> Load:
            if dimension:
                return self.intermediates[dimension - 1][*position, lanes(n_lanes) + column]
            return self.m(slot, ravel(position, self.reader.product_counts), lanes(n_lanes) + column)

        def transform_line(dimension: int, line: TilePosition, column: int) -> list[Load]:
            matrix = self.shape.dimensions[dimension].matrices.outputs
            positions = get_line_positions(line, dimension, matrix.shape[1])
            return apply_matrix(code, matrix, [read_source(dimension, position, column) for position in positions])

        for dimension, shape in enumerate(self.output_shapes[:last]):
            for line in iterate_tile_lines(code, shape, dimension):
                for column in columns:
                    results = transform_line(dimension, line, column)
                    for position, result in pair_with_positions(line, dimension, results):
                        code.assign(self.intermediates[dimension][*position, lanes(n_lanes) + column], result)

        def transform_last(line: TilePosition, *, store: bool) -> Iterator[tuple[int, list[Load]]]:
            for column in columns:
                results = transform_line(last, line, column)
                yield column, results
                if store:
                    self._store_line(tile, line, results, start + column, min(n_lanes, width - column))

        if not recomputation:
            for line in iterate_tile_lines(code, self.output_shapes[last], last):
                list(transform_last(line, store=True))
            return

        def store_saved(line: TilePosition) -> None:
            for column in columns:
                results = recomputation.load_line(line, column)
                self._store_line(tile, line, results, start + column, min(n_lanes, width - column))

        probes = enumerate_probes([dim.matrices for dim in self.shape.dimensions], only_mixing=True)
        recomputation.start_tile(
            [multiply(read_source(0, position, column), scale) for position, scale in probes for column in columns]
        )
        # Stores that overlap the transform are faster than a burst of them after the check.
        store_early = self._is_epilogue_idempotent()
        for line in iterate_tile_lines(code, self.output_shapes[last], last):
            recomputation.save_line(line, transform_last(line, store=store_early))
        for line in recomputation.recompute_lines(tile, panel, width):
            if store_early:
                store_saved(line)
        if not store_early:
            for line in iterate_tile_lines(code, self.output_shapes[last], last):
                store_saved(line)

    def _is_epilogue_idempotent(self) -> bool:
        """Return False if the epilogue has a reduction, or reads a tensor that the output might alias."""
        contraction = self.orientation.contraction
        output = contraction.stage.output
        may_alias = any(load.tensor.size == output.size for load in contraction.epilogue_reads)
        return not may_alias and not self.code.context.epilogue

    def _store_line(self, tile: Point, line: TilePosition, results: list[Load], start: Index, width: int) -> None:
        """Store `results`, omitting the pixels of an edge tile that are outside the output."""
        *outer, last = self.shape.dimensions
        fixed = {
            dim.window.output: dim.get_output_index(tile[dim.tile_axis], as_index(n))
            for dim, n in zip(outer, line, strict=False)
        }
        inside = [within(index, high=axis.extent) for axis, index in fixed.items()]

        def is_in_bounds(index: int) -> Expr:
            return within(last.get_output_index(tile[last.tile_axis], index), high=last.window.output.extent)

        def store_range(first: int, stop: int) -> None:
            def locate_output(row: Index, column: Index) -> Point:
                output = last.get_output_index(tile[last.tile_axis], row + first)
                return {**tile, **fixed, last.window.output: output, self.orientation.column: start + column}

            points = [locate_output(as_index(row), as_index(0)) for row in range(stop - first)]
            self._prefetch_outputs(points, start, width)
            sums = [[result] for result in results[first:stop]]
            store_tile(self.code, self.orientation.contraction, sums, width, locate_output)

        is_full_line = is_in_bounds(len(results) - 1)
        for _ in self.code.emit_if(all_of(*inside)):
            for _ in self.code.emit_if(is_full_line):
                store_range(0, len(results))
            for _ in self.code.emit_if(negate(is_full_line)):
                for index in range(len(results) - 1):
                    for _ in self.code.emit_if(is_in_bounds(index)):
                        store_range(index, index + 1)

    def _prefetch_outputs(self, points: list[Point], start: Index, width: int) -> None:
        """Prefetch the next panel's outputs at `points`, or after the last panel those of the next block."""
        contraction, column, last = self.orientation.contraction, self.orientation.column, self.shape.dimensions[-1]
        for access in contraction.epilogue_accesses:
            if access.tensor.nbytes > self.cpu.l2_bytes and access.address.stride(column) == 1:
                block = self.plan.blocks.size * last.matrices.size * access.address.factor(last.window.output)
                jump = select(within(start + width, column.extent), block - start, as_index(width))
                for point in points:
                    self.code.prefetch(access.tensor[substitute(access.address, point) + jump])
