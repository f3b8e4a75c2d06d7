"""Formats the output of `Module.explain` and `Module.source`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

from stridec.diagnostics.console import format_kernel_table
from stridec.lowering.memory_planning import Block, MemoryPlan
from stridec.lowering.scheduling import Call, Schedule
from stridec.schedules.algorithm import NotApplicableError, Problem
from stridec.schedules.ir import Stage, extents
from stridec.schedules.ir.graph import Graph
from stridec.targets.artifact.program import Program
from stridec.targets.errors import Error


@dataclass(frozen=True)
class Report:
    summary: str
    calls: Sequence[Call]
    sources: Mapping[str, Callable[[], str]]
    declared: Graph  # the weights are stripped from `declared` and `fused`
    fused: Graph
    blocks: Sequence[Block]

    def explain(self) -> str:
        first_steps: dict[str, int] = {}  # of each function
        details = [
            _describe_call(index, call, first_steps.setdefault(call.function, index))
            for index, call in enumerate(self.calls)
        ]
        return "\n".join([self.summary, *self._format_kernel_table(), "", *details])

    def estimate_step_cycles(self) -> list[float]:
        """Return each step's estimate. That of a stage includes its subproblems, which are steps of their own."""
        estimates = []
        for stage_index, group in groupby(self.calls, lambda call: call.stage_index):
            calls, stage = list(group), self.fused.stages[stage_index]
            kernel_counts = Counter(id(call.problem) for call in calls)
            cycles = [call.decision.cycles / kernel_counts[id(call.problem)] for call in calls]
            inner = sum(count for call, count in zip(calls, cycles, strict=True) if call.problem.stage is not stage)
            for call, count in zip(calls, cycles, strict=True):
                is_outer = call.problem.stage is stage
                estimates.append(max(0, count - inner / kernel_counts[id(call.problem)]) if is_outer else count)
        return estimates

    def _format_kernel_table(self) -> list[str]:
        cycles = self.estimate_step_cycles()
        rows = [
            (index, call.problem.stage.name, format_shape(call.problem), call.decision.config.algorithm)
            for index, call in enumerate(self.calls)
        ]
        fractions = [f"{count / (sum(cycles) or 1):.1%}" for count in cycles]
        return format_kernel_table(rows, {"Estimated time": fractions})

    def source(self, stage: str) -> str:
        if stage not in list(self.sources):
            raise Error(f"there is no {stage!r} source for this target; choose from {', '.join(self.sources)}")
        return self.sources[stage]()


def format_summary(target: str, program: Program, schedule: Schedule, memory: MemoryPlan, notes: Sequence[str]) -> str:
    lines = [
        f"target {target}, {program.threads} threads, {len(program.steps)} steps, {len(schedule.kernels)} kernels",
        f"weights {len(program.weights):,} bytes; workspace {program.workspace_bytes:,} bytes; "
        f"at most {memory.live_bytes:,} bytes of tensors are alive at once",
        *(f"note: {note}" for note in notes),
    ]
    return "\n".join(lines) + "\n"


def format_result(stage: Stage, problem: Problem) -> str:
    """Return the type of the output of `stage`, and the GEMM sizes of `problem` if it is a contraction."""
    output_type = f"{stage.output.dtype}{list(stage.output.shape)}"
    try:
        contraction = problem.contraction
    except NotApplicableError:
        return output_type
    axes = {"G": contraction.groups, "M": contraction.rows, "N": contraction.columns, "K": contraction.reduction_axes}
    return f"{output_type} " + " ".join(f"{name}={prod(extents(group))}" for name, group in axes.items() if group)


def format_shape(problem: Problem) -> str:
    """Return the extents of the axes that the kernel writes, and the length of its reduction."""
    stage = problem.stage
    shape = stage.output.shape if stage.size == stage.output.size else extents(stage.axes)
    return ("x".join(map(str, shape)) or "1") + (f" K={stage.reduction.length}" if stage.reduction else "")


def _describe_call(index: int, call: Call, first_step: int) -> str:
    """The alternatives are listed once for each function, at its `first_step`."""
    stage = call.problem.stage
    title = f"{index}. {stage.name}: {format_result(stage, call.problem)}"
    selected, *alternatives = call.decision.format_lines()
    if first_step != index:
        return f"{title}\n   {selected} (the kernel of step {first_step})"
    return "\n   ".join([title, selected, *(alternatives if stage.reduction or len(stage.members) > 1 else ())])
