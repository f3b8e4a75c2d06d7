"""Estimates the cycles of a Winograd convolution."""

from math import prod

from stridec.schedules.algorithm import Problem
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.gemm import cost
from stridec.schedules.cpu.winograd.plan import Plan, TiledConvolution
from stridec.schedules.cpu.winograd.transform import estimate_transform_cycles
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.ir import extents
from stridec.targets.cpu.description import Cpu


class ShapeEstimator:
    """Costs the plans of one tile shape on a single thread. `min_cycles` is a lower bound for all of them."""

    def __init__(self, problem: Problem[Cpu], shape: TiledConvolution) -> None:
        self.problem, self.shape, cpu = problem, shape, problem.target
        orientation, size = shape.orientation, shape.orientation.contraction.stage.size
        self.dtype = orientation.contraction.product.accumulator_dtype  # of M, and assumed for the terms of U and V
        lanes, channels = machine.get_lane_count(cpu, self.dtype), shape.channel.extent
        self.groups, vectors = prod(extents(orientation.groups)), ceil_div(orientation.column.extent, lanes)
        input_cycles = estimate_transform_cycles([dim.matrices.inputs for dim in shape.dimensions], cpu)
        output_cycles = estimate_transform_cycles([dim.matrices.outputs for dim in shape.dimensions], cpu)
        self.input_cycles = shape.tile_count * (ceil_div(channels, lanes) * input_cycles + 4 * shape.product_count)
        self.output_cycles = shape.tile_count * vectors * output_cycles
        self.output_cycles += size / self.groups / lanes * cost.estimate_epilogue_cycles(orientation, cpu, lanes, True)
        self.io_bytes = self.dtype.itemsize * (orientation.a.size + size)
        self.io_cycles = 0.5 * self.io_bytes / machine.get_bandwidth(cpu, self.io_bytes)

        step = 1 / cost.get_product_throughput(cpu, orientation.contraction.product)
        arithmetic = shape.tile_count * shape.product_count * vectors * (channels * step + 1)
        u_cycles = self._estimate_weight_fetch(shape.product_count * channels * vectors * cpu.vector_bytes)
        gemm_cycles = (arithmetic**4 + u_cycles**4) ** 0.25
        self.min_cycles: float = self.groups * (gemm_cycles + self.input_cycles + self.output_cycles) + self.io_cycles

    def _estimate_weight_fetch(self, u_bytes: int) -> float:
        cpu = self.problem.target
        return u_bytes / machine.get_bandwidth(cpu, self.problem.weight_bytes + u_bytes + cpu.l1_bytes)

    def estimate(self, plan: Plan) -> Cost:
        shape, cpu, lanes = self.shape, self.problem.target, plan.lane_count
        product, channels, width = shape.orientation.contraction.product, shape.channel.extent, plan.panel_width
        arithmetic = row_tiles = 0.0
        for blocks in plan.blocks.runs:
            for rows in Tiling.balanced(blocks.size, plan.config.rows).runs:
                count = (blocks.stop - blocks.first) * (rows.stop - rows.first)
                row_tiles += count
                for panels in plan.panels.runs:
                    vectors = ceil_div(panels.size, lanes)
                    tile_cycles = channels * cost.estimate_step_cycles(cpu, lanes, rows.size, vectors, product)
                    tile_cycles = tile_cycles + rows.size * vectors + cpu.costs.winograd_tile_cycles
                    arithmetic += tile_cycles * count * (panels.stop - panels.first) * shape.product_count

        block_count, panel_count = plan.blocks.count, plan.panels.count
        itemsize = self.dtype.itemsize
        v_bytes, m_bytes = (itemsize * shape.product_count * plan.blocks.size * length for length in (channels, width))
        panel_bytes = itemsize * shape.product_count * channels * width
        u_bytes = panel_bytes * panel_count
        v_bandwidth = machine.get_bandwidth(cpu, v_bytes + m_bytes + panel_bytes / 2)
        cache_cycles = (v_bytes * block_count * panel_count) / v_bandwidth
        tile_bytes = itemsize * channels * (width + plan.config.rows)
        cache_cycles += row_tiles * u_bytes / machine.get_bandwidth(cpu, tile_bytes)
        u_cycles = self._estimate_weight_fetch(u_bytes)
        u_cycles += u_bytes * (block_count - 1) / machine.get_bandwidth(cpu, u_bytes + v_bytes)
        stall_cycles = (arithmetic**4 + cache_cycles**4 + u_cycles**4) ** 0.25 - arithmetic
        stall_cycles += 0.5 * v_bytes * block_count / v_bandwidth * plan.column_block_count
        stall_cycles += m_bytes * block_count * panel_count / machine.get_bandwidth(cpu, m_bytes * 2)

        compute = arithmetic + self.input_cycles * plan.column_block_count + self.output_cycles
        if self.dtype.is_integer:  # the weights are transformed once per block of tiles
            compute += block_count * u_bytes / cpu.vector_bytes * cpu.costs.winograd_weight_cycles
        total = Cost.from_total(self.groups * (compute + stall_cycles) + self.io_cycles, compute=self.groups * compute)
        return total * machine.get_scratch_penalty(v_bytes + m_bytes, self.io_bytes, self.problem.threads)
