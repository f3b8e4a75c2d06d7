"""The derivative of every scalar operation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stridec.schedules.ir import TRUE, Const, Expr, apply, cast, constant, negate, select


@dataclass(frozen=True)
class Number:
    """An expression wrapper with Python's arithmetic operators, for writing derivative rules as formulas."""

    node: Expr

    def _to_expr(self, other: Number | float) -> Expr:
        return other.node if isinstance(other, Number) else constant(other, self.node.dtype)

    def call(self, op: str, *others: Number | float) -> Number:
        return Number(apply(op, self.node, *map(self._to_expr, others)))

    def where(self, condition: Number, otherwise: Number | float) -> Number:
        return Number(select(condition.node, self.node, self._to_expr(otherwise)))

    def __add__(self, other: Number | float) -> Number:
        return self * 2 if other == self else self.call("add", other)

    def __sub__(self, other: Number | float) -> Number:
        return self.call("sub", other)

    def __rsub__(self, other: float) -> Number:
        return Number(self._to_expr(other)) - self

    def __mul__(self, other: Number | float) -> Number:
        left, right = self.node, self._to_expr(other)
        if isinstance(left, Const) and isinstance(right, Const):
            return Number(self._to_expr(left.value * right.value))
        one = self._to_expr(1)
        return Number(right) if left is one else self if right is one else self.call("mul", other)

    def __truediv__(self, other: Number | float) -> Number:
        return self.call("div", other)

    def __neg__(self) -> Number:
        return self * -1


def _sign(x: Number) -> Number:
    return Number(cast((-x).call("lt", 0).node, x.node.dtype)) - Number(cast(x.call("lt", 0).node, x.node.dtype))


def _sign_bit(x: Number) -> Number:
    return Number(constant(1, x.node.dtype)).call("copysign", x)


def _differentiate_pow(g: Number, y: Number, a: Number, b: Number) -> tuple[Number, Number]:
    # At a = 0 the formulas give 0 * inf, where a ** 0 and 0 ** b have derivative 0.
    if isinstance(b.node, Const):
        base_gradient = g * b * (a if b.node.value == 2 else a.call("pow", b.node.value - 1 if b.node.value else 0))
    else:
        base_gradient = (g * b * a.call("pow", b - 1)).where(b.call("ne", 0), 0)
    return base_gradient, (g * y * a.call("log")).where(a.call("ne", 0), 0)


# For y = op(a, b, ...) and g, the gradient of y: the gradient of each operand. An omitted gradient is 0.
# A rule reads y rather than an operand where it can, since y is saved for the next layer anyway.
DERIVATIVES: dict[str, Callable[..., tuple[Number, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y / b)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "cast": lambda g, y, a: (Number(cast(g.node, a.node.dtype)),),
    "pow": _differentiate_pow,
    "sqrt": lambda g, y, a: (g * 0.5 / y,),
    "rsqrt": lambda g, y, a: (g * -0.5 * y * y * y,),
    "hypot": lambda g, y, a, b: tuple((g * operand / y).where(y.call("ne", 0), 0) for operand in (a, b)),
    "exp": lambda g, y, a: (g * y,),
    "exp2": lambda g, y, a: (g * y * math.log(2),),
    "exp10": lambda g, y, a: (g * y * math.log(10),),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * math.log(2)),),
    "log10": lambda g, y, a: (g / (a * math.log(10)),),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "sigmoid": lambda g, y, a: (g * y * (1 - y),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * (-a * a).call("exp"),),
    "sin": lambda g, y, a: (g * a.call("cos"),),
    "cos": lambda g, y, a: (-g * a.call("sin"),),
    "tan": lambda g, y, a: (g * (y * y + 1),),
    "asin": lambda g, y, a: (g / (1 - a * a).call("sqrt"),),
    "acos": lambda g, y, a: (-g / (1 - a * a).call("sqrt"),),
    "atan": lambda g, y, a: (g / (a * a + 1),),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "sinh": lambda g, y, a: (g * a.call("cosh"),),
    "cosh": lambda g, y, a: (g * a.call("sinh"),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "asinh": lambda g, y, a: (g / (a * a + 1).call("sqrt"),),
    "acosh": lambda g, y, a: (g / (a * a - 1).call("sqrt"),),
    "atanh": lambda g, y, a: (g / (1 - a * a),),
    "fabs": lambda g, y, a: (g * _sign(a),),
    "copysign": lambda g, y, a, b: (g * _sign(a) * _sign_bit(b),),
    **dict.fromkeys(("mod", "fmod"), lambda g, y, a, b: (g, -g * (a / b).call("trunc"))),
    "floormod": lambda g, y, a, b: (g, -g * (a / b).call("floor")),
    **dict.fromkeys(("floor", "ceil", "round", "nearbyint", "trunc", "floordiv"), lambda *_: ()),
}

SELECTION_OPS = ("select", "max", "min")


def get_selection_conditions(op: str, y: Expr, *operands: Expr) -> list[tuple[Expr, Expr]]:
    """For an `op` that returns one of its operands, return each operand with the condition under which it is selected.

    A tie selects a constant operand, which gives ReLU the derivative 0 at 0, and otherwise the first operand.
    """
    if op == "select":
        condition, first, second = operands
        return [(first, condition), (second, negate(condition))]

    def is_preferred(left_operand: Expr, right_operand: Expr) -> Expr:
        return apply("lt", right_operand, left_operand) if op == "max" else apply("lt", left_operand, right_operand)

    first, second = operands
    if first is second:
        return [(first, TRUE)]
    if not first.tensors or not second.tensors:
        varying, fixed = operands if first.tensors else (second, first)
        return [(varying, is_preferred(y, fixed))]
    return [(first, negate(is_preferred(second, first))), (second, is_preferred(second, first))]
