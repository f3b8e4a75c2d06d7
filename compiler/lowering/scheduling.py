"""Lowers each stage to kernels, with the packing and staging that its algorithm needs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stridec.lowering.algorithm_selection import Decision, Request
from stridec.lowering.kernel_lowering import LoweredKernel, Lowerer
from stridec.lowering.problems import build_problems
from stridec.passes.fold_constants import fold_stage
from stridec.passes.manager import PassContext
from stridec.schedules.algorithm import NotApplicableError, Problem
from stridec.schedules.ir import Tensor
from stridec.schedules.ir.graph import Graph
from stridec.targets.errors import Error

# Receives each kernel as soon as it is lowered, and the fraction of the stages that are then scheduled.
type KernelCallback = Callable[[LoweredKernel, float], object]


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Tensor, ...]
    problem: Problem
    decision: Decision
    stage_index: int  # in the graph


@dataclass
class Schedule:
    """The calls in order. Calls that have equal problems and configs use one function."""

    graph: Graph
    calls: list[Call] = field(default_factory=list)
    kernels: dict[str, LoweredKernel] = field(default_factory=dict)  # by function name
    constants: dict[Tensor, np.ndarray] = field(default_factory=dict)
    problems: list[tuple[Problem, Request]] = field(default_factory=list)  # of the stages, and their subproblems


def schedule_graph(graph: Graph, context: PassContext, on_kernel: KernelCallback | None = None) -> Schedule:
    result, selector = Schedule(graph, constants=dict(graph.constants)), context.selector
    lowerer = Lowerer(selector, result.constants, partial(fold_stage, constants=result.constants))
    names: dict[Hashable, str] = {}
    for stage_index, problem in enumerate(build_problems(graph, context.target, context.options, selector.cost_model)):
        request = context.get_request(problem.stage)
        decision = selector.select_config(problem, request)
        result.problems.append((problem, request))
        try:
            kernels = list(lowerer.lower_problem(problem, decision.config))
        except NotApplicableError as error:
            raise Error(f"{decision.config} cannot compute '{problem.stage.name}': {error}") from None
        for lowered in kernels:
            name = names.setdefault(lowered.function_key, f"{lowered.config.algorithm.replace('-', '_')}{len(names)}")
            result.kernels.setdefault(name, lowered)
            if on_kernel:
                on_kernel(lowered, (stage_index + 1) / len(graph.stages))
            is_subproblem = lowered.problem is not problem
            kernel_decision = selector.select_config(lowered.problem, Request()) if is_subproblem else decision
            result.calls.append(Call(name, lowered.kernel.arguments, lowered.problem, kernel_decision, stage_index))
    result.problems += [(subproblem, Request()) for subproblem in lowerer.subproblems]
    used = dict.fromkeys(tensor for call in result.calls for tensor in call.arguments)
    result.constants = {tensor: result.constants[tensor] for tensor in used if tensor in result.constants}
    return result
