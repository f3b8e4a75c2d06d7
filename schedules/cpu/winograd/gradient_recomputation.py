"""Recomputes the taps of a Winograd weight gradient that are much smaller than its products. See `recomputation.py`.

A tap's level is its largest magnitude among the input channels of one filter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from stridec.schedules.algorithm import Kernel, Problem
from stridec.schedules.analysis.contraction import Contraction
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder, define_kernel
from stridec.schedules.cpu.recomputation import (
    MIN_MAGNITUDE,
    accumulate_magnitudes,
    broadcast_max,
    compute_threshold,
    emit_direct_sums,
    get_magnitude,
    is_true_in_any_lane,
    iterate_overlapping,
)
from stridec.schedules.cpu.winograd.plan import Dimension
from stridec.schedules.cpu.winograd.recomputation import RANGE_BITS, enumerate_probes
from stridec.schedules.cpu.winograd.transform import Point
from stridec.schedules.emit.loops import Tiling, emit_point_loops
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import Expr, Index, Stage, Tensor, binary, constant, extents, multiply, negate, substitute
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_FILTERS_PER_ITEM = 4  # 4 x 2 accumulators + 2 inputs + 1 broadcast = 11 of 16 registers


@dataclass(frozen=True)
class GradientRecomputation:
    contraction: Contraction  # both operands have their channels last
    dimensions: Sequence[Dimension]
    products: Tensor  # [product..., filter, channel]
    taps: Stage  # of the tensor that is updated in place: [tap..., filter, channel]

    def create_kernel(self, problem: Problem[Cpu]) -> Kernel:
        assert self.contraction.b
        *tap_axes, filter_axis, _ = self.taps.axes
        work_items = Tiling.regular(filter_axis.extent, _FILTERS_PER_ITEM)
        lane_count = machine.get_lane_count(problem.target, DType.FLOAT32)

        def emit_body(code: Builder) -> None:
            is_inaccurate = code.allocate_scratch("is_inaccurate", extents(tap_axes), DType.INT32)
            levels = code.allocate_scratch("levels", [*extents(tap_axes), lane_count], DType.INT32)
            # As many tasks as direct sums would need, in case all are recomputed.
            cycles = self.taps.size * prod(extents(self.contraction.reduction_axes)) / lane_count
            for item in code.parallel_for(work_items.count, machine.choose_task_count(cycles, problem)):
                for tap in emit_point_loops(code, tap_axes):
                    code.assign(is_inaccurate[*tap.values()], constant(0, DType.INT32))
                for filter_index in code.loop(work_items.get_origin(item), work_items.get_origin(item + 1), "filter"):
                    self._check_filter(code, filter_index, levels, is_inaccurate)
                for tap in emit_point_loops(code, tap_axes):
                    for _ in code.emit_if(binary("ne", is_inaccurate[*tap.values()], 0)):
                        for first_filter, filter_count in work_items.emit_branches(code, item):
                            self._recompute_tap(code, tap, [first_filter + n for n in range(filter_count)], lane_count)

        inputs = self.products, self.contraction.a.tensor, self.contraction.b.tensor
        return define_kernel(self.taps.output, inputs, problem.target, emit_body)

    def _check_filter(self, code: Builder, filter_index: Index, levels: Tensor, is_inaccurate: Tensor) -> None:
        *tap_axes, _, channel = self.taps.axes
        width = min(levels.shape[-1], channel.extent)
        probes = list(enumerate_probes([dim.matrices.transposed for dim in self.dimensions]))
        peak = code.allocate_accumulator(MIN_MAGNITUDE, width)
        for start in iterate_overlapping(code, channel.extent, width):
            vector = start + lanes(width)
            values = (multiply(self.products[*index, filter_index, vector], scale) for index, scale in probes)
            accumulate_magnitudes(code, "max", peak, map(get_magnitude, values))
        for tap in emit_point_loops(code, tap_axes):
            level = code.allocate_accumulator(MIN_MAGNITUDE, width)
            for start in iterate_overlapping(code, channel.extent, width):
                value = self.taps.output[*tap.values(), filter_index, start + lanes(width)]
                accumulate_magnitudes(code, "max", level, [get_magnitude(value)])
            code.assign(levels[*tap.values(), lanes(width)], level)
            accumulate_magnitudes(code, "max", peak, [level])
        threshold = code.to_register(compute_threshold(broadcast_max(code, peak), RANGE_BITS))
        for tap in emit_point_loops(code, tap_axes):
            is_accurate = is_true_in_any_lane(code, binary("lt", threshold, levels[*tap.values(), lanes(width)]))
            for _ in code.emit_if(negate(is_accurate)):
                code.assign(is_inaccurate[*tap.values()], constant(1, DType.INT32))

    def _recompute_tap(self, code: Builder, tap: Point, filters: Sequence[Index], lane_count: int) -> None:
        *_, filter_axis, channel = self.taps.axes
        image, output_gradient = self.contraction.a, self.contraction.b
        assert output_gradient
        width = min(2 * lane_count, channel.extent)
        pixel_axes = sorted(self.contraction.reduction_axes, key=lambda axis: -abs(image.stride(axis)))
        for start in iterate_overlapping(code, channel.extent, width):
            fixed = {**tap, channel: start + lanes(width)}

            def read_operands(point: Point, fixed: Point = fixed) -> tuple[list[Expr], Expr]:
                gradients = [substitute(output_gradient.value, {**point, filter_axis: index}) for index in filters]
                return gradients, substitute(image.value, point | fixed)

            sums = emit_direct_sums(code, pixel_axes, len(filters), width, read_operands)
            for index, total in zip(filters, sums, strict=True):
                code.assign(substitute(self.taps.target, {**fixed, filter_axis: index}), total)
