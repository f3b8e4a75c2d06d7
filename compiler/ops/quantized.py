"""Arithmetic on quantized integers, each of which represents `(integer - zero) * scale`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import te, tirx

from stridec.ops import linear
from stridec.ops.convolution import correlate
from stridec.ops.elementwise import elementwise, full
from stridec.ops.movement import reshape
from stridec.ops.stages import Expr, declare_stage, get_dtype, get_shape, replace_at
from stridec.schedules.ir.tvm_names import EXTERNS

type ZeroPoint = int | te.Tensor  # a tensor broadcasts against the integers


def subtract_zero_point(v: Expr, zero: Expr) -> Expr:
    return v.astype("int32") - zero


def quantize(scaled: Expr, zero: Expr, dtype: str, low: float = -np.inf, high: float = np.inf) -> Expr:
    """Clip `scaled` to [low, high], round half to even and add `zero`, saturating. NaN gives an unspecified integer."""
    with np.errstate(over="ignore"):
        bounds = [te.const(float(np.float32(bound)), "float32") for bound in (low, high)]
    return tirx.call_pure_extern(dtype, EXTERNS["quantize"], scaled, zero, *bounds)


def make_zero_point_sum(zero: int) -> Callable[..., Expr]:
    """Return a reducer like `te.sum` that subtracts the zero point `zero` from each element."""
    return lambda v, axis: te.sum(subtract_zero_point(v, zero), axis=axis)


def conv(x: te.Tensor, x_zero: ZeroPoint, w: te.Tensor, w_zero: ZeroPoint, *, groups: int, **window: Any) -> te.Tensor:
    """Return the exact int32 sums. Padding reads as `x_zero`, and `w_zero` may be [filters, 1, ...]."""
    filters, depth, *kernel = get_shape(w)
    zero, (weights, weight_zero) = x_zero if isinstance(x_zero, int) else 0, _convert_to_signed(w, w_zero)
    correlate_x = partial(correlate, x=x, groups=groups, channels_last=False, fill=x_zero, **window)
    sums = correlate_x(w=weights, term=_make_product_term(zero))
    if weight_zero is not None:
        windows = correlate_x(w=_declare_ones(groups, depth, *kernel), term=lambda v, _: subtract_zero_point(v, zero))
        window_sums = declare_stage(
            "windows", get_shape(sums), lambda i: windows(*replace_at(i, 1, i[1] // (filters // groups)))
        )
        sums = _subtract_product(sums, window_sums, reshape(weight_zero, (-1, *(1 for _ in kernel))))
    if isinstance(x_zero, int):
        return sums
    ones = _declare_ones(1, groups * depth, *kernel)
    return _subtract_product(sums, x_zero, conv(ones, 0, w, w_zero, groups=groups, stride=1, padding=0, dilation=1))


def matmul(a: te.Tensor, a_zero: ZeroPoint, b: te.Tensor, b_zero: ZeroPoint) -> te.Tensor:
    """Return the exact int32 sums. `a_zero` may be per row, and `b_zero` per column."""
    zero, (weights, weight_zero) = a_zero if isinstance(a_zero, int) else 0, _convert_to_signed(b, b_zero)
    sums, depth = linear.contract(a, weights, _make_product_term(zero)), get_shape(a)[-1]
    if weight_zero is not None:
        rows = linear.contract(a, _declare_ones(*(depth, 1)[: b.ndim]), lambda v, _: subtract_zero_point(v, zero))
        sums = _subtract_product(sums, rows, weight_zero)
    if isinstance(a_zero, int):
        return sums
    return _subtract_product(sums, a_zero, matmul(_declare_ones(*(1, depth)[-a.ndim :]), 0, b, b_zero))


def _make_product_term(zero: int) -> Callable[[Expr, Expr], Expr]:
    return lambda v, weight: subtract_zero_point(v, zero) * weight.astype("int32")


def _declare_ones(*shape: int) -> te.Tensor:
    return full(shape, np.int8(1))


def _subtract_product(sums: te.Tensor, first: te.Tensor, second: te.Tensor) -> te.Tensor:
    """Return `sums - first * second`: a zero point factors out of a sum, times the sum of the other operand."""
    return elementwise("zero_point_correction", lambda total, u, v: total - u.astype("int32") * v, sums, first, second)


def _convert_to_signed(w: te.Tensor, zero: ZeroPoint) -> tuple[te.Tensor, te.Tensor | None]:
    """Return `w` as int8, and its zero point as int32, or None if that is 0."""
    shift = 128 if get_dtype(w) == "uint8" else 0
    if shift:
        w = elementwise("signed", lambda v: subtract_zero_point(v, shift).astype("int8"), w)
    if isinstance(zero, int):
        return w, None if zero == shift else full((), np.int32(zero - shift))
    return w, elementwise("zero", lambda z: subtract_zero_point(z, shift), zero)
