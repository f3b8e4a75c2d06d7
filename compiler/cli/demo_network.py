"""The network of `stridec demo`: a small image classifier with typical CNN layers."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

_IMAGE_SHAPE, _CLASS_COUNT = (1, 3, 224, 224), 1000


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def add_node(self, operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def add_weight(self, *shape: int) -> str:
        """Add a random initializer, scaled to preserve the variance of activations. Returns its name."""
        scale = np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1
        values = (scale * self._random.standard_normal(shape)).astype(np.float32)
        self.weights.append(onnx.numpy_helper.from_array(values, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def add_conv(self, x: str, channels: int, filters: int, kernel: int, stride: int = 1, group: int = 1) -> str:
        weights = self.add_weight(filters, channels // group, kernel, kernel), self.add_weight(filters)
        return self.add_node("Conv", x, *weights, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)

    def add_basic_block(self, x: str, channels: int, filters: int, stride: int) -> str:
        y = self.add_conv(self.add_node("Relu", self.add_conv(x, channels, filters, 3, stride)), filters, filters, 3)
        shortcut = x if stride == 1 else self.add_conv(x, channels, filters, 1, stride)
        return self.add_node("Relu", self.add_node("Add", y, shortcut))

    def add_inverted_block(self, x: str, channels: int, expanded_channels: int) -> str:
        y = self.add_node("Relu", self.add_conv(x, channels, expanded_channels, 1))
        y = self.add_node("Relu", self.add_conv(y, expanded_channels, expanded_channels, 3, group=expanded_channels))
        return self.add_node("Add", self.add_conv(y, expanded_channels, channels, 1), x)


def build_residual_network() -> onnx.ModelProto:
    graph = _GraphBuilder()
    x = graph.add_node("Relu", graph.add_conv("image", 3, 64, 7, stride=2))
    x = graph.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for channels, filters, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2)):
        x = graph.add_basic_block(x, channels, filters, stride)
    x = graph.add_inverted_block(x, 256, 512)
    x = graph.add_node("Flatten", graph.add_node("GlobalAveragePool", x))
    weights = graph.add_weight(_CLASS_COUNT, 256), graph.add_weight(_CLASS_COUNT)
    graph.add_node("Gemm", x, *weights, name="scores", transB=1)
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, _IMAGE_SHAPE)
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, (1, _CLASS_COUNT))
    network = helper.make_graph(graph.nodes, "demo", [image], [scores], graph.weights)
    return helper.make_model_gen_version(network, opset_imports=[helper.make_opsetid("", 17)])
