"""Reorders the dimensions of each intermediate tensor, so that its channels come last.

Dimensions have no names. The channel axis is the one that a contraction vectorizes, and other stages inherit the
layout of their input. Inputs and outputs keep the user's layout.
"""

from math import prod

from stridec.schedules.analysis.contraction import Contraction, NotAContractionError, analyse_contraction
from stridec.schedules.ir import Axis, Expr, Load, Stage, Tensor
from stridec.schedules.ir.graph import Graph

Permutation = list[int]


def choose_layouts(graph: Graph) -> Graph:
    external = {*graph.inputs, *graph.outputs, *graph.constants}
    permuted: dict[Tensor, tuple[Tensor, Permutation]] = {}

    def permute_load(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in permuted:
            tensor, order = permuted[node.tensor]
            return tensor[tuple(node.indices[dimension] for dimension in order)]
        return node

    decided = set(external)
    for stage in graph.stages:
        output = stage.output
        if output not in decided and stage.inputs:
            decided.add(output)
            order = _choose_order(stage.map(permute_load), graph, external)
            if order != sorted(order):
                shape = tuple(output.shape[dimension] for dimension in order)
                permuted[output] = Tensor(output.name, shape, output.dtype), order
    return graph.with_stages(stage.map(permute_load) for stage in graph.stages)


def _choose_order(stage: Stage, graph: Graph, external: set[Tensor]) -> Permutation:
    shape, order = stage.output.shape, list(range(len(stage.output.shape)))
    try:
        contraction = analyse_contraction(stage)
    except NotAContractionError:
        return _inherit_order(stage, external)
    channel = _find_channel_axis(contraction, graph)
    if channel is None:
        return _inherit_order(stage, external)
    stride = abs(contraction.output_stride(channel))
    last = next(dimension for dimension in order if shape[dimension] > 1 and prod(shape[dimension + 1 :]) <= stride)
    return [*order[:last], *order[last + 1 :], last]


def _find_channel_axis(contraction: Contraction, graph: Graph) -> Axis | None:
    if contraction.b:
        # The weights are the operand that is constant, has no windows, or has the fewest axes.
        def rank_as_weights(candidate: Contraction) -> tuple[bool, int, int]:
            assert candidate.b
            return candidate.b.tensor not in graph.constants, len(candidate.b.window_axes), len(candidate.b.coordinates)

        contraction = min(contraction, contraction.swap_operands(), key=rank_as_weights)
        if contraction.columns or contraction.groups:
            return (contraction.columns or contraction.groups)[-1]
    unwindowed = [axis for axis in contraction.rows if axis not in contraction.a.window_axes]
    if contraction.a.tensor in graph.inputs and contraction.a.window_axes and unwindowed:
        return min(unwindowed, key=lambda axis: abs(contraction.a.stride(axis)))
    return None


def _inherit_order(stage: Stage, external: set[Tensor]) -> Permutation:
    order = list(range(len(stage.output.shape)))
    stage = stage.without_divisions()
    source = max(stage.loads, key=lambda load: (len(load.free_axes), load.tensor not in external))

    def get_axis_stride(axis: Axis) -> int:
        """An axis under a division or a clamp, as in a resize, takes the stride of the dimension that it indexes."""
        starts = (start for start, index in enumerate(source.indices, 1) if axis in index.free_axes)
        dimension_stride = max((prod(source.tensor.shape[start:]) for start in starts), default=0)
        return abs(source.address.factor(axis)) or dimension_stride

    def get_dimension_stride(dimension: int) -> float:
        return max(filter(None, map(get_axis_stride, stage.target.indices[dimension].free_axes)), default=float("inf"))

    return sorted(order, key=get_dimension_stride, reverse=True)
