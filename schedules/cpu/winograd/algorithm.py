"""Winograd convolution: fewer multiplications, at the cost of transforms around the GEMM and larger weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import product
from math import prod

import numpy as np

from stridec.schedules.algorithm import Candidate, CandidateGroup, Lowering, NotApplicableError, Problem
from stridec.schedules.analysis.sliding_windows import find_sliding_windows, get_channel_axes
from stridec.schedules.cost_model import Cost, find_cheaper
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder, define_kernel
from stridec.schedules.cpu.gemm.blocking import Orientation, enumerate_orientations
from stridec.schedules.cpu.gemm.search_space import enumerate_block_sizes, enumerate_problem_tiles
from stridec.schedules.cpu.winograd import integer
from stridec.schedules.cpu.winograd.cost import ShapeEstimator
from stridec.schedules.cpu.winograd.gradient import (
    WeightGradient,
    WinogradGradientConfig,
    enumerate_gradient_candidates,
    lower_gradient,
)
from stridec.schedules.cpu.winograd.kernel import WinogradKernel
from stridec.schedules.cpu.winograd.plan import Plan, TiledConvolution, WinogradConfig, enumerate_tile_sizes
from stridec.schedules.ir import Axis, Stage, Tensor, constant, define_stage, substitute
from stridec.schedules.math.winograd import MAX_EXPECTED_ERROR, estimate_rounding_error
from stridec.schedules.transforms.phases import TapMask, accept_all_taps, decompose_polyphase
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MAX_ERROR_RATIO = 3  # relative to a direct sum. A deep network can amplify its layers' errors 100 times
_MAX_SHAPES = 6


def _prepare_convolution(problem: Problem[Cpu], dense: bool) -> tuple[list[Stage], Orientation, TapMask]:
    """Return the stages that make the channels contiguous, the convolution over their outputs, and its tap mask."""
    orientation = next((option for option in enumerate_orientations(problem.contraction) if option.a.window_axes), None)
    if orientation is None or orientation.is_channelwise:
        raise NotApplicableError("the stage is not a convolution with several output channels")
    if dense:
        if orientation.contraction.product.is_dot:
            raise NotApplicableError("dense=True does not support packed operands")
        if any(window.dilation > 1 for window in find_sliding_windows(orientation.contraction)):
            raise NotApplicableError("dense=True does not support a dilated window")
        pre_stages, stage, tap_mask = decompose_polyphase(orientation.contraction)
        return pre_stages, _prepare_convolution(replace(problem, stage=stage), False)[1], tap_mask
    shape, a = TiledConvolution(orientation, ()), orientation.a
    step = a.elements_per_term
    if shape.channel.extent > 1 and substitute(a.address, shape.channel_indices).stride(shape.channel) != step:
        if orientation.contraction.product.is_dot:
            raise NotApplicableError("the packed channels are not contiguous")
        copy, orientation = orientation.stage_with_innermost(get_channel_axes(orientation.contraction))
        return [copy], orientation, accept_all_taps
    return [], orientation, accept_all_taps


class Winograd:
    name = "winograd"

    def lower(self, problem: Problem[Cpu], config: WinogradConfig | WinogradGradientConfig) -> Lowering:
        if isinstance(config, WinogradGradientConfig):
            return lower_gradient(problem, config)
        config.validate_fields(**machine.TILE_LIMITS)
        pre_stages, orientation, tap_mask = _prepare_convolution(problem, config.dense)
        shapes = {_format_tile_size(shape): shape for shape in _enumerate_shapes(orientation)}
        if config.outputs not in shapes:
            sizes = ", ".join(shapes)
            raise NotApplicableError(f"outputs={config.outputs!r}: the tiles that are accurate enough are {sizes}")
        dtype = orientation.contraction.product.accumulator_dtype
        plan = Plan(shapes[config.outputs], config, machine.get_lane_count(problem.target, dtype))
        kernel_class: type[WinogradKernel]
        matrices: dict[Tensor, np.ndarray]
        direct_weights = None
        if dtype.is_integer:
            kernel_class, weights, matrices = integer.IntegerWinogradKernel, integer.define_int8_weights(plan), {}
        else:
            kernel_class, (weights, matrices) = WinogradKernel, plan.define_transformed_weights()
            direct_weights = weights[-1 if plan.convolution.recovers_taps else 0].output
        channels = Axis("i", plan.convolution.channel.extent * orientation.a.elements_per_term)
        zeros = define_stage("padding", [channels], constant(0, orientation.a.tensor.dtype))
        inputs = [orientation.a.tensor, zeros.output, weights[-1].output, *filter(None, [direct_weights])]
        inputs += [load.tensor for load in orientation.contraction.epilogue_reads]

        def emit_body(code: Builder) -> None:
            tasks = machine.choose_task_count(ShapeEstimator(problem, plan.convolution).estimate(plan).cycles, problem)
            emitter = kernel_class(code, plan, problem.target, weights[-1].output, zeros.output)
            if direct_weights:
                emitter.enable_recomputation(direct_weights, tap_mask)
            emitter.emit(tasks)

        kernel = define_kernel(problem.stage.output, inputs, problem.target, emit_body)
        return Lowering((*pre_stages, zeros, *weights, kernel), matrices)

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterable[Candidate | CandidateGroup]:
        if problem.contraction.reduction.dtype != DType.FLOAT32:
            integer.require_int16_dot_product(problem)
        elif gradient := WeightGradient.from_contraction(problem.contraction):
            return enumerate_gradient_candidates(self.name, gradient, problem)
        return self._enumerate_forward_candidates(problem)

    def _enumerate_forward_candidates(self, problem: Problem[Cpu]) -> list[CandidateGroup]:
        _, orientation, _ = _prepare_convolution(problem, False)
        windows = find_sliding_windows(orientation.contraction)
        has_constant_weights = bool(orientation.b and orientation.b.tensor in problem.constants)
        is_strided = any(1 < window.stride < window.tap.extent for window in windows)
        is_strided &= not orientation.contraction.product.is_dot  # packed operands have no dense form
        spaces: list[_ShapeSpace] = []
        for dense in (False, True) if is_strided and all(window.dilation == 1 for window in windows) else (False,):
            pre_stages, orientation, _ = _prepare_convolution(problem, dense)
            estimate_copies = cache(partial(problem.cost_model.estimate_stages, problem, pre_stages))
            shapes = filter(partial(_fits_weight_budget, problem), _enumerate_shapes(orientation))
            spaces += [_ShapeSpace(ShapeEstimator(problem, shape), dense, estimate_copies) for shape in shapes]
        if not spaces:
            raise NotApplicableError("no tile size is within both the error limit and the weight budget")
        return [
            CandidateGroup(space.min_cycles, partial(space.enumerate_candidates, spaces, has_constant_weights))
            for space in spaces
        ]


class _ShapeSpace:
    """The plans of one tile shape. Shapes are ranked with a typical blocking, and the best few are kept."""

    def __init__(self, estimator: ShapeEstimator, dense: bool, estimate_copies: Callable[[], Cost]) -> None:
        self._estimator, self._dense, self._estimate_copies = estimator, dense, estimate_copies
        self.min_rank_cycles = estimator.min_cycles / estimator.problem.threads
        self.min_cycles = machine.estimate_min_elapsed(estimator.min_cycles, estimator.problem)

    @cached_property
    def _typical_plans(self) -> dict[Plan, float]:
        """A plan for each register tile, with its single-thread cycles."""
        problem, shape, plans = self._estimator.problem, self._estimator.shape, []
        lanes, columns = machine.get_lane_count(problem.target, self._estimator.dtype), shape.orientation.column.extent
        tile_bytes = self._estimator.dtype.itemsize * shape.product_count * shape.channel.extent
        for rows, vectors in enumerate_problem_tiles(problem, shape.tile_count, columns, channelwise=False):
            row_tiles = problem.target.l2_bytes // (tile_bytes * rows)
            if vectors <= 4:
                row_block, outputs = rows * max(1, min(6, row_tiles)), _format_tile_size(shape)
                config = WinogradConfig(Winograd.name, outputs, self._dense, rows, vectors, row_block, columns)
                plans.append(Plan(shape, config, lanes))
        return {plan: self._estimator.estimate(plan).cycles for plan in plans}

    @cached_property
    def rank_cycles(self) -> float:
        return min(self._typical_plans.values()) / self._estimator.problem.threads + self._estimate_copies().cycles

    def enumerate_candidates(self, spaces: list[_ShapeSpace], has_constant_weights: bool) -> Iterator[Candidate]:
        if len(find_cheaper(self, spaces, _MAX_SHAPES)) == _MAX_SHAPES:
            return
        problem, copies, plans = self._estimator.problem, self._estimate_copies(), self._typical_plans
        if not has_constant_weights:
            stages, _ = min(plans, key=plans.__getitem__).define_transformed_weights()
            copies += problem.cost_model.estimate_stages(problem, stages, "general")
        for base in plans:
            typical_sizes = tuple(base.config.rows * count for count in (1, 2, 3, 4, 6, 12))
            row_blocks = enumerate_block_sizes(base.convolution.tile_count, problem.threads, typical_sizes)
            column_blocks = enumerate_block_sizes(base.panels.count, problem.threads, ())
            for row_block, column_block in product(row_blocks, column_blocks):
                plan = replace(base, config=replace(base.config, row_block=row_block, column_block=column_block))
                elapsed = machine.estimate_elapsed(self._estimator.estimate(plan), problem, plan.work_item_count)
                yield Candidate(plan.config, elapsed + copies)


def _fits_weight_budget(problem: Problem[Cpu], shape: TiledConvolution) -> bool:
    b, taps = shape.orientation.b, prod(dim.window.tap.extent for dim in shape.dimensions)
    assert b

    def allows(matrix_count: int) -> bool:
        return machine.allows_weight_growth(problem.options, b.nbytes, b.nbytes // taps * matrix_count)

    if shape.orientation.contraction.reduction.dtype.is_integer or allows(shape.product_count + taps):
        return True
    return allows(shape.product_count) and shape.recovers_taps  # the latter is slow to determine


def _format_tile_size(shape: TiledConvolution) -> str:
    return "x".join(map(str, shape.tile_shape))


def _enumerate_shapes(orientation: Orientation) -> Iterator[TiledConvolution]:
    for outputs in product(*map(enumerate_tile_sizes, find_sliding_windows(orientation.contraction))):
        shape = TiledConvolution(orientation, outputs)
        if max(outputs) > 1 and shape.product_count <= 256 and _is_accurate(shape):
            yield shape


def _is_accurate(shape: TiledConvolution) -> bool:
    if shape.orientation.contraction.reduction.dtype.is_integer:
        return integer.is_exact(shape)
    direct = estimate_rounding_error(1, shape.orientation.contraction.reduction.length)
    return shape.expected_error <= min(MAX_EXPECTED_ERROR, _MAX_ERROR_RATIO * direct)
