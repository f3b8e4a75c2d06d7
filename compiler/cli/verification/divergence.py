"""Finds the first node at which a compiled model diverges from ONNX Runtime."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

from stridec import api
from stridec.cli.verification.comparison import ComparisonResult, compare_outputs
from stridec.cli.verification.reference import Arrays, Reference
from stridec.frontends import Camera
from stridec.frontends.onnx.graph import collect_read_names, find_needed_nodes, get_node_name


def find_first_divergence(
    reference: Reference, options: Mapping[str, Any], inputs: Arrays, tolerance: float | None, location: str | None
) -> str | None:
    """Bisect over the nodes, compiling a prefix each time. Exposing all tensors at once would disable fusion.

    The nodes are those of the user's file, so a call of a local function is one node. `options` are keywords of
    `stridec.compile`; `reference.settings` override them.
    """
    settings, graph = reference.settings, reference.model.graph
    nodes = [node for node in find_needed_nodes(graph, reference.output_names) if node.op_type != "Constant"]
    keywords: dict[str, Any] = {
        **{key: value for key, value in options.items() if key != "outputs"},
        "shapes": {name: array.shape for name, array in reference.make_feed(inputs).items()},
        "inputs": {name: Camera(**asdict(preprocessing)) for name, preprocessing in settings.inputs.items()},
        "precision": settings.precision,
        "tune": 0,
        "cache": False,
        "dump_ir": None,
    }

    @cache
    def find_failure(last: int) -> ComparisonResult | None:
        """Return the first failed comparison among the tensors that are live after `nodes[last]`."""
        later_reads = collect_read_names(nodes[last + 1 :], reference.output_names)
        if not (live := [name for node in nodes[: last + 1] for name in node.output if name in later_reads]):
            return None
        module = api.compile(reference.source, outputs=live, **keywords)
        prefix_reference = Reference(reference.source, module.manifest.settings)
        comparisons = compare_outputs(module.on(location) if location else module, prefix_reference, inputs, tolerance)
        return next((comparison for comparison in comparisons if not comparison.passed), None)

    first = bisect_left(range(len(nodes)), True, key=lambda last: find_failure(last) is not None)
    if first == len(nodes) or not (comparison := find_failure(first)):
        return None
    label = f"{nodes[first].op_type} node {get_node_name(nodes[first])!r}"
    return f"The first layer that diverges is the {label}: {comparison.describe_failure()}"
