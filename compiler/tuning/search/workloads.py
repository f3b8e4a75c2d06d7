"""Finds a model's distinct problems, and lowers a choice for one to kernels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import log2
from typing import Any

import numpy as np

from stridec.driver.backend import AnyBackend
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.lowering.kernel_lowering import LoweredKernel, Lowerer
from stridec.lowering.problems import build_problems
from stridec.schedules.algorithm import Candidate, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.cost_model import CostModel
from stridec.schedules.ir import Stage, Tensor
from stridec.schedules.ir.graph import Graph
from stridec.tuning.records.lookup import compute_record_key
from stridec.tuning.records.store import RecordKey

# A target describes the cache that a program can rely on. Flushing the physical cache takes a multiple of that.
_CACHE_FLUSH_FACTOR = 3
_LONG_RUN_SECONDS = 0.05  # above this run time, cache warm-up is negligible


@dataclass(frozen=True)
class TuningJob:
    """A graph that is ready to be scheduled."""

    graph: Graph
    backend: AnyBackend
    cost_model: CostModel  # without records, so that they cannot change the stages that they are keyed on
    request: Callable[[Stage], Request]


@dataclass
class Variant:
    """A lowered choice. `setup` computes on the device what the compiler would constant-fold."""

    config: ScheduleConfig
    setup: list[LoweredKernel]
    calls: list[LoweredKernel]
    constants: dict[Tensor, np.ndarray]
    subproblems: list[Problem]


def lower_variant(selector: AlgorithmSelector, problem: Problem, config: ScheduleConfig) -> Variant:
    setup: list[LoweredKernel] = []
    constants: dict[Tensor, Any] = dict.fromkeys(problem.constants)  # with values only for an algorithm's own tables

    def lower_setup_stage(stage: Stage) -> None:
        subproblem, tables = problem.make_subproblem(stage, ()), dict[Tensor, Any]()
        untuned = selector.list_candidates(subproblem, Request())[0].config
        setup.extend(Lowerer(selector, tables, lower_setup_stage).lower_problem(subproblem, untuned))
        constants.update(tables | {stage.output: None})

    lowerer = Lowerer(selector, constants, lower_setup_stage)
    calls = list(lowerer.lower_problem(problem, config))
    tables = {tensor: value for tensor, value in constants.items() if value is not None}
    return Variant(config, setup, calls, tables, lowerer.subproblems)


@dataclass
class Workload:
    """A distinct problem and its `count` of occurrences in the model."""

    problem: Problem
    request: Request
    candidates: tuple[Candidate, ...]
    is_subproblem: bool  # part of another workload's algorithm, and included in its time
    warm_tensors: tuple[Tensor, ...]  # the tensors that other layers write immediately before it runs
    other_bytes: int  # what the rest of the model accesses between two of its runs
    count: int = 0

    @property
    def key(self) -> RecordKey:
        return compute_record_key(self.problem)

    @property
    def _max_flush_bytes(self) -> int:
        return _CACHE_FLUSH_FACTOR * self.problem.target.last_level_cache_bytes

    @property
    def flush_bytes(self) -> int:
        """Bytes to read to simulate the rest of the model. Quantized, so that layers reuse the flush kernels."""
        if self.other_bytes < 4096:
            return 0
        return min(int(2 ** (round(2 * log2(self.other_bytes)) / 2)), self._max_flush_bytes) // 1024 * 1024

    def needs_warmup(self, seconds: float) -> bool:
        """Whether a run of `seconds` benefits from data that its previous run left in the caches."""
        return self.other_bytes < self._max_flush_bytes and seconds < _LONG_RUN_SECONDS

    @property
    def layer(self) -> str:
        """A label with the shapes of the output and of the reduction's operands."""
        stage = self.problem.stage
        reduced = {tensor for member in stage.members for tensor in (member.reduction or member.body).tensors}
        operands = [tensor for tensor in stage.inputs if tensor in reduced]
        result, *others = ("x".join(map(str, tensor.shape)) or "1" for tensor in (stage.output, *operands))
        return f"{result} from {', '.join(others)}"


def find_workloads(job: TuningJob, selector: AlgorithmSelector) -> list[Workload]:
    """Return the workloads of `job`, including the subproblems of the algorithms that `selector` now selects."""
    graph = job.graph
    persistent = {*graph.inputs, *graph.outputs, *graph.constants}
    footprints = [{stage.output, *stage.inputs} for stage in graph.stages]
    # Intermediates reuse one workspace, which is about as large as the largest layer's.
    workspace = max((_sum_bytes(tensors - persistent) for tensors in footprints), default=0)
    total_bytes = _sum_bytes(persistent) + workspace
    workloads: dict[tuple[str, Request], Workload] = {}

    def add_occurrence(problem: Problem, request: Request, is_subproblem: bool) -> None:
        if (key := (problem.signature, request)) not in workloads:
            tensors = dict.fromkeys([problem.stage.output, *problem.stage.inputs])
            warm_tensors = tuple(
                tensor for tensor in tensors if tensor not in persistent and tensor not in problem.constants
            )
            candidates = selector.list_candidates(problem, request)
            other_bytes = max(0, total_bytes - _sum_bytes({*tensors}))
            workloads[key] = Workload(problem, request, candidates, is_subproblem, warm_tensors, other_bytes)
        workloads[key].count += 1

    subproblems: dict[tuple[str, Request], list[Problem]] = {}
    for problem in build_problems(graph, job.backend.target, job.backend.options, selector.cost_model):
        request = job.request(problem.stage)
        add_occurrence(problem, request, is_subproblem=False)
        if (key := (problem.signature, request)) not in subproblems:
            subproblems[key] = []
            with suppress(NotApplicableError):  # an inapplicable override, which scheduling reports
                config = selector.select_config(problem, request).config
                subproblems[key] = lower_variant(selector, problem, config).subproblems
        for subproblem in subproblems[key]:
            add_occurrence(subproblem, Request(), is_subproblem=True)
    return list(workloads.values())


def _sum_bytes(tensors: set[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
