"""Rounding to the 16-bit floating-point types, with the result kept in float32."""

import math

import ml_dtypes
import numpy as np
from tvm import te, tirx

from stridec.frontends.te.reader import DEFINITION_TAG
from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.stages import Expr, get_dtype, tag_stage


def round_to_dtype(x: te.Tensor, dtype: str) -> te.Tensor:
    """Round to the nearest `dtype` value, ties to even, overflowing to infinity. The gradient is the identity."""
    x = x if get_dtype(x) == "float32" else cast(x, "float64")  # through float32, the value would be rounded twice
    source, target = np.finfo(get_dtype(x)), ml_dtypes.finfo(dtype)
    dropped_bits, bits_dtype = source.nmant - target.nmant, f"uint{source.bits}"

    def round_element(v: Expr) -> Expr:
        magnitude = te.abs(v)
        bits = tirx.reinterpret(bits_dtype, magnitude)
        shift, last_bit = const_like(bits, dropped_bits), const_like(bits, 1)
        bias = const_like(bits, (1 << dropped_bits - 1) - 1) + (bits >> shift & last_bit)
        rounded = tirx.reinterpret(get_dtype(x), (bits + bias) >> shift << shift)
        if target.minexp > source.minexp:  # the subnormal values of `dtype` are evenly spaced
            spacing = float(target.smallest_subnormal)
            subnormal = te.nearbyint(magnitude * const_like(v, 1 / spacing)) * const_like(v, spacing)
            rounded = select(magnitude < const_like(v, float(target.smallest_normal)), subnormal, rounded)
        rounded = select(rounded > const_like(v, float(target.max)), const_like(v, math.inf), rounded)
        sign = tirx.reinterpret(bits_dtype, v) ^ bits
        signed = tirx.reinterpret(get_dtype(x), tirx.reinterpret(bits_dtype, rounded) | sign)
        return select(te.isnan(v), v, signed).astype("float32")

    identity = elementwise("round", lambda v: v.astype("float32"), x)
    return tag_stage(elementwise("round", round_element, x), DEFINITION_TAG, definition=identity)
