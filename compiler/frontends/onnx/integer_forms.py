"""Integer implementations of operators with quantized inputs.

A QDQ model declares each layer in float, between a DequantizeLinear and a QuantizeLinear. Each function here
takes the node's inputs and attributes, and returns None to fall back to the float operator.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from stridec import ops
from stridec.frontends.onnx.operators import OPERATORS
from stridec.frontends.onnx.operators.convolution import CHANNELS_FIRST, make_onnx_window
from stridec.frontends.onnx.operators.quantization import scaled_conv, scaled_matmul
from stridec.frontends.onnx.registry import Ints, Node
from stridec.frontends.onnx.scaled import Scaled, collapse_uniform
from stridec.frontends.onnx.values import Constant, get_value_shape
from stridec.ops import quantized, reductions
from stridec.ops.elementwise import broadcast_shapes, elementwise
from stridec.ops.pooling import pool

# These need no integer form: they read and write 8-bit integers, and rescale in registers like any requantization.
RESCALING_OPERATORS = ("Concat", "QuantizeLinear", "Shape", "Size")

_SELECTORS = "DepthToSpace Flatten GlobalMaxPool MaxPool Reshape Slice SpaceToDepth Split Squeeze Transpose Unsqueeze"


def _select_elements(op_type: str, node: Node, x: Any, *others: Any, **attributes: Any) -> Any:
    """Apply an operator that only selects or moves elements directly to the integers."""
    if not _is_activation(x) or any(isinstance(value, Scaled) for value in others):
        return None
    if op_type == "MaxPool" and node.output_count > 1:
        return None
    results = OPERATORS[op_type](node, [x.integers, *others], attributes)
    return tuple(replace(x, integers=value) for value in (results if isinstance(results, tuple) else [results]))


def _quantize(node: Node, x: Any, scale: Any, zero: Any = None, **_: Any) -> Any:
    if not (isinstance(x, Scaled) and _is_scalar(scale) and _is_scalar(zero) and scale.array.item() > 0):
        return None
    if isinstance(x.integers, Constant) or zero.dtype not in ("int8", "uint8"):
        return None
    return x.requantize(scale.array.item(), zero.array.item(), zero.dtype, node.to_tensor)


def _clip(node: Node, x: Any, min: Any = -math.inf, max: Any = math.inf) -> Scaled | None:
    bounds = [v.array.item() if _is_scalar(v) else v for v in (min, max)]
    low, high = (default if v is None else v for v, default in zip(bounds, (-math.inf, math.inf), strict=True))
    if not (isinstance(low, float) and isinstance(high, float) and low <= high) or x.is_clipped:
        return None
    return replace(x, low=low, high=high)


def _add(node: Node, a: Any, b: Any) -> Scaled | None:
    """Add in units of the scale of `a`, which takes one multiply-add."""
    if not (_is_activation(a) and _is_activation(b)):
        return None
    operands = (x.rescale("steps", a.scale.item(), node.to_tensor) for x in (b, a))
    return Scaled(elementwise("add", lambda u, v: u + v, *operands), a.scale)


def _conv(node: Node, x: Any, w: Any, bias: Any = None, **attributes: Any) -> Any:
    sums = scaled_conv(node, x, w, **attributes) if isinstance(x, Scaled) and isinstance(w, Scaled) else None
    if sums is None or bias is None:
        return sums
    shape, bias_array = get_value_shape(sums.integers), _get_constant_array(node, bias)
    if bias_array is None or bias_array.shape != shape[1:2]:
        return None
    return replace(sums, offset=bias_array.reshape(-1, *(1 for _ in shape[2:])))


def _matmul(node: Node, a: Any, b: Any) -> Scaled | None:
    return scaled_matmul(node, a, b) if isinstance(a, Scaled) and isinstance(b, Scaled) else None


def _gemm(
    node: Node, a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Scaled | None:
    if not all(isinstance(x, Scaled) and x.is_8bit and len(get_value_shape(x.integers)) == 2 for x in (a, b)):
        return None
    sums = _matmul(node, _transpose(node, a) if transA else a, _transpose(node, b) if transB else b)
    bias_array = np.array(0.0) if c is None else _get_constant_array(node, c)
    if sums is None or bias_array is None:
        return None
    shape = get_value_shape(sums.integers)
    broadcasts = broadcast_shapes(shape, bias_array.shape) == shape
    return replace(sums, scale=sums.scale * alpha, offset=bias_array * beta) if broadcasts else None


def _transpose(node: Node, x: Scaled) -> Scaled:
    return Scaled(ops.transpose(node.to_tensor(x.integers), [1, 0]), x.scale.T, x.zero.T)


def _global_average_pool(node: Node, x: Scaled) -> Scaled | None:
    if not x.is_activation:
        return None
    integers = node.to_tensor(x.integers)
    sizes = CHANNELS_FIRST.get_extents("global_avg_pool", integers)[2]
    reducer = quantized.make_zero_point_sum(int(x.zero))
    sums = reductions.reduce(reducer, integers, range(2, integers.ndim), keepdims=True)
    return Scaled(sums, x.scale / math.prod(sizes)) if math.prod(sizes) < 2**23 else None  # else int32 overflows


def _average_pool(
    node: Node, x: Scaled, *, kernel_shape: Ints, count_include_pad: int = 0, **geometry: Any
) -> Scaled | None:
    if not x.is_activation:
        return None
    integers, zero = node.to_tensor(x.integers), int(x.zero)
    window = make_onnx_window(integers, kernel_shape, **geometry)
    sums = pool("window_sum", quantized.make_zero_point_sum(zero), integers, window, CHANNELS_FIRST, zero)
    counts = []
    for axis, (before, after) in enumerate(window.padding):
        starts, taps = np.ogrid[: window.output_sizes[axis], : window.kernel[axis]]
        positions = starts * window.stride[axis] + taps * window.dilation[axis] - before
        low, high = (-before, after) if count_include_pad else (0, 0)
        counts.append(np.sum((low <= positions) & (positions < window.sizes[axis] + high), axis=1))
    return Scaled(sums, collapse_uniform(x.scale / np.maximum(1, reduce(np.multiply.outer, counts))))


def _is_activation(value: Any) -> bool:
    return isinstance(value, Scaled) and value.is_activation


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Constant) and math.prod(value.shape) == 1


def _get_constant_array(node: Node, value: Any) -> np.ndarray | None:
    value = value.dequantize(node.to_tensor) if isinstance(value, Scaled) else value
    return value.array.astype("float64") if isinstance(value, Constant) else None


INTEGER_FORMS: dict[str, Callable[..., Any]] = {
    **{op_type: partial(_select_elements, op_type) for op_type in _SELECTORS.split()},
    "Add": _add,
    "AveragePool": _average_pool,
    "Clip": _clip,
    "Conv": _conv,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_average_pool,
    "Identity": lambda node, x: x,
    "MatMul": _matmul,
    "QuantizeLinear": _quantize,
    "Relu": partial(_clip, min=0.0),
}
