"""Recomputes the outputs of an FFT tile that are much smaller than the tile's peak. See `recomputation.py`.

A lane holds a single filter's outputs, and one in ten of those is below `peak / 32` by chance. So that threshold
applies only if the tile's input has a low-magnitude block, whose peak in every channel is that far below the tile's.
Blocks are so small that every window contains one. A block of zeros, such as padding, does not count, since the
outputs over it are pure rounding error and fall below the much lower threshold that applies to all tiles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, prod

from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.fft.plan import Plan, ravel_axes
from stridec.schedules.cpu.recomputation import (
    MAX_MAGNITUDE,
    MIN_MAGNITUDE,
    accumulate_magnitudes,
    compute_threshold,
    emit_direct_sums,
    get_magnitude,
    is_true_in_any_lane,
    iterate_overlapping,
    reduce_magnitudes,
)
from stridec.schedules.emit.loops import Tiling, ceil_div, emit_point_loops
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    IndexLike,
    Load,
    Stage,
    Tensor,
    add,
    apply,
    as_index,
    binary,
    constant,
    define_stage,
    index_min,
    multiply,
    ravel,
    reduce_over,
    select,
    substitute,
)
from stridec.schedules.transforms.phases import TapMask
from stridec.targets.dtype import DType

Point = dict[Axis, Index]
ReadPoint = Callable[[Index, int], Load]  # a tile's vector, by complex point and part
ReadPeak = Callable[[Index, int], Load]  # by block and part, over the channel axis. The last entry covers all blocks

_RANGE_BITS = 5  # the peak of a tile is about 4 times its RMS, which sets the rounding error
_NOISE_RANGE_BITS = 18  # the rounding error of a transform stays below about peak / 2^20
_MIN_BLOCK_SIZE = 32  # points, if the window allows
_MIN_NONZERO_COUNT = 4  # per low-magnitude block. Fewer values (padding, ReLU) can be small by chance
_UNROLL = 8  # also the outputs that are recomputed together: independent chains for two pipelined FMA units


@dataclass(frozen=True)
class PeakBlocks:
    """Covers each half of a tile, which are the real and the imaginary part of its complex points."""

    half_shape: tuple[int, ...]
    block_shape: tuple[int, ...]

    @classmethod
    def from_plan(cls, plan: Plan) -> PeakBlocks:
        half_shape, min_side = plan.fourier.complex_lengths, ceil(_MIN_BLOCK_SIZE ** (1 / len(plan.position_axes)))
        taps = (window.tap.extent for window in plan.convolution.windows)
        sides = (min((count + 1) // 2, max(count // 4, min_side)) for count in taps)
        return cls(half_shape, tuple(map(min, sides, half_shape, strict=True)))

    @property
    def grid_shape(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.half_shape, self.block_shape, strict=True))

    @property
    def block_count(self) -> int:
        return prod(self.grid_shape)

    def measure_peaks(self, code: Builder, width: int, read_point: ReadPoint, target: ReadPeak) -> None:
        """Store the peak of each block, or 0 if it has too few nonzero values, and then the peak of each part."""
        grid_axes = [Axis("block", extent) for extent in self.grid_shape]
        row_axes = [Axis("row", side) for side in self.block_shape[:-1]]
        min_count = min(_MIN_NONZERO_COUNT, prod(self.block_shape))
        part_peaks = [code.allocate_accumulator(MIN_MAGNITUDE, width) for _ in range(2)]
        for block in emit_point_loops(code, grid_axes):
            corner = [
                index_min(block[axis] * side, length - side)
                for axis, side, length in zip(grid_axes, self.block_shape, self.half_shape, strict=True)
            ]
            peaks, counts = ([code.allocate_accumulator(MIN_MAGNITUDE, width) for _ in range(2)] for _ in range(2))
            for row in emit_point_loops(code, row_axes):
                for start, size in Tiling.regular(self.block_shape[-1], _UNROLL).emit_loops(code):
                    first = ravel(corner, self.half_shape) + ravel([*row.values(), start], self.half_shape)
                    for part in (0, 1):
                        magnitudes = [code.to_register(get_magnitude(read_point(first + n, part))) for n in range(size)]
                        accumulate_magnitudes(code, "max", peaks[part], magnitudes)
                        for magnitude in magnitudes:
                            code.assign(counts[part], add(counts[part], binary("min", magnitude, 1)))
            for part in (0, 1):
                accumulate_magnitudes(code, "max", part_peaks[part], [peaks[part]])
                peak = select(binary("lt", counts[part], min_count), MIN_MAGNITUDE, peaks[part])
                code.assign(target(ravel(list(block.values()), self.grid_shape), part), _reinterpret_as_float(peak))
        for part in (0, 1):
            code.assign(target(as_index(self.block_count), part), _reinterpret_as_float(part_peaks[part]))


def _reinterpret_as_float(magnitude: Expr) -> Expr:
    return apply("reinterpret", magnitude, dtype=DType.FLOAT32)


def define_filter_norms(plan: Plan, packed: Tensor) -> Stage:
    """Return the stage of the L2 norm over each filter's taps, indexed as `packed` is without its taps."""
    outer, *steps, signal = (Axis("i", extent) for extent in packed.shape)
    weight = multiply(packed[outer, *steps, signal], plan.fourier.point_count)
    squares = reduce_over("add", steps, multiply(weight, weight))
    return define_stage(f"{packed.name}/norms", [outer, signal], apply("sqrt", squares))


@dataclass(frozen=True)
class DirectWeights:
    packed: Tensor
    norms: Tensor
    tap_mask: TapMask


class TileRecomputation:
    """Checks the inverse transform of a panel, one filter at a time."""

    def __init__(self, code: Builder, plan: Plan, weights: DirectWeights) -> None:
        self.code, self.plan, self.weights, self.blocks = code, plan, weights, PeakBlocks.from_plan(plan)
        segment_length = _UNROLL + weights.packed.shape[-2] - 1
        self.segment = code.allocate_scratch("segment", [segment_length, plan.lane_count], DType.FLOAT32)

    def _get_weight_indices(self, item: Point, slot: Index, channel: IndexLike) -> tuple[Index, Index]:
        plan = self.plan
        signal = (as_index(channel) * plan.panel_width + slot) * plan.weight_lanes + lanes(plan.weight_lanes)
        return substitute(ravel_axes(plan.weight_axes), item), signal

    def compute_threshold(self, item: Point, slot: Index, read_peak: ReadPeak, read_output: ReadPoint) -> Load:
        """Return, for each lane, the largest magnitude at which an output is recomputed."""
        code, width, channel = self.code, self.plan.lane_count, self.plan.convolution.channel
        norm = self.weights.norms[self._get_weight_indices(item, slot, channel)]

        def compute_levels(block: Index) -> list[Load]:
            """Return, per part, the scale of outputs whose inputs are no larger than the peak of `block`."""
            levels = [code.allocate_accumulator(MIN_MAGNITUDE, width) for _ in range(2)]
            for point in emit_point_loops(code, [channel]):
                for part, level in enumerate(levels):
                    scaled = substitute(multiply(read_peak(block, part), norm), point)
                    accumulate_magnitudes(code, "max", level, [get_magnitude(scaled)])
            return levels

        min_level = code.allocate_accumulator(MAX_MAGNITUDE, width)
        for block in code.loop(0, self.blocks.block_count, "block"):
            nonzero = [select(binary("eq", level, 0), MAX_MAGNITUDE, level) for level in compute_levels(block)]
            accumulate_magnitudes(code, "min", min_level, nonzero)
        tile_levels = compute_levels(as_index(self.blocks.block_count))
        peak = code.allocate_accumulator(reduce_magnitudes("max", tile_levels), width)
        low_level = code.to_register(compute_threshold(peak, _RANGE_BITS))
        for start, size in Tiling.regular(self.plan.fourier.point_count, _UNROLL // 2).emit_loops(code):
            outputs = (read_output(start + n, part) for n in range(size) for part in (0, 1))
            accumulate_magnitudes(code, "max", peak, map(get_magnitude, outputs))
        has_low_block = binary("le", min_level, low_level)
        thresholds = (compute_threshold(peak, bits) for bits in (_RANGE_BITS, _NOISE_RANGE_BITS))
        return code.to_register(select(has_low_block, *thresholds))

    def recompute_line(
        self,
        item: Point,
        slot: Index,
        threshold: Load,
        line: Sequence[Index],
        length: int,
        signals: tuple[Index, int],
        get_output: Callable[[Sequence[Index]], Load],
    ) -> None:
        """Check the first `length` outputs of `line`. `signals` is (first signal, active lane count)."""
        code, count = self.code, min(_UNROLL, length)
        for start in iterate_overlapping(code, length, count):
            outputs = [get_output([*line, start + n]) for n in range(count)]
            min_magnitude = reduce_magnitudes("min", map(get_magnitude, outputs))
            for _ in code.emit_if(is_true_in_any_lane(code, binary("le", min_magnitude, threshold))):
                totals = self._emit_sums(item, slot, [*line, start], count, signals)
                for output, total in zip(outputs, totals, strict=True):
                    code.assign(output, multiply(total, self.plan.fourier.point_count))  # the packed weights are scaled

    def _emit_sums(
        self, item: Point, slot: Index, first: Sequence[Index], count: int, signals: tuple[Index, int]
    ) -> list[Load]:
        code, plan, convolution = self.code, self.plan, self.plan.convolution
        step_axes = [Axis("step", window.tap.extent) for window in convolution.windows]
        *outer_axes, last_axis = step_axes
        first_signal, width = signals

        def read_operands(point: Point) -> tuple[list[Expr], Expr]:
            channel, outer_steps = point[convolution.channel], [point[axis] for axis in outer_axes]
            # A copy of the row of inputs keeps padding and wrap-around out of the loop over the taps.
            for offset in code.loop(0, count + last_axis.extent - 1, "offset"):
                positions = zip(plan.position_axes, first, [*outer_steps, offset], strict=True)
                values = {axis: (start + step) % axis.extent for axis, start, step in positions}
                values |= {**item, convolution.channel: channel, plan.lane: first_signal + lanes(width)}
                vector = code.to_register(substitute(plan.signals.source, values), width)
                padded = code.shuffle([vector], [min(n, width - 1) for n in range(plan.lane_count)])
                code.assign(self.segment[offset, lanes(plan.lane_count)], padded)
            steps = [*outer_steps, last_axis.index]
            taps = {window.tap: window.get_tap(step) for window, step in zip(convolution.windows, steps, strict=True)}
            is_tap, zero = substitute(self.weights.tap_mask(channel), taps), constant(0, DType.FLOAT32)
            inputs = [select(is_tap, self.segment[steps[-1] + n, lanes(plan.lane_count)], zero) for n in range(count)]
            outer, signal = self._get_weight_indices(item, slot, channel)
            return inputs, self.weights.packed[outer, *steps, signal]

        return emit_direct_sums(code, [convolution.channel, *step_axes], count, plan.lane_count, read_operands)
