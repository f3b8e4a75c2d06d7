"""The search space and the lowering of a fusion group as one kernel."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product

from stridec.schedules.algorithm import FUSED, Candidate, CandidateGroup, Lowering, NotApplicableError, Problem
from stridec.schedules.analysis.regions import TileLoop, infer_regions
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.fusion.kernel import lower_group
from stridec.schedules.cpu.fusion.members import AUTO, select_tile_kernels
from stridec.schedules.cpu.fusion.plan import FusionConfig, FusionPlan
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MAX_REGISTER_TILE_COMBINATIONS = 64
_UNMODELLED_PENALTY = 1.01  # for a variation that only the tuner can rank


class Fused:
    name = FUSED

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[Candidate | CandidateGroup]:
        if len(problem.stage.members) > 1:
            plans = list(_enumerate_default_plans(problem))
            yield from (Candidate(plan.config, plan.elapsed) for plan in plans)
            best = min(plans, key=lambda plan: plan.elapsed.cycles)
            floor = best.elapsed * _UNMODELLED_PENALTY

            def enumerate_variations() -> Iterator[Candidate]:
                for plan in _enumerate_variations(best):
                    yield Candidate(plan.config, max(plan.elapsed, floor, key=lambda cost: cost.cycles))

            yield CandidateGroup(floor.cycles, enumerate_variations)

    def lower(self, problem: Problem[Cpu], config: FusionConfig) -> Lowering:
        loop = infer_regions(problem.stage)
        config.validate_fields(tile_rows=range(1, loop.count_iterations() + 1 if loop.is_row_local else 2))
        config.validate_fields(strips=range(1, _get_max_strips(loop, config.tile_rows) + 1))
        plan, names = _create_plan(problem, loop, config), config.register_tiles.split("/")
        choices = _get_register_tile_choices(plan)
        if len(names) != len(choices) or any(name not in valid for name, valid in zip(names, choices, strict=True)):
            raise NotApplicableError(f"register_tiles={config.register_tiles!r} must join one of each of {choices}")
        return lower_group(plan)


def _enumerate_default_plans(problem: Problem[Cpu]) -> Iterator[FusionPlan]:
    """Yield the plans that the cost model chooses from."""
    loop, cpu, threads, group = infer_regions(problem.stage), problem.target, problem.threads, problem.stage
    row_bytes, tile_rows = max(loop.iteration_bytes.values()), 1
    if loop.is_row_local:  # a row's members depend on one another, so short rows are batched to hide latency
        rows_per_task = loop.count_iterations() // machine.get_max_tasks(threads)
        tile_rows = max(1, min(cpu.l1_bytes // 4 // row_bytes, rows_per_task))
        lane_count = machine.get_lane_count(cpu, DType.FLOAT32)
        tile_rows -= tile_rows % lane_count if tile_rows > lane_count else 0
    is_streamed = sum(tensor.nbytes for tensor in {group.output, *group.inputs}) > cpu.l2_bytes
    prefetch = is_streamed and row_bytes <= cpu.l2_bytes // 4 and not loop.has_line_buffer
    max_strips = _get_max_strips(loop, tile_rows)
    config = FusionConfig(FUSED, max_strips, tile_rows, "/".join([AUTO] * len(loop.members)), prefetch)
    plan = _create_plan(problem, loop, config)
    strip_counts = (1, threads, 2 * threads) if loop.has_line_buffer else (max_strips,)
    for strips in sorted({min(count, max_strips) for count in strip_counts}):
        yield replace(plan, config=replace(config, strips=strips))


def _enumerate_variations(plan: FusionPlan) -> Iterator[FusionPlan]:
    """Yield `plan` with other prefetching, other register tiles, or another tile height."""
    config, loop = plan.config, plan.loop
    yield replace(plan, config=replace(config, prefetch=not config.prefetch))
    for names in islice(product(*_get_register_tile_choices(plan)), 1, _MAX_REGISTER_TILE_COMBINATIONS):
        yield replace(plan, config=replace(config, register_tiles="/".join(names)))
    for tile_rows in (config.tile_rows // 2, config.tile_rows * 2, config.tile_rows * 4) if loop.is_row_local else ():
        if 0 < tile_rows <= loop.count_iterations():
            resized = replace(config, tile_rows=tile_rows, strips=loop.count_iterations(tile_rows))
            with suppress(NotApplicableError):
                yield _create_plan(plan.problem, loop, resized)


def _create_plan(problem: Problem[Cpu], loop: TileLoop, config: FusionConfig) -> FusionPlan:
    kernels = {member: select_tile_kernels(problem, loop, member, config.tile_rows) for member in loop.members}
    return FusionPlan(problem, loop, config, kernels)


def _get_max_strips(loop: TileLoop, tile_rows: int) -> int:
    return loop.count_iterations(tile_rows) if loop.is_parallel else 1


def _get_register_tile_choices(plan: FusionPlan) -> list[list[str]]:
    """Return, for each member, the register tiles of the kernel that computes most of its rows."""
    return [[*max(kernels, key=lambda kernel: len(kernel.tiles)).candidates] for kernels in plan.kernels.values()]
