"""Depthwise convolution and pooling: a thread takes a vector of channels along a strip of one output row.

It loads each input row of the strip's window into registers once, for all the taps that overlap it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

from stridec.schedules.algorithm import Candidate, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.analysis.contraction import Contraction
from stridec.schedules.cost_model import Cost
from stridec.schedules.cuda import machine
from stridec.schedules.cuda.emit.builder import FLOAT_BYTES, VECTOR_WIDTH, Point, ThreadBuilder, create_kernel
from stridec.schedules.ir import Axis, Expr, Index, Load, Stage, Tensor, extents, find_nodes, multiply, substitute
from stridec.targets.cuda.description import Gpu

_MAX_STRIP_LENGTH = 8
_MAX_WINDOW_REGISTERS = 72  # a strip of 8 at stride 2 under 3 taps: 17 positions x 4 channels
_MAX_UNROLLED_TAPS = 25


@dataclass(frozen=True)
class ChannelwiseConfig(ScheduleConfig):
    width: int  # channels per thread
    length: int  # outputs per thread along the row


class _Window:
    """A contraction in which `a` slides along `row_axis`, with the tap axis `tap`."""

    def __init__(self, contraction: Contraction, constants: frozenset[Tensor]) -> None:
        if contraction.b and not contraction.a.window_axes:
            contraction = contraction.swap_operands()
        a, b = contraction.a, contraction.b
        self.stage, self.reduction = contraction.stage, contraction.reduction
        if contraction.columns or not a.window_axes.issuperset(contraction.reduction_axes):
            raise NotApplicableError("the contraction is not channelwise")
        if a.tensor.dtype != self.reduction.dtype or (b and b.tensor.dtype != self.reduction.dtype):
            raise NotApplicableError(f"the operands' dtypes must equal the reduction's dtype {self.reduction.dtype}")
        if b and b.window_axes:
            raise NotApplicableError("both operands have a window")
        axes = *contraction.groups, *contraction.rows
        self.output_axes = sorted(axes, key=lambda axis: -abs(contraction.output_stride(axis)))
        sliding = [
            (line, tap, coord)
            for line in self.output_axes
            for tap in contraction.reduction_axes
            for coord in a.coordinates
            if coord.index.free_axes == {line, tap}
        ]
        if not sliding or self.reduction.length > machine.MAX_CHAIN_LENGTH:
            raise NotApplicableError(f"no window of at most {machine.MAX_CHAIN_LENGTH} taps slides along a row")
        self.row_axis, self.tap, self.coordinate = sliding[-1]
        self.outer_taps = [axis for axis in contraction.reduction_axes if axis is not self.tap]
        self.channel = self.output_axes[-1]

        self.a = a
        self.pre_stages: list[Stage] = []
        self.weight: Expr | None = b.value if b else None
        if b and self.channel in b.axes and b.tensor in constants:
            copy, packed = b.make_staged_copy(frozenset([self.channel]))
            self.pre_stages, self.weight = [copy], packed.value

    def get_window_offset(self, strip: ChannelwiseConfig) -> tuple[Axis, Index]:
        """Return the axis over a strip's outputs, and the offset of `tap` in the strip's window."""
        result = Axis("result", strip.length)
        offset = substitute(self.coordinate.index, {self.row_axis: result.index})
        return result, offset - offset.bounds[0]

    def validate_config(self, strip: ChannelwiseConfig) -> None:
        width, length, row_length = strip.width, strip.length, self.row_axis.extent
        widths = (1,) if self.channel is self.row_axis else (1, 2, VECTOR_WIDTH)
        if width not in widths or self.channel.extent % width:
            raise NotApplicableError(f"width={width} is not a valid vector width for {self.channel.extent} channels")
        if not 1 <= length <= _MAX_STRIP_LENGTH or row_length % length:
            raise NotApplicableError(f"length={length} must be from 1 to {_MAX_STRIP_LENGTH} and divide {row_length}")
        if (self.get_window_offset(strip)[1].bounds[1] + 1) * width > _MAX_WINDOW_REGISTERS:
            raise NotApplicableError(f"{width=}, {length=}: a window row exceeds {_MAX_WINDOW_REGISTERS} registers")

    def estimate_cost(self, strip: ChannelwiseConfig, problem: Problem[Gpu]) -> Cost:
        rows, span = prod(extents(self.outer_taps)), self.get_window_offset(strip)[1].bounds[1] + 1
        results = strip.width * strip.length
        loads = rows * (span + (self.tap.extent if self.weight else 0))
        instruction_count = 30 + loads * (4 + strip.width) + results * (self.reduction.length + 4)
        step = abs(self.a.stride(self.channel)) * (strip.length if self.channel is self.row_axis else 1)
        fetched = rows * span * strip.width * min(machine.SECTOR_BYTES, FLOAT_BYTES * step) / 2  # L1 serves half
        fetched += FLOAT_BYTES * results
        stall_count = 2 if self.reduction.length <= _MAX_UNROLLED_TAPS else 1 + rows
        gpu, threads = problem.target, self.stage.size // results
        cost = machine.estimate_kernel_cost(gpu, self.stage, threads, instruction_count, stall_count, fetched)
        return cost + problem.cost_model.estimate_stages(problem, self.pre_stages)

    def emit(self, code: ThreadBuilder, strip: ChannelwiseConfig) -> None:
        lane, strips = Axis("lane", strip.width), Axis(self.row_axis.name, self.row_axis.extent // strip.length)
        for item in code.parallel_for(self.stage.size // (strip.width * strip.length)):
            axes = [strips if axis is self.row_axis else axis for axis in self.output_axes]
            point = code.unravel_point(item, axes, lane)
            point[self.row_axis] = point.pop(strips) * strip.length
            accumulators = code.allocate_array("accumulators", (strip.length, lane.extent), self.reduction.dtype)
            for result in code.unrolled_loop(strip.length, "result"):
                code.assign_lanes(accumulators[result, lane], self.reduction.reducer.identities[0], lane)
            for taps in code.iterate_points(self.outer_taps, self.reduction.length <= _MAX_UNROLLED_TAPS):
                self._emit_row(code, strip, point | taps, accumulators, lane)

            # Issue all epilogue loads before the first store, since loads cannot move above it.
            indices = {**point, self.row_axis: point[self.row_axis] + (out_axis := Axis("result", strip.length))}
            body = substitute(self.stage.body, {**indices, self.reduction: accumulators[out_axis, lane]})
            outputs = code.allocate_array("outputs", accumulators.shape, body.dtype)[out_axis, lane]
            for target, value in ((outputs, body), (substitute(self.stage.target, indices), outputs)):
                for result in code.unrolled_loop(strip.length, "result"):
                    output = {out_axis: result}
                    code.assign_lanes(substitute(target, output), substitute(value, output), lane)

    def _emit_row(
        self, code: ThreadBuilder, strip: ChannelwiseConfig, point: Point, accumulators: Tensor, lane: Axis
    ) -> None:
        out_axis, window_offset = self.get_window_offset(strip)
        shifted_index = substitute(self.coordinate.index, {self.row_axis: self.row_axis.index + out_axis})
        start = substitute(shifted_index - window_offset, point)
        window = code.allocate_array("window", (window_offset.bounds[1] + 1, lane.extent), self.a.tensor.dtype)
        for offset in code.unrolled_loop(window.shape[0], "offset"):
            indices = [
                start + offset if coord is self.coordinate else substitute(coord.index, point)
                for coord in self.a.coordinates
            ]
            code.assign_lanes(window[offset, lane], self.a.read(indices), lane)
        for tap in code.unrolled_loop(self.tap.extent, "tap"):
            term: Expr = window[substitute(window_offset, {self.tap: tap}), lane]
            if self.weight:
                weight = code.allocate_array("weight", (lane.extent,), self.weight.dtype)[lane]
                code.assign_lanes(weight, substitute(self.weight, point | {self.tap: tap}), lane)
                term = multiply(term, weight)
            for result in code.unrolled_loop(strip.length, "result"):
                accumulator, result_term = accumulators[result, lane], substitute(term, {out_axis: result})
                code.assign_lanes(accumulator, self.reduction.reducer.fold(accumulator, result_term), lane)


class Channelwise:
    name = "channelwise"

    def enumerate_candidates(self, problem: Problem[Gpu]) -> Iterator[Candidate]:
        window = _Window(problem.contraction, problem.constants)
        window.validate_config(ChannelwiseConfig(self.name, 1, 1))
        for width, length in product((VECTOR_WIDTH, 2, 1), range(1, _MAX_STRIP_LENGTH + 1)):
            try:
                window.validate_config(strip := ChannelwiseConfig(self.name, width, length))
            except NotApplicableError:
                continue
            yield Candidate(strip, window.estimate_cost(strip, problem))

    def lower(self, problem: Problem[Gpu], config: ChannelwiseConfig) -> Lowering:
        window, stage = _Window(problem.contraction, problem.constants), problem.stage
        window.validate_config(config)
        weights = [load.tensor for load in find_nodes(Load, window.weight)] if window.weight else []
        inputs = [window.a.tensor, *weights, *(load.tensor for load in problem.contraction.epilogue_reads)]
        main_kernel = create_kernel(stage.output, inputs, problem.target, lambda code: window.emit(code, config))
        return Lowering((*window.pre_stages, main_kernel))
