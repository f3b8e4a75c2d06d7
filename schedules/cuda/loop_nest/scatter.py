"""Scatter-add, on a GPU: each thread clears one column of the result and applies its updates in order.

Atomic additions would let all the updates run at once, but the result would not be deterministic.
"""

from collections.abc import Iterator
from math import prod

from stridec.schedules.algorithm import Candidate, Lowering, Problem, ScheduleConfig
from stridec.schedules.cuda import machine
from stridec.schedules.cuda.emit.builder import create_kernel
from stridec.schedules.ir import extents
from stridec.schedules.transforms.scatter import ScatterLoops
from stridec.targets.cuda.description import Gpu


class Scatter:
    name = "scatter"

    def enumerate_candidates(self, problem: Problem[Gpu]) -> Iterator[Candidate]:
        stage, loops = problem.stage, ScatterLoops(problem.stage, width=1)
        updates, cleared = loops.reduction.length, prod(extents(loops.scattered))
        instruction_count = updates * (machine.count_instructions(*loops.reduction.sources) + 6) + 4 * cleared
        threads, fetched = prod(extents(loops.parallel_axes)), (3 * updates + cleared) * stage.output.itemsize
        cost = machine.estimate_kernel_cost(problem.target, stage, threads, instruction_count, 2 * updates, fetched)
        yield Candidate(ScheduleConfig(self.name), cost)

    def lower(self, problem: Problem[Gpu], config: ScheduleConfig) -> Lowering:
        loops = ScatterLoops(problem.stage, width=1)
        (accumulators, post_stages), threads = loops.split_epilogue(), prod(extents(loops.parallel_axes))
        main_kernel = create_kernel(
            accumulators.tensor, loops.inputs, problem.target, lambda code: loops.emit(code, accumulators, threads)
        )
        return Lowering((main_kernel, *post_stages))
