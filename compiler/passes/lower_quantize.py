"""Lowers `quantize(x, zero_point, low, high)` to a clip, a float addition and an integer addition."""

import numpy as np

from stridec.schedules.emit.functions import ROUNDING_BIAS, clip
from stridec.schedules.ir import Apply, Const, Expr, add, apply, cast, constant, find_nodes, subtract
from stridec.schedules.ir.graph import Graph
from stridec.targets.dtype import DType

_ROUNDING_BIAS_BITS = np.float32(ROUNDING_BIAS).view(np.int32).item()


def lower_quantize(graph: Graph) -> Graph:
    return graph.with_stages(
        stage.map(_lower_node) if any(node.op == "quantize" for node in find_nodes(Apply, stage.body)) else stage
        for stage in graph.stages
    )


def _lower_node(node: Expr) -> Expr:
    match node:
        case Apply("quantize", [_, zero_point, _, _], dtype):
            bits = apply("reinterpret", round_with_bias(node), dtype=DType.INT32)
            return cast(add(bits, subtract(zero_point, _ROUNDING_BIAS_BITS)), dtype)
    return node


def round_with_bias(quantize: Apply) -> Expr:
    """Return the float `quantize - zero_point + ROUNDING_BIAS`."""
    x, zero_point, low, high = quantize.args
    if isinstance(zero_point, Const) and isinstance(low, Const) and isinstance(high, Const):
        minimum, maximum = (limit - zero_point.value for limit in quantize.dtype.limits)
        # The extra 0.25 rounds to the same integer, and stops LLVM from emitting two instructions for a max with 0.
        bounds = np.clip([low.value, high.value], minimum - 0.25, maximum)
        return add(clip(x, *(constant(bound, x.dtype) for bound in bounds)), ROUNDING_BIAS)
    limits = (subtract(constant(limit, DType.INT32), zero_point) for limit in quantize.dtype.limits)
    is_unbounded = low is constant(-np.inf, x.dtype) and high is constant(np.inf, x.dtype)
    clipped = x if is_unbounded else clip(x, low, high)
    return add(clip(clipped, *(cast(limit, x.dtype) for limit in limits)), ROUNDING_BIAS)
