"""Lowers a schedule config to kernels, recursing into the subproblems that each algorithm returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.schedules.algorithm import Kernel, Problem, ScheduleConfig
from stridec.schedules.ir import Stage, Tensor


@dataclass(frozen=True)
class LoweredKernel:
    kernel: Kernel
    problem: Problem
    config: ScheduleConfig
    part_index: int  # the index in the parts that lowering `config` returns

    @property
    def function_key(self) -> tuple[str, ScheduleConfig, int]:
        """Kernels with equal keys use one function."""
        return self.problem.signature, self.config, self.part_index


@dataclass
class Lowerer:
    """`fold` is called with each stage that reads only `constants`, and must add the stage's output to them."""

    selector: AlgorithmSelector
    constants: dict[Tensor, Any]
    fold: Callable[[Stage], None]
    subproblems: list[Problem] = field(default_factory=list)  # at any depth

    def lower_problem(self, problem: Problem, config: ScheduleConfig) -> Iterator[LoweredKernel]:
        lowering = self.selector.algorithms[config.algorithm].lower(problem, config)
        stage = problem.stage
        self.constants.update(lowering.constants)
        for part_index, part in enumerate(lowering.parts):
            if isinstance(part, Kernel):
                # The kernel of a group of several members already has their epilogue reductions.
                if part.arguments[0] is stage.output and stage.epilogue_reductions and len(stage.members) == 1:
                    part = part.with_epilogue_reductions(stage)
                yield LoweredKernel(part, problem, config, part_index)
            elif part.output not in stage.written_tensors and all(tensor in self.constants for tensor in part.inputs):
                self.fold(part)
            else:
                self.subproblems.append(subproblem := problem.make_subproblem(part, self.constants))
                yield from self.lower_problem(subproblem, self.selector.select_config(subproblem, Request()).config)
