"""Specializes `exp(x - max(x))`, as in a softmax. It cannot overflow, and so takes a third fewer operations."""

from functools import partial

from stridec.schedules.ir import Apply, Expr, Load, Reduce, Stage, Tensor, substitute
from stridec.schedules.ir.graph import Graph
from stridec.targets.dtype import DType


def specialize_softmax_exp(graph: Graph) -> Graph:
    maxima = {
        stage.output: stage
        for stage in graph.stages
        if stage.writes_full_tensor and isinstance(stage.body, Reduce) and stage.body.reducer.op == "max"
    }
    return graph.with_stages(stage.map(partial(_specialize_exp, maxima)) for stage in graph.stages) if maxima else graph


def _specialize_exp(maxima: dict[Tensor, Stage], node: Expr) -> Expr:
    match node:
        case Apply("exp", [Apply("sub", [Load() as x, Load(tensor, indices)]) as delta], DType.FLOAT32) if (
            tensor in maxima
        ):
            if _is_reduced_element(x, maxima[tensor].evaluate_at(indices)):
                return Apply("exp_nonpositive", (delta,), node.dtype)
    return node


def _is_reduced_element(x: Load, maximum: Expr) -> bool:
    match maximum:
        case Reduce(_, axes, [Load(x.tensor, indices) as term]):
            bindings = {
                axis: x_index
                for axis in axes
                for term_index, x_index in zip(indices, x.indices, strict=True)
                if term_index is axis.index and x_index.bounds[0] >= 0 and x_index.bounds[1] < axis.extent
            }
            return substitute(term, bindings) is x
    return False
