"""Gives a norm the subgradient 0 at the zero vector, as PyTorch does. The chain rule would give 0 * inf."""

from collections.abc import Sequence
from functools import cache

from stridec.schedules.ir import Apply, Const, Expr, Load, Reduce, Stage, Tensor, binary, constant, rewrite, select


def guard_norms(stages: Sequence[Stage]) -> list[Stage]:
    """Replace each root of a sum of powers, `root(s)`, by `select(s == 0, 0, root(s))`, which has the same value."""
    power_sums: set[Tensor] = set()
    literals: set[Tensor] = set()  # the tensors that depend on no input

    def is_literal(node: Expr) -> bool:
        return literals.issuperset(node.tensors)

    @cache
    def is_power_sum(node: Expr) -> bool:
        """Whether `node` is a scaled sum of squares, or of powers of absolute values."""
        match node:
            case Load(tensor):
                return tensor in power_sums
            case Reduce(reducer, _, [term]):
                return reducer.op == "add" and is_power_sum(term)
            case Apply("fabs"):
                return True
            case Apply("mul", [left, right]) if left is right:
                return True
            case Apply("pow", [base, Const(exponent)]):
                return exponent > 1 and (exponent % 2 == 0 or is_power_sum(base))
            case Apply("mul", [Apply("mul", [Apply("mul", [first, second]), third]), fourth]) if (
                first is second is third is fourth
            ):
                return True
            case Apply("add" | "mul", [left, right]) if is_power_sum(left) and is_power_sum(right):
                return True
            case Apply("mul" | "div", [scaled, factor]) | Apply("select", [_, scaled, factor]) if is_literal(factor):
                return is_power_sum(scaled)
            case Apply("mul", [factor, scaled]) if is_literal(factor):
                return is_power_sum(scaled)
        return False

    def guard_root(node: Expr) -> Expr:
        if (radicand := _get_radicand(node)) and is_power_sum(radicand):
            return select(binary("eq", radicand, 0), constant(0, node.dtype), node)
        return node

    guarded = []
    for stage in stages:
        guarded.append(Stage(stage.axes, stage.target, rewrite(stage.body, guard_root)))
        if is_power_sum(stage.body):
            power_sums.add(stage.output)
        if is_literal(stage.body):
            literals.add(stage.output)
    return guarded


def _get_radicand(node: Expr) -> Expr | None:
    match node:
        case Apply("sqrt", [radicand]):
            return radicand
        case Apply("pow", [radicand, Const(exponent)]) if 0 < exponent < 1:
            return radicand
    return None
