"""Skips the terms whose activation is zero, as over half of them are after a ReLU.

for each block of K (one tap, and up to 64 channels):
    for each row: a mask with a bit for each activation that is nonzero
    for each panel, which stays in L1:
        for each row, for each set bit: a row of the panel times that activation

A tile is one row, so each weight is loaded for a single multiply-add. Skipping enough terms offsets that cost.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from math import ceil, prod

from stridec.schedules.algorithm import Candidate, CandidateGroup, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.emit.masks import MASK_BITS, MASK_TYPE, compute_nonzero_mask, loop_set_bits
from stridec.schedules.cpu.gemm import cost
from stridec.schedules.cpu.gemm.blocking import Blocking, DepthBlocks, GemmConfig, Orientation, enumerate_orientations
from stridec.schedules.cpu.gemm.kernel import Gemm
from stridec.schedules.cpu.gemm.micro_kernel import MicroKernel
from stridec.schedules.cpu.gemm.packing import define_packing_stages
from stridec.schedules.cpu.gemm.position import DepthBlock, Panel, RowTile, TilePosition, WorkItem
from stridec.schedules.cpu.gemm.search_space import enumerate_block_sizes
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    INDEX_TYPE,
    Axis,
    Expr,
    Index,
    Stage,
    Tensor,
    add,
    as_index,
    cast,
    define_stage,
    extents,
    multiply,
    reduce_over,
    select,
    substitute,
)
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MAX_ROWS = 256  # per block: enough to amortize loading each panel into L1


@dataclass(frozen=True)
class SparseConfig(ScheduleConfig):
    vectors: int  # NR
    row_block: int  # MC
    column_block: int  # NC, in panels
    depth_block: int  # KC


class _SparseBlocking(Blocking):
    @cached_property
    def depth(self) -> DepthBlocks:
        *outer, channel = order = self.orientation.depth
        return DepthBlocks(order, tuple(outer), channel, Tiling.balanced(channel.extent, self.config.depth_block))


class SparseGemm(Gemm):
    def allocate_buffers(self, code: Builder) -> None:
        self.masks = code.allocate_scratch("masks", [self.blocking.tiles_per_block], MASK_TYPE)
        self.starts = code.allocate_scratch("starts", [self.blocking.tiles_per_block], INDEX_TYPE)
        self.wide_b: Tensor | None = None
        instruction, b = self.contraction.product.select_instruction(self.cpu), self.orientation.b
        if b and b.tensor.dtype.element is not instruction.b:
            shape = [*self.blocking.depth.block_shape, self.blocking.panel_width, instruction.depth]
            self.wide_b = code.allocate_scratch("wide", shape, instruction.b)

    def prepare_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> None:
        (k,) = block.axes
        for tile in self.loop_tiles(code, item):
            row = self.get_row(tile, 0, block)
            # Padding reads the tensor's first elements and clears their bits. LLVM compiles a branch badly.
            start = as_index(select(row.guard, substitute(row.load.address, {k: as_index(0)}), as_index(0)))
            bits = compute_nonzero_mask(code, self._read_activation(start, lanes(k.extent)))
            code.assign(self.starts[tile.slot], start)
            code.assign(self.masks[tile.slot], multiply(bits, cast(row.guard, MASK_TYPE)))

    def _read_activation(self, start: Index, k: Index) -> Expr:
        return self.contraction.product.read(self.a.tensor[start + k * self.a.stride(self.blocking.depth.split_axis)])

    def loop_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> Iterator[tuple[RowTile, Panel]]:
        """Widen each panel once for all rows, if the instruction takes a wider dtype."""
        for panel in self.loop_panels(code, item):
            if self.wide_b and (b := self.read_b(item, block, panel, Axis("column", 1))):
                narrow = code.create_view(substitute(b, {block.axes[0]: as_index(0)}), b.dtype.element)
                vectors = Tiling.regular(self.wide_b.size, self.cpu.vector_bytes // self.wide_b.itemsize)
                for offset, width in vectors.emit_loops(code):
                    index = offset + lanes(width)
                    code.assign(self.wide_b[index], cast(narrow[index], self.wide_b.dtype))
            yield from ((tile, panel) for tile in self.loop_tiles(code, item))

    def emit_k_loop(self, kernel: MicroKernel, tile: TilePosition) -> None:
        code, term, (k,), (accumulators,) = kernel.code, self.contraction.product, tile.block.axes, kernel.accumulators
        self._emit_prefetches(code, tile)
        start = as_index(code.to_register(self.starts[tile.rows.slot]))
        b = self.read_b(tile.item, tile.block, tile.panel, kernel.column)
        b = term.read(self.wide_b[self.wide_b[k, kernel.column, 0].address]) if self.wide_b else b
        assert b
        for bit in loop_set_bits(code, self.masks[tile.rows.slot], k.extent):
            a = code.to_register(self._read_activation(start, bit))
            for accumulator, vector in zip(accumulators, kernel.vectors, strict=True):
                kernel.accumulate(accumulator, term.make_term(a, substitute(b, {k: bit, kernel.column: vector})))

    def _emit_prefetches(self, code: Builder, tile: TilePosition) -> None:
        """Prefetch this row's part of the next panel and of the upcoming activations."""
        assert self.packed
        size = prod(self.packed.shape[-2:])
        chunk_size = ceil_div(size, self.blocking.row_tile_count // self.blocking.row_block_count)
        code.prefetch_range(self.packed[self.get_next_panel(tile) * size + tile.rows.slot * chunk_size], chunk_size)
        for start, length in self.get_stream_ranges(code, tile):
            code.prefetch_range(start, length)


def _select_orientation(problem: Problem[Cpu]) -> tuple[list[Stage], Orientation]:
    """Return the stages that must run first, and the orientation with contiguous channels."""
    contraction = problem.contraction.with_fused_depth()  # a weight gradient's pixels then fill the masks
    if contraction.reduction.dtype != DType.FLOAT32 and not contraction.product.is_dot:
        raise NotApplicableError(f"the {contraction.reduction.dtype} reduction is neither float32 nor a dot product")
    if (rows := contraction.product.select_instruction(problem.target).rows) > 1:
        raise NotApplicableError(f"the target's dot product takes {rows} rows, expected 1")
    views = enumerate_orientations(contraction)
    products = [view for view in views if view.b and not (view.is_channelwise or view.has_windows_in_b)]
    products = [view for view in products if problem.get_sparsity(view.a.tensor) == problem.sparsity]
    if not products:
        raise NotApplicableError("the stage is not a matrix product with the sparse activations as operand A")
    orientation = min(products, key=lambda view: view.a.tensor in problem.constants)
    a = orientation.a
    if not (channels := [axis for axis in orientation.depth if axis not in a.window_axes]):
        raise NotApplicableError("the reduction has no channel axis")
    if channels[-1] is orientation.depth[-1] and a.stride(channels[-1]) == a.elements_per_term:
        return _add_skipped_terms([], orientation)
    if contraction.product.is_dot:
        raise NotApplicableError("the packed values are not contiguous along the channel axis")
    copy, orientation = orientation.stage_with_innermost(channels[-1:])
    return _add_skipped_terms([copy], orientation)


def _add_skipped_terms(pre_stages: list[Stage], orientation: Orientation) -> tuple[list[Stage], Orientation]:
    """Add the sum of 0 * weight to each column, so that a skipped term with an infinite weight still gives NaN."""
    contraction, b = orientation.contraction, orientation.b
    if contraction.reduction.dtype.is_integer or not b:
        return pre_stages, orientation
    axes = [axis for axis in contraction.stage.axes if axis in b.axes]
    zero_sum = reduce_over("add", contraction.reduction_axes, multiply(b.value, 0))
    skipped = define_stage(f"{b.tensor.name}/skipped", axes, zero_sum)
    total = add(contraction.reduction, skipped.output[skipped.target.address])
    stage = replace(contraction.stage, body=substitute(contraction.stage.body, {contraction.reduction: total}))
    return [*pre_stages, skipped], replace(orientation, contraction=replace(contraction, stage=stage))


class Sparse:
    name = "sparse"

    def _make_blocking(self, problem: Problem[Cpu], orientation: Orientation, config: SparseConfig) -> Blocking:
        gemm = GemmConfig(
            orientation=0, staged=False, packing="whole", rows=1, rows_outer=False, prefetch=True, **vars(config)
        )
        lane_count = machine.get_lane_count(problem.target, orientation.contraction.product.accumulator_dtype)
        return _SparseBlocking(orientation, gemm, lane_count, orientation.rows)

    def lower(self, problem: Problem[Cpu], config: SparseConfig) -> Lowering:
        limits = {name: span for name, span in machine.TILE_LIMITS.items() if name != "rows"}
        config.validate_fields(depth_block=range(1, MASK_BITS + 1), **limits)
        pre_stages, orientation = _select_orientation(problem)
        blocking = self._make_blocking(problem, orientation, config)
        tasks = machine.choose_task_count(_estimate_cost(blocking, problem).cycles, problem)
        return SparseGemm(blocking, problem.target).lower(pre_stages, tasks)

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[CandidateGroup]:
        pre_stages, orientation = _select_orientation(problem)
        cpu, rows, blockings = problem.target, prod(extents(orientation.rows)), []
        columns = ceil_div(orientation.column.extent, machine.get_lane_count(cpu, problem.contraction.reduction.dtype))
        max_vectors = min(cpu.vector_registers - 2, machine.TILE_LIMITS["vectors"][-1])
        for vectors in range(min(columns, 7), min(columns, max_vectors) + 1):
            l1_depth = int(cpu.l1_bytes * 0.8) // (vectors * cpu.vector_bytes)
            config = SparseConfig(self.name, vectors, min(rows, _MAX_ROWS), columns, min(MASK_BITS, l1_depth))
            blockings.append((config, self._make_blocking(problem, orientation, config)))

        @cache
        def estimate_copies() -> Cost:  # nearly the same for all configs
            is_folded = orientation.b and orientation.b.tensor in problem.constants
            packing = [] if is_folded else define_packing_stages(blockings[0][1])
            return problem.cost_model.estimate_stages(problem, (*pre_stages, *packing))

        def enumerate_blockings(base: SparseConfig) -> Iterator[Candidate]:
            row_blocks = enumerate_block_sizes(rows, problem.threads, (64, 128, _MAX_ROWS))
            column_blocks = enumerate_block_sizes(ceil_div(columns, base.vectors), problem.threads, (1, 3))
            for row_block, column_block in product([size for size in row_blocks if size <= _MAX_ROWS], column_blocks):
                config = replace(base, row_block=row_block, column_block=column_block)
                blocking = self._make_blocking(problem, orientation, config)
                elapsed = machine.estimate_elapsed(_estimate_cost(blocking, problem), problem, blocking.item_count)
                yield Candidate(config, elapsed + estimate_copies())

        for config, blocking in blockings:  # the largest blocks need the least arithmetic
            min_cycles = machine.estimate_min_elapsed(_estimate_compute(blocking, problem), problem)
            yield CandidateGroup(min_cycles, partial(enumerate_blockings, config))


def _estimate_compute(blocking: Blocking, problem: Problem[Cpu]) -> float:
    orientation, cpu = blocking.orientation, problem.target
    contraction, a = orientation.contraction, orientation.a
    density = 1 - problem.sparsity**a.elements_per_term
    groups, passes = prod(extents(orientation.groups)), prod(blocking.depth.shape)
    rows, terms = groups * blocking.row_tile_count, contraction.reduction.length * a.valid_fraction * density
    epilogue = cost.estimate_epilogue_cycles(orientation, cpu, blocking.lanes, along_rows=False)
    compute = 0.0
    for run in blocking.panels.runs:
        vectors = ceil_div(run.size, blocking.lanes)
        fma_cycles = vectors / cost.get_product_throughput(cpu, contraction.product)
        step = max(fma_cycles, ceil((vectors + 1) / cpu.loads_per_cycle), cpu.fma_latency)
        row = terms * (step + cpu.costs.sparse_term_cycles)
        row += passes * (cpu.costs.sparse_row_cycles + vectors * cpu.vector_bytes / cpu.l2_bytes_per_cycle)
        refill = groups * blocking.row_block_count * contraction.reduction.length * vectors * cpu.vector_bytes
        compute += (rows * (row + vectors * epilogue) + 0.5 * refill / cpu.l2_bytes_per_cycle) * (run.stop - run.first)
    return compute


def _estimate_cost(blocking: Blocking, problem: Problem[Cpu]) -> Cost:
    """Return the single-thread cost."""
    orientation, cpu, compute = blocking.orientation, problem.target, _estimate_compute(blocking, problem)
    contraction, a, b = orientation.contraction, orientation.a, orientation.b
    assert b
    packed_bytes = a.fill.dtype.itemsize
    rows, passes = prod(extents(orientation.groups)) * blocking.row_tile_count, prod(blocking.depth.shape)
    itemsize = contraction.product.accumulator_dtype.itemsize
    a_bytes, b_bytes, out_bytes = a.nbytes, b.nbytes, itemsize * contraction.stage.size
    sums = itemsize * blocking.tiles_per_block * blocking.panels_per_block * blocking.panel_width * (passes > 1)
    data_rate = machine.get_bandwidth(cpu, a_bytes + out_bytes + cpu.l1_bytes)
    masks = rows * blocking.column_block_count * (6 * passes + contraction.reduction.length * packed_bytes / data_rate)
    cold_rate = machine.get_bandwidth(cpu, problem.weight_bytes + b_bytes + cpu.l1_bytes)
    reload_rate = machine.get_bandwidth(cpu, b_bytes + sums + cpu.l1_bytes)
    memory_cycles = out_bytes / data_rate + b_bytes / cold_rate + b_bytes * (blocking.row_block_count - 1) / reload_rate
    is_streamed = blocking.column_block_count == 1 and 3 * out_bytes / blocking.row_block_count <= cpu.l2_bytes
    if machine.exceeds_l2(cpu, contraction.stage.output) and not is_streamed:
        compute += 0.5 * out_bytes / data_rate
    if 2 * sums > cpu.l2_bytes:
        memory_cycles += 2 * out_bytes * passes / cpu.l3_bytes_per_cycle
    total = cost.overlap_costs(compute + masks, 0, memory_cycles)
    return total * machine.get_scratch_penalty(sums, a_bytes + out_bytes, problem.threads)
