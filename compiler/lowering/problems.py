"""Builds the `Problem` for each stage, with what is known about its operands."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from stridec.schedules.algorithm import Problem, ScheduleOptions
from stridec.schedules.cost_model import CostModel
from stridec.schedules.ir import Apply, Const, Expr, Load, Stage, Tensor, define_stage, find_nodes, substitute, walk
from stridec.schedules.ir.graph import Graph
from stridec.schedules.ir.interpreter import evaluate_into
from stridec.targets.target import Target

# The fraction of zeros is 0.5 after any ReLU with random weights, and 0.3 to 0.9 in trained ResNets and MobileNetV2.
_SPARSITY_AFTER_RELU = 0.55
_SPARSITY_AFTER_RESIDUAL = 0.4  # a shortcut is seldom negative


def build_problems[T: Target](
    graph: Graph, target: T, options: ScheduleOptions, cost_model: CostModel
) -> Iterator[Problem[T]]:
    weight_bytes = sum(tensor.nbytes for tensor in graph.constants)
    sparsity: dict[Tensor, float] = {}
    for stage in graph.stages:
        constants = frozenset(tensor for tensor in stage.inputs if tensor in graph.constants)
        problem = Problem(stage, constants, target, options, cost_model, weight_bytes)
        operands = [tensor for tensor in stage.inputs if stage.reduction and tensor in stage.reduction.tensors]
        if len(operands) == 2 and (rectified := next(filter(sparsity.get, operands), None)):
            problem = replace(problem, sparse_operand=rectified, sparsity=sparsity[rectified])
        yield problem
        for member in stage.members:
            previous_sparsity = 1 if member.size == member.output.size else sparsity.get(member.output, 1)
            sparsity[member.output] = min(previous_sparsity, _estimate_sparsity(member, sparsity))


def _estimate_sparsity(stage: Stage, sparsity: Mapping[Tensor, float]) -> float:
    """Estimate the fraction of zeros in the output of `stage`. No result depends on the estimate."""
    body = stage.epilogue
    factors = body.args if isinstance(body, Apply) and body.op == "mul" else [body]  # a copy, or a gating
    if inherited := max(sparsity.get(factor.tensor, 0) if isinstance(factor, Load) else 0 for factor in factors):
        return inherited
    for node in (node for node in find_nodes(Apply, body) if node.op == "max"):
        if any(isinstance(bound, Const) and _is_zero(substitute(body, {node: bound})) for bound in node.args):
            has_shortcut = stage.reduction and any(tensor.size >= stage.size for tensor in body.tensors)
            return _SPARSITY_AFTER_RESIDUAL if has_shortcut else _SPARSITY_AFTER_RELU
    return 0


def _is_zero(value: Expr) -> bool:
    if not all(isinstance(leaf, Const) for leaf in walk(value) if not leaf.children):
        return False
    result = np.empty((), value.dtype)
    evaluate_into(result, define_stage("value", [], value), {})
    return bool(result == 0)
