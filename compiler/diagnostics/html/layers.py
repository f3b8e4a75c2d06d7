"""Groups a compiled program's steps into layers, with their fused tensors, dependencies and costs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from os.path import commonprefix
from typing import Any

from stridec.diagnostics.explain import Report, format_result
from stridec.diagnostics.roofline import RooflineBound
from stridec.lowering.algorithm_selection import Decision
from stridec.schedules.ir import Stage, Tensor


@dataclass(frozen=True)
class Layer:
    """One stage of the optimized graph. It runs as one or more kernels."""

    name: str
    result: str
    fused: list[str]  # the declared tensors that it computes
    reads: list[int]  # indices of the producer layers
    steps: range
    decision: Decision
    seconds: float | None = None
    bound_seconds: float = 0
    flops: float = 0
    bytes: float = 0

    @property
    def cost(self) -> float:
        return self.decision.cycles if self.seconds is None else self.seconds

    @property
    def short_names(self) -> list[str]:
        """The names in `fused` without their common path prefix."""
        prefix_length = len(commonprefix([name.split("/")[:-1] for name in self.fused]))  # noqa: RUF071 - of lists
        return [name.split("/", prefix_length)[-1] for name in self.fused]

    def with_measurements(self, seconds: Any, bounds: Sequence[RooflineBound]) -> Layer:
        step_bounds = [bounds[step] for step in self.steps]
        return replace(
            self,
            seconds=float(seconds[self.steps].sum()),
            bound_seconds=sum(bound.seconds for bound in step_bounds),
            flops=sum(bound.flops for bound in step_bounds),
            bytes=sum(bound.bytes for bound in step_bounds),
        )


def collect_layers(report: Report) -> list[Layer]:
    stages, layers = report.fused.stages, []
    declared = {stage.output: stage for stage in report.declared.stages}
    by_name = {tensor.name: stage for tensor, stage in declared.items()}
    stored: set[str] = set()
    writers: dict[Tensor, list[int]] = {}
    for stage_index, calls in groupby(enumerate(report.calls), lambda pair: pair[1].stage_index):
        stage, (steps, stage_calls) = stages[stage_index], zip(*calls, strict=True)
        main_call = max(stage_calls, key=lambda call: call.decision.cycles)
        names = stage.name.split(" + ")
        roots = [by_name[name] for name in names if name in by_name]
        fused = _find_fused_names(stage, roots, declared, stored - {*names})
        result = format_result(stage, main_call.problem)
        reads = sorted({writer for tensor in stage.inputs for writer in writers.get(tensor, [])})
        layers.append(Layer(stage.name, result, fused, reads, range(steps[0], steps[-1] + 1), main_call.decision))
        partial_outputs = {member.output for member in stage.members if member.size < member.output.size}
        for tensor in stage.written_tensors:
            writers[tensor] = [*(writers.get(tensor, []) if tensor in partial_outputs else []), len(layers) - 1]
        stored.update(names)
    return layers


def _find_fused_names(stage: Stage, roots: list[Stage], declared: dict[Tensor, Stage], stored: set[str]) -> list[str]:
    """Return the names of `roots` and their ancestors back to the `stored` tensors, in declaration order.

    A stage that writes part of a tensor, such as one branch of a concatenation, gets only the ancestors of that part.
    """
    fused = _find_ancestors(roots, declared, lambda tensor: tensor.name not in stored)
    if stage.size < stage.output.size:
        branch = _select_own_branch(stage, [declared[tensor] for tensor in fused], stored)
        fused = _find_ancestors(roots, declared, branch.__contains__)
    names = dict.fromkeys(tensor.name for tensor in fused)
    return [name for name in names if name.rpartition("/")[0] not in names]  # a node subsumes its subtensors


def _find_ancestors(
    roots: list[Stage], declared: dict[Tensor, Stage], follows: Callable[[Tensor], bool]
) -> list[Tensor]:
    visited, worklist = set(), list(roots)
    while worklist:
        visited.add((ancestor := worklist.pop()).output)
        worklist += [declared[t] for t in ancestor.inputs if t in declared and t not in visited and follows(t)]
    return [tensor for tensor in declared if tensor in visited]


def _select_own_branch(stage: Stage, ancestors: Sequence[Stage], stored: set[str]) -> list[Tensor]:
    """Return the `ancestors` that depend on the reduction of `stage`, or if it has none, on a tensor that it reads."""
    serials = {axis.serial for axis in stage.reduction.axes} if stage.reduction else set()  # fusion keeps them
    read_names = set() if stage.reduction else {tensor.name for tensor in stage.inputs} & stored
    branch: list[Tensor] = []
    for ancestor in ancestors:
        if ancestor.reduction:
            is_own = any(axis.serial in serials for axis in ancestor.reduction.axes)
        else:
            is_own = any(tensor in branch or tensor.name in read_names for tensor in ancestor.inputs)
        branch += [ancestor.output] if is_own else []
    return branch
