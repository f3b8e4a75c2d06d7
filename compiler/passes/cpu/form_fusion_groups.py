"""Forms the fusion groups, which keep large tensors from being written to memory and read again."""

from dataclasses import replace

from stridec.passes.cpu.fusion.epilogue_reductions import fuse_epilogue_reductions
from stridec.passes.cpu.fusion.loops import fuse_loops
from stridec.passes.cpu.fusion.policy import FusionPolicy
from stridec.passes.cpu.fusion.producers import fuse_producers
from stridec.passes.manager import PassContext
from stridec.passes.update_in_place import update_in_place
from stridec.schedules.ir.graph import Graph
from stridec.targets.cpu.description import Cpu


def form_fusion_groups(graph: Graph, context: PassContext[Cpu]) -> Graph:
    """The result's notes say why groups were rejected."""
    policy = FusionPolicy(graph, context)
    graph = fuse_producers(graph, policy)  # needs single-assignment tensors
    graph = update_in_place(graph)  # only the tensors that remain in global memory
    graph = fuse_epilogue_reductions(graph, policy)  # a stage may now have several outputs
    graph = fuse_loops(graph, policy)  # needs the final stages and buffers
    return replace(graph, notes=(*graph.notes, *policy.format_rejections(graph)))
