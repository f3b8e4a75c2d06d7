"""Computes only the part of a tensor that is read.

A strided 1x1 layer reads a quarter of its input, and a transformer's classifier one token. The restricted producer
then reads less of its own inputs.
"""

from collections import defaultdict
from functools import partial
from math import prod

from stridec.passes.inline_views import preserves_structure
from stridec.schedules.ir import Axis, Expr, Index, Load, Stage, Tensor, define_stage, get_covering_range
from stridec.schedules.ir.graph import Graph

_MAX_FRACTION = 0.75  # a smaller saving is not worth shapes that differ from those of adjacent layers


def infer_bounds(graph: Graph) -> Graph:
    loads: dict[Tensor, list[Load]] = defaultdict(list)
    trimmed: dict[Tensor, tuple[Tensor, list[range]]] = {}
    stages = []
    for stage in reversed(graph.stages):
        output = stage.output
        if stage.writes_full_tensor and output not in graph.outputs and loads[output]:
            dimensions = zip(*(load.indices for load in loads[output]), strict=True)
            ranges = [_infer_range(indices, size) for indices, size in zip(dimensions, output.shape, strict=True)]
            if prod(map(len, ranges)) <= _MAX_FRACTION * output.size and preserves_structure(
                stage, part := _restrict_stage(stage, ranges)
            ):
                stage, trimmed[output] = part, (part.output, ranges)
        for load in stage.loads:
            loads[load.tensor].append(load)
        stages.append(stage)
    if not trimmed:
        return graph
    return graph.with_stages(stage.map(partial(_reindex_load, trimmed)) for stage in reversed(stages))


def _infer_range(indices: tuple[Index, ...], size: int) -> range:
    """Return the range that covers `indices`, or `range(size)` if a load might be clamped."""
    span = get_covering_range(indices)
    return span if span[0] >= 0 and span[-1] < size else range(size)


def _restrict_stage(stage: Stage, ranges: list[range]) -> Stage:
    axes = [Axis(axis.name, len(span)) for axis, span in zip(stage.axes, ranges, strict=True)]
    indices = [axis.index * span.step + span.start for axis, span in zip(axes, ranges, strict=True)]
    return define_stage(stage.name, axes, stage.evaluate_at(indices))


def _reindex_load(trimmed: dict[Tensor, tuple[Tensor, list[range]]], node: Expr) -> Expr:
    if not (isinstance(node, Load) and node.tensor in trimmed):
        return node
    tensor, ranges = trimmed[node.tensor]
    return tensor[tuple((index - span.start) // span.step for index, span in zip(node.indices, ranges, strict=True))]
