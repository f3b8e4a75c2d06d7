"""Limits and cost estimates that the CPU schedules derive from the target description."""

from functools import lru_cache

from stridec.schedules.algorithm import Problem, ScheduleOptions
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu.emit.values import get_max_shuffled_stride
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import Apply, Expr, Tensor, walk
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

MAX_CHAIN_LENGTH = 4096  # additions into one register; the rounding error grows with the square root
TILE_LIMITS = {
    "rows": range(1, 33),
    "vectors": range(1, 17),
    "row_block": range(1, 2**31),
    "column_block": range(1, 2**31),
}
INDEPENDENT_VECTORS = 4  # enough dependency chains to hide an addition's latency
LINE_BYTES = 64
MAX_PREFETCHES = 16  # consecutive prefetches for one stream
READ_CYCLES = 0.5  # for a contiguous vector
_SMALL_WEIGHT_BYTES = 1 << 20
_SCRATCH_BYTES = 300_000
_TASKS_PER_THREAD = 4  # lets other threads take over tasks from a slow thread

# Costs in multiply-adds.
_OPERATION_COSTS = {
    "div": 6,
    "sqrt": 8,
    "rsqrt": 14,
    "exp": 18,
    "exp_nonpositive": 13,
    "log": 28,
    "log1p": 40,
    "sigmoid": 14,
    "tanh": 20,
    "erf": 22,
    "atan": 28,
    "sin": 60,
    "cos": 60,
    "pow": 100,
}


def get_lane_count(cpu: Cpu, dtype: DType) -> int:
    """Return the lanes per vector. Narrow dtypes use float32's lane count, since most operations widen them."""
    return cpu.vector_bytes // max(DType.FLOAT32.itemsize, dtype.itemsize)


def estimate_operation_cycles(cpu: Cpu, *values: Expr) -> float:
    """Return the arithmetic cycles to compute one vector of `values`."""
    return _count_operations(values) / cpu.fmas_per_cycle


@lru_cache(maxsize=256)  # an epilogue is costed for each register tile
def _count_operations(values: tuple[Expr, ...]) -> int:
    return sum(_OPERATION_COSTS.get(node.op, 1) for node in walk(*values) if isinstance(node, Apply))


def estimate_read_cycles(cpu: Cpu, stride: int | None, lanes: int) -> float:
    """Return the cycles to load one vector with lane `stride`: contiguously, with shuffles, or lane by lane."""
    if stride in (0, 1):
        return READ_CYCLES
    if stride and abs(stride) <= get_max_shuffled_stride(lanes):
        return cpu.costs.shuffle_cycles[abs(stride) - 1]
    return lanes


def get_bandwidth(cpu: Cpu, footprint: float) -> float:
    """Return the bytes per cycle of the cache level that retains `footprint` bytes, with other data, until reuse."""
    usable = cpu.costs.usable_cache_fraction
    if footprint <= cpu.l1_bytes * usable:
        return float("inf")
    if footprint <= cpu.l2_bytes * usable:
        return cpu.l2_bytes_per_cycle
    return cpu.l3_bytes_per_cycle if footprint <= cpu.l3_bytes * usable else cpu.memory_bytes_per_cycle


def estimate_min_copy_cycles(cpu: Cpu, element_count: int) -> float:
    """Return a lower bound on the compute cycles of a loop nest that copies `element_count` elements."""
    return element_count / get_lane_count(cpu, DType.FLOAT32) * (2 * READ_CYCLES + cpu.costs.iteration_cycles)


def pad_to_odd_lines(elements: int, dtype: DType) -> int:
    """Round `elements` up to an odd number of cache lines, so that rows at that pitch map to different cache sets."""
    line = LINE_BYTES // dtype.itemsize
    return (ceil_div(elements, line) | 1) * line


def exceeds_l2(cpu: Cpu, tensor: Tensor) -> bool:
    """Return whether `tensor` is large enough to need software prefetching."""
    return tensor.nbytes > 2 * cpu.l2_bytes


def get_scratch_penalty(scratch_bytes: float, layer_bytes: float, threads: int) -> float:
    """Return a cycle multiplier that penalizes a workspace much larger than `layer_bytes`."""
    max_bytes = max(layer_bytes / 2, _SCRATCH_BYTES * max(4, threads))
    return max(1, scratch_bytes * threads / max_bytes)


def allows_weight_growth(options: ScheduleOptions, plain_bytes: int, transformed_bytes: int) -> bool:
    """Return whether one layer's weights may grow from `plain_bytes` to `transformed_bytes`.

    A small layer may exceed `options.weight_growth`, since the weight budget enforces that limit on the full model.
    """
    return transformed_bytes <= plain_bytes + (options.weight_growth - 1) * max(plain_bytes, _SMALL_WEIGHT_BYTES)


def get_max_tasks(threads: int) -> int:
    return 1 if threads == 1 else threads * _TASKS_PER_THREAD


def choose_task_count(cycles: float, problem: Problem[Cpu]) -> int:
    """Return the number of tasks for work that takes `cycles` on one thread."""
    threads, barrier_cycles = problem.threads, problem.target.costs.barrier_cycles
    if threads == 1 or cycles < 2 * barrier_cycles:
        return 1
    return threads * max(1, min(_TASKS_PER_THREAD, int(cycles / threads / barrier_cycles)))


def estimate_elapsed(work: Cost, problem: Problem[Cpu], items: int | None = None) -> Cost:
    """Return the elapsed cost of a kernel whose single-thread `work` consists of `items` equal work items."""
    threads, costs = problem.threads, problem.target.costs
    if choose_task_count(work.cycles, problem) == 1 or items == 1:
        return Cost(work.cycles + costs.kernel_start_cycles, work.memory, work.overhead + costs.kernel_start_cycles)
    cycles = work.cycles * (1 / threads if items is None else ceil_div(items, threads) / items) + costs.barrier_cycles
    return Cost(cycles, work.memory / threads, cycles - (work.cycles - work.overhead) / threads)


def estimate_min_elapsed(cycles: float, problem: Problem[Cpu]) -> float:
    """Return a lower bound on `estimate_elapsed` for at least `cycles` of work."""
    costs = problem.target.costs
    return min(cycles + costs.kernel_start_cycles, cycles / problem.threads + costs.barrier_cycles)
