"""Inlines a model's local functions."""

from collections.abc import Iterable, Mapping

import networkx as nx
import onnx
import onnx.inliner

from stridec.frontends.onnx.graph import walk_nodes
from stridec.targets.errors import Error

type FunctionId = tuple[str, str, str]  # domain, name, overload


def count_inlined_nodes(model: onnx.ModelProto) -> int:
    """Count without inlining, since nested calls can multiply a few nodes into billions."""
    functions, sizes = _index_functions(model), dict[FunctionId, int]()

    def count_nodes(nodes: Iterable[onnx.NodeProto]) -> int:
        return sum(sizes.get(_get_callee(node), 1) for node in walk_nodes(nodes))

    for function in reversed(list(nx.topological_sort(_build_call_graph(functions)))):
        sizes[function] = max(1, count_nodes(functions[function].node))
    return count_nodes(model.graph.node)


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with every call inlined.

    ONNX's inliner ignores a function's default attributes, so they are written into the calls first. Callers are
    inlined before their callees: only then is it known whether a forwarded attribute (`alpha = @slope`) is set.
    """
    functions, result = _index_functions(model), onnx.ModelProto()
    result.CopyFrom(model)
    has_defaults = any(function.attribute_proto for function in model.functions)
    for generation in nx.topological_generations(_build_call_graph(functions)) if has_defaults else [list(functions)]:
        for node in walk_nodes(result.graph.node):
            if (callee := _get_callee(node)) in generation:
                explicit = {attribute.name for attribute in node.attribute}
                node.attribute.extend(attr for attr in functions[callee].attribute_proto if attr.name not in explicit)
        del result.functions[:]
        result.functions.extend(functions[function] for function in generation)
        result = onnx.inliner.inline_local_functions(result)
    return result


def _index_functions(model: onnx.ModelProto) -> dict[FunctionId, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def _get_callee(node: onnx.NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


def _build_call_graph(functions: Mapping[FunctionId, onnx.FunctionProto]) -> nx.DiGraph:
    callees = {caller: map(_get_callee, walk_nodes(function.node)) for caller, function in functions.items()}
    calls = nx.DiGraph({caller: [f for f in called if f in functions] for caller, called in callees.items()})
    if not nx.is_directed_acyclic_graph(calls):
        raise Error(f"the model's function {nx.find_cycle(calls)[0][0][1]!r} calls itself")
    return calls
