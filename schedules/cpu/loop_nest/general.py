"""The fallback schedule for any stage: vectorizes the best axis, and partitions the outer loops among threads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

from stridec.schedules.algorithm import Candidate, CandidateGroup, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder, define_kernel
from stridec.schedules.cpu.emit.transpose import store_interleaved, transpose
from stridec.schedules.cpu.emit.values import select_approximations
from stridec.schedules.cpu.loop_nest.vectorization import VectorizedStage
from stridec.schedules.emit.functions import has_long_dependency_chains
from stridec.schedules.emit.loops import Spans, Tiling, ceil_div, emit_loop_nest, emit_point_loops, get_starts
from stridec.schedules.emit.values import get_width, lanes
from stridec.schedules.ir import Axis, Expr, Index, Load, Reduce, add, cast, extents, ravel, substitute, walk
from stridec.schedules.transforms.split_reduction import MAX_BIASED_CHAIN, is_float32_sum
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_UNROLLED_OPERATIONS = 48  # bounds the code of one iteration
_PREFETCH_DISTANCE_BYTES = 192


class LoopNest(VectorizedStage):
    """Emits the loops of a vectorized stage."""

    @cached_property
    def _is_interleaved(self) -> bool:
        if self.store_axis or self.period > 1:
            return False
        return has_long_dependency_chains(self.stage.body, select_approximations(self.cpu).keys()) and all(
            access.dtype == DType.FLOAT32 and self.estimate_access_cycles(access, self.vector) < 1
            for access in (self.stage.target, *self.stage.loads)
        )

    @property
    def _step(self) -> int:
        """Elements along the vector axis in one iteration."""
        operations = len(list(walk(self.stage.body))) + machine.estimate_operation_cycles(self.cpu, self.stage.body)
        if self.period > 1:
            return self.width * self.period
        is_cheap = self.stage.reduction or operations <= _UNROLLED_OPERATIONS
        return self.width * (machine.INDEPENDENT_VECTORS if is_cheap or self._is_interleaved else 1)

    def _split_lanes(self, start: Index, size: int) -> Iterator[Index]:
        while size:
            is_wide = self._is_interleaved and size >= self.width
            count = 1 << (size.bit_length() - 1) if is_wide else min(self.width, size)
            yield start + lanes(count)
            start, size = start + count, size - count

    def emit(self, code: Builder, tasks: int | None = None) -> None:
        """Emit the loop nest. Without `tasks`, the loops are serial and can be inlined in another kernel."""
        stage = self.stage
        order = sorted(stage.axes, key=lambda axis: -abs(stage.target.address.factor(axis)))
        tilings = {axis: Tiling.regular(axis.extent, 1) for axis in order if axis not in (self.vector, self.store_axis)}
        if not stage.reduction and self.vector and self.vector.extent < self.width and not self.store_axis:
            # Each iteration of the last long loop does so little work that peeling its borders is profitable.
            for axis in [axis for axis in tilings if axis.extent > self.width][-1:]:
                tilings[axis] = self.tile_axis(axis, 1)
        if self.vector in stage.axes:
            tilings[self.vector] = self.tile_axis(self.vector, self.width if self.store_axis else self._step)
        if self.store_axis:
            tilings[self.store_axis] = self.tile_axis(self.store_axis, self.width)
        for spans in emit_loop_nest(code, tilings, tasks):
            _emit_requested_prefetches(code, spans)
            if self.vector and self.store_axis:
                self._emit_transposed_block(code, spans, self.vector, self.store_axis)
            elif self.vector and self.period > 1:
                self._emit_phases(code, spans, self.vector)
            else:
                self._emit_points(code, self._get_points(spans, self.vector))

    def _get_points(self, spans: Spans, vector: Axis | None) -> list[dict[Axis, Index]]:
        starts = get_starts(spans)
        if vector not in spans:
            return [starts]
        return [{**starts, vector: index} for index in self._split_lanes(*spans[vector])]

    def _emit_phases(self, code: Builder, spans: Spans, vector: Axis) -> None:
        stage, (first, size), period = self.stage, spans[vector], self.period
        phases = (first + phase + lanes(ceil_div(size - phase, period)) * period for phase in range(min(period, size)))
        points = [{**get_starts(spans), vector: index} for index in phases]
        store_interleaved(code, [(substitute(stage.target, point), substitute(stage.body, point)) for point in points])

    def _emit_transposed_block(self, code: Builder, spans: Spans, vector: Axis, store_axis: Axis) -> None:
        (point,) = self._get_points(spans, vector)
        (first, length), (first_row, height) = spans[vector], spans[store_axis]
        rows = [
            code.to_register(substitute(self.stage.body, {**point, store_axis: first_row + row}), length)
            for row in range(height)
        ]
        # One side of a transposition has one stream per channel, more than the hardware prefetcher tracks.
        origin = {**point, vector: first, store_axis: first_row}
        sides = [(load, vector, store_axis, height) for load in self.stage.loads]
        sides.append((self.stage.target, store_axis, vector, length))
        for access, inner, outer, count in () if code.context.is_nested else sides:
            is_streamed = inner.extent > outer.extent and inner in access.free_axes
            if is_streamed and machine.exceeds_l2(self.cpu, access.tensor):
                for index in range(count):
                    start = substitute(access.address, {**origin, outer: origin[outer] + index})
                    code.prefetch(access.tensor[start + _PREFETCH_DISTANCE_BYTES // access.tensor.itemsize])
        for index, column in enumerate(transpose(code, rows, self.width)[:length]):
            indices = {**point, vector: first + index, store_axis: first_row + lanes(height)}
            code.assign(substitute(self.stage.target, indices), column[lanes(height)])

    def _emit_points(self, code: Builder, points: list[dict[Axis, Index]]) -> None:
        reduction = self.stage.reduction
        bindings: list[dict[Expr, Expr]] = [{} for _ in points]
        if reduction:
            if self.vector in reduction.axes:
                results = [self._reduce_across_lanes(code, reduction, points[0], self.vector)]
            elif is_float32_sum(reduction) and reduction.length > MAX_BIASED_CHAIN:
                results = self._sum_in_blocks(code, reduction, points)
            else:
                results = self._reduce_in_order(code, reduction, points)
            bindings = [{reduction: result} for result in results]
        for point, binding in zip(points, bindings, strict=True):
            code.assign(substitute(self.stage.target, point), substitute(self.stage.body, {**point, **binding}))

    def _sum_in_blocks(self, code: Builder, reduction: Reduce, points: list[dict[Axis, Index]]) -> list[Expr]:
        """Like `_reduce_in_order`, with each block of terms summed from zero."""
        (identity,) = reduction.reducer.identities
        widths = [get_width(substitute(self.stage.target, point)) for point in points]
        partials = [code.allocate_accumulator(identity, width) for width in widths]
        tilings, block_size = {}, MAX_BIASED_CHAIN // 2
        for axis in reversed(reduction.axes):
            tilings[axis] = Tiling.regular(axis.extent, max(1, min(axis.extent, block_size)))
            block_size //= axis.extent
        for spans in emit_loop_nest(code, dict(reversed(tilings.items()))):
            block_axes = {axis: Axis(axis.name, size) for axis, (_, size) in spans.items()}
            indices = {axis: spans[axis][0] + inner for axis, inner in block_axes.items()}
            term = substitute(reduction.sources[0], indices)
            block = Reduce(reduction.reducer, tuple(block_axes.values()), (term,), 0)
            for partial, block_sum in zip(partials, self._reduce_in_order(code, block, points), strict=True):
                code.assign(partial, add(partial, block_sum))
        return list(partials)

    def _reduce_in_order(self, code: Builder, reduction: Reduce, points: list[dict[Axis, Index]]) -> list[Expr]:
        widths = [get_width(substitute(self.stage.target, point)) for point in points]
        identities = reduction.reducer.identities
        partials = [[code.allocate_accumulator(identity, width) for identity in identities] for width in widths]
        for step in emit_point_loops(code, reduction.axes):
            for point, registers, width in zip(points, partials, widths, strict=True):
                terms = [substitute(source, {**point, **step}) for source in reduction.sources]
                updates = [code.to_register(update, width) for update in reduction.reducer.combine(registers, terms)]
                for register, update in zip(registers, updates, strict=True):
                    code.assign(register, update)
        return [registers[reduction.slot] for registers in partials]

    def _reduce_across_lanes(self, code: Builder, reduction: Reduce, point: dict[Axis, Index], vector: Axis) -> Expr:
        (identity,), source = reduction.reducer.identities, substitute(reduction.sources[0], point)
        tilings = {axis: Tiling.regular(axis.extent, 1) for axis in reduction.axes if axis is not vector}
        is_sum = is_float32_sum(reduction)
        has_long_chain = is_sum and reduction.length // vector.extent > MAX_BIASED_CHAIN // 2
        if reduction.length <= machine.MAX_CHAIN_LENGTH and not has_long_chain:
            tilings[vector] = self.tile_axis(vector, self._step)
            result = self._reduce_lanewise(code, reduction, source, tilings)
        else:  # sum each block from zero, to reduce the rounding error
            result = code.allocate_accumulator(cast(identity, DType.FLOAT64) if is_sum else identity, self.width)
            for spans in emit_loop_nest(code, {**tilings, vector: self.tile_axis(vector, machine.MAX_CHAIN_LENGTH)}):
                block, starts = Axis(vector.name, spans[vector][1]), get_starts(spans)
                term = substitute(source, {**starts, vector: starts[vector] + block})
                total = self._reduce_lanewise(code, reduction, term, {block: Tiling.regular(block.extent, self._step)})
                update = add(result, cast(total, DType.FLOAT64)) if is_sum else reduction.reducer.fold(result, total)
                code.assign(result, update)
            result = code.allocate_accumulator(cast(result, reduction.dtype), self.width)
        while (half := get_width(result) // 2) > 0:
            halves = result.tensor[lanes(half)], result.tensor[lanes(half) + half]
            result = code.allocate_accumulator(reduction.reducer.fold(*halves), half)
        return result

    def _reduce_lanewise(self, code: Builder, reduction: Reduce, source: Expr, tilings: dict[Axis, Tiling]) -> Load:
        """Reduce `source` lane-wise, with vectors along the last axis of `tilings`."""
        (identity,), vector = reduction.reducer.identities, list(tilings)[-1]
        vector_count = ceil_div(tilings[vector].size, self.width)
        partials = [code.allocate_accumulator(identity, self.width) for _ in range(vector_count)]

        def read_terms(spans: Spans) -> Iterator[Expr]:
            for point in self._get_points(spans, vector):
                term, width = substitute(source, point), get_width(point[vector])
                if width == self.width:  # not bound to a register, so that a product becomes an FMA
                    yield term
                    continue
                register = code.to_register(term, width)
                for first in range(0, width, self.width):
                    yield code.shuffle([register, identity], [min(first + lane, width) for lane in range(self.width)])

        if len(tilings) == 1 and is_float32_sum(reduction):  # avoids additions to zero in a short row
            first_run, *other_runs = tilings[vector].runs
            first_terms = read_terms({vector: (first_run.get_start(0), first_run.size)})
            for partial, term in zip(partials, first_terms, strict=False):
                code.assign(partial, term)
            tilings = {vector: Tiling((replace(first_run, first=1, origin=first_run.size), *other_runs))}
        for spans in emit_loop_nest(code, tilings):
            for partial, term in zip(partials, read_terms(spans), strict=False):
                code.assign(partial, reduction.reducer.fold(partial, term))
        while len(partials) > 1:  # in accumulators, since TVM takes exponential time on a chain of bound maxima
            for partial, other in zip(partials[::2], partials[1::2], strict=False):
                code.assign(partial, reduction.reducer.fold(partial, other))
            partials = partials[::2]
        return partials[0]


def _emit_requested_prefetches(code: Builder, spans: Spans) -> None:
    """Prefetch the part of the context's ranges that corresponds to the iterations in `spans`."""
    shape = extents(spans)
    position, count = ravel([start for start, _ in spans.values()], shape), prod(size for _, size in spans.values())
    for start, length in code.context.prefetches:
        first = start.tensor[start.address + position * length // prod(shape)]
        code.prefetch_range(first, count * length // prod(shape))


def _estimate_min_cycles(problem: Problem[Cpu]) -> float:
    """Return a lower bound for a contraction: each term takes a load and an operation for each operand."""
    try:
        contraction, cpu = problem.contraction, problem.target
    except NotApplicableError:
        return 0
    term_cycles = (2 if contraction.b else 1) * (machine.READ_CYCLES + 1 / cpu.fmas_per_cycle)
    vectors = contraction.term_count / machine.get_lane_count(cpu, DType.FLOAT32)
    return machine.estimate_min_elapsed(vectors * term_cycles, problem)


class General:
    name = "general"

    def enumerate_candidates(self, problem: Problem[Cpu]) -> Iterator[CandidateGroup]:
        if len(problem.stage.members) > 1:
            raise NotApplicableError(f"the stage is a fusion group of {len(problem.stage.members)} stages")
        yield CandidateGroup(_estimate_min_cycles(problem), lambda: [self._estimate_candidate(problem)])

    def _estimate_candidate(self, problem: Problem[Cpu]) -> Candidate:
        loops = LoopNest.select_best(problem.stage, problem.target)
        if loops.chain_length > machine.MAX_CHAIN_LENGTH:
            raise NotApplicableError(f"one chain of {loops.chain_length} additions would have excessive rounding error")
        is_long = problem.stage.reduction and problem.stage.reduction.length > machine.MAX_CHAIN_LENGTH
        items = problem.stage.size if is_long else None  # there may be fewer sums than threads
        return Candidate(ScheduleConfig(self.name), machine.estimate_elapsed(loops.cost, problem, items))

    def lower(self, problem: Problem[Cpu], config: ScheduleConfig) -> Lowering:
        stage = problem.stage

        def emit_body(code: Builder) -> None:
            loops = LoopNest.select_best(stage, problem.target)
            loops.emit(code, machine.choose_task_count(loops.cost.cycles, problem))

        return Lowering((define_kernel(stage.output, stage.inputs, problem.target, emit_body),))
