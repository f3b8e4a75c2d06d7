"""Vectorizable approximations of float32 functions, since libm calls are scalar.

Literal coefficients are minimax fits of the relative error. With rounding, each function is within 1e-6,
except in the far negative tail of the sigmoid, where it is within 3e-6.
"""

import math
from collections.abc import Callable, Sequence, Set
from functools import partial, reduce

from stridec.schedules.emit.arithmetic import is_scalar_only
from stridec.schedules.ir import (
    Apply,
    Expr,
    add,
    all_of,
    apply,
    binary,
    cast,
    constant,
    divide,
    find_nodes,
    multiply,
    select,
    subtract,
)
from stridec.targets.dtype import DType

# Floats from 2**23 to 2**24 are 1 apart, so adding this rounds half to even and leaves the integer in the low bits.
ROUNDING_BIAS = 1.5 * 2**23
_LOG2_E = 1.44269504
_LN2_SPLIT = 0.693359375, -2.12194440e-4  # the first part times any exponent is exact
_BIAS = 127
_MIN_EXP_ARGUMENT = -104  # its exponential rounds to 0
_EXP = (1.0, 0.999999707, 0.499991483, 0.166676376, 0.0418981001, 0.00829028322)  # for |r| <= ln(2) / 2
_INVERSE_TAU_CHUNKS = tuple(  # 1 / 2π in 28-bit chunks, then the remainder
    int(digits, 16) / 16 ** (7 * number + len(digits))
    for number, digits in enumerate(("28BE60D", "B939105", "4A7F09D", "5F47D4D", "377036D", "8A5664F10E4107"))
)


def _float(number: float) -> Expr:
    return constant(number, DType.FLOAT32)


def clip(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return binary("min", binary("max", x, low), high)


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    *others, highest = coefficients
    total: Expr = constant(highest, x.dtype)
    return reduce(lambda accumulator, term: add(multiply(accumulator, x), term), reversed(others), total)


def _to_bits(x: Expr) -> Expr:
    return apply("reinterpret", x, dtype=DType.INT32)


def _from_exponent(biased: Expr) -> Expr:
    """Return the power of two whose exponent field is the low bits of `biased`."""
    return apply("reinterpret", binary("shift_left", biased, 23), dtype=DType.FLOAT32)


def _decompose_exp(x: Expr, bias: int, scale: float = 1, ln2: Sequence[float] = _LN2_SPLIT) -> tuple[Expr, Expr]:
    """Return n + `bias` in an integer's low bits, and exp(r) * `scale`, where x = n * ln(2) + r."""
    shifted = add(multiply(x, _LOG2_E), ROUNDING_BIAS + bias)
    n = subtract(shifted, ROUNDING_BIAS + bias)
    r = reduce(lambda remainder, part: add(multiply(n, -part), remainder), ln2, x)
    return _to_bits(shifted), _evaluate_polynomial(r, [coefficient * scale for coefficient in _EXP])


def _exp(x: Expr) -> Expr:
    """Apply 2^n as two factors, to cover denormals and the largest floats."""
    biased, fraction = _decompose_exp(clip(x, _MIN_EXP_ARGUMENT, 89), 2 * _BIAS)
    half = binary("bit_and", binary("shift_left", biased, 22), 0x7F800000)  # an exponent field
    halves = half, subtract(binary("shift_left", biased, 23), half)
    first, second = (apply("reinterpret", field, dtype=DType.FLOAT32) for field in halves)
    return multiply(multiply(fraction, first), second)


def _exp_nonpositive(x: Expr, ln2: Sequence[float] = _LN2_SPLIT) -> Expr:
    """Scale by 2^(n + 32), which is a normal number even where the result is denormal."""
    biased, fraction = _decompose_exp(binary("max", x, _MIN_EXP_ARGUMENT), _BIAS + 32, 2.0**-32, ln2)
    return multiply(fraction, _from_exponent(biased))


def _sigmoid(x: Expr) -> Expr:
    """1 / (1 + 2^n * 2^f), where 2^f is (p + f) / (p - f), so that one division serves both fractions."""
    x = clip(x, -88.7, 87)  # n is then 128 at most, and an infinite 2^n gives exactly 0
    shifted = add(multiply(x, -_LOG2_E), ROUNDING_BIAS + _BIAS)
    f = add(multiply(x, -_LOG2_E), subtract(_float(ROUNDING_BIAS + _BIAS), shifted))
    p = _evaluate_polynomial(multiply(f, f), (2.88540813, 0.115236035))
    return divide(subtract(p, f), add(multiply(add(p, f), _from_exponent(_to_bits(shifted))), subtract(p, f)))


def _decompose_log(x: Expr) -> tuple[Expr, Expr]:
    """Return n and m such that a positive `x` is 2^n * m, with m between sqrt(1/2) and sqrt(2)."""
    is_denormal = binary("lt", x, 2.0**-126)
    bits = _to_bits(select(is_denormal, multiply(x, 2.0**24), x))
    exponent = binary("shift_right", subtract(bits, 0x3F3504F3), 23)  # the bits of sqrt(1/2)
    m = apply("reinterpret", subtract(bits, binary("shift_left", exponent, 23)), dtype=DType.FLOAT32)
    return subtract(cast(exponent, DType.FLOAT32), select(is_denormal, _float(24), _float(0))), m


def _log_series(n: Expr, m: Expr, term_count: int) -> Expr:
    """log(2^n * m) = n * ln(2) + 2 * atanh((m - 1) / (m + 1))."""
    ratio = divide(subtract(m, 1), add(m, 1))
    series = _evaluate_polynomial(multiply(ratio, ratio), [2 / (2 * term + 1) for term in range(term_count)])
    return add(multiply(ratio, series), multiply(n, math.log(2)))


def _log(x: Expr) -> Expr:
    result = select(binary("lt", x, math.inf), _log_series(*_decompose_log(x), 5), x)
    return select(binary("le", x, 0), select(binary("eq", x, 0), _float(-math.inf), _float(math.nan)), result)


def _log1p(x: Expr) -> Expr:
    """Return log(1 + x), with a first-order correction for the rounding error of 1 + x."""
    rounded = add(x, 1)
    correction = divide(subtract(x, subtract(rounded, 1)), rounded)
    return add(_log(rounded), select(apply("isnan", correction), _float(0), correction))


def _remainder(x: Expr) -> Expr:
    """Return `x` minus the nearest integer, in [-1/2, 1/2]."""
    return subtract(x, apply("nearbyint", x))


def _exp_float64(x: Expr) -> Expr:
    """Return exp(x) to 1e-11, for a float64 `x` within ±700."""
    rounder = 1.5 * 2**52 + 1023  # with the exponent's bias
    shifted = add(multiply(x, 1 / math.log(2)), rounder)
    r = add(multiply(subtract(shifted, rounder), -math.log(2)), x)
    scale = binary("shift_left", apply("reinterpret", shifted, dtype=DType.UINT64), 52)
    series = _evaluate_polynomial(r, [1 / math.factorial(power) for power in range(10)])
    return multiply(series, apply("reinterpret", scale, dtype=DType.FLOAT64))


def _pow(x: Expr, y: Expr) -> Expr:
    """exp(y * log|x|), in float64, so that 10^2 is exactly 100. The special cases are those of C."""
    abs_x = apply("fabs", x)
    n, m = _decompose_log(abs_x)
    n = select(binary("eq", abs_x, 0), _float(-math.inf), select(binary("lt", abs_x, math.inf), n, abs_x))
    logarithm = _log_series(cast(n, DType.FLOAT64), cast(m, DType.FLOAT64), 6)
    argument = clip(multiply(cast(y, DType.FLOAT64), logarithm), -200, 200)
    result = cast(_exp_float64(argument), DType.FLOAT32)
    is_one = apply("or", binary("eq", y, 0), all_of(binary("eq", abs_x, 1), apply("eq", y, y)), binary("eq", x, 1))
    result = select(is_one, _float(1), result)

    is_odd = binary("eq", apply("fabs", _remainder(multiply(y, 0.5))), 0.5)
    result = select(all_of(binary("lt", _to_bits(x), 0), is_odd), multiply(result, -1), result)
    is_fractional = all_of(apply("lt", _float(0), apply("fabs", _remainder(y))), binary("lt", abs_x, math.inf))
    return select(all_of(binary("lt", x, 0), is_fractional), _float(math.nan), result)


def _sin(phase: float, x: Expr) -> Expr:
    """Return sin(x + 2π * phase). x times each chunk of 1 / 2π is exact in float64, so any x is reduced exactly."""
    first, *others, rest = (multiply(cast(x, DType.FLOAT64), chunk) for chunk in _INVERSE_TAU_CHUNKS)
    periods = _remainder(reduce(add, [*map(_remainder, others), rest], add(_remainder(first), phase)))
    half = select(binary("lt", periods, 0), constant(-0.5, DType.FLOAT64), constant(0.5, DType.FLOAT64))
    r = cast(select(binary("lt", apply("fabs", periods), 0.25), periods, subtract(half, periods)), DType.FLOAT32)
    series = [(-1) ** term * math.tau ** (2 * term + 1) / math.factorial(2 * term + 1) for term in range(6)]
    result = multiply(r, _evaluate_polynomial(multiply(r, r), series))
    return result if phase else select(binary("lt", apply("fabs", x), 2.0**-12), x, result)


def _atan(x: Expr) -> Expr:
    """Evaluate a series around the nearest of 0, π/4 and π/2."""
    abs_x = apply("fabs", x)
    is_small = binary("lt", abs_x, math.tan(math.pi / 8))
    is_large = apply("lt", _float(math.tan(3 * math.pi / 8)), abs_x)

    def by_range(small: Expr, medium: Expr, large: Expr) -> Expr:
        return select(is_small, small, select(is_large, large, medium))

    z = divide(by_range(abs_x, subtract(abs_x, 1), _float(-1)), by_range(_float(1), add(abs_x, 1), abs_x))
    series = _evaluate_polynomial(multiply(z, z), [(-1) ** term / (2 * term + 1) for term in range(8)])
    angle = add(multiply(z, series), by_range(*(_float(math.pi / 4 * n) for n in range(3))))
    return select(binary("lt", _to_bits(x), 0), multiply(angle, -1), angle)


def _make_saturating(limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Callable[[Expr], Expr]:
    """Return the odd function x * P(x^2) / Q(x^2), which saturates to exactly ±1 for |x| > `limit`."""

    def evaluate(x: Expr) -> Expr:
        square = multiply(x, x)
        ratio = divide(multiply(x, _evaluate_polynomial(square, numerator)), _evaluate_polynomial(square, denominator))
        return clip(select(apply("lt", _float(limit**2), square), x, ratio), -1, 1)

    return evaluate


VECTOR_APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    "atan": _atan,
    "exp": _exp,
    "exp_nonpositive": _exp_nonpositive,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _make_saturating(
        8.7,
        (0.999999985, 0.134004691, 0.00351874693, 2.09938807e-05, 1.3897697e-08),
        (1.0, 0.467337893, 0.0259649049, 0.000332365274, 7.99655448e-07),
    ),
    "erf": _make_saturating(
        3.85,
        (1.12837915, 0.18789985, 0.052479982, 0.00367401957, 0.00028567628, 2.1082577e-06),
        (1.0, 0.499854781, 0.113129841, 0.0147850723, 0.00114552148, 3.87317634e-05),
    ),
}


def create_approximations(*, has_float64_vectors: bool, has_fma: bool) -> dict[str, Callable[..., Expr]]:
    forms = dict(VECTOR_APPROXIMATIONS)
    if has_float64_vectors:  # otherwise libm is faster
        forms |= {"sin": partial(_sin, 0), "cos": partial(_sin, 0.25), "pow": _pow}
    if has_fma:  # with the product exact, r is off by 2e-9 * n
        forms["exp_nonpositive"] = partial(_exp_nonpositive, ln2=[math.log(2)])
    return forms


def has_long_dependency_chains(value: Expr, forms: Set[str]) -> bool:
    """Return whether `value` uses `forms`, whose long dependency chains LLVM interleaves on one wide vector."""
    ops = {node.op for node in find_nodes(Apply, value)}
    return not ops.isdisjoint(forms) and not any(map(is_scalar_only, ops - forms))


# Functions that libm lacks, for any float dtype.
FALLBACK_DEFINITIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp10": lambda x: apply("pow", constant(10, x.dtype), x),
    "rsqrt": lambda x: divide(constant(1, x.dtype), apply("sqrt", x)),
    "sigmoid": lambda x: divide(constant(1, x.dtype), add(apply("exp", multiply(x, -1)), 1)),
}
