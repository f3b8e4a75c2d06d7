"""Roofline bounds on each kernel's time, from this machine's measured peak FLOP/s and bandwidth."""

from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
from tvm import te

from stridec import targets
from stridec.api import build
from stridec.diagnostics.explain import Report
from stridec.lowering.scheduling import Call
from stridec.runtime.module import Module
from stridec.schedules.ir import Apply, Stage, Tensor, extents, find_nodes
from stridec.targets.dtype import DType
from stridec.targets.execution import memory

_MIN_FOOTPRINT, _MAX_FOOTPRINT = 1 << 14, 1 << 28  # smaller than any L1, and larger than any L3
_MIN_READ_BYTES = 1 << 22  # the minimum per run, which amortizes the call overhead


@dataclass(frozen=True)
class RooflineBound:
    arithmetic_seconds: float
    memory_seconds: float
    flops: int
    bytes: int

    @property
    def seconds(self) -> float:
        return max(self.arithmetic_seconds, self.memory_seconds)

    @property
    def bottleneck(self) -> str:
        return "arithmetic" if self.arithmetic_seconds > self.memory_seconds else "memory"


@cache
def measure_peak_flops(target: str = "native") -> float:
    """Measure one core's peak FLOP/s with independent chains of multiply-adds in registers."""
    cpu = targets.find_target(target)
    chains, lanes, steps = cpu.vector_registers - 4, cpu.vector_bytes // DType.FLOAT32.itemsize, 200_000
    x, k = te.placeholder((lanes,), name="x"), te.reduce_axis((0, steps), name="k")
    reducer = te.comm_reducer(
        lambda accumulators, terms: tuple(
            accumulator * terms[0] + neighbor
            for accumulator, neighbor in zip(accumulators, accumulators[1:] + accumulators[:1], strict=True)
        ),
        lambda *dtypes: tuple(te.const(index, dtype) for index, dtype in enumerate(dtypes)),
    )
    y = te.compute((lanes,), lambda i: reducer((x[i],) * chains, axis=k))[0]
    kernel, zeros = build([x], y, target=target, threads=1, cache=False), np.zeros(lanes, "float32")
    return 2 * chains * lanes * steps / float(np.quantile(kernel.time(zeros, repeat=300).runs, 0.1))


def measure_bandwidth(footprint: int, target: str = "native") -> float:
    """Return one core's bytes per second when rereading `footprint` bytes, rounded down to a power of two."""
    return _measure_read_bandwidth(1 << min(max(footprint, _MIN_FOOTPRINT), _MAX_FOOTPRINT).bit_length() - 1, target)


@cache
def _measure_read_bandwidth(size: int, target: str) -> float:
    width = targets.find_target(target).vector_bytes  # int32 elements, so four vectors per row
    repeat_count = max(1, _MIN_READ_BYTES // size)
    data = memory.allocate_long_lived(size).view("int32").reshape(-1, width)
    data[...] = 1
    x = te.placeholder(data.shape, "int32", name="x")
    row = te.reduce_axis((0, repeat_count * len(data)), name="row")
    y = te.compute((width,), lambda i: te.max(x[row % len(data), i], axis=row))
    kernel = build([x], y, target=target, threads=1, algorithm="general", cache=False)
    return repeat_count * size / min(kernel.time(data, repeat=8).runs)


def count_multiplications(stage: Stage) -> int:
    """Count the multiplications in the float32 reductions of `stage` as declared, regardless of the algorithm."""
    return sum(
        part.size * reduction.length
        for part in stage.members
        if (reduction := part.reduction)
        and reduction.dtype == DType.FLOAT32
        and any(node.op == "mul" for node in find_nodes(Apply, *reduction.sources))
    )


def count_accessed_bytes(stage: Stage, tensor: Tensor) -> int:
    """Count the bytes of `tensor` that `stage` accesses; all if it is not referenced, as for packed weights."""
    accesses = [load for load in (stage.target, *stage.loads) if load.tensor is tensor]
    elements = sum(prod(extents(load.free_axes)) for load in accesses) or tensor.size
    return min(elements, tensor.size) * tensor.itemsize


def measure_weight_bandwidth(module: Module) -> float:
    return measure_bandwidth(module.manifest.weights_bytes + module.manifest.workspace_bytes, module.target.name)


def compute_roofline_bounds(module: Module, threads: int) -> list[RooflineBound]:
    """Return each step's bound. Weights get the bandwidth of the model's footprint, other tensors that of theirs."""
    assert isinstance(module.report, Report)
    calls, target, weight_speed = module.report.calls, module.target.name, measure_weight_bandwidth(module)
    # The multiplications that a stage declares are charged to its kernel with the highest estimate.
    ranked = sorted(zip(module.report.estimate_step_cycles(), calls, strict=True), key=lambda pair: pair[0])
    main_calls, stages = {call.stage_index: call for _, call in ranked}, module.report.fused.stages

    def compute_bound(call: Call, are_weights: list[bool]) -> RooflineBound:
        sizes = [count_accessed_bytes(call.problem.stage, tensor) for tensor in call.arguments]
        weight_bytes = sum(size for size, is_weight in zip(sizes, are_weights, strict=True) if is_weight)
        other_bytes = sum(sizes) - weight_bytes
        flops = 2 * count_multiplications(stages[call.stage_index]) * (main_calls[call.stage_index] is call)
        memory_seconds = weight_bytes / weight_speed + other_bytes / measure_bandwidth(other_bytes // threads, target)
        return RooflineBound(flops / measure_peak_flops(target) / threads, memory_seconds / threads, flops, sum(sizes))

    return [
        compute_bound(call, [address.space == "weights" for address in step.arguments])
        for call, step in zip(calls, module.program.steps, strict=True)
    ]
