"""Reverse-mode differentiation of stages. A tensor's gradient is gathered once all its readers are visited."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from stridec.autodiff.chain_rule import make_gradient_error, pull_back
from stridec.autodiff.norms import guard_norms
from stridec.autodiff.scatter_to_gather import convert_to_gather
from stridec.autodiff.terms import Scatter, Tape, sum_expressions
from stridec.schedules.ir import TRUE, Apply, Axis, Const, Expr, Load, Stage, Tensor, constant, find_nodes, substitute

_MAX_ADDENDS = 8  # an unrolled loop reads its weights hundreds of times, and each read adds a live addend


def differentiate(
    stages: Sequence[Stage],
    definitions: Mapping[Tensor, Stage],
    result: Tensor,
    sources: Sequence[Tensor],
    head: Tensor | None = None,
    fixed: Collection[Tensor] = (),
) -> tuple[list[Stage], list[Tensor]]:
    """Return the backward stages, and the gradient of `sum(result * head)` with respect to each of `sources`.

    A stage in `definitions` replaces the one that computes its tensor. No gradient flows through the `fixed` tensors.
    """
    backward = _BackwardPass(result, set(sources), head)
    stages = _inline_padding([definitions.get(stage.output, stage) for stage in stages], keep={result, *sources})
    stages = guard_norms(stages)
    varying = _find_dependents(stages, sources, fixed)
    first_reader = {tensor: stage for stage in reversed(stages) for tensor in stage.inputs}
    leaves = backward.sources - {stage.output for stage in stages}

    for stage in reversed(stages):
        if stage.output in varying and (stage.output in backward.pending or stage.output is result):
            gradient = backward.gather_gradient(stage.output, stage.axes)
            for scatter in pull_back(stage, gradient, varying, backward.tape) if stage.size else ():
                backward.pending[scatter.read.tensor].append(scatter)
        for tensor in stage.inputs:  # finish early, so that the inputs of a weight's gradient can be freed
            if tensor in leaves and first_reader[tensor] is stage:
                backward.finish_gradient(tensor)
    gradients = list(map(backward.finish_gradient, sources))
    return backward.tape.stages, gradients


class _BackwardPass:
    def __init__(self, result: Tensor, sources: set[Tensor], head: Tensor | None) -> None:
        self.result, self.sources, self.head = result, sources, head
        self.tape = Tape()
        self.pending: dict[Tensor, list[Scatter]] = defaultdict(list)
        self.finished: dict[Tensor, Tensor] = {}

    def finish_gradient(self, source: Tensor) -> Tensor:
        if source not in self.finished:
            self.gather_gradient(source, _make_axes(source, self.pending[source]))
        return self.finished[source]

    def gather_gradient(self, tensor: Tensor, axes: Sequence[Axis]) -> Expr:
        """Return a load of the gradient of `tensor` at `axes`, or a constant. Each source gets an unshared stage."""
        name, earlier_count = f"d{tensor.name}", len(self.tape.stages)
        value = sum_expressions(self.gather_contributions(tensor, axes, name) or [constant(0, tensor.dtype)])
        is_stored = any(loaded.shape == tensor.shape and value is loaded[tuple(axes)] for loaded in value.tensors)
        if tensor not in self.sources:
            return value if is_stored or isinstance(value, Const) else self.tape.store(name, axes, value)
        if not (is_stored and any(stage.output in value.tensors for stage in self.tape.stages[earlier_count:])):
            value = self.tape.store(name, axes, value, shared=False)
        (self.finished[tensor],) = value.tensors
        return value

    def gather_contributions(self, tensor: Tensor, axes: Sequence[Axis], name: str) -> list[Expr]:
        scatters, addends = self.pending.pop(tensor, []), []
        for index, scatter in enumerate(scatters):
            addend_name = f"{name}_{index}" if len(scatters) > 1 else name
            addend = convert_to_gather(scatter, axes, addend_name, self.tape)
            if addend_name != name and _is_index_select(addend):  # stride phases are interleaved by a dedicated stage
                addend = self.tape.store(addend_name, axes, addend)
            addends.append(addend)
            if len(addends) == _MAX_ADDENDS:
                addends = [self.tape.store(f"{addend_name}_total", axes, sum_expressions(addends))]
        if tensor is self.result:
            addends.append(self.head[tuple(axes)] if self.head else constant(1, tensor.dtype))
        return addends


def _is_index_select(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op == "select" and not node.args[0].tensors


def _make_axes(tensor: Tensor, scatters: Sequence[Scatter]) -> list[Axis]:
    """Make axes for a placeholder, which has none. Each is named after the first axis that indexes its dimension."""
    axes = []
    for dimension, size in enumerate(tensor.shape):
        used = [axis for s in scatters for axis in s.axes if axis in s.read.indices[dimension].children]
        axes.append(Axis(used[0].name if used else f"i{dimension}", size))
    return axes


def _find_dependents(stages: Sequence[Stage], sources: Collection[Tensor], fixed: Collection[Tensor]) -> set[Tensor]:
    """Return the floating-point tensors that depend on `sources`."""
    varying = set(sources)
    for stage in stages:
        if varying.isdisjoint(stage.body.tensors) or stage.output in fixed:
            continue
        for node in find_nodes(Apply, stage.body):
            if node.op == "reinterpret" and not varying.isdisjoint(node.tensors):
                raise make_gradient_error(stage, "reinterpret has no derivative")
        if stage.output.dtype.is_float:
            varying.add(stage.output)
    return varying


def _inline_padding(stages: Sequence[Stage], keep: Collection[Tensor]) -> list[Stage]:
    """Inline padding stages into their readers, so that no gradient is computed for the border.

    Constant stages are inlined too, so that the rules can detect a constant bound or exponent.
    """
    inlined: dict[Tensor, Stage] = {}
    result = []
    for stage in stages:
        loads = [load for load in stage.loads if load.tensor in inlined and load.in_bounds is TRUE]
        reads = {load: inlined[load.tensor].evaluate_at(load.indices) for load in loads}
        stage = Stage(stage.axes, stage.target, substitute(stage.body, reads))
        if stage.output not in keep and _is_padding(stage.body):
            inlined[stage.output] = stage
        result.append(stage)
    return result


def _is_padding(body: Expr) -> bool:
    match body:
        case Apply("select", [condition, Load(_, indices), Const()]):
            return not condition.tensors and all(index.is_affine for index in indices)
    return isinstance(body, Const)
