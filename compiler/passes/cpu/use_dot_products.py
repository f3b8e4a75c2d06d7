"""Rewrites int8 sums for the CPU's dot-product instruction, and converts activations to its operand dtype."""

from stridec.passes.cpu.convert_storage_dtype import convert_storage_dtype
from stridec.passes.fold_constants import fold_constants
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.pack_int8 import NarrowSum
from stridec.targets.cpu.description import Cpu


def use_dot_products(graph: Graph, cpu: Cpu) -> Graph:
    sums = [narrow for stage in graph.stages if (narrow := NarrowSum.from_stage(stage, graph.constants, cpu))]
    if not sums:
        return graph
    graph, widened = convert_storage_dtype(graph, {narrow.a.tensor: narrow.encoding for narrow in sums})
    stages = []
    for stage in graph.stages:
        narrow = NarrowSum.from_stage(stage, graph.constants, cpu, widened)
        stages += narrow.build_packed_stages() if narrow else [stage]
    return fold_constants(graph.with_stages(stages), may_grow=True)
