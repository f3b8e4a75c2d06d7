"""Estimates a GEMM kernel's cycles from the multiprocessor resources that each K iteration uses."""

from math import hypot, prod

from stridec.schedules.cost_model import Cost
from stridec.schedules.cuda import machine
from stridec.schedules.cuda.emit.builder import FLOAT_BYTES, VECTOR_WIDTH
from stridec.schedules.cuda.gemm.kernel import Gemm
from stridec.schedules.cuda.gemm.tiles import SharedTile
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import TRUE
from stridec.targets.cuda.description import VECTOR_BYTES, WARP_SIZE, Gpu

_SHARED_WORDS_PER_CYCLE = 32


def estimate_registers(gemm: Gemm) -> int:
    """Approximate the count that ptxas reports: accumulators, 1.5 sets of fragments, and addresses."""
    rows, columns = gemm.thread_rows, gemm.thread_columns
    return min(255, rows * columns * gemm.warp.results_per_column + (rows + columns) * 6 + 32)


def _count_copy_instructions(tile: SharedTile, threads: int) -> float:
    matrix = tile.matrix
    # A thread's copies share one k along the depth, and one row otherwise.
    unravel_cost = 4 * (len(matrix.depth) - 1)
    copy_cost = 4 + (3 if matrix.is_indirect else 0 if matrix.guard is TRUE else 6)
    return tile.count_copies(threads) * (copy_cost + (0 if matrix.along_depth else unravel_cost)) + unravel_cost


def _estimate_fetched_bytes(tile: SharedTile) -> float:
    """Return the bytes fetched from L2. A gather wastes part of each sector, unless an adjacent thread hits in L1."""
    matrix = tile.matrix
    axes = matrix.depth if matrix.along_depth else matrix.rows
    step = abs(matrix.element.address.factor(axes[-1])) if axes and not matrix.is_indirect else 1
    rows = min(tile.rows, matrix.row_count)
    return rows * tile.depth * min(machine.SECTOR_BYTES, FLOAT_BYTES * (1 if matrix.width > 1 else max(1, step)))


def estimate_gemm_cost(gemm: Gemm, gpu: Gpu, precision: str) -> Cost:
    tiles, warp, operands = gemm.config, gemm.warp, (gemm.a, gemm.b)
    warps, blocks = tiles.thread_count // WARP_SIZE, prod(gemm.grid)
    resident = min(
        gpu.shared_bytes // gemm.shared_bytes,
        machine.REGISTER_COUNT // (estimate_registers(gemm) * tiles.thread_count),
        machine.MAX_THREADS // tiles.thread_count,
    )

    steps = tiles.depth // (tiles.slices * warp.step)
    loads = gemm.thread_rows + gemm.thread_columns
    instructions: float = steps * (warp.count_instructions(gemm.thread_rows, gemm.thread_columns) + loads) + 10
    instructions += sum(_count_copy_instructions(tile, tiles.thread_count) for tile in operands)
    shared_words = warps * steps * (tiles.warp_rows + tiles.warp_columns) * max(warp.step, 2 * VECTOR_WIDTH)
    shared_words += (tiles.rows + tiles.columns) * tiles.depth
    fetched = sum(map(_estimate_fetched_bytes, operands))
    limits = (
        instructions * warps / machine.SCHEDULER_COUNT,
        tiles.rows * tiles.columns * tiles.depth / gpu.get_multiply_add_rate(precision),
        shared_words / _SHARED_WORDS_PER_CYCLE,
        fetched / gpu.costs.fetch_bytes_per_cycle,
    )
    work = max(limits) + sum(limits) / 10  # they never overlap perfectly
    lookups = sum(tile.matrix.is_indirect for tile in operands)
    stall = gpu.costs.barrier_cycles + lookups * gpu.costs.load_latency / 2  # a copy waits for its offset

    stored = tiles.rows * tiles.columns
    store_cycles = FLOAT_BYTES / gpu.costs.fetch_bytes_per_cycle + 2 * tiles.slices / _SHARED_WORDS_PER_CYCLE
    epilogue_cycles = stored * store_cycles
    has_reads = tiles.splits == 1 and bool(gemm.product.contraction.epilogue_reads)
    latency: float = (1 + has_reads * ceil_div(stored, 4 * VECTOR_WIDTH * tiles.thread_count)) * gpu.costs.load_latency
    latency += fetched / gpu.costs.fetch_bytes_per_cycle  # nothing overlaps the first stage

    def estimate_wave_cycles(block_count: int) -> float:
        """Return the cycles of `block_count` resident blocks, which hide each other's stalls."""
        busy, copy_latency = block_count * work + stall / block_count, gpu.costs.slow_copy_cycles / (tiles.stages - 1)
        loop_cycles = gemm.k_iterations * hypot(busy, copy_latency / block_count)
        return loop_cycles + block_count * epilogue_cycles + latency / block_count**0.5

    full_waves, remainder = divmod(ceil_div(blocks, gpu.multiprocessors), resident)
    compute_cycles = full_waves * estimate_wave_cycles(resident) + (estimate_wave_cycles(remainder) if remainder else 0)
    traffic = blocks * (gemm.k_iterations * fetched + FLOAT_BYTES * stored)
    memory_cycles = machine.estimate_memory_cycles(gpu, gemm.product.contraction.stage, traffic)
    launch_cycles = gpu.costs.launch_cycles
    cycles = launch_cycles + max(compute_cycles, memory_cycles) + min(compute_cycles, memory_cycles) / 8
    cost = Cost(cycles, cycles - launch_cycles - compute_cycles, launch_cycles)
    return cost + _estimate_split_k_cost(gemm, gpu) if tiles.splits > 1 else cost


def _estimate_split_k_cost(gemm: Gemm, gpu: Gpu) -> Cost:
    """Return the cost of the split-K reduction kernel, which has one thread per vector."""
    stage, splits = gemm.product.contraction.stage, gemm.config.splits
    threads, fetched = ceil_div(prod(gemm.product.sizes[:3]), VECTOR_WIDTH), VECTOR_BYTES * (splits + 1)
    return machine.estimate_kernel_cost(gpu, stage, threads, 30 + 6 * splits, 2 + splits / 32, fetched)
