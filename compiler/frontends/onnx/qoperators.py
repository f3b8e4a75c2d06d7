"""Rewrites the com.microsoft operators of ONNX Runtime's QOperator format into QDQ form."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from stridec.frontends.onnx.graph import get_node_name
from stridec.frontends.onnx.schemas import read_attributes

_OPSET = 13  # the first with per-channel scales
_WRAPPED = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
_OPERATORS = {f"QLinear{name}": name for name in _WRAPPED} | {"QGemm": "Gemm"}


def is_qoperator(node: onnx.NodeProto) -> bool:
    is_supported = node.domain == "com.microsoft" and node.op_type in _OPERATORS
    return is_supported and not read_attributes(node).get("channels_last")


def convert_to_qdq(node: onnx.NodeProto, get_dtype: Callable[[str], str]) -> tuple[onnx.GraphProto, int]:
    """Return the equivalent QDQ graph, which uses the node's tensor names, and its opset."""
    op_type, attributes, (result,) = _OPERATORS[node.op_type], read_attributes(node), node.output
    opset = attributes.pop("opset", _OPSET)
    attributes.pop("channels_last", None)

    # Each operand is followed by its scale and zero point. The output's scale and zero point are first or last.
    names = list(node.input)
    nodes: list[onnx.NodeProto] = []

    def add_node(node_type: str, inputs: list[str], **keywords: Any) -> str:
        nodes.append(make_node(node_type, inputs, [f"{result}/{len(nodes)}"], get_node_name(node), **keywords))
        return nodes[-1].output[0]

    if op_type == "Gemm":
        bias, *output_names = [*names[6:], "", "", ""][:3]
        operands = [
            add_node("DequantizeLinear", names[:3]),
            add_node("DequantizeLinear", names[3:6], axis=0 if attributes.get("transB") else 1),
        ]
        if bias:
            operands.append(add_node("DequantizeLinear", [bias, add_node("Mul", names[1:5:3])], axis=-1))
            attributes["beta"] = attributes.get("alpha", 1.0)
    else:
        end = 3 * ((len(names) - 1) // 3)
        output_names, triples = (names[:2], names[2:]) if op_type == "Concat" else (names[end:], names[:end])
        operands = [add_node("DequantizeLinear", triples[i : i + 3]) for i in range(0, len(triples), 3)]
    dequantized = add_node(op_type, operands, **attributes)
    scale, zero = [*output_names, ""][:2]
    if scale and not zero:  # the result has the type of the operands, whereas QuantizeLinear's default is uint8
        zero = add_node("Constant", [], value=onnx.numpy_helper.from_array(np.zeros((), get_dtype(nodes[0].input[0]))))
    output = add_node("QuantizeLinear", [dequantized, scale, zero]) if scale else dequantized
    return onnx.helper.make_graph(nodes, op_type, [], [onnx.ValueInfoProto(name=output)]), opset
