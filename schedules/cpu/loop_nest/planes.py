"""Depthwise layers and pooling with channels first: vectors run along a row of the image, and so cross its padding.

Each plane is padded into scratch memory just before its use, and so never leaves the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from stridec.schedules.algorithm import Candidate, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.gemm import cost
from stridec.schedules.cpu.gemm.blocking import Blocking, GemmConfig, Orientation, enumerate_orientations
from stridec.schedules.cpu.gemm.cost import OperandAccess
from stridec.schedules.cpu.gemm.kernel import Gemm
from stridec.schedules.cpu.gemm.micro_kernel import PrefetchRange
from stridec.schedules.cpu.gemm.position import DepthBlock, TilePosition, WorkItem
from stridec.schedules.cpu.gemm.search_space import compute_window_overlap, enumerate_problem_tiles
from stridec.schedules.cpu.loop_nest.general import LoopNest
from stridec.schedules.cpu.machine import MAX_CHAIN_LENGTH
from stridec.schedules.ir import Axis, Stage, extents, substitute, weighted_sum
from stridec.schedules.transforms.split_reduction import MAX_BIASED_CHAIN, is_statistic
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MAX_BLOCK = machine.TILE_LIMITS["row_block"][-1]
_ONE_BLOCK: dict[str, Any] = {"row_block": _MAX_BLOCK, "column_block": _MAX_BLOCK, "depth_block": MAX_CHAIN_LENGTH}


@dataclass(frozen=True)
class PlaneConfig(ScheduleConfig):
    rows: int  # MR, in rows of the image
    vectors: int  # NR


@dataclass(frozen=True, eq=False)
class _PlaneOrientation(Orientation):
    """Each plane is a group, and A is the padded copy of one."""

    planes: tuple[Axis, ...]
    copy: Stage

    @cached_property
    def groups(self) -> tuple[Axis, ...]:
        return self.planes

    @cached_property
    def rows(self) -> tuple[Axis, ...]:
        return self.sort_by_a_stride(axis for axis in self.contraction.rows if axis not in (self.column, *self.planes))

    @property
    def is_channelwise(self) -> bool:
        return True

    @classmethod
    def from_problem(cls, problem: Problem[Cpu]) -> _PlaneOrientation:
        views = enumerate_orientations(problem.contraction)
        base = next((view for view in views if view.column in view.a.guard.free_axes), None)
        if not base or base.contraction.columns or base.contraction.reduction.dtype != DType.FLOAT32:
            raise NotApplicableError("the stage does not compute independent, padded float32 planes")
        a, contraction = base.a, base.contraction
        max_length = MAX_BIASED_CHAIN if is_statistic(contraction) else MAX_CHAIN_LENGTH
        if contraction.reduction.length > max_length or (base.b and base.column in base.b.axes):
            raise NotApplicableError(f"the window has more than {max_length} taps, or the weights vary along a row")
        planes = [axis for axis in (*contraction.groups, *contraction.rows) if axis not in a.window_axes]
        copy, padded = a.make_staged_copy(frozenset([base.column]), fixed=frozenset(planes))
        return cls(replace(contraction, a=padded), base.column, base.sort_by_a_stride(planes), copy)


class _PlaneGemm(Gemm):
    def __init__(self, blocking: Blocking, cpu: Cpu, copy: Stage) -> None:
        super().__init__(blocking, cpu)
        self.copy, self.sources = copy, copy.inputs

    def allocate_buffers(self, code: Builder) -> None:
        code.bind_to_scratch(self.copy.output)

    def prepare_block(self, code: Builder, item: WorkItem, block: DepthBlock) -> None:
        LoopNest.select_best(replace(self.copy, body=substitute(self.copy.body, item.group)), self.cpu).emit(code)

    def get_prefetch_ranges(self, tile: TilePosition) -> Iterator[PrefetchRange]:
        """Yield this tile's prefetch ranges for the next input plane and its output."""
        blocking, planes = self.blocking, self.orientation.groups
        tile_index = tile.rows.slot * blocking.panels.count + tile.panel.slot
        tile_count = blocking.row_tile_count * blocking.panels.count
        for access in (*self.copy.loads, self.contraction.stage.target):
            if planes and machine.exceeds_l2(self.cpu, access.tensor):
                start = weighted_sum((tile.item.group[axis], access.address.factor(axis)) for axis in planes)
                size = abs(access.address.factor(planes[-1]))
                if size <= 2 * self.copy.size:  # not where channels are last
                    yield self.partition_prefetch(access.tensor[start + size], size, tile.block, tile_index, tile_count)


class Planes:
    name = "planes"

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[Candidate]:
        plane = _PlaneOrientation.from_problem(problem)
        height = prod(extents(plane.rows[-1:]))
        for rows, vectors in enumerate_problem_tiles(problem, height, plane.column.extent, channelwise=True):
            blocking = _make_blocking(problem, plane, config := PlaneConfig(self.name, rows, vectors))
            work = _estimate_cost(problem, plane, blocking)
            yield Candidate(config, machine.estimate_elapsed(work, problem, blocking.item_count))

    def lower(self, problem: Problem[Cpu], config: PlaneConfig) -> Lowering:
        config.validate_fields(rows=machine.TILE_LIMITS["rows"], vectors=machine.TILE_LIMITS["vectors"])
        blocking = _make_blocking(problem, plane := _PlaneOrientation.from_problem(problem), config)
        tasks = machine.choose_task_count(_estimate_cost(problem, plane, blocking).cycles, problem)
        return _PlaneGemm(blocking, problem.target, plane.copy).lower([], tasks)


def _make_blocking(problem: Problem[Cpu], plane: _PlaneOrientation, config: PlaneConfig) -> Blocking:
    gemm = GemmConfig(
        orientation=0, staged=True, packing="none", rows_outer=True, prefetch=True, **_ONE_BLOCK, **vars(config)
    )
    return Blocking(plane, gemm, machine.get_lane_count(problem.target, DType.FLOAT32), plane.rows[-1:])


def _estimate_cost(problem: Problem[Cpu], plane: _PlaneOrientation, blocking: Blocking) -> Cost:
    cpu, scratch, count = problem.target, plane.copy.output.nbytes, prod(extents(plane.planes))
    arithmetic = cost.estimate_arithmetic_cycles(blocking, cpu, OperandAccess(a_overlap=compute_window_overlap(plane)))
    scratch_cycles = 2 * scratch / machine.get_bandwidth(cpu, scratch)
    copy_cycles = count * (problem.cost_model.estimate_inlined(problem, plane.copy) + scratch_cycles)
    traffic_bytes = count * scratch + problem.stage.size * problem.stage.output.itemsize
    total = cost.overlap_costs(arithmetic + copy_cycles, 0, traffic_bytes / machine.get_bandwidth(cpu, traffic_bytes))
    return total * machine.get_scratch_penalty(scratch, traffic_bytes, problem.threads)
