"""Overlap-save FFT convolution. Its cost barely depends on the filter size, but filters are padded to a tile."""

from collections.abc import Iterator
from functools import partial
from itertools import count, product
from math import prod

from stridec.schedules.algorithm import Candidate, Kernel, Lowering, NotApplicableError, Problem
from stridec.schedules.analysis.contraction import analyse_contraction
from stridec.schedules.analysis.sliding_windows import SlidingWindow, find_sliding_windows
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder, define_kernel
from stridec.schedules.cpu.fft import cost
from stridec.schedules.cpu.fft.kernel import FftKernel, Spectra
from stridec.schedules.cpu.fft.plan import Convolution, FftConfig, Plan, get_single_tile_length
from stridec.schedules.cpu.fft.recomputation import DirectWeights, PeakBlocks, define_filter_norms
from stridec.schedules.cpu.gemm import cost as gemm_cost
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.ir import Axis, Stage, Tensor, define_stage
from stridec.schedules.math.fourier import Fourier, choose_radices, count_pass_operations
from stridec.schedules.transforms.phases import TapMask, accept_all_taps, decompose_polyphase
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MIN_TAPS = 32  # with fewer, the transforms alone cost more than the direct sum
_MAX_POINTS = 1 << 17  # a vector of tiles then takes 16 MB at most
_MAX_WEIGHT_BYTES = 1 << 28
_MAX_CANDIDATES = 8


def _prepare_convolution(problem: Problem[Cpu]) -> tuple[list[Stage], Convolution, TapMask]:
    """Return the stages that remove the strides, the resulting unit-stride convolution, and its tap mask."""
    contraction = problem.contraction
    if contraction.reduction.dtype != DType.FLOAT32:
        raise NotApplicableError(f"the reduction's dtype is {contraction.reduction.dtype}, not float32")
    contraction = contraction if contraction.a.window_axes else contraction.swap_operands()
    windows = find_sliding_windows(contraction)
    # In a weight gradient, the output extent is the filter size.
    taps = prod(min(ceil_div(window.tap.extent, window.stride), window.output.extent) for window in windows)
    if taps < _MIN_TAPS:
        raise NotApplicableError(f"the window has fewer than {_MIN_TAPS} taps or outputs per stride phase ({taps})")
    if any(window.dilation > 1 for window in windows):
        raise NotApplicableError(f"dilation must be 1, got {[window.dilation for window in windows]}")
    pre_stages: list[Stage] = []
    tap_mask: TapMask = accept_all_taps
    if any(window.stride > 1 for window in windows):
        pre_stages, stage, tap_mask = decompose_polyphase(contraction)
        contraction = analyse_contraction(stage)
    convolution = Convolution(contraction)
    if convolution.channel.extent > machine.MAX_CHAIN_LENGTH:
        raise NotApplicableError(f"a sum over {convolution.channel.extent} channels would have too much rounding error")
    return pre_stages, convolution, tap_mask


class Fft:
    name = "fft"

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[Candidate]:
        pre_stages, convolution, _ = _prepare_convolution(problem)
        is_constant = _has_constant_weights(problem, pre_stages, convolution)
        plans = list(filter(partial(_fits_weight_budget, problem), _enumerate_plans(convolution, problem.target)))
        if not plans:
            raise NotApplicableError("the filters' spectra would be too large")
        copy_cost = problem.cost_model.estimate_stages(problem, pre_stages)
        costs = {plan: cost.estimate_cost(plan, problem, is_constant) + copy_cost for plan in plans}
        for plan in sorted(costs, key=lambda plan: costs[plan].cycles)[:_MAX_CANDIDATES]:
            lengths = "x".join(map(str, plan.fourier.lengths))
            across = "groups" if plan.across_groups else "tiles"
            yield Candidate(FftConfig(self.name, lengths, across, plan.panel_width), costs[plan])

    def lower(self, problem: Problem[Cpu], config: FftConfig) -> Lowering:
        pre_stages, convolution, tap_mask = _prepare_convolution(problem)
        plan, cpu = _create_plan(convolution, config, problem.target), problem.target
        signals, constants = plan.signals, plan.fourier.tables
        tables, is_constant = list(constants), _has_constant_weights(problem, pre_stages, convolution)
        tasks = machine.choose_task_count(cost.estimate_cost(plan, problem, is_constant).cycles, problem)

        def create_transform_kernel(output: Tensor, spectra: Spectra) -> Kernel:
            inputs = [*spectra.source.tensors, *tables]
            return define_kernel(output, inputs, cpu, lambda code: spectra.emit(code, plan, tasks))

        packed = plan.define_packed_weights()
        norms = define_filter_norms(plan, packed.output)
        parts: list[Stage | Kernel] = [*pre_stages, *signals.pre_stages, packed, norms]
        if is_constant:  # stages can be folded, and a kernel cannot
            outer, signal = Axis("outer", plan.weight_shape[0]), Axis("signal", plan.weight_shape[-1])
            padded = plan.read_padded_weights(packed.output, outer, signal)
            tiles = define_stage(packed.name, [outer, *plan.position_axes, signal], padded)
            passes, matrices = plan.fourier.build_stages(tiles.output)
            parts, constants, u = [*parts, tiles, *passes], constants | matrices, passes[-1].output
        else:
            u = Tensor(f"{packed.name}/spectra", plan.weight_shape, DType.FLOAT32)
            parts.append(create_transform_kernel(u, Spectra.from_weights(plan, packed.output, u)))

        v = None
        if not plan.is_one_to_one:
            vector_count, point_count, *inner_shape = plan.input_shape
            peak_count = PeakBlocks.from_plan(plan).block_count + 1
            shape = vector_count, point_count + peak_count, *inner_shape
            v = Tensor(f"{convolution.contraction.a.tensor.name}/spectra", shape, DType.FLOAT32)
            parts.append(create_transform_kernel(v, Spectra.from_inputs(plan, v)))

        def emit_body(code: Builder) -> None:
            FftKernel(code, plan, cpu, u, DirectWeights(packed.output, norms.output, tap_mask)).emit(v, tasks)

        inputs = [u, packed.output, norms.output, *filter(None, [v]), *signals.source.tensors, *tables]
        inputs += [load.tensor for load in signals.result.epilogue_reads]
        parts += [define_kernel(signals.result.stage.output, inputs, cpu, emit_body), *signals.post_stages]
        return Lowering(tuple(parts), constants)


def _has_constant_weights(problem: Problem[Cpu], pre_stages: list[Stage], convolution: Convolution) -> bool:
    assert convolution.contraction.b
    return problem.constants.issuperset(pre_stages[-1].inputs if pre_stages else [convolution.contraction.b.tensor])


def _fits_weight_budget(problem: Problem[Cpu], plan: Plan) -> bool:
    b, size = plan.convolution.contraction.b, plan.weight_bytes
    assert b
    return size <= _MAX_WEIGHT_BYTES and machine.allows_weight_growth(problem.options, b.nbytes, size + b.nbytes)


def _create_plan(convolution: Convolution, config: FftConfig, cpu: Cpu) -> Plan:
    lane_modes = ("groups", "tiles") if convolution.contraction.groups else ("tiles",)
    config.validate_fields(across=lane_modes, filters=range(1, min(convolution.filter_count, 16) + 1))
    fourier = Fourier(tuple(int(n) if n.isdecimal() else 0 for n in config.lengths.split("x")))
    taps = [window.tap.extent for window in convolution.windows]
    is_long_enough = len(taps) == len(fourier.lengths) and all(map(int.__le__, taps, fourier.lengths, strict=True))
    if not (is_long_enough and fourier.point_count <= _MAX_POINTS and fourier.is_supported):
        raise NotApplicableError(
            f"lengths must be at least {'x'.join(map(str, taps))}, with no prime factor above 7, "
            f"an even first length and a product of at most {2 * _MAX_POINTS}; got {config.lengths!r}"
        )
    lanes = machine.get_lane_count(cpu, DType.FLOAT32)
    return Plan(convolution, fourier, config.across == "groups", config.filters, lanes)


def _enumerate_plans(convolution: Convolution, cpu: Cpu) -> Iterator[Plan]:
    lanes = machine.get_lane_count(cpu, DType.FLOAT32)
    rows, _ = gemm_cost.enumerate_tile_shapes(cpu, lanes, 1 << 16, 2 * lanes, channelwise=False)[1]
    width = Tiling.balanced(convolution.filter_count, max(1, rows // 2)).size
    first, *others = convolution.windows
    options = [_enumerate_lengths(first, unit=2), *(_enumerate_lengths(window, unit=1) for window in others)]
    for fourier in map(Fourier, product(*options)):
        if fourier.point_count <= _MAX_POINTS:
            for across_groups in (True, False) if convolution.contraction.groups else (False,):
                yield Plan(convolution, fourier, across_groups, width, lanes)


def _enumerate_lengths(window: SlidingWindow, unit: int) -> list[int]:
    """Return the cheapest sufficient multiple of `unit` for each tile count in 1, 2, 3, 4, 6, 8, 12..."""
    taps, outputs = window.tap.extent, window.output.extent
    counts = [base << shift for shift in range(outputs.bit_length()) for base in (2, 3)]
    min_lengths = [get_single_tile_length(window), *(ceil_div(outputs, tiles) + taps - 1 for tiles in counts)]
    min_size = max(2, ceil_div(min(min_lengths[0], taps * 9 // 8), unit))
    sizes = {max(2, ceil_div(length, unit)) for length in min_lengths if length <= min(32 * taps, min_lengths[0])}
    return sorted({unit * _find_cheapest_length(size) for size in sizes if min_size <= size <= _MAX_POINTS})


def _find_cheapest_length(min_size: int) -> int:
    first = next(length for length in count(min_size) if choose_radices(length))
    options = (n for n in range(first, first + min(first // 8, 512) + 1) if choose_radices(n))
    return min(options, key=lambda n: n * sum(map(count_pass_operations, choose_radices(n) or ())))
