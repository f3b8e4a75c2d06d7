"""Quantization, dequantization and integer operators. `integer_forms` handles float operators on quantized inputs."""

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.convolution import check_kernel_shape, convert_geometry
from stridec.frontends.onnx.registry import Ints, Node, operator
from stridec.frontends.onnx.scaled import Scaled, collapse_uniform, declare_zero_point
from stridec.frontends.onnx.values import Constant, Value, get_compute_dtype, get_value_dtype, get_value_shape
from stridec.ops import quantized
from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.reductions import reduce
from stridec.ops.stages import Shape, get_shape, normalize_axis
from stridec.targets.errors import Error

_CONSTANT_REMARK = "scales and zero points are constants"
_8BIT_DTYPES = ("int8", "uint8")


def _align_to_axis(parameter: np.ndarray, shape: Shape, axis: int, block_size: int = 0) -> np.ndarray:
    """Reshape a scale or zero point so that it broadcasts against `shape` along `axis`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis, len(shape))
    if block_size > 0 and parameter.shape == (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]):
        return np.take(parameter, np.arange(shape[axis]) // block_size, axis)
    if block_size or parameter.shape != (shape[axis],):
        raise Error(f"a scale or zero point of shape {parameter.shape} does not match axis {axis} of shape {shape}")
    return collapse_uniform(parameter.reshape([-1 if i == axis else 1 for i in range(len(shape))]))


def _require_8bit(*values: Value) -> None:
    if invalid := [get_value_dtype(value) for value in values if get_value_dtype(value) not in _8BIT_DTYPES]:
        raise Error(f"its operands must be int8 or uint8, not {invalid[0]}")


@operator("QuantizeLinear", remark=_CONSTANT_REMARK)
def quantize_linear(
    x: te.Tensor,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns only 8-bit floats
    node: Node,
) -> te.Tensor:
    if zero is None:
        zero = np.zeros((), get_compute_dtype(output_dtype) if output_dtype else "uint8")
    if (dtype := zero.dtype.name) not in (*_8BIT_DTYPES, "int16", "uint16"):
        raise Error(f"quantizing to {dtype} is not supported")
    scales, zeros = (_align_to_axis(array, get_shape(x), axis, block_size) for array in (scale, zero))
    divisors = node.declare_table("scale", scales.astype("float32"))
    x = elementwise("steps", lambda v, divisor: v.astype("float32") / divisor, x, divisors)
    point = declare_zero_point(zeros, node.to_tensor)
    if isinstance(point, int):
        return elementwise("quantize", lambda v: quantized.quantize(v, point, dtype), x)
    return elementwise("quantize", lambda v, z: quantized.quantize(v, z, dtype), x, point)


@operator("DequantizeLinear", remark=_CONSTANT_REMARK)
def dequantize_linear(
    x: Value,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,  # always a float type
) -> Scaled:
    if zero is None:
        zero = np.array(0)
    elif zero.dtype.name != get_value_dtype(x):
        raise Error(f"its zero point is {zero.dtype.name}, but its input is {get_value_dtype(x)}")
    scale, zero = (_align_to_axis(array, get_value_shape(x), axis, block_size) for array in (scale, zero))
    return Scaled(x, scale.astype("float64"), zero.astype("int64"))


def scaled_conv(
    node: Node, x: Scaled, w: Scaled, *, group: int = 1, kernel_shape: Ints | None = None, **geometry: Any
) -> Scaled | None:
    """Return the scaled int32 sums, or None if the scale varies along a reduction axis."""
    if not (x.is_activation and w.is_8bit) or any(max(array.shape[1:], default=1) > 1 for array in (w.scale, w.zero)):
        return None
    weights = node.to_tensor(w.integers)
    check_kernel_shape(weights, kernel_shape)
    operands = node.to_tensor(x.integers), int(x.zero), weights, declare_zero_point(w.zero, node.to_tensor)
    sums = quantized.conv(*operands, groups=group, **convert_geometry(**geometry))
    return Scaled(sums, x.scale * w.scale.reshape(w.scale.shape[:-1]))


def scaled_matmul(node: Node, a: Scaled, b: Scaled) -> Scaled | None:
    """Return the scaled int32 sums, or None if the scale varies along a reduction axis."""
    if not (a.is_activation and b.is_8bit):
        return None
    if any(array.ndim == 1 or max(array.shape[:-1], default=1) > 1 for array in (b.scale, b.zero)):
        return None
    scale, zero = (collapse_uniform(array.ravel()) for array in (b.scale, b.zero))
    operands = node.to_tensor(a.integers), int(a.zero), node.to_tensor(b.integers)
    return Scaled(quantized.matmul(*operands, declare_zero_point(zero, node.to_tensor)), a.scale * scale)


def _requantize(node: Node, sums: Scaled | None, scale: float, zero: np.ndarray) -> Value:
    if sums is None or not scale > 0 or zero.size != 1:
        raise Error("its input and its output must each have one positive scale and one zero point")
    _require_8bit(Constant.from_array("zero", zero))
    return sums.requantize(scale, zero.item(), zero.dtype.name, node.to_tensor)


@operator("QLinearConv", remark=_CONSTANT_REMARK)
def qlinear_conv(
    x: Value,
    x_scale: np.ndarray,
    x_zero: np.ndarray,
    w: Value,
    w_scale: np.ndarray,
    w_zero: np.ndarray,
    y_scale: float,
    y_zero: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Value:
    _require_8bit(x, w)
    operands = dequantize_linear(x, x_scale, x_zero), dequantize_linear(w, w_scale, w_zero, axis=0)
    sums = scaled_conv(node, *operands, **attributes)
    if sums and bias is not None:
        sums = replace(sums, offset=_align_to_axis(bias, get_value_shape(sums.integers), 1) * sums.scale)
    return _requantize(node, sums, y_scale, y_zero)


@operator("QLinearMatMul", remark=_CONSTANT_REMARK)
def qlinear_matmul(
    a: Value,
    a_scale: np.ndarray,
    a_zero: np.ndarray,
    b: Value,
    b_scale: np.ndarray,
    b_zero: np.ndarray,
    y_scale: float,
    y_zero: np.ndarray,
    *,
    node: Node,
) -> Value:
    _require_8bit(a, b)
    operands = dequantize_linear(a, a_scale, a_zero, axis=-2), dequantize_linear(b, b_scale, b_zero, axis=-1)
    return _requantize(node, scaled_matmul(node, *operands), y_scale, y_zero)


def _convert_zero_point(node: Node, zero: Value | None, shape: Shape) -> quantized.ZeroPoint:
    """Convert a zero point. A 1-D zero point is reshaped to `shape`."""
    if zero is None:
        return 0
    point = declare_zero_point(zero.array, node.to_tensor) if isinstance(zero, Constant) else zero
    if isinstance(point, int) or point.ndim != 1:
        return point
    return ops.reshape(point, shape if get_shape(point) != (1,) else ())


@operator("ConvInteger")
def conv_integer(
    x: te.Tensor,
    w: te.Tensor,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    node: Node,
    **geometry: Any,
) -> te.Tensor:
    _require_8bit(x, w)
    check_kernel_shape(w, kernel_shape)
    zeros = _convert_zero_point(node, x_zero, ()), _convert_zero_point(node, w_zero, (-1, *[1] * (w.ndim - 1)))
    return quantized.conv(x, zeros[0], w, zeros[1], groups=group, **convert_geometry(**geometry))


@operator("MatMulInteger")
def matmul_integer(
    a: te.Tensor, b: te.Tensor, a_zero: Value | None = None, b_zero: Value | None = None, *, node: Node
) -> te.Tensor:
    _require_8bit(a, b)
    return quantized.matmul(a, _convert_zero_point(node, a_zero, (-1, 1)), b, _convert_zero_point(node, b_zero, (-1,)))


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: te.Tensor) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    minimum, maximum = (reduce(reducer, x, range(x.ndim), keepdims=False) for reducer in (te.min, te.max))
    low = ops.clip(minimum, high=0)
    value_range = elementwise("range", lambda a, b: b - a, low, ops.clip(maximum, low=0))
    scale = elementwise("scale", lambda v: select(v > 0, v / 255, const_like(v, 1)), value_range)
    zero = elementwise("zero", lambda a, divisor: quantized.quantize(-a / divisor, 0, "uint8"), low, scale)
    y = elementwise("quantize", lambda v, s, z: quantized.quantize(v / s, z.astype("int32"), "uint8"), x, scale, zero)
    return y, scale, zero
