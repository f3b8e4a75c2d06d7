"""The GPU parameters available to schedules."""

from dataclasses import dataclass

from stridec.targets.instructions import INSTRUCTIONS

WARP_SIZE = 32
VECTOR_BYTES = 16  # the widest access, and so the alignment that every tensor must have
KB, MB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class GpuCostParameters:
    """The fitted constants of the GPU cost model."""

    launch_cycles: float  # from the end of one kernel of a CUDA graph to the first instruction of the next
    load_latency: float = 500  # between that of an L2 hit and an L2 miss
    fetch_bytes_per_cycle: float = 48  # from L2 to one multiprocessor
    barrier_cycles: float = 60  # including the exposed latency of the first shared-memory loads after it
    slow_copy_cycles: float = 800  # a K iteration waits for its slowest copy, which misses L2


@dataclass(frozen=True)
class Gpu:
    """A GPU's parameters. Rates are per cycle; all but `costs` come from data sheets, not from measurements."""

    name: str
    capability: int
    multiprocessors: int
    fmas_per_cycle: int  # of one multiprocessor
    mmas_per_cycle: float  # likewise, of a warp's matrix instructions
    shared_bytes: int  # the maximum per block
    l2_bytes: int
    l2_bytes_per_cycle: int  # summed over all multiprocessors
    memory_bytes_per_cycle: int
    overlaps_launches: bool  # a kernel can start before the previous kernel has finished
    costs: GpuCostParameters

    architecture = "nvptx64"
    instructions = INSTRUCTIONS[architecture]

    @property
    def features(self) -> tuple[str, ...]:
        return (f"sm_{self.capability}",)

    @property
    def last_level_cache_bytes(self) -> int:
        return self.l2_bytes

    def get_multiply_add_rate(self, precision: str) -> float:
        """Return the scalar multiply-adds per cycle of one multiprocessor."""
        row = next(row for row in self.instructions if row.precision == precision)
        return self.mmas_per_cycle * row.rows * row.columns * row.depth if row.intrinsic else self.fmas_per_cycle

    def get_record_key(self, precision: str) -> str:
        return f"{self.name}/{precision}"


_A100 = Gpu(
    name="cuda-sm80",
    capability=80,
    multiprocessors=108,
    fmas_per_cycle=64,
    mmas_per_cycle=0.5,
    shared_bytes=99 * KB,  # an A100 has 163, but sm_86 and sm_89 run this code too
    l2_bytes=40 * MB,
    l2_bytes_per_cycle=2800,
    memory_bytes_per_cycle=1000,
    overlaps_launches=False,
    costs=GpuCostParameters(launch_cycles=2500),
)
_H100 = Gpu(
    name="cuda-sm90",
    capability=90,
    multiprocessors=132,
    fmas_per_cycle=128,
    mmas_per_cycle=0.625,  # mma.sync reaches about 60% of wgmma's peak
    shared_bytes=227 * KB,
    l2_bytes=50 * MB,
    l2_bytes_per_cycle=3000,
    memory_bytes_per_cycle=1700,
    overlaps_launches=True,
    costs=GpuCostParameters(launch_cycles=1500),
)
GPUS = {gpu.name: gpu for gpu in (_A100, _H100)}
