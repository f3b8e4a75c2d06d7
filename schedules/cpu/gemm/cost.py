"""Estimates the cycles of the GEMM core from a blocking and the target description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import hypot, prod
from typing import Any, NamedTuple

from stridec.schedules.algorithm import Problem
from stridec.schedules.analysis.contraction import Operand
from stridec.schedules.analysis.products import Product
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.gemm.blocking import Blocking, Orientation
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.ir import Axis, extents, get_epilogue_operands
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

MAX_TRACKED_STREAMS = 16  # by the hardware prefetcher, while a tile reads a few elements of each
_MAX_ROWS = 14
_CACHE_WAYS = 8
_DEFAULT_PRODUCT = Product()


def enumerate_tile_shapes(cpu: Cpu, lanes: int, rows: int, columns: int, channelwise: bool) -> list[tuple[int, int]]:
    """Return (MR, vectors) pairs, with the largest MR for each vector count that spills no accumulator."""
    shapes = []
    for vectors in (1, 2, 3, 4, 6, 8):
        if channelwise:  # 8 x 1 accumulators + 5 taps + 1 input + 2 temporaries = 16 registers
            height = (cpu.vector_registers - 8 + 2 * (vectors > 1)) // vectors
        elif cpu.multiplies_by_lane:  # 7 x 3 accumulators + 3 of B + 7 of A = 31 of 32 registers
            height = (cpu.vector_registers - vectors) // (vectors + 1)
        else:  # 6 x 2 accumulators + 2 of B + 1 broadcast = 15 of 16 registers
            height = (cpu.vector_registers - vectors - 1) // vectors - 2 * (vectors == 1)  # or LLVM spills
        if vectors <= ceil_div(columns, lanes):
            shapes.append((Tiling.balanced(rows, max(1, min(height, _MAX_ROWS))).size, vectors))
    return shapes


def get_product_throughput(cpu: Cpu, term: Product) -> float:
    """Return the vector products per cycle. Unfused additions take some of the multiplier's issue slots."""
    return cpu.fmas_per_cycle * (1 if term.select_instruction(cpu).is_fused else cpu.costs.unfused_efficiency)


def estimate_step_cycles(
    cpu: Cpu, lanes: int, height: int, vectors: int, term: Product = _DEFAULT_PRODUCT, *, aligned: bool = True
) -> float:
    """Return the cycles for one step of K in a GEMM micro-kernel. An unaligned vector of B takes two loads."""
    loads = vectors * (1 if aligned else 2) + height / (lanes if cpu.multiplies_by_lane else 1)
    if term.select_instruction(cpu).rows == 2:
        height, loads = height + height % 2, 2 * vectors + height
    fma_cycles = height * vectors / get_product_throughput(cpu, term)
    load_cycles = loads / (cpu.costs.load_efficiency * cpu.loads_per_cycle)
    return max(fma_cycles, load_cycles, cpu.fma_latency) + cpu.costs.load_cycles * loads


def overlap_costs(compute: float, l2_cycles: float, memory_cycles: float, stall_cycles: float = 0) -> Cost:
    """Combine compute and memory cycles. L2 traffic overlaps compute almost fully; L3 and DRAM traffic, partly."""
    total = (((compute + stall_cycles) ** 3 + l2_cycles**3) ** (2 / 3) + memory_cycles**2) ** 0.5
    return Cost.from_total(total, compute=compute)


@dataclass(frozen=True)
class OperandAccess:
    """The costs that an algorithm's access to A adds to the GEMM core."""

    row_cycles: float = 0  # for each row of a tile and each tap
    a_overlap: float = 1  # the number of a tile's reads per element of A
    copied_elements: int = 0  # in one pass over all of A
    table_bytes: int = 0
    valid_fraction: float = 1  # the fraction of terms computed, if padding is skipped


def _estimate_channelwise_step(
    orientation: Orientation, cpu: Cpu, height: int, vectors: int, access: OperandAccess
) -> float:
    reducer = orientation.contraction.reduction.reducer
    operations, latency = (1, cpu.fma_latency) if reducer.op in ("add", "mul") else (2, 3)
    loads = vectors * (1 + (height - 1) / access.a_overlap**0.5 + bool(orientation.b))
    lane_count = machine.get_lane_count(cpu, DType.FLOAT32)
    loads *= 2 * machine.estimate_read_cycles(cpu, orientation.a.stride(orientation.column), lane_count)
    issue_cycles = max(height * vectors * operations / cpu.fmas_per_cycle, loads / cpu.loads_per_cycle)
    return max(issue_cycles, latency) + cpu.costs.channelwise_load_cycles * loads


def estimate_epilogue_cycles(
    orientation: Orientation, cpu: Cpu, lanes: int, along_rows: bool, interleaved: bool = False
) -> float:
    """Return the cycles for the epilogue and store of one vector. `along_rows` adds a transposition."""
    contraction = orientation.contraction
    accesses = 1 + len(contraction.epilogue_reads) / 2
    epilogue = accesses + machine.estimate_operation_cycles(cpu, contraction.stage.epilogue)
    if contraction.output_stride(orientation.column) == 1:
        return epilogue
    if interleaved:
        return epilogue + 2
    return epilogue * 1.5 + 5 if along_rows else epilogue + lanes * (accesses + 1)


def _are_rows_adjacent(blocking: Blocking) -> bool:
    """Return whether consecutive rows of a tile are adjacent in the output."""
    line, stride = blocking.line, blocking.orientation.contraction.output_stride
    return bool(line) and all(stride(axis) == prod(extents(line[i:])) for i, axis in enumerate(line, 1))


def _are_rows_interleaved(blocking: Blocking) -> bool:
    """Return whether adjacent rows of every tile interleave to a contiguous range of the output."""
    stride = blocking.orientation.contraction.output_stride
    step, last = stride(blocking.orientation.column), blocking.line[-1:]
    is_dense = any(stride(axis) == 1 and axis.extent == step for axis in last)
    return is_dense and all(rows.size % step == 0 for rows in blocking.line_tiles.runs)


def estimate_arithmetic_cycles(blocking: Blocking, cpu: Cpu, access: OperandAccess) -> float:
    """Return the cycles with all data in L1 and K in one block."""
    orientation, contraction = blocking.orientation, blocking.orientation.contraction
    taps = prod(extents(orientation.a.window_axes.intersection(orientation.depth)))
    along_rows, interleaved = _are_rows_adjacent(blocking), _are_rows_interleaved(blocking)
    epilogue = estimate_epilogue_cycles(orientation, cpu, blocking.lanes, along_rows, interleaved)

    total = 0.0
    for rows in blocking.line_tiles.runs:
        for panels in blocking.panels.runs:
            vectors = ceil_div(panels.size, blocking.lanes)
            if orientation.is_channelwise:
                step = _estimate_channelwise_step(orientation, cpu, rows.size, vectors, access)
            else:
                step = estimate_step_cycles(cpu, blocking.lanes, rows.size, vectors, contraction.product)
            tile = contraction.reduction.length * access.valid_fraction * step + cpu.costs.tile_cycles
            tile += rows.size * (vectors * epilogue + taps * access.row_cycles)
            total += tile * (rows.stop - rows.first) * (panels.stop - panels.first)
    return total * prod(extents(blocking.outer_rows + orientation.groups))


class _Footprint(NamedTuple):
    """The cache footprint of a region of an operand."""

    traffic: float  # bytes, rounded up to cache lines
    occupancy: float  # bytes; larger if a power-of-two stride causes set conflicts
    run_bytes: float  # length of a contiguous run

    @classmethod
    def from_dense(cls, size: float) -> _Footprint:
        return cls(size, size, size)

    def get_slowdown(self, cpu: Cpu) -> float:
        """Return the penalty factor for short runs: hardware prefetching starts only after a run's first lines."""
        return 1 + cpu.costs.unprefetched_bytes / max(self.run_bytes, machine.LINE_BYTES)


def _compute_footprint(operand: Operand, counts: Mapping[Any, int]) -> _Footprint:
    """Return the footprint of `operand` while each axis takes `counts[axis]` values."""
    run = size = operand.tensor.itemsize
    run_count, alignment = 1, 0
    for coordinate in sorted(operand.coordinates, key=lambda coord: abs(coord.stride)):
        terms = [(abs(factor), counts.get(axis, 1)) for axis, factor in coordinate.index.terms]
        span = 1 + sum(factor * (count - 1) for factor, count in terms)
        step = abs(coordinate.stride) * size
        if run_count == 1 and step <= max(run, machine.LINE_BYTES):
            run += (span - 1) * step
        elif span > 1:
            run_count, alignment = run_count * min(span, prod(count for _, count in terms)), alignment or step & -step
    lines = ceil_div(run, machine.LINE_BYTES) * machine.LINE_BYTES
    return _Footprint(run_count * lines, run_count * max(lines, alignment * (run_count > _CACHE_WAYS)), run)


def _count_values(axes: Sequence[Axis], count: int) -> dict[Axis, int]:
    """Return the number of values that each axis takes in `count` iterations of the loop nest over `axes`."""
    counts = {}
    for axis in reversed(axes):
        counts[axis], count = min(axis.extent, count), ceil_div(count, axis.extent)
    return counts


class CompulsoryTraffic:
    """The bytes that any blocking of an orientation moves at least once, and the rates at which it does."""

    def __init__(self, problem: Problem[Cpu], orientation: Orientation) -> None:
        a, b, contraction, cpu = orientation.a, orientation.b, orientation.contraction, problem.target
        size, epilogue_reads = contraction.stage.size, contraction.epilogue_reads
        self.problem, self.a_bytes, self.b_bytes = problem, a.nbytes, b.nbytes if b else 0
        tensors = contraction.stage.output, *(load.tensor for load in epilogue_reads)
        self.output_bytes = sum(min(tensor.size, size) * tensor.itemsize for tensor in tensors)
        self.output_bytes += sum(tensor.nbytes for tensor in get_epilogue_operands(problem.stage))
        data_bytes = self.a_bytes + self.output_bytes + (0 if b and b.tensor in problem.constants else self.b_bytes)
        self.data_rate = machine.get_bandwidth(cpu, data_bytes + cpu.l1_bytes)
        self.cold_rate = machine.get_bandwidth(cpu, problem.weight_bytes + self.b_bytes + self.a_bytes + cpu.l1_bytes)
        # Padding is not read, and a stride larger than the window skips elements.
        read_count = prod(min(dim.high - dim.low, prod(extents(dim.index.free_axes))) for dim in a.coordinates)
        self._min_a_cycles = read_count * a.tensor.itemsize / self.data_rate
        b_rate = max(self.data_rate, self.cold_rate) if orientation.has_windows_in_b else self.cold_rate
        self._min_b_cycles = self.b_bytes / b_rate

    def estimate_min_cycles(self, compute: float) -> float:
        """Return a lower bound on `BlockingEstimator.estimate` for at least `compute` cycles of arithmetic."""
        demand_cycles = self._min_a_cycles + self._min_b_cycles
        memory_cycles = self.output_bytes / self.data_rate + demand_cycles
        stall_fraction = self.problem.target.costs.stall_fraction
        stalls = (stall_fraction * cycles for cycles in (0, self._min_b_cycles, demand_cycles))
        return min(hypot(compute + stall, memory_cycles - stall) for stall in stalls)


class BlockingEstimator:
    """Costs the cache blockings that have the register tile and the blocks of K of `base`.

    Each block is loaded from the outer memory levels once; its tiles then read it from the cache level that it fits.
    """

    def __init__(
        self, base: Blocking, access: OperandAccess, traffic: CompulsoryTraffic, arithmetic: float, copy_cycles: float
    ) -> None:
        self.problem, self.access, self.traffic = traffic.problem, access, traffic
        self.arithmetic, self.copy_cycles = arithmetic, copy_cycles
        orientation, height, width = base.orientation, base.line_tiles.size, base.panel_width
        self.depth = dict(zip(base.depth.inner, base.depth.block_shape, strict=True))
        self.steps, self.passes = prod(self.depth.values()), prod(base.depth.shape)
        self.tiles = prod(extents(orientation.groups)) * base.row_tile_count * base.panels.count * self.passes
        self.in_tile = {**_count_values(orientation.rows, height), **self.depth, orientation.column: width}
        self.a_tile = _compute_footprint(orientation.a, self.in_tile)
        reload_cycles = self.problem.target.costs.tile_cycles + 1.5 * height * width / base.lanes  # of partial sums
        self.pass_cycles = (self.passes > 1) * self.tiles * reload_cycles
        self.min_cycles = traffic.estimate_min_cycles(arithmetic + copy_cycles + self.pass_cycles)

    def estimate(self, blocking: Blocking) -> tuple[Cost, Cost]:
        """Return the single-thread cost without and with prefetching."""
        orientation, config, cpu = blocking.orientation, blocking.config, self.problem.target
        a, b, contraction = orientation.a, orientation.b, orientation.contraction
        is_channelwise = orientation.is_channelwise
        access, traffic, steps, tiles, costs = self.access, self.traffic, self.steps, self.tiles, cpu.costs
        height, width, item_count = blocking.line_tiles.size, blocking.panel_width, blocking.item_count
        tiles_per_block, panels_per_block = blocking.tiles_per_block, blocking.panels_per_block
        block_rows = ceil_div(prod(extents(orientation.rows)), blocking.row_block_count)
        in_block = _count_values(orientation.rows, block_rows) | self.depth
        in_block[orientation.column] = min(orientation.column.extent, width * panels_per_block)

        a_source = a_block = _compute_footprint(a, in_block)
        a_tile = self.a_tile
        copy_cycles = self.copy_cycles * (1 if is_channelwise else blocking.column_block_count)
        if copy_cycles:
            gathered = tiles / blocking.panels.count * blocking.column_block_count * a_tile.traffic
            copy_cycles += gathered * a_tile.get_slowdown(cpu) / machine.get_bandwidth(cpu, a_block.occupancy * 2)
            a_tile = _Footprint.from_dense(height * steps * a.fill.dtype.itemsize * (width if is_channelwise else 1))
            a_panel_count = panels_per_block if is_channelwise else 1
            a_block = _Footprint.from_dense(a_tile.traffic * tiles_per_block * a_panel_count)
        panel = b_block = _Footprint.from_dense(0)
        if b and config.packing == "none":
            panel, b_block = _compute_footprint(b, self.in_tile), _compute_footprint(b, in_block)
        elif b:
            panel = _Footprint.from_dense(steps * width * b.tensor.itemsize)
            b_block = _Footprint.from_dense(panel.traffic * panels_per_block)
        b_source = _compute_footprint(b, in_block) if b and config.packing == "block" else b_block

        # The outer loop's operand stays cached while the inner loop iterates over the other operand's block.
        sums = _Footprint.from_dense(height * width * contraction.reduction.dtype.itemsize * (self.passes > 1))
        all_sums = sums.traffic * tiles_per_block * panels_per_block
        one_tile = a_tile.occupancy + panel.occupancy
        if config.rows_outer:
            reuse_a, reuse_b = one_tile, b_block.occupancy + a_tile.occupancy
        else:
            reuse_a, reuse_b = a_block.occupancy + panel.occupancy, one_tile
        if is_channelwise:  # only neighbouring tiles of rows read the same elements
            line_bytes = a_tile.occupancy * blocking.line_tiles.count * (panels_per_block if config.rows_outer else 1)
            reuse_a = min(a_block.occupancy, line_bytes)
        l2_cycles = memory_cycles = 0.0
        working_set = all_sums + a_block.occupancy + b_block.occupancy
        l2_bytes = cpu.l2_bytes * costs.usable_cache_fraction
        for footprint, reuse_bytes in ((a_tile, reuse_a), (panel, reuse_b), (sums, working_set), (sums, working_set)):
            load_cycles = tiles * access.valid_fraction * footprint.traffic / machine.get_bandwidth(cpu, reuse_bytes)
            if reuse_bytes <= l2_bytes:
                l2_cycles += load_cycles * footprint.get_slowdown(cpu) ** 0.25
            else:
                memory_cycles += load_cycles * footprint.get_slowdown(cpu)

        # Transfers between the blocks and the outer memory levels.
        is_sequential = width * (panels_per_block if config.rows_outer else 1) >= orientation.column.extent
        store_slowdown = 1 if is_sequential else costs.strided_store_slowdown
        memory_cycles += traffic.output_bytes / traffic.data_rate * store_slowdown
        memory_cycles += access.table_bytes / traffic.cold_rate
        blocks, is_streamed, b_bytes = item_count * self.passes, blocking.get_stream_stride(a), traffic.b_bytes
        a_slowdown = (a_tile if is_channelwise and not config.rows_outer else a_source).get_slowdown(cpu)
        first_touch = blocks * a_source.traffic / traffic.data_rate
        if is_streamed and is_channelwise:  # a row that two blocks share is still in the cache
            first_touch = min(first_touch, blocking.row_block_count * traffic.a_bytes / traffic.data_rate)
        reload = max(0, blocks * b_source.traffic - b_bytes) / machine.get_bandwidth(cpu, b_bytes + a_block.occupancy)
        in_panels = config.packing == "none" and steps > MAX_TRACKED_STREAMS
        fetch, b_slowdown = b_bytes / traffic.cold_rate + reload, (panel if in_panels else b_source).get_slowdown(cpu)
        if blocking.row_block_count == 1 and orientation.has_windows_in_b:  # each image row is read once, in order
            fetch, b_slowdown = b_bytes / traffic.data_rate, 1

        compute = self.arithmetic + copy_cycles + self.pass_cycles + costs.work_item_cycles * item_count
        if b and config.packing == "none" and not is_channelwise:
            vectors = width // blocking.lanes
            step = partial(estimate_step_cycles, cpu, blocking.lanes, height, vectors, contraction.product)
            compute += tiles * steps * access.valid_fraction * (step(aligned=False) - step())
        # A tile stalls on its partial sums, and on part of A once A fills enough of L2 to cause set conflicts.
        conflicts = min(1, max(0, reuse_a / cpu.l2_bytes - costs.conflict_free_fraction))
        exposed = costs.conflict_stall_fraction * conflicts * access.valid_fraction * a_tile.traffic
        tile_stalls = tiles * (exposed + sums.traffic * (working_set > l2_bytes)) / cpu.l3_bytes_per_cycle
        demand_cycles = first_touch * a_slowdown + fetch * b_slowdown
        demand_stalls = costs.stall_fraction * (demand_cycles if is_streamed else fetch * b_slowdown)
        in_order = is_streamed and blocking.column_block_count == 1  # the order of the prefetches
        prefetch_cycles = first_touch + fetch if in_order else demand_cycles
        overlapped_cycles = memory_cycles + demand_cycles - demand_stalls
        unprefetched = overlap_costs(compute, l2_cycles, overlapped_cycles, tile_stalls + demand_stalls)
        prefetched = overlap_costs(compute * 1.003, l2_cycles, memory_cycles + prefetch_cycles, tile_stalls * 1.003)
        scratch = all_sums + a_block.traffic * bool(copy_cycles) + b_block.traffic * (config.packing == "block")
        penalty = machine.get_scratch_penalty(scratch, traffic.a_bytes + traffic.output_bytes, self.problem.threads)
        return (unprefetched * penalty, prefetched * penalty) if penalty > 1 else (unprefetched, prefetched)
