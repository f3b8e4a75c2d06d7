"""The processor parameters available to schedules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stridec.targets.cpu.cost_parameters import CpuCostParameters
from stridec.targets.instructions import MultiplyAccumulate, list_instructions


@dataclass(frozen=True)
class Cpu:
    """A processor's parameters. Schedules derive their tile sizes from these and never branch on `name`."""

    name: str
    architecture: str  # as `uname -m` prints it, or "armv7a"
    llvm_cpu: str
    features: tuple[str, ...]  # LLVM's names, such as "avx2"
    cores: int

    vector_bytes: int
    vector_registers: int
    fmas_per_cycle: float  # of full vectors
    fma_latency: int
    loads_per_cycle: float
    multiplies_by_lane: bool  # a multiply-add can take one lane of a register, as NEON's fmla does
    max_passes_nan: bool  # the vector max and min instructions propagate a NaN from either operand

    l1_bytes: int
    l2_bytes: int  # per core
    l3_bytes: int  # the capacity available to one process
    l2_bytes_per_cycle: float
    l3_bytes_per_cycle: float
    memory_bytes_per_cycle: float

    costs: CpuCostParameters = field(default_factory=CpuCostParameters)
    has_limited_memory: bool = False  # typical systems have so little RAM that the size of the weights matters

    @cached_property
    def instructions(self) -> tuple[MultiplyAccumulate, ...]:
        return list_instructions(self.architecture, self.features, self.vector_bytes)

    @property
    def last_level_cache_bytes(self) -> int:
        return self.l3_bytes

    def get_record_key(self, precision: str) -> str:
        if self.name != "native":
            return self.name
        return f"native:{self.llvm_cpu}:{self.l1_bytes >> 10}K:{self.l2_bytes >> 10}K"


def can_run_on_cortex_a53(architecture: str, features: Sequence[str]) -> bool:
    """Return whether kernels that require `features` run on a Cortex-A53, and so need its errata workarounds."""
    return architecture == "aarch64" and set(features) <= {"neon"}
