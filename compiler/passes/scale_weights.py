"""Moves a factor from a product's large operand to its small one: `(x * s) @ w` is `x @ (s * w)`.

Squeeze-and-excite scales every pixel by its channel's gate. The gate can scale the next layer's weights instead.
"""

from math import prod

from stridec.schedules.ir import Apply, Load, Reduce, Stage, define_stage, extents, multiply
from stridec.schedules.ir.graph import Graph

_MIN_SIZE_RATIO = 4  # the scaled weights must also be packed at run time


def scale_weights(graph: Graph) -> Graph:
    producers = {
        stage.output: stage for stage in graph.stages if stage.writes_full_tensor and stage.output not in graph.outputs
    }
    stages = []
    for stage in graph.stages:
        match stage.reduction:
            case Reduce(reducer, _, [Apply("mul", [Load(tensor) as scaled, Load() as weights])]) if (
                reducer.op == "add" and tensor in producers and graph.readers[tensor] == [stage]
            ):
                stages += _move_scale_to_weights(stage, producers[tensor].evaluate_at(scaled.indices), weights)
            case _:
                stages.append(stage)
    return graph.with_stages(stages)


def _move_scale_to_weights(stage: Stage, product: object, weights: Load) -> list[Stage]:
    match product, stage.reduction:
        case Apply("mul", [Load() as first, Load() as second]), Reduce() as reduction:
            gate, pixels = sorted((first, second), key=lambda load: len(load.free_axes))
            axes = [axis for axis in (*stage.axes, *reduction.axes) if axis in gate.free_axes | weights.free_axes]
            if _MIN_SIZE_RATIO * prod(extents(axes)) <= pixels.tensor.size:
                scaled = define_stage(f"{weights.tensor.name}/scaled", axes, multiply(weights, gate))
                total = reduction.rebuild((multiply(pixels, scaled.target),))
                return [scaled, stage.replace_reduction(total)]
    return [stage]
