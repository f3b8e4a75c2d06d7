"""Recomputes an activation in the backward pass if its inputs are saved anyway.

A batch norm's gradient needs the convolution's result, so the activation after it need not be saved as well.
"""

from collections.abc import Mapping, Sequence, Set

from stridec.schedules.ir import Expr, Load, Stage, Tensor, define_stage, rewrite

_MAX_DEPTH = 12  # in operations: a deeper expression would cost more than the load that it replaces
# Reading and writing an element takes as long as about 16 multiply-adds. One for each 800 adds 2% to a step.
_TERMS_PER_ELEMENT = 800


def rematerialize_activations(forward: Sequence[Stage], backward: Sequence[Stage]) -> list[Stage]:
    """Return the `backward` stages, with each recomputed activation inserted before its first reader."""
    copies, stages = _select_copies(forward, backward), []
    pending = dict(copies)

    def redirect_load(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in copies:
            return copies[node.tensor].output[node.indices]
        return node

    for stage in backward:
        stages += [pending.pop(tensor) for tensor in stage.inputs if tensor in pending]
        stages.append(stage.map(redirect_load))
    return stages


def _select_copies(forward: Sequence[Stage], backward: Sequence[Stage]) -> dict[Tensor, Stage]:
    """Select the activations to recompute, earliest first, since those have the longest live ranges."""
    saved = {tensor for stage in backward for tensor in stage.inputs}
    elementwise = {stage.output: stage for stage in forward if not stage.reduction}
    computed = {stage.output for stage in forward}
    kept = saved - elementwise.keys()
    term_count = sum(stage.size * stage.reduction.length for stage in (*forward, *backward) if stage.reduction)
    copies, budget = {}, term_count // _TERMS_PER_ELEMENT
    for tensor, stage in elementwise.items():
        if tensor in saved and tensor.size <= budget:
            body = _inline_unsaved(stage.body, elementwise, saved)
            large = [source for source in body.tensors & computed if source.size >= tensor.size]
            if len(large) == 1 and large[0] in kept and body.depth <= _MAX_DEPTH:
                copies[tensor] = define_stage(f"{tensor.name}/recomputed", stage.axes, body)
                budget -= tensor.size
    return copies


def _inline_unsaved(body: Expr, elementwise: Mapping[Tensor, Stage], saved: Set[Tensor]) -> Expr:
    """Inline the `elementwise` stages that are not `saved` into `body`, until it exceeds `_MAX_DEPTH`."""

    def inline(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in elementwise and node.tensor not in saved:
            return elementwise[node.tensor].evaluate_at(node.indices)
        return node

    while body.depth <= _MAX_DEPTH and (inlined := rewrite(body, inline)) is not body:
        body = inlined
    return body
