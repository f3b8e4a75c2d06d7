"""Estimates the cycles of an FFT convolution."""

from math import hypot, prod

from stridec.schedules.algorithm import Problem
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.fft.plan import Plan
from stridec.schedules.cpu.gemm import cost
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import extents
from stridec.schedules.math.fourier import count_pass_operations
from stridec.targets.cpu.description import Cpu

_MIN_SPEEDUP = 1.4  # the speedup required to justify the extra memory


def _estimate_traffic(cpu: Cpu, size: float, other_bytes: float = 0) -> Cost:
    return Cost.from_total(size / machine.get_bandwidth(cpu, size + other_bytes), compute=0)


def _estimate_transform(plan: Plan, cpu: Cpu) -> Cost:
    """Estimate one direction for one vector of tiles. Each pass runs within a block of the previous pass."""
    points = plan.fourier.point_count
    size = block = 2 * points * cpu.vector_bytes
    total = Cost(2 * points * cpu.costs.fft_copy_cycles) + _estimate_traffic(cpu, size)
    for radix in plan.fourier.radices:
        spills = max(0, 2 * radix + 4 - cpu.vector_registers) / radix
        operations = points * (count_pass_operations(radix) + 2 * spills) * cpu.costs.fft_operation_slots
        compute = operations / cpu.fmas_per_cycle
        total += Cost.from_total(max(compute, 2 * size / machine.get_bandwidth(cpu, block)), compute=compute)
        block //= radix
    return total


def _estimate_products(plan: Plan, problem: Problem[Cpu]) -> Cost:
    cpu, width, vectors = problem.target, plan.panel_width, prod(extents(plan.outer_axes))
    u_bytes, v_bytes = plan.weight_bytes, plan.input_bytes
    # Latencies overlap across points.
    step = min(cost.estimate_step_cycles(cpu, plan.lane_count, 2 * width, 2), 3 * width)
    point_cycles = plan.convolution.channel.extent * step + 2 * width + 2
    pass_count = plan.work_item_count // plan.weight_shape[0]  # over all of U
    fetch = _estimate_traffic(cpu, u_bytes, problem.weight_bytes) + _estimate_traffic(cpu, u_bytes) * (pass_count - 1)
    if not plan.is_one_to_one:
        fetch += _estimate_traffic(cpu, v_bytes / vectors) * plan.work_item_count
    compute = plan.work_item_count * plan.fourier.point_count * point_cycles
    return Cost.from_total(hypot(compute, fetch.cycles), compute=compute)


def _estimate_copies(plan: Plan, cpu: Cpu) -> Cost:
    """Estimate the traffic of the input, the output, and their copies before and after the kernels."""
    contraction = plan.convolution.contraction
    inputs, results = contraction.a.nbytes, contraction.reduction.dtype.itemsize * contraction.stage.size
    if plan.across_groups:
        copied = inputs * (contraction.a.stride(plan.lane) != 1)
        copied += results * (contraction.output_stride(plan.lane) != 1)
    else:
        copied = inputs + plan.input_bytes + results
    epilogue_cycles = results * machine.estimate_operation_cycles(cpu, contraction.stage.epilogue)
    traffic = _estimate_traffic(cpu, inputs + results + copied / 2)  # a copy is read while still cached
    return traffic + Cost((copied * cpu.costs.fft_transpose_cycles + epilogue_cycles) / cpu.vector_bytes)


def estimate_cost(plan: Plan, problem: Problem[Cpu], has_constant_weights: bool) -> Cost:
    """Return the elapsed cost on `problem.threads` threads."""
    convolution, cpu, threads = plan.convolution, problem.target, problem.threads
    vectors, transform = prod(extents(plan.outer_axes)), _estimate_transform(plan, cpu)
    main = _estimate_products(plan, problem) + transform * (vectors * convolution.filter_count)
    inputs = vectors * convolution.channel.extent

    def estimate_transform_kernel(count: int, stored_bytes: int) -> Cost:
        return machine.estimate_elapsed(transform * count + _estimate_traffic(cpu, stored_bytes), problem, count)

    if plan.is_one_to_one:
        total = machine.estimate_elapsed(main + transform * inputs, problem, plan.work_item_count)
    else:
        total = machine.estimate_elapsed(main, problem, plan.work_item_count)
        total += estimate_transform_kernel(inputs, plan.input_bytes)
    total += machine.estimate_elapsed(_estimate_copies(plan, cpu), problem)
    if not has_constant_weights:
        filters = plan.weight_shape[0] * ceil_div(plan.weight_shape[-1], plan.lane_count)
        total += estimate_transform_kernel(filters, plan.weight_bytes)
    scratch = plan.panel_width * 2 * plan.fourier.point_count * cpu.vector_bytes
    contraction = convolution.contraction
    layer_bytes = contraction.a.nbytes + contraction.reduction.dtype.itemsize * contraction.stage.size
    return total * _MIN_SPEEDUP * machine.get_scratch_penalty(scratch, layer_bytes, min(threads, plan.work_item_count))
