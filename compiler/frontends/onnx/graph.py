"""Structural queries on an ONNX graph, independent of operator semantics."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

import networkx as nx
import onnx

from stridec.targets.errors import Error

STOP_GRADIENT = ("stridec", "StopGradient")  # the domain and op_type of the node that represents `detach`


def get_node_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def get_source_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the graph's inputs and initializers."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {value.name for values in (graph.input, graph.initializer, sparse) for value in values}


def get_read_names(node: onnx.NodeProto) -> list[str]:
    """Return the names of the node's inputs and of the outer-scope tensors that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in get_subgraphs(node):
        local = get_source_names(graph) | {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in get_read_names(inner)] + [v.name for v in graph.output]
        names += [name for name in used if name not in local]
    return names


def collect_read_names(nodes: Iterable[onnx.NodeProto], results: Iterable[str]) -> set[str]:
    return {name for node in nodes for name in get_read_names(node)}.union(results)


def find_needed_nodes(
    graph: onnx.GraphProto, results: Sequence[str], outer: Iterable[str] = ()
) -> list[onnx.NodeProto]:
    """Return the nodes that `results` depend on, in topological order. Keep the file's order where it is valid."""
    sources = get_source_names(graph).union(outer)
    producers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers or name in sources:
                raise Error(f"the tensor {name!r} is defined twice, the second time by node {get_node_name(node)!r}")
            producers[name] = index
    for name in results:
        if name not in producers and name not in sources:
            similar = get_close_matches(str(name), map(str, producers))
            raise Error(f"the model has no tensor {name!r}" + (f"; similar names: {similar}" if similar else ""))

    dataflow, sink = nx.DiGraph(), len(graph.node)
    dataflow.add_node(sink)
    for consumer, names in enumerate([*map(get_read_names, graph.node), results]):
        dataflow.add_edges_from((producers[name], consumer) for name in names if name in producers)
    dataflow.remove_nodes_from(set(dataflow) - nx.ancestors(dataflow, sink))
    try:
        nodes = [graph.node[index] for index in nx.lexicographical_topological_sort(dataflow)]
    except nx.NetworkXUnfeasible:
        cycle = [repr(get_node_name(graph.node[index])) for index, _ in nx.find_cycle(dataflow)]
        raise Error(f"the graph has a cycle through the nodes {format_truncated(cycle)}") from None
    for node in nodes:
        for name in get_read_names(node):
            if name not in producers and name not in sources:
                raise Error(f"node {get_node_name(node)!r} reads the tensor {name!r}, which nothing defines")
    return nodes


def format_truncated(items: Sequence[str], max_items: int = 5) -> str:
    return ", ".join(items[:max_items]) + (f" and {len(items) - max_items} more" if len(items) > max_items else "")


def walk_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in get_subgraphs(node):
            yield from walk_nodes(graph.node)


def infer_element_types(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    """Return the element type of each tensor for which ONNX can infer one. `nodes` are in topological order."""
    weights = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer]
    inputs = {value.name: value for value in (*model.graph.input, *weights)}
    graph = onnx.helper.make_graph(nodes, "types", list(inputs.values()), [])
    graph = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=model.opset_import)).graph
    graphs = [graph, *(inner for node in walk_nodes(graph.node) for inner in get_subgraphs(node))]
    values = (value for scope in graphs for value in (*scope.input, *scope.value_info, *scope.output))
    return {value.name: value.type.tensor_type.elem_type for value in values}
