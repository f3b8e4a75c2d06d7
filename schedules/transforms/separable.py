"""Separable pooling, one dimension at a time: a 13x13 window takes 26 terms instead of 169.

With channels first, small windows benefit too, since only the last dimension needs strided lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stridec.schedules.algorithm import CandidateGroup, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.analysis.contraction import Contraction
from stridec.schedules.ir import Stage, all_of, define_stage, reduce_over, select, substitute, within

_MAX_DISJOINT_WINDOW = 36


def _separate(contraction: Contraction) -> tuple[Stage, Stage]:
    """Return a stage that pools the outermost dimension, and one that pools its result over the others."""
    a, stage, reduction = contraction.a, contraction.stage, contraction.reduction
    depth, op = set(reduction.axes), reduction.reducer.op
    coordinates = sorted(a.coordinates, key=lambda dim: -abs(dim.stride))
    tapped = [dim for dim in coordinates if dim.index.free_axes & depth]
    if contraction.b or len(tapped) < 2:
        raise NotApplicableError("the stage does not pool over two or more dimensions")
    if reduction.length > _MAX_DISJOINT_WINDOW and not all(dim.is_window for dim in tapped):
        raise NotApplicableError(f"the reduction has {reduction.length} terms and its windows do not overlap")
    if contraction.product.widens:
        raise NotApplicableError("the operand is a narrow integer")
    first, *others = tapped
    taps = [axis for axis in contraction.reduction_axes if axis in first.index.free_axes]
    rest = [axis for axis in contraction.reduction_axes if axis not in taps]

    window_axes, term, window_indices = a.index_windows(others)
    axes = []
    for dim in coordinates:
        axes += [window_axes[dim]] if dim in others else [axis for axis in stage.axes if axis in dim.index.free_axes]
    assert op
    lines = define_stage(f"{stage.output.name}/lines", axes, reduce_over(op, taps, term))

    in_bounds = all_of(*(within(dim.index, dim.low, dim.high) for dim in others))
    total = reduce_over(op, rest, select(in_bounds, substitute(lines.target, window_indices), a.fill))
    return lines, stage.replace_reduction(total)


def _require_overlap(contraction: Contraction) -> None:
    def count_terms(stage: Stage) -> int:
        return stage.size * (stage.reduction.length if stage.reduction else 1)

    if 2 * sum(map(count_terms, _separate(contraction))) > count_terms(contraction.stage):
        raise NotApplicableError("the windows overlap too little to halve the term count")


@dataclass(frozen=True)
class SeparableConfig(ScheduleConfig):
    staged: bool  # the input is first copied, with its channels last


def _build_stages(contraction: Contraction, staged: bool) -> tuple[Stage, ...]:
    a = contraction.a
    channel = min(a.axes - a.window_axes, key=lambda axis: (abs(a.stride(axis)), axis.serial), default=None)
    if not staged or channel is None:
        return _separate(contraction)
    copy, a = a.make_staged_copy(frozenset([channel]), padded=False)
    return copy, *_separate(replace(contraction, a=a))


class Separable:
    name = "separable"

    def enumerate_candidates(self, problem: Problem) -> Iterator[CandidateGroup]:
        a = problem.contraction.a
        has_channels_last = any(abs(a.stride(axis)) == 1 for axis in a.axes - a.window_axes)
        if any(abs(a.stride(axis)) == 1 for axis in a.axes - a.window_axes - {*problem.contraction.reduction_axes}):
            _require_overlap(problem.contraction)  # separation would save no shuffles
        for staged in (False,) if has_channels_last else (False, True):
            stages = _build_stages(problem.contraction, staged)
            yield problem.cost_model.defer_estimate(SeparableConfig(self.name, staged), problem, stages)

    def lower(self, problem: Problem, config: SeparableConfig) -> Lowering:
        return Lowering(_build_stages(problem.contraction, config.staged))
