"""Winograd for a weight gradient, which is the forward algorithm with its output and its taps exchanged.

    dW = Gt @ (sum over tiles of (A @ dy) * (Bt @ x))

Both operands are transformed in full. The sum over tiles is then an ordinary GEMM for each product. Taps that are
much smaller than the products are recomputed: see `recomputation.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from math import prod

from stridec.schedules.algorithm import Candidate, Kernel, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.analysis.contraction import Contraction, Operand
from stridec.schedules.analysis.sliding_windows import SlidingWindow, find_sliding_windows
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder, define_kernel
from stridec.schedules.cpu.winograd.gradient_recomputation import GradientRecomputation
from stridec.schedules.cpu.winograd.plan import Dimension, enumerate_tile_sizes
from stridec.schedules.cpu.winograd.transform import TileDimension, TileReader, estimate_transform_cycles
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import Axis, Index, Load, Stage, Tensor, define_stage, extents, multiply, reduce_over, unravel
from stridec.schedules.math.winograd import MAX_EXPECTED_ERROR, estimate_rounding_error
from stridec.schedules.transforms.split_reduction import split_reduction
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MAX_SUM_LENGTH = 1024  # the output transform amplifies the rounding error of the sum


@dataclass(frozen=True)
class WinogradGradientConfig(ScheduleConfig):
    outputs: str  # of the forward pass in one tile, along each window


@dataclass(frozen=True)
class WeightGradient:
    """A is the forward pass's input, and B the gradient of its output."""

    contraction: Contraction
    windows: tuple[SlidingWindow, ...]

    @classmethod
    def from_contraction(cls, contraction: Contraction) -> WeightGradient | None:
        """Return None unless the windows' extent along K is over 4 times that along M, as in a weight gradient."""
        contraction = contraction if contraction.a.window_axes else contraction.swap_operands()
        windows = find_sliding_windows(contraction)
        if prod(window.tap.extent for window in windows) <= 4 * prod(window.output.extent for window in windows):
            return None
        if contraction.a.window_axes != {axis for window in windows for axis in (window.output, window.tap)}:
            raise NotApplicableError("the filter has a tap axis that belongs to no sliding window")
        exchanged = tuple(SlidingWindow(window.coordinate, window.tap, window.output) for window in windows)
        return cls(contraction, exchanged)

    @cached_property
    def channel_axes(self) -> tuple[Axis, Axis]:
        contraction = self.contraction
        inputs = [axis for axis in contraction.rows if axis not in contraction.a.window_axes]
        if contraction.groups or len(inputs) != 1 or len(contraction.columns) != 1:
            raise NotApplicableError("the stage is not the weight gradient of a dense convolution")
        return inputs[0], contraction.columns[0]


@dataclass(frozen=True)
class _Plan:
    gradient: WeightGradient
    dimensions: tuple[Dimension, ...]

    @property
    def name(self) -> str:
        return "x".join(str(dim.matrices.size) for dim in self.dimensions)

    @cached_property
    def tile_axes(self) -> list[Axis]:
        contraction = self.gradient.contraction
        images = [axis for axis in contraction.reduction_axes if axis not in contraction.a.window_axes]
        return [*images, *(dim.tile_axis for dim in self.dimensions)]

    @cached_property
    def tile(self) -> Axis:
        return Axis("tile", prod(extents(self.tile_axes)))

    @cached_property
    def product_axes(self) -> list[Axis]:
        return [Axis("product", dim.matrices.product_count) for dim in self.dimensions]

    @property
    def expected_error(self) -> float:
        amplification = prod(dim.matrices.transposed.amplification for dim in self.dimensions)
        return estimate_rounding_error(amplification, min(self.tile.extent, _MAX_SUM_LENGTH))

    def iterate_operands(self) -> Iterator[tuple[list[Stage], Operand, Axis, list[TileDimension]]]:
        """Yield, for x and dy: any channels-last copy, the operand, its channel axis, and its tile dimensions."""
        contraction = self.gradient.contraction
        for image, channel in zip((contraction.a, contraction.b), self.gradient.channel_axes, strict=True):
            assert image
            copies = []
            if image.stride(channel) != 1:
                copy, image = image.make_staged_copy(frozenset([channel]), padded=False)
                copies.append(copy)
            is_input = channel in contraction.rows
            yield copies, image, channel, [self._create_tile_dimension(image, dim, is_input) for dim in self.dimensions]

    def _create_tile_dimension(self, image: Operand, dimension: Dimension, is_input: bool) -> TileDimension:
        output = dimension.window.output
        coordinate = next((coord for coord in image.coordinates if output in coord.index.free_axes), None)
        if coordinate is None:
            raise NotApplicableError("the second operand is not indexed by the window's output axis")
        if is_input:
            return TileDimension(dimension.matrices.inputs, coordinate, dimension.tile_axis, dimension.get_input_index)
        return TileDimension(dimension.matrices.outputs.T, coordinate, dimension.tile_axis, dimension.get_output_index)

    def lower(self, problem: Problem[Cpu]) -> Lowering:
        parts: list[Stage | Kernel] = []
        reads, operands = [], []
        for copies, image, channel, tile_dims in self.iterate_operands():
            zeros = define_stage("padding", [Axis("i", channel.extent)], image.fill)
            shape = (*extents(self.product_axes), self.tile.extent, channel.extent)
            transformed = Tensor(f"{image.tensor.name}/transformed", shape, image.tensor.dtype)
            kernel = self._create_transform_kernel(problem, image, tile_dims, zeros.output, transformed)
            parts += [*copies, zeros, kernel]
            reads.append(transformed[*self.product_axes, self.tile, channel])
            operands.append(image)

        stage, (inputs, outputs) = self.gradient.contraction.stage, self.gradient.channel_axes
        axes = [*self.product_axes, outputs, inputs]
        total = reduce_over("add", [self.tile], multiply(reads[1], reads[0]))
        last = define_stage(f"{stage.output.name}/products", axes, total)
        parts += split_reduction(last, _MAX_SUM_LENGTH) if self.tile.extent > _MAX_SUM_LENGTH else [last]
        matrices, products = {}, last.output
        for index, (dim, axis) in enumerate(zip(self.dimensions, self.product_axes, strict=True)):
            matrix = Tensor("G", dim.matrices.taps.shape, stage.output.dtype)
            matrices[matrix] = dim.matrices.taps.astype(matrix.dtype)
            axes[index] = dim.window.tap
            total = reduce_over("add", [axis], multiply(matrix[axis, dim.window.get_tap(dim.window.tap)], last.target))
            parts.append(last := define_stage(f"{stage.output.name}/taps", axes, total))
        contraction = replace(self.gradient.contraction, a=operands[0], b=operands[1])
        parts.append(GradientRecomputation(contraction, self.dimensions, products, last).create_kernel(problem))
        return Lowering((*parts, stage.replace_reduction(last.target)), matrices)

    def _create_transform_kernel(
        self, problem: Problem[Cpu], image: Operand, tile_dims: list[TileDimension], zeros: Tensor, result: Tensor
    ) -> Kernel:
        def locate_target(tile: Index, product: Index, channel: Index) -> Load:
            return result[(product * self.tile.extent + tile) * zeros.size + channel]

        def emit_body(code: Builder) -> None:
            reader = TileReader(code, problem.target, image, tile_dims, zeros)
            for tile in code.parallel_for(self.tile.extent, machine.choose_task_count(result.size / 2, problem)):
                reader.transform_tile(unravel(tile, self.tile_axes), partial(locate_target, tile))

        return define_kernel(result, [image.tensor, zeros], problem.target, emit_body)

    def estimate_cost(self, problem: Problem[Cpu]) -> Cost:
        cpu, count = problem.target, prod(extents(self.product_axes))
        lanes, (inputs, outputs) = machine.get_lane_count(cpu, DType.FLOAT32), extents(self.gradient.channel_axes)
        copy_cost, work = Cost(), 0.0
        for copies, _, channel, tile_dims in self.iterate_operands():
            copy_cost += problem.cost_model.estimate_stages(problem, copies)
            transform_cycles = estimate_transform_cycles([dim.matrix for dim in tile_dims], cpu)
            work += self.tile.extent * ceil_div(channel.extent, lanes) * transform_cycles
        sums = count * outputs * ceil_div(inputs, lanes)  # in vectors
        work += sums * (self.tile.extent / cpu.fmas_per_cycle / cpu.costs.winograd_gradient_efficiency + 6)
        work += self.gradient.contraction.stage.size  # the transposition to the weights' layout
        total = work
        for byte_count in (DType.FLOAT32.itemsize * count * self.tile.extent * (inputs + outputs), 6 * sums * lanes):
            total += 2 * byte_count / machine.get_bandwidth(cpu, byte_count)
        return machine.estimate_elapsed(Cost.from_total(total, compute=work), problem) + copy_cost


def _enumerate_plans(gradient: WeightGradient) -> dict[str, _Plan]:
    plans = {}
    for outputs in product(*map(enumerate_tile_sizes, gradient.windows)):
        plan = _Plan(gradient, tuple(map(Dimension.from_window, gradient.windows, outputs, strict=True)))
        if min(outputs) > 1 and prod(extents(plan.product_axes)) <= 256 and plan.expected_error <= MAX_EXPECTED_ERROR:
            plans[plan.name] = plan
    if not plans:
        raise NotApplicableError(f"no tile size has an expected error within {MAX_EXPECTED_ERROR}")
    return plans


def enumerate_gradient_candidates(name: str, gradient: WeightGradient, problem: Problem[Cpu]) -> list[Candidate]:
    plans = _enumerate_plans(gradient)
    return [Candidate(WinogradGradientConfig(name, key), plan.estimate_cost(problem)) for key, plan in plans.items()]


def lower_gradient(problem: Problem[Cpu], config: WinogradGradientConfig) -> Lowering:
    gradient = WeightGradient.from_contraction(problem.contraction)
    assert gradient
    plans = _enumerate_plans(gradient)
    config.validate_fields(outputs=tuple(plans))
    return plans[config.outputs].lower(problem)
