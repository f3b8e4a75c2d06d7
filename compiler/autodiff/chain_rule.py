"""The chain rule within one stage: from the gradient of its output to that of each load."""

from collections import defaultdict
from collections.abc import Set

from stridec.autodiff.rules import DERIVATIVES, SELECTION_OPS, Number, get_selection_conditions
from stridec.autodiff.terms import Scatter, Tape, Term, sum_expressions
from stridec.schedules.ir import (
    FALSE,
    TRUE,
    Apply,
    Expr,
    Load,
    Reduce,
    Stage,
    Tensor,
    all_of,
    apply,
    cast,
    constant,
    extents,
    format_stage,
    get_reducer_operand,
    ravel,
    reduce_over,
    select,
    walk,
)
from stridec.targets.dtype import DType
from stridec.targets.errors import Error


def pull_back(stage: Stage, gradient: Expr, varying: Set[Tensor], tape: Tape) -> list[Scatter]:
    """Return the contributions of `stage` to the gradients of the `varying` tensors, given its output's `gradient`."""
    root, axes = stage.body, stage.axes
    seed, stored = Term(TRUE, gradient), {root: stage.target}
    if isinstance(root, Reduce):
        seed = _pull_back_reduction(stage, root, gradient, tape)
        axes, root = axes + root.axes, root.sources[root.slot]

    incoming: dict[Expr, list[Term]] = defaultdict(list, {root: [seed]})
    scatters = []
    for node in reversed(list(walk(root))):
        terms = _sum_by_guard(incoming.pop(node, []))
        if not terms or not node.dtype.is_float or node.tensors.isdisjoint(varying):
            continue
        if isinstance(node, Load):
            if node.tensor in varying:
                scatters += [Scatter(node, term, axes, len(stage.axes)) for term in terms]
            continue
        assert isinstance(node, Apply)
        term, result = _merge_terms(terms), stored.get(node, node)
        if node.op in SELECTION_OPS:
            for operand, condition in get_selection_conditions(node.op, result, *node.args):
                incoming[operand].append(Term(all_of(term.guard, condition), term.value))
                if node is stage.body and _is_clamp(node) and _is_clamp(operand):
                    stored[operand] = stage.target  # a clip's gradient needs only its output
        elif node.op in DERIVATIVES:
            partials = DERIVATIVES[node.op](*map(Number, (term.value, result, *node.args)))
            for operand, partial in zip(node.args, partials, strict=False):
                incoming[operand].append(Term(term.guard, partial.node))
        else:
            raise make_gradient_error(stage, f"{node.op} has no derivative")
    return scatters[::-1]


def make_gradient_error(stage: Stage, reason: str) -> Error:
    return Error(f"cannot differentiate '{stage.output.name}': {reason}, in\n{format_stage(stage)}")


def _is_clamp(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in ("max", "min") and not all(a.tensors for a in node.args)


def _sum_by_guard(terms: list[Term]) -> list[Term]:
    guards = dict.fromkeys(term.guard for term in terms if term.guard is not FALSE)
    return [Term(guard, sum_expressions(term.value for term in terms if term.guard is guard)) for guard in guards]


def _merge_terms(terms: list[Term]) -> Term:
    if len(terms) == 1:
        return terms[0]
    return Term(apply("or", *(term.guard for term in terms)), sum_expressions(term.node for term in terms))


def _pull_back_reduction(stage: Stage, reduction: Reduce, gradient: Expr, tape: Tape) -> Term:
    """Return the gradient of one element of `reduction`."""
    operands = {get_reducer_operand(side, reduction.slot, reduction.dtype) for side in ("total", "next")}
    update = reduction.reducer.updates[reduction.slot]
    match update.op if isinstance(update, Apply) and set(update.args) == operands else None:
        case "add":
            return Term(TRUE, gradient)
        case "max" | "min":
            return Term(_is_first_extreme(stage, reduction, tape), gradient)
        case "mul":
            return Term(TRUE, (Number(gradient) * _compute_product_of_others(stage, reduction, tape)).node)
    raise make_gradient_error(stage, "its reducer is not a sum, a product, a maximum or a minimum")


def _is_first_extreme(stage: Stage, reduction: Reduce, tape: Tape) -> Expr:
    """Store each window's argmax or argmin tap. Comparing taps with it needs no gather, so it vectorizes."""
    value, in_bounds = reduction.sources[reduction.slot], all_of()
    match value:
        case Apply("select", [condition, inner, fill]) if fill is reduction.reducer.identities[reduction.slot]:
            value, in_bounds = inner, condition  # padding must not be the argmax of a window that is all -inf
    dtype = DType.INT32 if reduction.length < 2**31 else DType.INT64
    tap = cast(ravel(reduction.axes, extents(reduction.axes)), dtype)
    is_extreme = all_of(in_bounds, apply("or", apply("eq", value, stage.target), apply("isnan", value)))
    first = reduce_over("min", reduction.axes, select(is_extreme, tap, constant(reduction.length, dtype)))
    return apply("eq", tape.store(f"{stage.output.name}_tap", stage.axes, first), tap)


def _compute_product_of_others(stage: Stage, reduction: Reduce, tape: Tape) -> Number:
    """Return product / value, with a special case at a zero. Two zeros affect only the second derivative."""
    value = Number(reduction.sources[reduction.slot])
    is_zero, one = value.call("eq", 0), Number(constant(1, reduction.dtype))

    def store_reduction(name: str, op: str, source: Number) -> Number:
        body = reduce_over(op, reduction.axes, source.node)
        return Number(tape.store(f"{stage.output.name}_{name}", stage.axes, body))

    count = store_reduction("zero_count", "add", one.where(is_zero, 0))
    other_zero = store_reduction("zero_sum", "add", value.where(is_zero, 0)) - value
    nonzero = store_reduction("nonzero", "mul", one.where(is_zero, value))
    at_zero = nonzero * one.where(count.call("eq", 1), other_zero.where(count.call("eq", 2), 0))
    return at_zero.where(is_zero, Number(stage.target) / value)
