"""The three algorithms over the GEMM core, which differ in how they read an operand that has windows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from heapq import nsmallest
from itertools import product as combinations
from typing import Any

from stridec.schedules.algorithm import Candidate, Lowering, NotApplicableError, Problem
from stridec.schedules.cost_model import Cost
from stridec.schedules.cuda import machine
from stridec.schedules.cuda.emit.builder import create_kernel
from stridec.schedules.cuda.gemm.cost import estimate_gemm_cost
from stridec.schedules.cuda.gemm.kernel import Gemm
from stridec.schedules.cuda.gemm.matrices import GemmOperand, Matrix, MatrixProduct
from stridec.schedules.cuda.gemm.tiles import CudaGemmConfig
from stridec.schedules.cuda.gemm.warps import WARPS, FmaWarp
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import Stage
from stridec.targets.cuda.description import Gpu

_TILE_SIZES = (128, 64, 32)
_DEPTHS = (16, 32, 64)
_SLICES = (1, 2, 4)
_STAGES = (2, 3, 4)
_THREADS = (128, 256)
_MAX_PARTIAL_CONFIGS = 20  # the cheapest, which are then enumerated with every stage count
_MAX_SLICE_DEPTH = 32  # per warp and K iteration: 8 x 8 results then unroll to 32 KB of code


def _validate_config(config: CudaGemmConfig, warp: FmaWarp) -> None:
    choices = {"rows": _TILE_SIZES, "columns": _TILE_SIZES, "depth": _DEPTHS, "slices": _SLICES, "stages": _STAGES}
    for name, allowed in choices.items():
        if getattr(config, name) not in allowed:
            raise NotApplicableError(f"{name} must be one of {allowed}, got {getattr(config, name)}")
    if (shape := (config.warp_rows, config.warp_columns)) not in warp.shapes:
        raise NotApplicableError(
            f"at this precision (warp_rows, warp_columns) must be one of {warp.shapes}, got {shape}"
        )
    if config.thread_count not in _THREADS:
        raise NotApplicableError(f"threads per block must be one of {_THREADS}, got {config.thread_count}")
    if not warp.step <= (slice_depth := config.depth // config.slices) <= _MAX_SLICE_DEPTH:
        raise NotApplicableError(f"depth / slices must be from {warp.step} to {_MAX_SLICE_DEPTH}, got {slice_depth}")
    if config.splits < 1:
        raise NotApplicableError(f"splits must be positive, got {config.splits}")


@cache
def enumerate_block_shapes(warp: FmaWarp) -> list[tuple[int, int, int, int, int, int]]:
    """Return every valid (rows, columns, depth, warp_rows, warp_columns, slices)."""
    shapes = []
    for rows, columns, depth, shape, slices in combinations(_TILE_SIZES, _TILE_SIZES, _DEPTHS, warp.shapes, _SLICES):
        with suppress(NotApplicableError):
            _validate_config(CudaGemmConfig("", rows, columns, depth, *shape, slices, _STAGES[0], 1, False), warp)
            shapes.append((rows, columns, depth, *shape, slices))
    return shapes


def _enumerate_splits(tile_count: int, k_iterations: int, min_splits: int, gpu: Gpu) -> list[int]:
    """Return `min_splits` and the counts that about fill the GPU once or twice. No count leaves a block idle."""
    targets = (min_splits, *(half_waves * gpu.multiprocessors // (2 * tile_count) for half_waves in (1, 2, 4)))
    counts = (max(min_splits, min(count, k_iterations // 2)) for count in targets)
    return sorted({ceil_div(k_iterations, ceil_div(k_iterations, count)) for count in counts})


class _SearchSpace:
    """The tilings of one problem, for one operand access mode."""

    def __init__(self, algorithm: GemmAlgorithm, problem: Problem[Gpu]) -> None:
        self.algorithm, self.problem, self.gpu = algorithm, problem, problem.target
        self.product = MatrixProduct.from_contraction(problem.contraction, problem.constants)
        self.warp = WARPS[problem.options.precision]
        self._get_matrix = cache(self._create_matrix)

    def _create_matrix(self, operand: GemmOperand, tile: int, packs: bool) -> tuple[Matrix, Cost]:
        """Return the matrix of `operand` and the cost to prepare it."""
        if operand.operand.window_axes:
            matrix = self.algorithm.read_window(operand)
        elif operand.operand.tensor in self.problem.constants:
            matrix = operand.pack_panels(tile)
        else:
            matrix = operand.packed_matrix if packs and operand.direct_matrix.width == 1 else operand.direct_matrix
        return matrix, self.problem.cost_model.estimate_stages(self.problem, matrix.pre_stages)

    def create_gemm(self, config: CudaGemmConfig) -> tuple[Gemm, Cost]:
        """Return the GEMM for `config` and the cost to prepare its operands."""
        a, a_cost = self._get_matrix(self.product.a, config.rows, config.packs)
        b, b_cost = self._get_matrix(self.product.b, config.columns, config.packs)
        return Gemm(self.product, a, b, config, self.warp), a_cost + b_cost

    def estimate_candidates(self, configs: Iterable[CudaGemmConfig]) -> Iterator[Candidate]:
        for config in configs:
            gemm, operand_cost = self.create_gemm(config)
            if gemm.shared_bytes <= self.gpu.shared_bytes and config.stages <= gemm.k_iterations + 1:
                gemm_cost = estimate_gemm_cost(gemm, self.gpu, self.problem.options.precision)
                yield Candidate(config, operand_cost + gemm_cost)

    def enumerate_partial_configs(self) -> Iterator[CudaGemmConfig]:
        """Yield the configs that have the minimum stage count."""
        (groups, m, n, k), constants = self.product.sizes, self.problem.constants
        can_pack = any(
            side.direct_matrix.width == 1 and not side.operand.window_axes and side.operand.tensor not in constants
            for side in (self.product.a, self.product.b)
        )
        for shape in enumerate_block_shapes(self.warp):
            rows, columns, depth, *_, slices = shape
            if rows >= max(2 * m, 64) or columns >= max(2 * n, 64):  # half the tile would suffice
                continue
            tile_count, k_iterations = groups * ceil_div(m, rows) * ceil_div(n, columns), ceil_div(k, depth)
            min_splits = ceil_div(k_iterations * depth, machine.MAX_CHAIN_LENGTH * slices)
            for splits in _enumerate_splits(tile_count, k_iterations, min_splits, self.gpu):
                for packs in (False, True) if can_pack else (False,):
                    yield CudaGemmConfig(self.algorithm.name, *shape, _STAGES[0], splits, packs)


@dataclass(frozen=True)
class GemmAlgorithm:
    name: str
    read_window: Callable[[GemmOperand], Matrix]

    def enumerate_candidates(self, problem: Problem[Gpu]) -> Iterator[Candidate]:
        space = _SearchSpace(self, problem)
        candidates = space.estimate_candidates(space.enumerate_partial_configs())
        best = nsmallest(_MAX_PARTIAL_CONFIGS, candidates, key=lambda candidate: candidate.cycles)
        configs: list[Any] = [candidate.config for candidate in best]
        return space.estimate_candidates(replace(config, stages=stages) for config in configs for stages in _STAGES)

    def lower(self, problem: Problem[Gpu], config: CudaGemmConfig) -> Lowering:
        space, gpu = _SearchSpace(self, problem), problem.target
        _validate_config(config, space.warp)
        gemm, _ = space.create_gemm(config)
        product, a, b = gemm.product, gemm.a.matrix, gemm.b.matrix
        if (size := gemm.shared_bytes) > gpu.shared_bytes:
            raise NotApplicableError(f"{size} bytes of shared memory exceed the limit of {gpu.shared_bytes}")
        if config.splits > ceil_div(product.sizes[-1], config.depth):
            raise NotApplicableError(f"splits={config.splits} exceeds the K iteration count for depth={config.depth}")
        pre_stages: list[Stage] = [*a.pre_stages, *b.pre_stages]
        epilogue = product.contraction.epilogue_reads if config.splits == 1 else []
        inputs = [a.element.tensor, b.element.tensor, *(stage.output for stage in pre_stages)]
        inputs += [load.tensor for load in epilogue]
        return Lowering((*pre_stages, create_kernel(gemm.stages[0].output, inputs, gpu, gemm.emit), *gemm.stages[1:]))


DIRECT = GemmAlgorithm("direct", lambda operand: operand.direct_matrix)
INDIRECT = GemmAlgorithm("indirect", lambda operand: operand.indirect_matrix)
IM2COL = GemmAlgorithm("im2col", lambda operand: operand.packed_matrix)
