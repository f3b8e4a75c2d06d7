"""Harness kernels: generate a candidate's inputs, flush the caches and check its result on the device, so that no
tensors are transferred in either direction.
"""

import numpy as np

from stridec.schedules import ir
from stridec.schedules.ir import Axis, Expr, Stage, Tensor
from stridec.targets.dtype import DType

_FLOATS_PER_CACHE_LINE = 16
_ZERO = ir.constant(0, DType.FLOAT32)


def define_random_fill(size: int, dtype: DType, zero_fraction: float) -> Stage:
    """Define pseudorandom data by hashing each index. Its inputs are a seed and a scale.

    Floats are uniform in [-scale, scale). A fraction `zero_fraction` of the elements is set to zero.
    """
    i, seed, scale = Axis("i", size), Tensor("seed", (1,), DType.UINT32), Tensor("scale", (1,), DType.FLOAT32)
    bits = ir.add(ir.cast(i.index, DType.UINT32), seed[0])
    bits = ir.multiply(bits, 0x1E3779B1)
    bits = ir.multiply(ir.binary("bit_xor", bits, ir.binary("shift_right", bits, 15)), 0x45D9F3B5)
    signed = ir.cast(bits, DType.INT32)
    if dtype.is_float:
        value = ir.multiply(ir.cast(signed, DType.FLOAT32), ir.multiply(scale[0], 2.0**-31))
    else:  # 0 to 3, since they may be indices
        value = ir.add(ir.cast(ir.binary("shift_right", bits, 30), DType.FLOAT32), ir.multiply(scale[0], 0))
    if zero_fraction:
        value = ir.select(ir.binary("lt", signed, round(2**32 * (zero_fraction - 0.5))), _ZERO, value)
    return ir.define_stage("noise", [i], ir.cast(value, dtype))


def define_cache_flush(size: int) -> Stage:
    """Define a stage that reads one element from each cache line of `size` floats."""
    line = Axis("line", size // _FLOATS_PER_CACHE_LINE)
    flush_buffer = Tensor("flush_buffer", (size,), DType.FLOAT32)
    return ir.define_stage("sink", [line], flush_buffer[line.index * _FLOATS_PER_CACHE_LINE])


def define_squared_error(size: int, dtype: DType) -> Stage:
    """Define the squared L2 distance of a result from the reference. Two NaNs or equal infinities count as 0."""
    i = Axis("i", size)
    result, reference = (ir.cast(Tensor(name, (size,), dtype)[i], DType.FLOAT32) for name in ("result", "reference"))
    are_both_nan = ir.all_of(ir.apply("isnan", result), ir.apply("isnan", reference))
    is_equal = ir.apply("or", ir.binary("eq", result, reference), are_both_nan)
    return _define_sum_of_squares(i, ir.select(is_equal, _ZERO, ir.subtract(result, reference)))


def define_squared_norm(size: int, dtype: DType) -> Stage:
    """Define the squared L2 norm of the reference's finite elements."""
    i = Axis("i", size)
    value = ir.cast(Tensor("reference", (size,), dtype)[i], DType.FLOAT32)
    is_finite = ir.binary("lt", ir.apply("fabs", value), np.inf)
    return _define_sum_of_squares(i, ir.select(is_finite, value, _ZERO))


def _define_sum_of_squares(axis: Axis, value: Expr) -> Stage:
    return ir.define_stage("total", [Axis("one", 1)], ir.reduce_over("add", [axis], ir.multiply(value, value)))
