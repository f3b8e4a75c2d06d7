"""Turns each reshape, slice, transpose, broadcast or padding into indexing in its readers."""

from stridec.schedules.analysis.contraction import is_contraction
from stridec.schedules.ir import Apply, Const, Expr, Load, Stage, Tensor
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.scatter import find_scatter_indices

_MAX_EXPR_DEPTH = 24  # reshapes that do not cancel make ever larger indices


def inline_producer(producer: Stage, reader: Stage) -> Stage:
    def inline_load(node: Expr) -> Expr:
        return producer.evaluate_at(node.indices) if isinstance(node, Load) and node.tensor is producer.output else node

    return reader.map(inline_load)


def inline_views(graph: Graph) -> Graph:
    views: dict[Tensor, Stage] = {}
    stages = []
    for stage in graph.stages:
        for tensor in stage.inputs:
            if tensor in views and preserves_structure(stage, inlined := inline_producer(views[tensor], stage)):
                stage = inlined
        if stage.writes_full_tensor and _is_view(stage.body) and stage.body.depth < _MAX_EXPR_DEPTH:
            views[stage.output] = stage
        stages.append(stage)
    return graph.with_stages(stages)


def _is_view(body: Expr) -> bool:
    match body:
        case Apply("select", [condition, value, Const()]):
            return not condition.tensors and _is_view(value)
        case Load(_, indices):
            return not any(index.tensors for index in indices)
    return isinstance(body, Const)


def preserves_structure(before: Stage, after: Stage) -> bool:
    """Return whether `after` keeps the contraction form (for GEMM) and scatter indices (linear time) of `before`."""
    keeps_contraction = is_contraction(after) or not is_contraction(before)
    return keeps_contraction and len(find_scatter_indices(after)) >= len(find_scatter_indices(before))
