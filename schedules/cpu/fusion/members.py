"""Selects the kernels for one tile of each member. A group's kernel runs them with views that follow the tile."""

from dataclasses import dataclass, replace

from stridec.schedules.algorithm import Algorithm, Candidate, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.analysis.contraction import is_contraction
from stridec.schedules.analysis.regions import Member, TileLoop
from stridec.schedules.analysis.tiled_axes import has_data_reuse
from stridec.schedules.cpu.gemm.blocking import GemmConfig, enumerate_orientations
from stridec.schedules.cpu.gemm.direct import Direct
from stridec.schedules.cpu.loop_nest.general import General
from stridec.schedules.ir import Stage
from stridec.targets.cpu.description import Cpu

AUTO = "auto"  # in place of a register tile: the one with the lowest estimate


@dataclass(frozen=True)
class TileKernel:
    """The kernel for a range of a member's tiles."""

    tiles: range
    problem: Problem[Cpu]
    algorithm: Algorithm
    candidates: dict[str, Candidate]  # the best for `AUTO`, and for each other register tile, such as "6x2"

    def get_candidate(self, register_tile: str) -> Candidate:
        return self.candidates.get(register_tile, self.candidates[AUTO])


def uses_micro_kernel(stage: Stage, loop: TileLoop) -> bool:
    """A reduction along each row, with no reuse, is vectorized along the row by the general schedule."""
    return is_contraction(stage) and (has_data_reuse(stage) or not loop.is_row_local)


def select_tile_kernels(problem: Problem[Cpu], loop: TileLoop, member: Member, tile_rows: int) -> list[TileKernel]:
    kernels = []
    for tiles, stage in member.enumerate_variants(tile_rows):
        tile = replace(problem, stage=stage, options=replace(problem.options, threads=1), weight_bytes=0)
        algorithm = Direct() if uses_micro_kernel(stage, loop) else General()
        kernels.append(TileKernel(tiles, tile, algorithm, _find_candidates(tile, algorithm.name, member)))
    return kernels


def _find_candidates(tile: Problem[Cpu], algorithm_name: str, member: Member) -> dict[str, Candidate]:
    best: dict[str, Candidate] = {}
    for candidate in tile.cost_model.list_candidates(tile, algorithm_name):
        config = candidate.config
        register_tile = f"{config.rows}x{config.vectors}" if isinstance(config, GemmConfig) else AUTO
        if register_tile not in best and _reads_in_place(config, tile, member):
            best[register_tile] = candidate
    if not best:
        raise NotApplicableError("a member has no kernel that reads a tile's operands in place")
    return {name if index else AUTO: candidate for index, (name, candidate) in enumerate(best.items())}


def _reads_in_place(config: ScheduleConfig, tile: Problem[Cpu], member: Member) -> bool:
    """Return whether `config` needs no scratch memory, and packs only operands that are the same for all tiles."""
    if not isinstance(config, GemmConfig):
        return True
    contraction = tile.contraction
    if config.depth_block < contraction.reduction.length or config.prefetch or config.staged:
        return False
    b = enumerate_orientations(contraction)[config.orientation].b
    is_invariant = not b or not member.tile_offsets[b.tensor].terms
    return config.packing == "none" or (config.packing == "whole" and is_invariant)
