"""Stores small integers in float32, which is exact up to 2^24, wherever that saves instructions.

A depthwise int8 sum cannot use a dot product, and without one a float multiply-add is faster. A requantized value
that is only rescaled again, as before a residual addition, needs no cast to 8 bits in between.
"""

from collections.abc import Set
from dataclasses import replace

from stridec.passes.cpu.convert_storage_dtype import convert_storage_dtype
from stridec.passes.fold_constants import fold_constants
from stridec.passes.lower_quantize import round_with_bias
from stridec.schedules.analysis.products import ACCUMULATOR_DTYPE, match_zero_point, select_int8_instruction
from stridec.schedules.emit.functions import ROUNDING_BIAS
from stridec.schedules.ir import (
    Apply,
    Const,
    Expr,
    Load,
    Reduce,
    Stage,
    Tensor,
    cast,
    define_stage,
    multiply,
    reduce_over,
    substitute,
    subtract,
)
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.pack_int8 import Encoding
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MAX_TERMS = 2**24 // 255**2


def promote_int8_to_float32(graph: Graph, cpu: Cpu) -> Graph:
    if not any(stage.reduction and stage.reduction.dtype == ACCUMULATOR_DTYPE for stage in graph.stages):
        return graph
    requested_dtypes: dict[Tensor, Encoding] = {}
    for stage in () if select_int8_instruction(cpu).is_fused else graph.stages:
        if (factors := _match_factors(stage, graph)) and (operand := match_zero_point(factors[0])):
            requested_dtypes |= dict.fromkeys(operand[0].tensors, Encoding(DType.FLOAT32, -operand[1]))
    graph, promoted = convert_storage_dtype(graph, requested_dtypes)
    stages = [
        _remove_cast_round_trips(part, promoted)
        for stage in graph.stages
        for part in _promote_reduction(stage, graph, promoted)
    ]
    return fold_constants(graph.with_stages(stages), may_grow=True)


def _match_factors(stage: Stage, graph: Graph) -> tuple[Expr, Expr] | None:
    """Return the activation and the 8-bit weight of a sum of products that is exact in float32, or None."""
    match stage.reduction:
        case Reduce(reducer, _, [Apply("mul", [a, b])]) as total if reducer.op == "add" and total.length <= _MAX_TERMS:
            weight, _ = match_zero_point(b) or (None, 0)
            if isinstance(weight, Load) and weight.tensor in graph.constants and weight.tensor.itemsize == 1:
                return (
                    (a, b)
                    if all(tensor.itemsize == 1 or tensor.dtype == DType.FLOAT32 for tensor in a.tensors)
                    else None
                )
    return None


def _promote_reduction(stage: Stage, graph: Graph, promoted: Set[Tensor]) -> list[Stage]:
    match _match_factors(stage, graph), stage.reduction:
        case [Apply("cast", [a]), b], Reduce(_, k_axes) as total if a.dtype == DType.FLOAT32 and promoted & a.tensors:
            axes = [axis for axis in (*stage.axes, *k_axes) if axis in b.free_axes]
            weights = define_stage(f"{stage.name}/weights", axes, cast(b, DType.FLOAT32))
            float_sum = reduce_over("add", k_axes, multiply(a, weights.target))
            body = substitute(
                stage.body, {cast(total, DType.FLOAT32): float_sum, total: cast(float_sum, ACCUMULATOR_DTYPE)}
            )
            return [weights, replace(stage, body=body)]
    return [stage]


def _remove_cast_round_trips(stage: Stage, promoted: Set[Tensor]) -> Stage:
    def simplify_cast(node: Expr) -> Expr:
        match node:
            case Apply("cast", [Apply("cast", [Load(tensor) as value], DType.INT32)], DType.FLOAT32) if (
                tensor in promoted
            ):
                return value
            case Apply("cast", [value], DType.FLOAT32) if stage.reduction:
                match match_zero_point(value) or (value, 0):
                    case Apply("quantize", [_, Const(added), _, _], DType.INT8 | DType.UINT8) as quantize, subtracted:
                        return subtract(round_with_bias(quantize), ROUNDING_BIAS - added + subtracted)
        return node

    return stage.map(simplify_cast)
