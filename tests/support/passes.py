"""Runs single passes from IR to IR, with the interpreter as the reference. No code is generated."""

import numpy as np

from stridec.frontends.te.graph_builder import TranslatedGraph
from stridec.schedules.ir import Apply, find_nodes
from stridec.schedules.ir.interpreter import evaluate_into
from stridec.schedules.ir.verifier import verify_graph


def create_values(tensors):
    """Return a seeded random array for each TE or IR tensor. Integers are small and not negative."""
    rng = np.random.default_rng(0)

    def draw_array(shape, dtype):
        return (rng.standard_normal(shape) if "float" in dtype else rng.integers(0, 100, shape)).astype(dtype)

    return {tensor: draw_array(tuple(map(int, tensor.shape)), str(tensor.dtype)) for tensor in tensors}


def read_graph(inputs, outputs, constants=()):
    """Return the graph that `build` would start from. `constants` are placeholders, which get random values."""
    named_inputs, named_outputs = {x.name: x for x in inputs}, {f"y{i}": y for i, y in enumerate(outputs)}
    return TranslatedGraph.from_te(named_inputs, named_outputs, create_values(constants)).graph


def interpret_graph(graph, inputs, *, share_aliases=False):
    """Return the outputs for the arrays `inputs`. With `share_aliases`, an alias overwrites its input."""
    values = {tensor: array.copy() for tensor, array in zip(graph.inputs, inputs, strict=True)} | graph.constants
    if share_aliases:
        values |= {new: values[old] for new, old in graph.aliases.items()}
    for stage in graph.stages:
        evaluate_into(values.setdefault(stage.output, np.zeros(stage.output.shape, stage.output.dtype)), stage, values)
    return [values[tensor] for tensor in graph.outputs]


def apply_passes(graph, *passes):
    """Return the result of `passes`, after asserting that it is valid and computes the same outputs as `graph`."""
    result, inputs = graph, list(create_values(graph.inputs).values())
    for run_pass in passes:
        verify_graph(result := run_pass(result))
    for actual, expected in zip(interpret_graph(result, inputs), interpret_graph(graph, inputs), strict=True):
        assert np.linalg.norm(actual.astype("float64") - expected) <= 1e-5 * np.linalg.norm(expected)
    return result


def find_reduction_stages(graph):
    return [stage for stage in graph.stages if stage.reduction]


def list_ops(graph):
    return [node.op for stage in graph.stages for node in find_nodes(Apply, stage.body)]
