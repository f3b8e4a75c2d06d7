"""The loops of an FFT convolution.

V[tiles, point, channel] = the transform of each tile                  a separate kernel
for each work item (a vector of tiles, a panel of filters):
    M[filter, point] = conjugate(U[panel, point]) @ V[tiles, point]    the GEMM micro-kernel
    for each filter of M: take its inverse transform, recompute what is inaccurate, and store the epilogue

With one channel and one filter, the forward transform, the product and the inverse are fused and stay in the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.fft.plan import Plan, ravel_axes
from stridec.schedules.cpu.fft.recomputation import DirectWeights, PeakBlocks, Point, ReadPeak, TileRecomputation
from stridec.schedules.cpu.gemm.epilogue import store_tile
from stridec.schedules.cpu.gemm.micro_kernel import MicroKernel, PrefetchRange, Row, Terms
from stridec.schedules.emit.loops import Tiling, ceil_div, emit_point_loops
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    IndexLike,
    Load,
    Tensor,
    add,
    as_index,
    extents,
    index_min,
    ravel,
    substitute,
    subtract,
    unravel,
)
from stridec.schedules.math.fourier import Complex, Pass, compute_butterfly, multiply_complex
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_ZERO = as_index(0)
_PREFETCH_BYTES = 4096  # prefetch distance in U, which is read once, sequentially


class TileTransformer:
    """Holds `count` vectors of tiles in scratch memory and emits their transforms."""

    def __init__(self, code: Builder, plan: Plan, count: int) -> None:
        self.code, self.plan, self.fourier = code, plan, plan.fourier
        pitch = self.fourier.point_count | 1  # an odd pitch maps a panel's filters to different cache sets
        self.data = code.allocate_scratch("tiles", [count, pitch, 2, plan.lane_count], DType.FLOAT32)

    def get_point(self, slot: IndexLike, point: IndexLike, part: IndexLike) -> Load:
        return self.data[slot, point, part, lanes(self.plan.lane_count)]

    def get_pixel(self, slot: IndexLike, coords: Sequence[IndexLike]) -> Load:
        first, half = as_index(coords[0]), self.fourier.lengths[0] // 2
        return self.get_point(slot, ravel([first % half, *coords[1:]], self.fourier.lengths), first // half)

    def measure_peaks(self, target: ReadPeak) -> None:
        """Store the peaks of the tile that has just been gathered."""
        blocks = PeakBlocks.from_plan(self.plan)
        blocks.measure_peaks(self.code, self.plan.lane_count, partial(self.get_point, 0), target)

    def gather_tile(self, source: Expr, lane: Axis, block: Index) -> None:
        """Copy `source` to slot 0. Unused lanes repeat the last one, since stale data might be slow to compute with."""
        code, n_lanes, position_axes = self.code, self.plan.lane_count, self.plan.position_axes
        part, half = Axis("part", 2), Axis("position", position_axes[0].extent // 2)
        for start, width in Tiling.regular(lane.extent, n_lanes).emit_branches(code, block):
            for indices in emit_point_loops(code, [part, half, *position_axes[1:]]):
                indices[position_axes[0]] = indices[part] * half.extent + indices[half]
                vector = code.to_register(substitute(source, {**indices, lane: start + lanes(width)}), width)
                if width < n_lanes:
                    vector = code.shuffle([vector], [min(n, width - 1) for n in range(n_lanes)])
                code.assign(self.get_pixel(0, [indices[axis] for axis in position_axes]), vector)

    def emit_passes(self, slot: IndexLike, *, forward: bool, inverse: bool) -> Iterator[Index]:
        """Emit the passes depth first, so that blocks fit the cache early. Yield each point in the frequency domain."""

        def emit_recursively(passes: Sequence[Pass], block: Index) -> Iterator[Index]:
            if not passes:
                yield block
                return
            if forward:
                self._emit_pass(slot, passes[0], block, inverse=False)
            for sub_block in self.code.loop(0, passes[0].radix, "block"):
                yield from emit_recursively(passes[1:], block * passes[0].radix + sub_block)
            if inverse:
                self._emit_pass(slot, passes[0], block, inverse=True)

        return emit_recursively(self.fourier.passes, _ZERO)

    def _emit_pass(self, slot: IndexLike, fft_pass: Pass, block: Index, *, inverse: bool) -> None:
        """Swapping the real and imaginary parts turns a butterfly into its inverse."""
        code, row = self.code, block % len(fft_pass.twiddles)
        real_part, imaginary_part = (1, 0) if inverse else (0, 1)

        def apply_twiddles(values: list[Complex]) -> list[Complex]:
            return [
                multiply_complex(value, fft_pass.table[row, n, 0], fft_pass.table[row, n, 1])
                if n and fft_pass.is_twiddled
                else value
                for n, value in enumerate(values)
            ]

        for offset in code.loop(0, fft_pass.stride, "butterfly"):
            points = [(block * fft_pass.radix + n) * fft_pass.stride + offset for n in range(fft_pass.radix)]
            accesses = [(self.get_point(slot, n, real_part), self.get_point(slot, n, imaginary_part)) for n in points]
            values: list[Complex] = [(code.to_register(real), code.to_register(imag)) for real, imag in accesses]
            results = (
                apply_twiddles(compute_butterfly(values)) if inverse else compute_butterfly(apply_twiddles(values))
            )
            for access, result in zip(accesses, results, strict=True):
                for target, part in zip(access, result, strict=True):
                    code.assign(target, part)


@dataclass(frozen=True)
class Spectra:
    """The transforms of `source`, a function of the plan's position axes, `axes` and `lane`."""

    source: Expr
    axes: Sequence[Axis]
    lane: Axis
    block: Axis  # one of `axes`, which counts the vectors along `lane`
    target: Callable[[Index, Index, Index], Load]  # over `axes`, by point, part and lane of the vector
    stored_lanes: int  # summed over all vectors
    stores_peaks: bool = False  # appends the peaks of the tile's blocks as extra points

    @classmethod
    def from_inputs(cls, plan: Plan, v: Tensor) -> Spectra:
        vector, channel = ravel_axes(plan.outer_axes), plan.convolution.channel

        def locate_target(point: Index, part: Index, lane: Index) -> Load:
            return v[vector, point, channel, part, lane]

        axes, stored = [*plan.outer_axes, channel], plan.block.extent * plan.lane_count
        return cls(plan.signals.source, axes, plan.lane, plan.block, locate_target, stored, stores_peaks=True)

    @classmethod
    def from_weights(cls, plan: Plan, packed: Tensor, u: Tensor) -> Spectra:
        outer, signal = Axis("outer", u.shape[0]), Axis("signal", u.shape[-1])
        block = Axis("block", ceil_div(signal.extent, plan.lane_count))

        def locate_target(point: Index, part: Index, lane: Index) -> Load:
            return u[outer, point, part, block.index * plan.lane_count + lane]

        source = plan.read_padded_weights(packed, outer, signal)
        return cls(source, [outer, block], signal, block, locate_target, signal.extent)

    def _locate_peak(self, plan: Plan, indices: Point, block: Index, part: int) -> Load:
        point = block + plan.fourier.point_count
        return substitute(self.target(point, as_index(part), lanes(plan.lane_count)), indices)

    def emit(self, code: Builder, plan: Plan, tasks: int) -> None:
        tiles, vectors = TileTransformer(code, plan, 1), Tiling.regular(self.stored_lanes, plan.lane_count)
        for item in code.parallel_for(prod(extents(self.axes)), tasks):
            indices = unravel(item, self.axes)
            tiles.gather_tile(substitute(self.source, indices), self.lane, indices[self.block])
            if self.stores_peaks:
                tiles.measure_peaks(partial(self._locate_peak, plan, indices))
            for point in tiles.emit_passes(0, forward=True, inverse=False):
                for _, width in vectors.emit_branches(code, indices[self.block]):
                    for part in map(as_index, (0, 1)):
                        target = substitute(self.target(point, part, lanes(width)), indices)
                        code.assign(target, tiles.data[0, point, part, lanes(width)])


class FftKernel:
    def __init__(self, code: Builder, plan: Plan, cpu: Cpu, weights: Tensor, direct_weights: DirectWeights) -> None:
        self.code, self.plan, self.cpu, self.weights = code, plan, cpu, weights
        self.tiles = TileTransformer(code, plan, plan.panel_width)
        self.recomputation = TileRecomputation(code, plan, direct_weights)
        self.column = Axis("column", 2 * plan.lane_count)  # the real parts of all lanes, then the imaginary parts

    def emit(self, spectra: Tensor | None, tasks: int) -> None:
        code, plan, convolution = self.code, self.plan, self.plan.convolution
        # The peaks of the blocks follow the points of the spectra. A kernel without spectra measures them itself.
        first_peak = plan.fourier.point_count if spectra else 0
        peaks = spectra or code.allocate_scratch(
            "peaks", [1, self.recomputation.blocks.block_count + 1, 1, 2, plan.lane_count], DType.FLOAT32
        )

        def locate_peak(vector: IndexLike, block: Index, part: int) -> Load:
            return peaks[vector, block + first_peak, convolution.channel, part, lanes(plan.lane_count)]

        for item in code.parallel_for(plan.work_item_count, tasks):
            indices = unravel(item, [*plan.outer_axes, plan.panel])
            if spectra is None:
                self.tiles.gather_tile(substitute(plan.signals.source, indices), plan.lane, indices[plan.block])
                self.tiles.measure_peaks(partial(locate_peak, 0))
                for point in self.tiles.emit_passes(0, forward=True, inverse=True):
                    self._multiply_spectra(indices, point, self.tiles.data[0, point, 0, self.column])
                self._store_outputs(indices, _ZERO, partial(locate_peak, 0))
                continue
            vector, first = substitute(ravel_axes(plan.outer_axes), indices), indices[plan.panel] * plan.panel_width
            for point in code.loop(0, plan.fourier.point_count, "point"):
                self._multiply_spectra(indices, point, spectra[vector, point, convolution.channel, 0, self.column])
            for slot in code.loop(0, index_min(plan.panel_width, convolution.filter_count - first), "filter"):
                for _ in self.tiles.emit_passes(slot, forward=False, inverse=True):
                    pass
                filter_index = code.assume_range(first + slot, 0, convolution.filter_count)
                filters = unravel(filter_index, convolution.contraction.columns)
                self._store_outputs({**indices, **filters}, slot, partial(locate_peak, vector))

    def _multiply_spectra(self, indices: Point, point: Index, v: Load) -> None:
        """Both parts of U are rows and both parts of V columns, which gives all four real products."""
        code, plan, k, n_lanes = self.code, self.plan, self.plan.convolution.channel, self.plan.lane_count
        panel = substitute(ravel_axes(plan.weight_axes), indices)

        def read_weight(slot: int, part: int, lane: IndexLike) -> Load:
            signal = (k.index * plan.panel_width + slot) * plan.weight_lanes + lane
            return self.weights[self.weights[panel, point, part, signal].address]

        lane = self.column.index % plan.weight_lanes
        rows = tuple(Row(read_weight(slot, part, lane)) for slot in range(plan.panel_width) for part in (0, 1))
        distance, step = _PREFETCH_BYTES // self.weights.itemsize, plan.panel_width * plan.weight_lanes
        prefetches = tuple(PrefetchRange(read_weight(0, part, distance), step) for part in (0, 1))
        reducer = plan.convolution.contraction.reduction.reducer
        vectors = [lanes(n_lanes), lanes(n_lanes) + n_lanes]
        tile = MicroKernel(code, self.cpu, reducer, len(rows), self.column, vectors, [n_lanes] * 2)
        tile.emit_k_loop([k], Terms(rows, v, prefetches))
        for slot, (real, imaginary) in enumerate(zip(tile.accumulators[::2], tile.accumulators[1::2], strict=True)):
            code.assign(self.tiles.get_point(slot, point, 0), add(real[0], imaginary[1]))
            code.assign(self.tiles.get_point(slot, point, 1), subtract(real[1], imaginary[0]))

    def _store_outputs(self, indices: Point, slot: Index, read_peak: ReadPeak) -> None:
        """Store the leading outputs of a tile, which the circular wrap-around does not affect."""
        code, plan, result, outputs = self.code, self.plan, self.plan.signals.result, self.plan.convolution.outputs
        *outer, (tiles, tiling) = [(indices.get(axis, _ZERO), axis_tiling) for axis, axis_tiling in plan.signals.tiles]
        pixels_per_store = 1 if result.output_stride(plan.lane) == 1 else plan.lane_count  # a square block to transpose
        threshold = self.recomputation.compute_threshold(indices, slot, read_peak, partial(self.tiles.get_point, slot))
        get_output = partial(self.tiles.get_pixel, slot)

        def iterate_lines(fixed: Point, coords: list[Index]) -> Iterator[tuple[Point, list[Index]]]:
            if len(coords) == len(outer):
                yield fixed, coords
                return
            tile, line_tiling = outer[len(coords)]
            origin = line_tiling.get_origin(tile)
            for n in code.loop(0, index_min(line_tiling.get_origin(tile + 1) - origin, line_tiling.size), "line"):
                yield from iterate_lines({**fixed, outputs[len(coords)]: origin + n}, [*coords, n])

        def store_pixels(fixed: Point, coords: list[Index], pixel: Index, count: int, lane: Index, width: int) -> None:
            sums = [[code.to_register(get_output([*coords[:-1], coords[-1] + n]))] for n in range(count)]
            store_tile(code, result, sums, width, lambda r, c: {**fixed, outputs[-1]: pixel + r, plan.lane: lane + c})

        for lane, width in Tiling.regular(plan.lane.extent, plan.lane_count).emit_branches(code, indices[plan.block]):
            for origin, size in tiling.emit_branches(code, tiles):
                for fixed, coords in iterate_lines(indices, []):
                    self.recomputation.recompute_line(indices, slot, threshold, coords, size, (lane, width), get_output)
                    for start, count in Tiling.regular(size, pixels_per_store).emit_loops(code):
                        store_pixels(fixed, [*coords, start], origin + start, count, lane, width)
