"""Computes producers in the loop of their consumer, so that the intermediates never reach memory."""

from collections.abc import Sequence

from stridec.passes.cpu.fusion.policy import FusionPolicy
from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.analysis.contraction import is_contraction
from stridec.schedules.analysis.regions import compute_at, infer_regions
from stridec.schedules.analysis.tiled_axes import (
    find_leading_axes,
    find_outermost_axis,
    find_window_rank,
    has_data_reuse,
)
from stridec.schedules.ir import FusionGroup, Stage
from stridec.schedules.ir.graph import Graph


def fuse_producers(graph: Graph, policy: FusionPolicy) -> Graph:
    """Replace runs of consecutive stages with groups, the longest run first."""
    stages, position = list[Stage](), 0
    while position < len(graph.stages):
        stages.append(_find_group(graph, graph.stages[position : position + max(_PROPOSALS.values())], policy))
        position += len(stages[-1].members)
    return graph.with_stages(stages)


def _find_group(graph: Graph, stages: Sequence[Stage], policy: FusionPolicy) -> Stage:
    """Return a group of the first few `stages`, or else the first."""
    for run in (stages[:length] for length in range(len(stages), 1, -1)):
        for propose_group, max_members in _PROPOSALS.items() if graph.can_interleave(run) else ():
            with policy.record_rejection(run[0]):
                if len(run) <= max_members and (group := propose_group(run, policy)):
                    policy.check_requests(run)
                    policy.check_cost(group)
                    return group
    return stages[0]


def _propose_window_group(stages: Sequence[Stage], policy: FusionPolicy) -> FusionGroup | None:
    """Tile a producer, a depthwise or pooling window and a consumer by image rows."""
    if stages[0].output.nbytes <= policy.threads * policy.cpu.l2_bytes:
        return None  # an intermediate that stays in L2 has no traffic to save
    rank = find_window_rank(stages[1])
    return compute_at(stages, find_leading_axes(stages, rank)) if rank and all(map(is_contraction, stages)) else None


def _propose_row_group(stages: Sequence[Stage], policy: FusionPolicy) -> FusionGroup | None:
    """Tile the passes of a softmax or a normalization by their rows, with all outer dimensions collapsed."""
    shared = [tensor for tensor in (stages[0].output, *stages[0].inputs) if any(tensor in s.inputs for s in stages[1:])]
    if not any(tensor.nbytes > policy.threads * policy.cpu.l1_bytes for tensor in shared):
        return None  # a tensor that stays in L1 has no traffic to save
    if not stages[0].is_streaming_reduction or any(map(has_data_reuse, stages)):
        return None
    members = [stage.simplified() for stage in stages]
    group = compute_at(members, [find_outermost_axis(member) for member in members])
    if not infer_regions(group).is_row_local:
        raise NotApplicableError("a row depends on other rows")
    return group


_PROPOSALS = {_propose_window_group: 3, _propose_row_group: 5}  # each with its maximum member count
