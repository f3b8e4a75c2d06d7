"""Lets a stage overwrite a tensor whose last reader it is, such as the shortcut of a residual addition.

That removes a tensor from the workspace, and each store hits a line that is already in the cache.
"""

from dataclasses import replace
from itertools import groupby

from stridec.schedules.ir import Expr, Load, Stage, Tensor
from stridec.schedules.ir.graph import Graph


def update_in_place(graph: Graph) -> Graph:
    external = {*graph.inputs, *graph.outputs, *graph.constants}
    buffers: dict[Tensor, Tensor] = {}

    def redirect_load(node: Expr) -> Expr:
        return buffers[node.tensor][node.indices] if isinstance(node, Load) and node.tensor in buffers else node

    for output, group in groupby(graph.stages, lambda stage: stage.output):
        writers = list(group)
        if output not in external and sum(writer.size for writer in writers) == output.size:
            for tensor in (tensor for writer in writers for tensor in writer.inputs if tensor not in external):
                if graph.readers[tensor][-1] in writers and all(can_overwrite(writer, tensor) for writer in writers):
                    buffers[output] = buffers.get(tensor, tensor)
    return graph.with_stages(replace(stage.map(redirect_load), alias=stage.members[-1].name) for stage in graph.stages)


def can_overwrite(stage: Stage, tensor: Tensor) -> bool:
    """Return whether `stage` reads each element of `tensor` only at the index that it writes."""
    if (tensor.shape, tensor.dtype) != (stage.output.shape, stage.output.dtype):
        return False
    if stage.reduction and tensor in stage.reduction.tensors:
        return False
    return all(load.indices == stage.target.indices for load in stage.loads if load.tensor is tensor)
