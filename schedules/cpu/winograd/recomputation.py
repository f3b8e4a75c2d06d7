"""Recomputes the pixels of a Winograd tile that are much smaller than the tile's peak. See `recomputation.py`.

A pixel's level is its largest magnitude among the filters of one panel: a single sum is often small by chance.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod

from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.recomputation import (
    MAX_MAGNITUDE,
    MIN_MAGNITUDE,
    accumulate_magnitudes,
    broadcast_max,
    compute_threshold,
    emit_direct_sums,
    get_magnitude,
    is_true_in_any_lane,
    iterate_overlapping,
    reduce_magnitudes,
)
from stridec.schedules.cpu.winograd.plan import Plan
from stridec.schedules.cpu.winograd.transform import (
    Point,
    TilePosition,
    TileReader,
    get_line_positions,
    iterate_tile_lines,
)
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    Load,
    Tensor,
    add,
    all_of,
    as_index,
    binary,
    constant,
    multiply,
    negate,
    ravel,
    select,
    select_first,
    substitute,
    within,
)
from stridec.schedules.math.winograd import Bilinear
from stridec.schedules.transforms.phases import TapMask
from stridec.targets.dtype import DType

RANGE_BITS = 4  # a level within 2^4 of the peak has at most 16 times the usual relative error


def enumerate_probes(
    transforms: Sequence[Bilinear], *, only_mixing: bool = False
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield a few products that together read every input of a tile, each with a factor to the scale of an output.

    They reveal a large input that cancels in every output. `only_mixing` omits the products of a single tap.
    """
    probes = (
        [probe for probe in transform.probes if not only_mixing or transform.mixes_taps(probe[0])]
        or transform.probes[:1]
        for transform in transforms
    )
    for combination in product(*probes):
        indices, scales = zip(*combination, strict=True)
        yield indices, prod(scales)


class TileRecomputation:
    """Holds the sums of one tile and one panel between the output transform and the epilogue.

    `weights` are the plan's transformed weights if its shape recovers the taps, and otherwise its packed weights.
    """

    def __init__(self, code: Builder, plan: Plan, reader: TileReader, weights: Tensor, tap_mask: TapMask) -> None:
        self.code, self.plan, self.reader, self.weights, self.tap_mask = code, plan, reader, weights, tap_mask
        self.dimensions, self.recovers_taps = plan.convolution.dimensions, plan.convolution.recovers_taps
        self.sums = code.allocate_scratch("sums", [*plan.convolution.tile_shape, plan.panel_width], DType.FLOAT32)

    def start_tile(self, probes: Sequence[Expr]) -> None:
        probe_peak = reduce_magnitudes("max", map(get_magnitude, probes))
        self.peak = self.code.allocate_accumulator(probe_peak, self.plan.lane_count)
        self.min_level = self.code.allocate_accumulator(MAX_MAGNITUDE, self.plan.lane_count)

    def save_line(self, line: TilePosition, vectors: Iterator[tuple[int, Sequence[Load]]]) -> None:
        """`vectors` yields each vector's first column, and its sums at every pixel of `line`."""
        code, pixels = self.code, self._get_pixels(line)
        levels: list[Expr] = [MIN_MAGNITUDE] * len(pixels)
        for column, sums in vectors:
            for index, (pixel, total) in enumerate(zip(pixels, sums, strict=True)):
                code.assign(self.sums[*pixel, lanes(self.plan.lane_count) + column], total)
                magnitude = get_magnitude(total)
                levels[index] = code.to_register(binary("max", levels[index], magnitude) if column else magnitude)
        accumulate_magnitudes(code, "max", self.peak, levels)
        accumulate_magnitudes(code, "min", self.min_level, levels)

    def load_line(self, line: TilePosition, column: int) -> list[Load]:
        vector = lanes(self.plan.lane_count) + column
        return [self.code.to_register(self.sums[*pixel, vector]) for pixel in self._get_pixels(line)]

    def recompute_lines(self, tile: Point, panel: Index, width: int) -> Iterator[TilePosition]:
        """Recompute and yield each line that has a pixel inside the output whose level is at most the threshold."""
        code = self.code
        threshold = code.to_register(compute_threshold(broadcast_max(code, self.peak), RANGE_BITS))

        def is_accurate(level: Expr) -> Expr:
            return is_true_in_any_lane(code, binary("lt", threshold, level))

        # Usually one lane is above the threshold at every pixel, so the tile needs no further check.
        for _ in code.emit_if(negate(is_accurate(self.min_level))):
            for line in iterate_tile_lines(code, self.plan.convolution.tile_shape, len(self.dimensions) - 1):
                vectors = [self.load_line(line, column) for column in range(0, width, self.plan.lane_count)]
                levels = (reduce_magnitudes("max", map(get_magnitude, sums)) for sums in zip(*vectors, strict=True))
                failures = [
                    all_of(self._is_inside_output(tile, pixel), negate(is_accurate(level)))
                    for pixel, level in zip(self._get_pixels(line), levels, strict=True)
                ]
                for _ in code.emit_if(negate(all_of(*map(negate, failures)))):
                    self._recompute_line(tile, line, panel, width)
                    yield line

    def _get_pixels(self, line: TilePosition) -> list[TilePosition]:
        return get_line_positions(line, len(self.dimensions) - 1, self.plan.convolution.tile_shape[-1])

    def _is_inside_output(self, tile: Point, pixel: TilePosition) -> Expr:
        pairs = zip(self.dimensions, map(as_index, pixel), strict=True)
        return all_of(
            *(within(dim.get_output_index(tile[dim.tile_axis], n), high=dim.window.output.extent) for dim, n in pairs)
        )

    def _recompute_line(self, tile: Point, line: TilePosition, panel: Index, width: int) -> None:
        code, channel, pixels = self.code, self.plan.convolution.channel, self._get_pixels(line)
        windows = [dim.window for dim in self.dimensions]
        step_axes = [Axis("step", window.tap.extent) for window in windows]
        padded_width = ceil_div(width, self.plan.lane_count) * self.plan.lane_count
        vector_width = min(padded_width, 2 * self.plan.lane_count)  # LLVM splits it into two independent chains
        for start in iterate_overlapping(code, padded_width, vector_width):
            columns = start + lanes(vector_width)

            def read_operands(point: Point, columns: Index = columns) -> tuple[list[Expr], Expr]:
                steps = [point[axis] for axis in step_axes]
                taps = {window.tap: window.get_tap(step) for window, step in zip(windows, steps, strict=True)}
                is_tap, inputs = substitute(self.tap_mask(channel.index), taps), []
                for pixel in pixels:
                    terms = zip(pixel, windows, steps, strict=True)
                    offsets = [as_index(n) * window.stride + step for n, window, step in terms]
                    value = self.reader.read_pixel(tile, offsets, as_index(0))(channel.index)
                    inputs.append(select(is_tap, value, constant(0, value.dtype)))
                return inputs, self._read_weight(panel, steps, columns)

            sums = emit_direct_sums(code, [*step_axes, channel], len(pixels), vector_width, read_operands)
            for pixel, total in zip(pixels, sums, strict=True):
                code.assign(self.sums[*pixel, columns], total)

    def _read_weight(self, panel: Index, steps: Sequence[Index], columns: Index) -> Expr:
        """Return one tap's weights, over the channel axis."""
        code, shape = self.code, self.plan.convolution
        sizes = self.weights.shape[-2 - len(steps) :]

        def load_weight(indices: Sequence[Index]) -> Expr:
            return self.weights[panel * prod(sizes) + ravel([*indices, shape.channel, columns], sizes)]

        if not self.recovers_taps:
            return load_weight(steps)

        def read_table(step: Index, table: Sequence[Expr]) -> Expr:
            cases = [(within(step, high=tap + 1), value) for tap, value in enumerate(table)]
            return code.to_register(select_first(cases))

        terms, scales = [], []
        for dimension, step in zip(self.dimensions, steps, strict=True):
            recovery = dimension.matrices.tap_recovery
            assert recovery
            indices = [as_index(read_table(step, [as_index(int(n)) for n in row])) for row in recovery.products.T]
            factors = [read_table(step, [constant(n, DType.FLOAT32) for n in row]) for row in recovery.factors.T]
            terms.append(list(zip(indices, factors, strict=True)))
            scales.append(read_table(step, [constant(n, DType.FLOAT32) for n in recovery.scales]))

        def combine_products(indices: Sequence[Index]) -> Expr:
            """Combine one dimension at a time, so that equal products cancel exactly where a row of taps is zero."""
            if len(indices) == len(terms):
                return load_weight(indices)
            (first_index, _), *others = terms[len(indices)]
            products = (multiply(combine_products([*indices, index]), factor) for index, factor in others)
            return reduce(add, products, combine_products([*indices, first_index]))

        return multiply(combine_products([]), reduce(multiply, scales))
