"""The search space and lowering that all algorithms on the GEMM core share."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import product
from math import inf, prod

from stridec.schedules.algorithm import Candidate, CandidateGroup, Lowering, NotApplicableError, Problem
from stridec.schedules.cost_model import Cost, expand_groups, find_cheaper
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.gemm import cost
from stridec.schedules.cpu.gemm.blocking import Blocking, GemmConfig, Orientation, enumerate_orientations
from stridec.schedules.cpu.gemm.cost import OperandAccess
from stridec.schedules.cpu.gemm.kernel import Gemm
from stridec.schedules.cpu.gemm.packing import define_packing_stages
from stridec.schedules.cpu.machine import MAX_CHAIN_LENGTH
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import TRUE, Axis, Stage, extents
from stridec.schedules.transforms.split_reduction import MAX_BIASED_CHAIN, is_statistic
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_DTYPES = (DType.FLOAT32, DType.INT32, DType.INT8, DType.UINT8)
_MAX_STATISTIC_LENGTH = MAX_BIASED_CHAIN**2 // 2
_MAX_TILE_SHAPES = 4
_MIN_LOOP_LENGTH = 9


class GemmAlgorithm:
    name: str
    core: type[Gemm]
    max_rows = 32

    def get_line_axes(self, orientation: Orientation) -> tuple[Axis, ...]:
        """Return the row axes along which a tile may extend."""
        return orientation.rows

    def get_leading_axis(self, orientation: Orientation, cpu: Cpu) -> Axis | None:
        return None

    def estimate_access(self, blocking: Blocking, problem: Problem[Cpu]) -> OperandAccess:
        raise NotImplementedError

    def estimate_copy_cycles(self, blocking: Blocking, problem: Problem[Cpu]) -> float:
        """Return the cycles for the `copied_elements` of `estimate_access`, if there are any."""
        raise NotImplementedError

    def must_stage(self, orientation: Orientation, rows: int) -> bool:
        return orientation.needs_staging

    def _stage_operand(self, orientation: Orientation) -> tuple[Stage, Orientation]:
        """Return the staging copy. A layout copy omits padding that can be skipped outside the inner loop."""
        if orientation.is_scattered:
            copy, unpadded = orientation.stage_operand(padded=False)
            can_skip = unpadded.is_channelwise or unpadded.depth[-1] not in unpadded.a.guard.free_axes
            if can_skip and not self.must_stage(unpadded, self.max_rows):
                return copy, unpadded
        return orientation.stage_operand(padded=True)

    def _make_blocking(self, problem: Problem[Cpu], orientation: Orientation, config: GemmConfig) -> Blocking:
        line, leading_axis = self.get_line_axes(orientation), self.get_leading_axis(orientation, problem.target)
        return Blocking(orientation, config, _get_lane_count(problem), line, leading_axis)

    def lower(self, problem: Problem[Cpu], config: GemmConfig) -> Lowering:
        options, staging = enumerate_orientations(problem.contraction), []
        config.validate_fields(
            orientation=range(len(options)),
            packing=("whole", "block", "none"),
            unroll=range(1, 17),
            depth_block=range(1, MAX_CHAIN_LENGTH + 1),
            **machine.TILE_LIMITS,
        )
        orientation = options[config.orientation]
        if config.staged or self.must_stage(orientation, config.rows):
            copy, orientation = self._stage_operand(orientation)
            staging.append(copy)
        if not orientation.b or orientation.column not in orientation.b.axes:
            config = replace(config, packing="none")
        blocking = self._make_blocking(problem, orientation, config)
        cycles = cost.estimate_arithmetic_cycles(blocking, problem.target, OperandAccess())
        return self.core(blocking, problem.target).lower(staging, machine.choose_task_count(cycles, problem))

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[CandidateGroup]:
        if problem.contraction.reduction.dtype not in _DTYPES:
            raise NotApplicableError(f"reduction dtype {problem.contraction.reduction.dtype} is not one of {_DTYPES}")
        if is_statistic(problem.contraction) and problem.contraction.reduction.length > _MAX_STATISTIC_LENGTH:
            raise NotApplicableError(
                f"a sum of more than {_MAX_STATISTIC_LENGTH} terms would have excessive rounding error"
            )
        orientations = enumerate_orientations(problem.contraction)
        peak_cycles = problem.contraction.term_count / _get_lane_count(problem) / problem.target.fmas_per_cycle
        min_cycles = machine.estimate_min_elapsed(peak_cycles, problem)
        yield CandidateGroup(min_cycles, partial(self._enumerate_tile_groups, problem, orientations))

    def _enumerate_tile_groups(self, problem: Problem[Cpu], orientations: list[Orientation]) -> list[CandidateGroup]:
        spaces: list[_TileSpace] = []
        for index, base in enumerate(orientations):
            for copy, orientation in ((None, base), *([self._stage_operand(base)] if base.may_stage else [])):
                if blockings := list(self._enumerate_tiles(problem, orientation, index, bool(copy))):
                    operands = _OperandCosts(problem, copy, blockings[0])
                    spaces += [_TileSpace(self, operands, blocking) for blocking in blockings]
        return [CandidateGroup(space.min_cycles, partial(space.enumerate_groups, spaces)) for space in spaces]

    def _enumerate_tiles(
        self, problem: Problem[Cpu], orientation: Orientation, index: int, staged: bool
    ) -> Iterator[Blocking]:
        length = prod(extents(self.get_line_axes(orientation)))
        shapes = enumerate_problem_tiles(problem, length, orientation.column.extent, orientation.is_channelwise)
        base = GemmConfig(self.name, index, staged, "none", 1, 1, 1, 1, MAX_CHAIN_LENGTH, False, False)
        for rows, vectors in shapes:
            rows = min(rows, self.max_rows)
            if staged or not self.must_stage(orientation, rows):
                yield self._make_blocking(problem, orientation, replace(base, rows=rows, vectors=vectors))


class _OperandCosts:
    """The costs of staging A with `copy` and of packing B, which hardly depend on the register tile."""

    def __init__(self, problem: Problem[Cpu], copy: Stage | None, blocking: Blocking) -> None:
        self.problem, self._copy, self._blocking = problem, copy, blocking
        self.traffic, self.min_staging = cost.CompulsoryTraffic(problem, blocking.orientation), 0.0
        if copy and not problem.constants.issuperset(copy.inputs):
            store_cycles = copy.output.nbytes / machine.get_bandwidth(problem.target, copy.output.nbytes)
            cycles = machine.estimate_min_copy_cycles(problem.target, copy.size) + store_cycles
            self.min_staging = machine.estimate_min_elapsed(cycles, problem)

    @cached_property
    def staging(self) -> Cost:
        return self.problem.cost_model.estimate_stages(self.problem, filter(None, [self._copy]))

    @cached_property
    def packings(self) -> dict[str, Cost]:
        """The cost of packing B once, for each applicable packing mode."""
        problem, b, column = self.problem, self._blocking.orientation.b, self._blocking.orientation.column
        if not b or column not in b.axes:
            return {"none": Cost()}
        if b.tensor in problem.constants:
            return {"whole": Cost()}
        whole = problem.cost_model.estimate_stages(problem, stages := define_packing_stages(self._blocking))
        in_cache = sum(problem.cost_model.estimate_inlined(problem, stage) for stage in stages) / problem.threads
        in_place = {"none": Cost()} if b.stride(column) == 1 and b.guard is TRUE else {}
        return {"whole": whole, "block": Cost(2 * in_cache), **in_place}

    @property
    def min_packing(self) -> float:
        return min(packing.cycles for packing in self.packings.values())


class _TileSpace:
    """The cache blockings of one register tile. Tiles are ranked without memory stalls, and the best few are kept."""

    def __init__(self, algorithm: GemmAlgorithm, operands: _OperandCosts, base: Blocking) -> None:
        self._algorithm, self._operands, self._base = algorithm, operands, base
        self._problem = problem = operands.problem
        self._access = algorithm.estimate_access(base, problem)
        self._arithmetic = cost.estimate_arithmetic_cycles(base, problem.target, self._access)
        compute = self._arithmetic + machine.estimate_min_copy_cycles(problem.target, self._access.copied_elements)
        self.min_rank_cycles = (compute / problem.threads + operands.min_staging) * (1 - 1e-9)  # for rounding
        work = operands.traffic.estimate_min_cycles(compute)
        self.min_cycles = machine.estimate_min_elapsed(work, problem) + operands.min_staging

    @cached_property
    def _copy_cycles(self) -> float:
        return self._algorithm.estimate_copy_cycles(self._base, self._problem) if self._access.copied_elements else 0

    @cached_property
    def rank_cycles(self) -> float:
        compute = (self._arithmetic + self._copy_cycles) / self._problem.threads
        return compute + self._operands.staging.cycles + self._operands.min_packing

    def enumerate_groups(self, spaces: list[_TileSpace]) -> list[CandidateGroup]:
        """Return a group for each depth of K, or none if this tile is not among the best of `spaces`."""
        cheaper = find_cheaper(self, spaces, _MAX_TILE_SHAPES)
        if len(cheaper) == _MAX_TILE_SHAPES or any(self.rank_cycles >= 1.5 * other.rank_cycles for other in cheaper):
            return []
        groups = [self._create_depth_group(depth) for depth in self._enumerate_depths()]

        def enumerate_unrolled() -> list[Candidate]:
            """Unrolling is not modelled, so only the tuner selects these."""
            best = min(expand_groups(groups), key=lambda candidate: candidate.cycles)
            assert isinstance(best.config, GemmConfig)
            return [Candidate(replace(best.config, unroll=unroll), best.cost * 1.01) for unroll in (1, 8)]

        is_long = self._problem.contraction.reduction.length > _MIN_LOOP_LENGTH
        return [*groups, CandidateGroup(inf, enumerate_unrolled)] if is_long else groups

    def _enumerate_depths(self) -> list[int]:
        orientation, length = self._base.orientation, self._problem.contraction.reduction.length
        max_depths = [256, 1024, MAX_CHAIN_LENGTH]
        if orientation.is_channelwise:
            max_depths += [64, 128]
        else:
            if length > MAX_CHAIN_LENGTH or orientation.plane_pixel_axes:
                max_depths.append(128)
            if self._base.row_tile_count == 1 and "none" in self._operands.packings:
                max_depths.append(cost.MAX_TRACKED_STREAMS)  # B is read once, so sequential access is best
        depths = sorted({min(length, max_depth) for max_depth in max_depths})
        if is_statistic(orientation.contraction):  # the blocks are added in one chain too
            return [depth for depth in depths if 2 * length / MAX_BIASED_CHAIN <= depth <= MAX_BIASED_CHAIN]
        return depths

    def _create_depth_group(self, depth: int) -> CandidateGroup:
        problem, operands = self._problem, self._operands
        base = replace(self._base, config=replace(self._base.config, depth_block=depth))
        estimator = cost.BlockingEstimator(base, self._access, operands.traffic, self._arithmetic, self._copy_cycles)
        min_cycles = machine.estimate_min_elapsed(estimator.min_cycles, problem)
        min_cycles += operands.staging.cycles + operands.min_packing
        return CandidateGroup(min_cycles, cache(lambda: list(self._enumerate_cache_blockings(base, estimator))))

    def _enumerate_cache_blockings(self, base: Blocking, estimator: cost.BlockingEstimator) -> Iterator[Candidate]:
        problem, operands = self._problem, self._operands
        row_blocks = enumerate_block_sizes(base.row_tile_count, problem.threads, (4, 16, 48))
        column_blocks = enumerate_block_sizes(base.panels.count, problem.threads, (8,))
        for rows, columns, rows_outer, packing in product(row_blocks, column_blocks, (False, True), operands.packings):
            if rows_outer and 1 in (rows, columns):
                continue  # the same loops as with rows_outer=False
            config = replace(base.config, row_block=rows, column_block=columns, rows_outer=rows_outer, packing=packing)
            blocking = replace(base, config=config)
            packing_cost = operands.packings[packing] * (blocking.row_block_count if packing == "block" else 1)
            unprefetched, prefetched = (
                machine.estimate_elapsed(work, problem, blocking.item_count) + operands.staging + packing_cost
                for work in estimator.estimate(blocking)
            )
            yield Candidate(config, unprefetched)
            if (packing == "whole" and not rows_outer) or blocking.get_stream_stride(base.orientation.a):
                yield Candidate(replace(config, prefetch=True), prefetched)


def _get_lane_count(problem: Problem[Cpu]) -> int:
    return problem.target.vector_bytes // problem.contraction.reduction.dtype.itemsize


def enumerate_problem_tiles(problem: Problem[Cpu], rows: int, columns: int, channelwise: bool) -> list[tuple[int, int]]:
    """Return the (MR, vectors) shapes for `problem`. An unfused multiply-add needs a register for the product."""
    cpu, instruction = problem.target, problem.contraction.product.select_instruction(problem.target)
    if not instruction.is_fused:
        cpu = replace(cpu, vector_registers=cpu.vector_registers - 1)
    shapes = cost.enumerate_tile_shapes(cpu, _get_lane_count(problem), rows, columns, channelwise)
    if instruction.rows == 2:
        # 8 x 3 accumulators + 6 of B + 2 of A = 32 registers
        max_rows = {vectors: (cpu.vector_registers - 2 * vectors - 2) // vectors // 2 * 2 for _, vectors in shapes}
        return [(min(rows, height, 12), vectors) for vectors, height in max_rows.items() if height > 0]
    return shapes


def enumerate_block_sizes(count: int, threads: int, typical: tuple[int, ...]) -> list[int]:
    """Return block sizes: near `typical` with equal blocks per thread, one block per thread, and a single block."""
    blocks = {1, threads, *(ceil_div(ceil_div(count, size), threads) * threads for size in typical)}
    return sorted({ceil_div(count, block_count) for block_count in blocks})


def compute_window_overlap(orientation: Orientation) -> float:
    """Return the number of terms that read each element of A."""
    a = orientation.a
    return max(1, prod(extents(a.axes)) / a.size)
