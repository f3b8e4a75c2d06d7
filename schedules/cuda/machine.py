"""Machine parameters and estimates common to the GPU cost models. All times are in cycles."""

from functools import lru_cache

from stridec.schedules.cost_model import Cost
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import Apply, Division, Expr, Load, Minimum, Stage, Within, walk
from stridec.targets.cuda.description import WARP_SIZE, Gpu

MAX_CHAIN_LENGTH = 8192  # of additions into one register; the rounding error grows with its square root
SECTOR_BYTES = 32  # the minimum L2 transaction

# Per multiprocessor.
SCHEDULER_COUNT = 4  # each issues one instruction a cycle, for one warp
REGISTER_COUNT = 1 << 16
MAX_THREADS = 1536  # the minimum over the supported GPUs

_INSTRUCTION_COUNTS = {"div": 8, "sqrt": 8, "rsqrt": 16, "exp": 8, "sigmoid": 18, "tanh": 16, "erf": 24}


def count_instructions(*values: Expr) -> int:
    nodes = list(walk(*values))
    arithmetic = sum(_INSTRUCTION_COUNTS.get(node.op, 1) for node in nodes if isinstance(node, Apply))
    return arithmetic + 2 * sum(isinstance(node, Division | Load | Minimum | Within) for node in nodes)


@lru_cache(maxsize=64)
def _compute_footprint(stage: Stage) -> int:
    max_reads = stage.size * (stage.reduction.length if stage.reduction else 1)
    read = sum(min(tensor.size, max_reads) * tensor.itemsize for tensor in stage.inputs)
    return read + stage.size * stage.output.itemsize


def estimate_memory_cycles(gpu: Gpu, stage: Stage, traffic: float) -> float:
    """Return the cycles to move `traffic` bytes through L2 or, if longer, the tensors of `stage` through memory."""
    footprint = _compute_footprint(stage)
    rate = gpu.l2_bytes_per_cycle if footprint < gpu.l2_bytes / 4 else gpu.memory_bytes_per_cycle
    return max(traffic / gpu.l2_bytes_per_cycle, footprint / rate)


def estimate_kernel_cost(
    gpu: Gpu, stage: Stage, threads: int, instruction_count: float, stall_count: float, fetched_bytes: float
) -> Cost:
    """Estimate a kernel's cost. `instruction_count`, `stall_count` and `fetched_bytes` are per thread."""
    warps = ceil_div(ceil_div(threads, WARP_SIZE), gpu.multiprocessors)
    issue_cycles = ceil_div(warps, SCHEDULER_COUNT) * instruction_count
    stall_cycles = ceil_div(warps * WARP_SIZE, MAX_THREADS) * stall_count * gpu.costs.load_latency
    fetch_cycles = warps * WARP_SIZE * fetched_bytes / gpu.costs.fetch_bytes_per_cycle
    limits = (issue_cycles, stall_cycles, fetch_cycles, estimate_memory_cycles(gpu, stage, threads * fetched_bytes))
    busy_cycles = max(limits) + sum(limits) / 8  # they never overlap perfectly
    return Cost(gpu.costs.launch_cycles + busy_cycles, busy_cycles - issue_cycles, gpu.costs.launch_cycles)
