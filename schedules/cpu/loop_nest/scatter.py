"""Scatter-add, on a CPU."""

from collections.abc import Iterator
from math import prod

from stridec.schedules.algorithm import Candidate, Lowering, Problem, ScheduleConfig
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import define_kernel
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import extents
from stridec.schedules.transforms.scatter import ScatterLoops
from stridec.targets.cpu.description import Cpu


def _plan_loops(problem: Problem[Cpu]) -> tuple[ScatterLoops, float]:
    """Return the loops and their single-thread cycles."""
    stage, cpu = problem.stage, problem.target
    loops = ScatterLoops(stage, machine.get_lane_count(cpu, (stage.reduction or stage.body).dtype))
    vectors = ceil_div(loops.row.extent, loops.width) / loops.row.extent if loops.row else 1
    updates = prod(extents(loops.parallel_axes)) * loops.reduction.length
    update_cycles = 3 + machine.estimate_operation_cycles(cpu, *loops.reduction.sources)
    return loops, (updates * update_cycles + stage.size) * vectors


class Scatter:
    name = "scatter"

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[Candidate]:
        loops, cycles = _plan_loops(problem)
        item_count = prod(extents(loops.parallel_axes))
        yield Candidate(ScheduleConfig(self.name), machine.estimate_elapsed(Cost(cycles), problem, item_count))

    def lower(self, problem: Problem[Cpu], config: ScheduleConfig) -> Lowering:
        loops, cycles = _plan_loops(problem)
        (sums, epilogue), tasks = loops.split_epilogue(), machine.choose_task_count(cycles, problem)
        kernel = define_kernel(sums.tensor, loops.inputs, problem.target, lambda code: loops.emit(code, sums, tasks))
        return Lowering((kernel, *epilogue))
