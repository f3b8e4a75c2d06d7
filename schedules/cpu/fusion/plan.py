"""A fusion group's config, the member kernels that it selects, and their estimated cycles."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from stridec.schedules.algorithm import Problem, ScheduleConfig
from stridec.schedules.analysis.regions import Member, TileLoop
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.fusion.members import TileKernel, uses_micro_kernel
from stridec.schedules.cpu.gemm.cost import overlap_costs
from stridec.schedules.ir import Tensor
from stridec.targets.cpu.description import Cpu


@dataclass(frozen=True)
class FusionConfig(ScheduleConfig):
    strips: int  # work items per image. Adjacent strips both compute the rows of a line buffer that they share
    tile_rows: int
    register_tiles: str  # for each member, "auto" or its rows and vectors, such as "6x2/auto/4x3"
    prefetch: bool  # the next iteration's rows


@dataclass(frozen=True)
class FusionPlan:
    problem: Problem[Cpu]
    loop: TileLoop
    config: FusionConfig
    kernels: dict[Member, list[TileKernel]]

    @cached_property
    def register_tiles(self) -> dict[Member, str]:
        return dict(zip(self.loop.members, self.config.register_tiles.split("/"), strict=True))

    @cached_property
    def image_cycles(self) -> dict[Member, float]:
        """Each member's cycles for one image, with its tiles in the cache."""
        start_cycles = self.problem.target.costs.kernel_start_cycles
        return {
            member: sum(
                (kernel.get_candidate(self.register_tiles[member]).cycles - start_cycles) * len(kernel.tiles)
                for kernel in kernels
            )
            for member, kernels in self.kernels.items()
        }

    @cached_property
    def work(self) -> Cost:
        """The cost on one thread. A global tensor is transferred once, by the first member that accesses it."""
        group, loop, total = self.problem.stage, self.loop, Cost()
        pending = {group.output, *group.inputs}
        cpu = self.problem.target
        bandwidth = machine.get_bandwidth(cpu, sum(tensor.nbytes for tensor in pending))
        cycles_per_byte = max(0, 1 / bandwidth - 1 / cpu.l2_bytes_per_cycle)  # the tile kernels count the L2 transfer
        for member, cycles in self.image_cycles.items():
            recomputed_rows = member.region.overlap * (self.config.strips - 1)
            compute = loop.image_count * cycles * (1 + recomputed_rows / member.row_axis.extent)
            accessed = pending & {member.stage.output, *member.stage.inputs}
            memory = cycles_per_byte * sum(self._count_transferred_bytes(member, tensor) for tensor in accessed)
            pending -= accessed
            can_overlap = uses_micro_kernel(member.stage, loop)
            total += overlap_costs(compute, 0, memory) if can_overlap else Cost(compute + memory, memory)
        return total

    def _count_transferred_bytes(self, member: Member, tensor: Tensor) -> float:
        """If rows are interleaved in `tensor` and a tile has only part of a cache line, each tile loads that line."""
        stride = abs(member.get_row_stride(tensor)) if tensor in member.tile_offsets else 0
        is_interleaved = 0 < stride * member.row_axis.extent * self.loop.image_count < tensor.size
        run_bytes = stride * member.region.step * self.config.tile_rows * tensor.itemsize
        return tensor.nbytes * (max(1, machine.LINE_BYTES / run_bytes) if is_interleaved else 1)

    @property
    def elapsed(self) -> Cost:
        return machine.estimate_elapsed(self.work, self.problem, self.loop.image_count * self.config.strips)


def estimate_transfer_cycles(problem: Problem[Cpu]) -> float:
    """Return the cycles for the traffic between the members of an unfused group that their own estimates omit.

    A member's estimate counts a stored byte once, and assumes that only its own tensors compete for the caches. But a
    store that misses L2 first reads its line, and a tensor must stay cached through the members between its uses.
    """
    group, cpu = problem.stage, problem.target
    accessed_bytes = Counter[Tensor]()
    for member in group.members:
        read_count = member.size * (member.reduction.length if member.reduction else 1)
        counts = {**dict.fromkeys(member.inputs, read_count), member.output: member.size}
        accessed_bytes.update({tensor: min(tensor.size, count) * tensor.itemsize for tensor, count in counts.items()})
    reused_bytes = sum(max(0, count - tensor.nbytes) for tensor, count in accessed_bytes.items())
    return reused_bytes / machine.get_bandwidth(cpu, sum(tensor.nbytes for tensor in accessed_bytes)) / problem.threads
