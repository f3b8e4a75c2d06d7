"""Computes at compile time each stage that reads only constants."""

from dataclasses import replace

import numpy as np

from stridec.schedules.ir import Expr, Load, Stage, Tensor, constant
from stridec.schedules.ir.graph import Graph
from stridec.schedules.ir.interpreter import evaluate_into

_MAX_BROADCAST_ELEMENTS = 1 << 16


def fold_stage(stage: Stage, constants: dict[Tensor, np.ndarray]) -> None:
    """Evaluate `stage` into `constants`. It may write only a part of its output tensor."""
    if stage.output not in constants:
        constants[stage.output] = np.zeros(stage.output.shape, stage.output.dtype.container)
    evaluate_into(constants[stage.output], stage, constants)


def fold_constants(graph: Graph, *, may_grow: bool) -> Graph:
    """Without `may_grow`, a large broadcast is left for its readers to inline."""
    constants = dict(graph.constants)

    def inline_scalar(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor.size == 1 and node.tensor in constants:
            return constant(constants[node.tensor].item(), node.dtype)
        return node

    stages = []
    for stage in graph.stages:
        if any(tensor.size == 1 and tensor in constants for tensor in stage.inputs):
            stage = stage.map(inline_scalar)
        grows = stage.size > max(_MAX_BROADCAST_ELEMENTS, 2 * sum(tensor.size for tensor in stage.inputs))
        is_constant = all(tensor in constants for tensor in stage.inputs) and stage.output not in graph.outputs
        if is_constant and stage.writes_full_tensor and (may_grow or not grows):
            fold_stage(stage, constants)
        else:
            stages.append(stage)
    return replace(graph, constants=constants).with_stages(stages)
