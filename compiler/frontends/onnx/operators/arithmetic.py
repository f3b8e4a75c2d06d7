"""Elementwise arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable

from tvm import te, tirx

from stridec.frontends.onnx.registry import Node, lookup_option, operator
from stridec.frontends.onnx.values import WIDENED_TYPES, Constant, Value, get_compute_dtype, get_value_dtype
from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.rounding import round_to_dtype
from stridec.ops.stages import Expr, get_dtype, get_expr_dtype, is_float, require_float_dtype, require_same_dtype
from stridec.targets.errors import Error


def _sign(v: Expr) -> Expr:
    non_positive = v if str(v.ty.dtype).startswith("u") else select(v < const_like(v, 0), const_like(v, -1), v)
    return select(v > const_like(v, 0), const_like(v, 1), non_positive)


_FLOAT_OPERATORS = {
    "Acos": te.acos,
    "Acosh": te.acosh,
    "Asin": te.asin,
    "Asinh": te.asinh,
    "Atan": te.atan,
    "Atanh": te.atanh,
    "Ceil": te.ceil,
    "Cos": te.cos,
    "Cosh": te.cosh,
    "Erf": te.erf,
    "Exp": te.exp,
    "Expm1": lambda v: select(te.abs(v) < 1, te.sinh(v * 0.5) * te.exp(v * 0.5) * 2, te.exp(v) - 1),
    "Floor": te.floor,
    "IsNaN": te.isnan,
    "Log": te.log,
    "Log1p": tirx.log1p,
    "Reciprocal": lambda v: 1 / v,
    "Round": te.nearbyint,
    "Sin": te.sin,
    "Sinh": te.sinh,
    "Sqrt": te.sqrt,
    "Tan": te.tan,
}
_SAME_DTYPE_OPERATORS = {
    "Abs": te.abs,
    "Add": lambda a, b: a + b,
    "And": tirx.And,
    "BitwiseAnd": tirx.bitwise_and,
    "BitwiseNot": tirx.bitwise_not,
    "BitwiseOr": tirx.bitwise_or,
    "BitwiseXor": tirx.bitwise_xor,
    "Div": te.div,
    "Equal": tirx.EQ,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Max": lambda *values: functools.reduce(te.max, values),
    "Mean": lambda *values: sum(values[1:], values[0]) / len(values),
    "Min": lambda *values: functools.reduce(te.min, values),
    "Mul": lambda a, b: a * b,
    "Neg": lambda v: -v,
    "Not": tirx.Not,
    "Or": tirx.Or,
    "Sign": _sign,
    "Sub": lambda a, b: a - b,
    "Sum": lambda *values: sum(values[1:], values[0]),
    "Xor": tirx.NE,
}


def _register_operator(name: str, function: Callable[..., Expr], check: Callable[..., str]) -> None:
    @operator(name)
    def convert(*operands: te.Tensor) -> te.Tensor:
        check(name, *operands)
        return elementwise(name.lower(), function, *operands)


for _table, _check in ((_FLOAT_OPERATORS, require_float_dtype), (_SAME_DTYPE_OPERATORS, require_same_dtype)):
    for _name, _function in _table.items():
        _register_operator(_name, _function, _check)


def raise_to_power(v: Expr, exponent: float) -> Expr:
    """Return `v ** exponent`, avoiding a call to `pow` for the exponents common in networks."""
    if exponent < 0 and -exponent in (0.5, 0.75, 1, 2) and get_expr_dtype(v).is_float:
        return 1 / raise_to_power(v, -exponent)
    if exponent in (1, 2, 3, 4):
        return math.prod([v] * (int(exponent) - 1), start=v)
    if exponent == 0.5:
        return te.sqrt(v)
    if exponent == 0.75:
        return te.sqrt(v) * te.sqrt(te.sqrt(v))
    return te.power(v, const_like(v, exponent))


@operator("Pow")
def power(x: te.Tensor, y: Value, *, node: Node) -> te.Tensor:
    base = x if is_float(x) else cast(x, "float64")
    if isinstance(y, Constant) and math.prod(y.shape) == 1 and len(y.shape) <= x.ndim:
        exponent = y.array.item()
        return cast(elementwise("power", lambda v: raise_to_power(v, exponent), base), get_dtype(x))
    return cast(elementwise("power", te.power, base, cast(node.to_tensor(y), get_dtype(base))), get_dtype(x))


@operator("Mod")
def mod(x: te.Tensor, y: te.Tensor, *, fmod: int = 0) -> te.Tensor:
    def remainder(a: Expr, b: Expr) -> Expr:
        if not get_expr_dtype(a).is_float:
            return (te.truncmod if fmod else te.floormod)(a, b)
        truncated = te.fmod(a, b)
        signs_differ = te.any(te.all(truncated < 0, b > 0), te.all(truncated > 0, b < 0))
        return truncated if fmod else select(signs_differ, truncated + b, tirx.copysign(truncated, b))

    require_same_dtype("Mod", x, y)
    return elementwise("mod", remainder, x, y)


@operator("BitShift")
def bit_shift(x: te.Tensor, y: te.Tensor, *, direction: str) -> te.Tensor:
    max_shift = require_same_dtype("BitShift", x, y).bits - 1
    shift = lookup_option("direction", direction, {"LEFT": tirx.shift_left, "RIGHT": tirx.shift_right})

    def shift_value(v: Expr, count: Expr) -> Expr:
        limit = const_like(v, max_shift)
        in_range = te.all(count >= const_like(v, 0), count <= limit)
        return select(in_range, shift(v, count & limit), shift(shift(v, limit), const_like(v, 1)))

    return elementwise("shift", shift_value, x, y)


@operator("IsInf")
def is_inf(x: te.Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> te.Tensor:
    infs = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    false = te.const(False, "bool")
    return elementwise("is_inf", lambda v: te.any(false, *(v.equal(const_like(v, inf)) for inf in infs)), x)


@operator("Where")
def where(condition: te.Tensor, x: te.Tensor, y: te.Tensor) -> te.Tensor:
    require_same_dtype("Where", x, y)
    if get_dtype(condition) != "bool":
        raise Error(f"its condition must be bool, not {get_dtype(condition)}")
    return elementwise("where", select, condition, x, y)


@operator("Cast", remark="float16 and bfloat16 results are rounded, and then held as float32")
def cast_to(x: te.Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> te.Tensor:
    dtype = get_compute_dtype(to)  # the other attributes concern only 8-bit floats
    return round_to_dtype(x, WIDENED_TYPES[to]) if to in WIDENED_TYPES else cast(x, dtype)


@operator("CastLike", remark="as Cast")
def cast_like(x: te.Tensor, other: Value, *, saturate: int = 1, round_mode: str = "up") -> te.Tensor:
    return cast(x, get_value_dtype(other))
