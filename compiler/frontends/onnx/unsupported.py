"""Collects the nodes that cannot be compiled, to report them all at once."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

import onnx

from stridec.frontends.onnx.graph import format_truncated, get_node_name
from stridec.targets.errors import Error

_DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


class UnsupportedModelError(Error):
    """The model has nodes that cannot be compiled."""

    def __init__(self, message: str, needed_inputs: frozenset[str]) -> None:
        super().__init__(message)
        self.needed_inputs = needed_inputs  # the graph inputs whose values determine a shape


class UnsupportedNodes:
    def __init__(self) -> None:
        self._nodes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self.needed_inputs: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def add(self, node: onnx.NodeProto, reason: str = "") -> None:
        if node.op_type in _DATA_DEPENDENT:
            reason = "the shape of its result depends on the data"
        operator = f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)
        self._nodes[operator, reason or "not supported"].append(repr(get_node_name(node)))

    def make_error(self, cut: Sequence[str]) -> UnsupportedModelError:
        """Return the error that lists every node. `cut` names the last tensors that can be computed."""
        lines = ["the model has operators that cannot be compiled:"]
        for (operator, reason), nodes in self._nodes.items():
            lines.append(f"  {operator} at {format_truncated(nodes)}: {reason}")
        if cut:
            lines.append(f"To compile what comes before them, cut the graph with --outputs {shlex.join(map(str, cut))}")
        return UnsupportedModelError("\n".join(lines), frozenset(self.needed_inputs))
