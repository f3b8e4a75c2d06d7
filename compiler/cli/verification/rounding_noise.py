"""Monte Carlo arithmetic: a copy of a model in which each rounding error that its types allow is drawn at random.

The copy only measures how far apart two correct results can be. Expected values never come from it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto

from stridec.frontends.onnx.graph import find_needed_nodes, get_read_names, get_subgraphs

FLOAT32_ERROR = 1e-5  # the relative error that one fp32 kernel may have
# ONNX Runtime computes sigmoid(x) as p(x) / q(x) + 0.5, so its error is absolute, however small the result.
# The largest over 4 million points of [-30, 30] is 1.7e-7; this is 4 ulps of a float32 in [0.5, 1).
SIGMOID_ERROR = 2.0**-22

_NARROW_ERRORS: dict[int, float] = {TensorProto.FLOAT16: 2.0**-10, TensorProto.BFLOAT16: 2.0**-7}  # 1 ulp
_FACTOR_ERRORS = {"fp32": 0, "tf32": 2.0**-10, "fp16": 2.0**-10, "bf16": 2.0**-7}  # 1 ulp, by `precision`

_CONTRACTIONS = {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
# All other operators move, select or compare values, which is exact.
_ROUNDING_OPERATORS = _CONTRACTIONS | {
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Pow", "Sqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Selu", "Sigmoid", "Swish"),
    *("Softmax", "LogSoftmax", "Softplus", "Softsign", "CumProd", "CumSum", "DFT", "STFT", "Col2Im"),
    *("AveragePool", "GlobalAveragePool", "LpPool", "GlobalLpPool", "GridSample", "AffineGrid", "RotaryEmbedding"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LRN"),
    *("LpNormalization", "MeanVarianceNormalization", "RMSNormalization"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum"),
    "ReduceSumSquare",
}
_CASTS = ("Cast", "CastLike")
_DISCONTINUOUS_OPERATORS = {
    *("Ceil", "Floor", "Round", "Sign", "Mod", "Hardmax", "Shrink", "ThresholdedRelu"),
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
# The index of the operand that holds the result's scale. In the other QLinear operators it follows the operands.
_SCALE_INDICES = {"QuantizeLinear": 1, "QLinearConcat": 0, "QLinearConv": 6, "QLinearMatMul": 6, "QGemm": 7}


class Source(Flag):
    """A cause of differences between two correct values of a tensor."""

    FLOAT32 = auto()  # fp32 rounding
    SIGMOID = auto()  # the reference's own approximation
    NARROW = auto()  # rounding to float16, bfloat16 or tf32
    QUANTIZER = auto()  # a value near a rounding tie of a quantizer
    DECISION = auto()  # a value near a discontinuity, as of ArgMax, TopK, Greater or Floor


class NoisyModel:
    """`model` computes the original's results plus noise, which is resampled on every run."""

    def __init__(self, original: onnx.ModelProto, input_names: Iterable[str], precision: str) -> None:
        self.model = onnx.inliner.inline_local_functions(original)
        graph = self.model.graph
        nodes = find_needed_nodes(graph, [value.name for value in graph.output])  # shape inference needs them in order
        graph.ClearField("node")
        graph.node.extend(nodes)
        self.model = onnx.shape_inference.infer_shapes(self.model)
        self.sources = dict.fromkeys(input_names, Source(0))  # of each tensor that depends on the inputs' values
        self._factor_error = _FACTOR_ERRORS[precision]
        self._types: dict[str, int] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._counter = itertools.count()
        self._instrument_graph(self.model.graph)
        self.model.graph.input.extend(
            onnx.helper.make_tensor_value_info(_get_switch_name(source), TensorProto.FLOAT, []) for source in Source
        )

    @staticmethod
    def make_switches(enabled: Source) -> dict[str, np.ndarray]:
        """Return the additional inputs of `model`, which enable the noise of the `enabled` sources."""
        return {_get_switch_name(source): np.array(source in enabled, np.float32) for source in Source}

    def _instrument_graph(self, graph: onnx.GraphProto) -> None:
        values = (*graph.input, *graph.value_info, *graph.output)
        self._types |= {value.name: value.type.tensor_type.elem_type for value in values}
        self._types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        outer_nodes, self._nodes = self._nodes, []
        for node in graph.node:
            if node.op_type not in ("Shape", "Size") and any(name in self.sources for name in get_read_names(node)):
                self._instrument_node(node)
            else:
                self._nodes.append(node)
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        self._nodes = outer_nodes

    def _instrument_node(self, node: onnx.NodeProto) -> None:
        inherited = self._merge_sources(get_read_names(node))
        for graph in get_subgraphs(node):
            self.sources |= {value.name: inherited for value in graph.input}
            self._instrument_graph(graph)
            inherited |= self._merge_sources(value.name for value in graph.output)
        for index, source, error in self._list_operand_errors(node):
            # A quantizer rounds whatever its operand is, and a scale of 2.0 has as many ties as any other.
            node.input[index] = self._perturb(node.input[index], source, error, source != Source.QUANTIZER)
            inherited |= source
        self._nodes.append(node)
        has_float_operand = any(self._is_float(name) for name in node.input if name in self.sources)
        for index, name in enumerate(node.output):
            self.sources[name] = inherited
            discretizes = has_float_operand and not self._is_float(name) and "QuantizeLinear" not in node.op_type
            if discretizes or node.op_type in _DISCONTINUOUS_OPERATORS or (node.op_type, index) == ("TopK", 1):
                self.sources[name] |= Source.DECISION
            if errors := list(self._list_result_errors(node, name)):
                node.output[index] = result = self._make_name()
                self._types[result] = self._types[name]
                for source, error in errors:
                    result = self._perturb(result, source, error, source != Source.SIGMOID)
                    self.sources[name] |= source
                self._nodes.append(onnx.helper.make_node("Identity", [result], [name]))

    def _list_operand_errors(self, node: onnx.NodeProto) -> Iterator[tuple[int, Source, float]]:
        """Yield the operand's index, the source and the relative error."""
        if node.op_type in _CONTRACTIONS:
            # A rounded sum of products is the exact sum for perturbed factors. This covers terms that cancel.
            for index, name in enumerate(node.input[: 3 if node.op_type in ("Attention", "GRU", "LSTM", "RNN") else 2]):
                if self._types.get(name) == TensorProto.FLOAT:
                    yield index, Source.FLOAT32, FLOAT32_ERROR
                if self._factor_error and self._is_float(name):
                    yield index, Source.NARROW, self._factor_error
        elif node.op_type == "DynamicQuantizeLinear":
            yield 0, Source.QUANTIZER, FLOAT32_ERROR
        elif node.op_type in _SCALE_INDICES or node.op_type.startswith("QLinear"):
            # Operands come as (tensor, scale, zero point), and the result's optional zero point is last.
            index = _SCALE_INDICES.get(node.op_type, 3 * ((len(node.input) - 1) // 3))
            if index < len(node.input) and node.input[index]:
                yield index, Source.QUANTIZER, FLOAT32_ERROR
                if narrow_error := _NARROW_ERRORS.get(self._types.get(node.input[index], 0)):
                    yield index, Source.QUANTIZER, narrow_error

    def _list_result_errors(self, node: onnx.NodeProto, name: str) -> Iterator[tuple[Source, float]]:
        interpolates = node.op_type in ("Resize", "Upsample") and any(
            attribute.name == "mode" and attribute.s != b"nearest" for attribute in node.attribute
        )
        rounds = node.op_type in _ROUNDING_OPERATORS or interpolates
        if node.op_type == "Sigmoid" and self._is_float(name):
            yield Source.SIGMOID, SIGMOID_ERROR
        if narrow_error := _NARROW_ERRORS.get(self._types.get(name, 0)):
            if rounds or node.op_type in (*_CASTS, "DequantizeLinear"):
                yield Source.NARROW, narrow_error
        elif rounds and self._types.get(name) == TensorProto.FLOAT:
            yield Source.FLOAT32, FLOAT32_ERROR

    def _perturb(self, name: str, source: Source, error: float, keeps_integers: bool) -> str:
        """Return the tensor `name` with uniform noise of at most `error`, which is relative except for a sigmoid.

        Masks, counts and coordinates are integers held in floats, and are exact. `keeps_integers` leaves them so.
        Only operators of opset 7 are used, and infinities are preserved.
        """
        element_type = self._types.get(name) or TensorProto.FLOAT
        value = self._emit("Cast", [name], to=TensorProto.FLOAT)
        noise = self._emit("RandomUniformLike", [value], low=-error, high=error, seed=self._make_seed())
        noise = self._emit("Mul", [noise, _get_switch_name(source)])
        if keeps_integers:
            is_inexact = self._emit("Greater", [value, self._emit("Floor", [value])])
            if source == Source.NARROW:  # every large value of a narrow type is an integer, exact or not
                is_large = self._emit("Greater", [self._emit("Abs", [value]), self._emit_constant(256)])
                is_inexact = self._emit("Or", [is_inexact, is_large])
            noise = self._emit("Mul", [noise, self._emit("Cast", [is_inexact], to=TensorProto.FLOAT)])
        if source == Source.SIGMOID:
            value = self._emit("Abs", [self._emit("Add", [value, noise])])
        else:
            value = self._emit("Mul", [value, self._emit("Add", [noise, self._emit_constant(1)])])
        result = self._emit("Cast", [value], to=element_type)
        self._types[result] = element_type
        return result

    def _merge_sources(self, names: Iterable[str]) -> Source:
        return reduce(or_, (self.sources[name] for name in names if name in self.sources), Source(0))

    def _is_float(self, name: str) -> bool:
        return self._types.get(name) in (TensorProto.FLOAT, TensorProto.DOUBLE, *_NARROW_ERRORS)

    def _emit(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        self._nodes.append(onnx.helper.make_node(op_type, inputs, [self._make_name()], **attributes))
        return self._nodes[-1].output[0]

    def _emit_constant(self, value: float) -> str:
        return self._emit("Constant", [], value=onnx.numpy_helper.from_array(np.array(value, np.float32)))

    def _make_name(self) -> str:
        return f"stridec.noise/{next(self._counter)}"

    def _make_seed(self) -> float:
        """ONNX Runtime's generator is linear, so that consecutive seeds would give correlated noise."""
        return float(np.random.default_rng(next(self._counter)).integers(1, 2**24))


def _get_switch_name(source: Source) -> str:
    return f"stridec.noise/{source.name}"
