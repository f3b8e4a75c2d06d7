"""Rejects a load that is provably out of bounds, which TVM would compile without an error."""

from stridec.schedules.ir import Apply, Expr, Load, find_nodes, format_stage, rewrite
from stridec.schedules.ir.graph import Graph
from stridec.targets.errors import Error


def check_reads(graph: Graph) -> None:
    for stage in graph.stages:
        for load in find_nodes(Load, rewrite(stage.body, _remove_branches)):
            for dimension, (index, size) in enumerate(zip(load.indices, load.tensor.shape, strict=True)):
                low, high = index.bounds
                if index.is_affine and (low < 0 or high >= size):
                    raise Error(
                        f"'{stage.output.name}' reads '{load.tensor.name}' from {low} to {high} in dimension "
                        f"{dimension}, whose size is {size}:\n{format_stage(stage)}"
                    )


def _remove_branches(node: Expr) -> Expr:
    """Drop the conditionally evaluated operands of `node`, since the condition may guard their loads."""
    if isinstance(node, Apply) and node.op in ("select", "and"):
        return Apply("branch", node.args[:1] if node.op == "select" else (), node.dtype)
    return node
