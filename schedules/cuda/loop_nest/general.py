"""The fallback schedule: one thread per short vector of outputs, or a team of threads per reduction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from math import prod

from stridec.schedules.algorithm import Candidate, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.cost_model import Cost
from stridec.schedules.cuda import machine
from stridec.schedules.cuda.emit.builder import (
    DEFAULT_BLOCK_SIZE,
    VECTOR_WIDTH,
    Point,
    ThreadBuilder,
    create_kernel,
    is_vector_access,
)
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Index,
    Load,
    Reduce,
    Stage,
    constant,
    extents,
    find_nodes,
    select,
    substitute,
    within,
)
from stridec.schedules.transforms.split_reduction import MAX_BIASED_CHAIN, is_float32_sum
from stridec.targets.cuda.description import WARP_SIZE, Gpu
from stridec.targets.dtype import DType

_TEAM_SIZES = (1, 2, 4, 8, 16, WARP_SIZE)
_MAX_UNROLLED_TERMS = 32
_LOADS_IN_FLIGHT = 4  # nvcc's unroll factor for a long loop


@dataclass(frozen=True)
class ThreadMappingConfig(ScheduleConfig):
    width: int  # of a thread's vector
    team: int  # threads per reduction
    along_terms: bool  # vectors and adjacent threads run along the reduction axes, not the output axes


def _sort_by_stride(axes: Sequence[Axis], load: Load) -> list[Axis]:
    """Sort `axes` by decreasing stride in `load`, omitting those of extent 1."""
    nontrivial_axes = (axis for axis in axes if axis.extent > 1)
    return sorted(nontrivial_axes, key=lambda axis: -(abs(load.address.factor(axis)) or load.tensor.size))


@lru_cache(maxsize=64)
def _get_epilogue(stage: Stage) -> Expr:
    reduction = stage.reduction
    return substitute(stage.body, {reduction: constant(0, reduction.dtype)} if reduction else {})


@lru_cache(maxsize=64)
def _estimate_value_cost(values: tuple[Expr, ...], innermost_axis: Axis | None, width: int) -> tuple[float, float]:
    """Return the instruction count and the bytes fetched from L2, per thread."""
    count, fetched, lane = machine.count_instructions(*values) * width, 0.0, Axis("lane", width)
    for load in find_nodes(Load, *values):
        if innermost_axis and innermost_axis in load.free_axes:
            step = abs(load.address.factor(innermost_axis)) * load.tensor.itemsize
            fetched += width * min(machine.SECTOR_BYTES, step or machine.SECTOR_BYTES)
            count -= 2 * (width - 1) * is_vector_access(substitute(load, {innermost_axis: lane.index}), lane)
        else:
            fetched += machine.SECTOR_BYTES / WARP_SIZE
    return count, fetched


class ThreadMapping:
    """One mapping of a stage to threads."""

    def __init__(self, stage: Stage, config: ThreadMappingConfig) -> None:
        self.stage, self.config, self.reduction = stage, config, stage.reduction
        sources = [load for load in stage.loads if not load.free_axes.issubset(stage.axes)]
        largest_load = max(sources, key=lambda load: load.tensor.size, default=stage.target)
        self.output_axes = _sort_by_stride(stage.axes, stage.target if config.along_terms else largest_load)
        self.reduction_axes = list(self.reduction.axes) if self.reduction else []
        self.lane = Axis("lane", config.width)
        is_standard = bool(self.reduction and self.reduction.reducer.op)
        if is_standard:
            self.reduction_axes = _sort_by_stride(self.reduction_axes, largest_load)
        self.innermost_axis = next(reversed(self.reduction_axes if config.along_terms else self.output_axes), None)

        width, team, reduction = config.width, config.team, self.reduction
        if width not in (1, 2, VECTOR_WIDTH) or (self.innermost_axis.extent if self.innermost_axis else 1) % width:
            raise NotApplicableError(f"width={width} must be 1, 2 or {VECTOR_WIDTH} and divide the innermost axis")
        if team not in _TEAM_SIZES or team > max(1, self.term_count):
            raise NotApplicableError(f"{team=} must be a power of two, at most {WARP_SIZE} and at most the term count")
        if not is_standard and (team > 1 or config.along_terms or (reduction and width > 1)):
            raise NotApplicableError("only a sum, a product, a maximum or a minimum can be reordered")
        if reduction and config.along_terms and reduction.dtype not in (DType.FLOAT32, DType.INT32):
            raise NotApplicableError(f"along_terms=True needs a 32-bit dtype for warp shuffles, got {reduction.dtype}")
        if reduction and reduction.reducer.op == "add" and self.step_count > machine.MAX_CHAIN_LENGTH:
            raise NotApplicableError(f"a chain of {self.step_count} additions would have too much rounding error")

    @property
    def item_count(self) -> int:
        return self.stage.size // (1 if self.config.along_terms else self.config.width)

    @property
    def term_count(self) -> int:
        return prod(extents(self.reduction_axes)) // (self.config.width if self.config.along_terms else 1)

    @property
    def step_count(self) -> int:
        return ceil_div(self.term_count, self.config.team)

    @cached_property
    def items_per_block(self) -> int:
        """Without `along_terms`, a team spans several warps, so that each warp's loads are coalesced."""
        item_count = DEFAULT_BLOCK_SIZE // self.config.team
        return item_count if self.config.along_terms else max(item_count, min(WARP_SIZE, 512 // self.config.team))

    # Cost

    def estimate_cost(self, gpu: Gpu) -> Cost:
        stage, reduction, team, width = self.stage, self.reduction, self.config.team, self.config.width
        axis = self.innermost_axis
        instruction_count, fetched = _estimate_value_cost((stage.target, _get_epilogue(stage)), axis, width)
        instruction_count, stall_count = instruction_count + 10 + 4 * len(self.output_axes), 1.0
        if reduction:
            term, read = _estimate_value_cost((*reduction.sources, *reduction.reducer.updates), axis, width)
            index_instructions = 4 * len(self.reduction_axes) if team > 1 else 1
            instruction_count += self.step_count * (term + index_instructions) + 4 * team.bit_length()
            fetched = fetched / team + self.step_count * read
            stall_count += ceil_div(self.step_count, _LOADS_IN_FLIGHT) + 0.25 * (team > 1)
        return machine.estimate_kernel_cost(gpu, stage, self.item_count * team, instruction_count, stall_count, fetched)

    # Code

    def emit(self, code: ThreadBuilder) -> None:
        team, along_terms, items = self.config.team, self.config.along_terms, self.items_per_block
        block, thread = code.configure_launch(ceil_div(self.item_count, items), items * team)
        if along_terms:
            local_item, member = code.split_index(thread, local_item=items, member=team)
        else:
            member, local_item = code.split_index(thread, member=team, local_item=items)
        item = code.bind_index(block * items + local_item, "item")
        # Threads beyond the last item repeat it, so that all of them reach the barrier and the shuffles.
        point = code.unravel_point(item, self.output_axes, None if along_terms else self.lane)

        reduced: dict[Expr, Expr] = {}
        if reduction := self.reduction:
            if is_float32_sum(reduction) and self.step_count > MAX_BIASED_CHAIN:
                accumulator = self._sum_in_blocks(code, reduction, point, member)
            else:
                accumulator = self._accumulate_terms(code, reduction, point, self._iterate_thread_terms(code, member))
            if along_terms:
                accumulator = self._reduce_by_shuffles(code, reduction, accumulator)
            elif team > 1:
                accumulator = self._reduce_in_shared_memory(code, reduction, accumulator, member, local_item)
            reduced[reduction] = accumulator
        lane = Axis("lane", 1) if along_terms else self.lane
        for _ in code.emit_if(within(item + member * self.item_count, high=self.item_count)):
            values = point | reduced
            code.assign_lanes(substitute(self.stage.target, values), substitute(self.stage.body, values), lane)

    def _iterate_thread_terms(self, code: ThreadBuilder, member: Index) -> Iterator[tuple[Point, Expr]]:
        """Yield this thread's terms with their bounds conditions. A branch would serialize the loads."""
        team, is_short = self.config.team, self.step_count <= _MAX_UNROLLED_TERMS
        if team == 1 and not self.config.along_terms:
            yield from ((step, TRUE) for step in code.iterate_points(self.reduction_axes, is_short or None))
            return
        for step in code.loop(0, self.step_count, "step", is_short or None):
            yield self._locate_term(code, step, member)

    def _locate_term(self, code: ThreadBuilder, step: Index, member: Index) -> tuple[Point, Expr]:
        index, lane = step * self.config.team + member, self.lane if self.config.along_terms else None
        return code.unravel_point(index, self.reduction_axes, lane), within(index, high=self.term_count)

    def _sum_in_blocks(self, code: ThreadBuilder, reduction: Reduce, point: Point, member: Index) -> Load:
        """Like `_accumulate_terms`, with each block of steps summed from zero."""
        lane, block_count = self.lane, ceil_div(self.step_count, MAX_BIASED_CHAIN // 2)
        block_size = ceil_div(self.step_count, block_count)
        accumulator = code.allocate_array("sum", (lane.extent,))[lane]
        code.assign_lanes(accumulator, reduction.reducer.identities[0], lane)

        def locate_terms(block: Index) -> Iterator[tuple[Point, Expr]]:
            for step in code.loop(0, block_size, "step"):
                yield self._locate_term(code, block * block_size + step, member)

        for block in code.loop(0, block_count, "block", unroll=False):
            partial_sum = self._accumulate_terms(code, reduction, point, locate_terms(block))
            code.assign_lanes(accumulator, reduction.reducer.fold(accumulator, partial_sum), lane)
        return accumulator

    def _accumulate_terms(
        self, code: ThreadBuilder, reduction: Reduce, point: Point, steps: Iterator[tuple[Point, Expr]]
    ) -> Load:
        lane, reducer = self.lane, reduction.reducer
        accumulators = [
            code.allocate_array("accumulator", (lane.extent,), start.dtype)[lane] for start in reducer.identities
        ]
        for accumulator, start in zip(accumulators, reducer.identities, strict=True):
            code.assign_lanes(accumulator, start, lane)
        for step, in_bounds in steps:
            terms = [
                select(in_bounds, substitute(source, point | step), identity)
                for source, identity in zip(reduction.sources, reducer.identities, strict=True)
            ]
            updates = reducer.combine(accumulators, terms)
            if len(updates) > 1:  # each needs the others' old values
                updates = [code.to_register(update) for update in updates]
            for accumulator, update in zip(accumulators, updates, strict=True):
                code.assign_lanes(accumulator, update, lane)
        return accumulators[reduction.slot]

    def _reduce_by_shuffles(self, code: ThreadBuilder, reduction: Reduce, lanes: Load) -> Load:
        accumulator, other = lanes.tensor[0], code.allocate_array("other", (1,), lanes.dtype)[0]
        for lane in code.loop(1, self.lane.extent, "lane", unroll=True):
            code.assign(accumulator, reduction.reducer.fold(accumulator, lanes.tensor[lane]))
        last_lane, full_mask = constant(WARP_SIZE - 1, DType.UINT32), constant(2**WARP_SIZE - 1, DType.UINT32)
        for level in reversed(range(self.config.team.bit_length() - 1)):
            distance = constant(1 << level, DType.UINT32)
            code.emit_ptx("shfl_sync.bfly.b32", other, accumulator, distance, last_lane, full_mask)
            code.assign(accumulator, reduction.reducer.fold(accumulator, other))
        return accumulator

    def _reduce_in_shared_memory(
        self, code: ThreadBuilder, reduction: Reduce, accumulator: Load, member: Index, local_item: Index
    ) -> Load:
        """Reduce across the team. Only member 0 holds the complete result."""
        lane, team = self.lane, self.config.team
        parts = code.allocate_array("parts", (team, self.items_per_block, lane.extent), accumulator.dtype, "shared")
        code.assign_lanes(parts[member, local_item, lane], accumulator, lane)
        code.emit_barrier()
        for _ in code.emit_if(within(member, high=1)):
            for other in code.loop(1, team, "other", unroll=True):
                total = reduction.reducer.fold(accumulator, parts[other, local_item, lane])
                code.assign_lanes(accumulator, total, lane)
        return accumulator


class General:
    name = "general"

    def enumerate_candidates(self, problem: Problem[Gpu]) -> list[Candidate]:
        stage, candidates, reason = problem.stage.simplified(), [], NotApplicableError()
        for along_terms, team in product((False, True), _TEAM_SIZES) if stage.reduction else [(False, 1)]:
            for width in (VECTOR_WIDTH, 2, 1):
                config = ThreadMappingConfig(self.name, width, team, along_terms)
                try:
                    candidates.append(Candidate(config, ThreadMapping(stage, config).estimate_cost(problem.target)))
                except NotApplicableError as error:
                    reason = error
        if not candidates:
            raise reason
        return candidates

    def lower(self, problem: Problem[Gpu], config: ThreadMappingConfig) -> Lowering:
        stage, threads = problem.stage, ThreadMapping(problem.stage.simplified(), config)
        return Lowering((create_kernel(stage.output, stage.inputs, problem.target, threads.emit),))
