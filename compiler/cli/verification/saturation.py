"""Prevents ONNX Runtime's uint8 x int8 products from saturating at 16 bits, as they do on x86 without VNNI.

Its option `session.x64quantprecision` adds 128 to int8 weights and their zero points, and runs the uint8 x uint8
kernels. But it skips a second operand that is not constant, fails on a constant that two nodes share, and leaves
a product with int8 activations without a kernel. Only those models get the same exact shift as nodes.
"""

from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from stridec.frontends.onnx.graph import get_read_names

# The operand indices of the weights and of their zero point. Those of the activations are 0 and 2.
_WEIGHT_INDICES = {"MatMulInteger": (1, 3), "QGemm": (3, 5), "QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}
_OPTION = {"session.x64quantprecision": "1"}


def prevent_saturation(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return the model to run, which is `model` itself wherever the option suffices, and the session's options."""
    nodes = model.graph.node
    if not any(node.op_type in _WEIGHT_INDICES for node in nodes):
        return model, _OPTION
    graph = onnx.shape_inference.infer_shapes(model).graph
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    read_counts = Counter(name for node in nodes for name in get_read_names(node))
    convertible = {name for name in signed if read_counts[name] == 1} - {value.name for value in graph.input}
    values = (*graph.input, *graph.value_info, *graph.output)
    signed |= {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.INT8}

    weights: dict[int, set[str]] = {}  # by the index of each uint8 x int8 product
    has_signed_activations = False
    for index, node in enumerate(nodes):
        if node.op_type in _WEIGHT_INDICES:
            operands = {node.input[i] for i in _WEIGHT_INDICES[node.op_type] if i < len(node.input)} - {""}
            if signed.intersection(node.input[:3:2]):
                has_signed_activations = True
            elif operands & signed:
                weights[index] = operands
    shifted = [index for index, operands in weights.items() if has_signed_activations or operands - convertible]
    return _shift_weights(model, shifted) if shifted else model, {} if has_signed_activations else _OPTION


def _shift_weights(model: onnx.ModelProto, node_indices: list[int]) -> onnx.ModelProto:
    """Return a copy in which these nodes compute `(w + 128) - (zero_point + 128)` from uint8 operands."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    nodes, offset = result.graph.node, "stridec.unsigned/offset"
    for node_index in reversed(node_indices):
        node, added = nodes[node_index], []
        for index in _WEIGHT_INDICES[node.op_type]:
            node.input.extend([""] * (index + 1 - len(node.input)))
            name, total = f"stridec.unsigned/{node_index}/{index}", offset
            if node.input[index]:
                total = f"{name}/total"
                added.append(make_node("Cast", [node.input[index]], [f"{name}/wide"], to=TensorProto.INT32))
                added.append(make_node("Add", [f"{name}/wide", offset], [total]))
            added.append(make_node("Cast", [total], [name], to=TensorProto.UINT8))
            node.input[index] = name
        for new_node in reversed(added):
            nodes.insert(node_index, new_node)
    nodes.insert(0, make_node("Constant", [], [offset], value=onnx.numpy_helper.from_array(np.array(128, np.int32))))
    return result
