"""The micro-kernel: a register tile of MR rows by NR columns, and its K loop. Every CPU algorithm uses it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from stridec.schedules.analysis.products import Product
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.machine import LINE_BYTES, MAX_PREFETCHES
from stridec.schedules.emit.loops import ceil_div, solve_range, split_at_conditions
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    FALSE,
    TRUE,
    Axis,
    Expr,
    Index,
    Load,
    Reducer,
    Tensor,
    Within,
    all_of,
    conjuncts,
    enumerate_points,
    extents,
    find_nodes,
    fuse_axes,
    substitute,
)
from stridec.targets.cpu.description import Cpu

UNROLL = 4
_MAX_UNROLLED_STEPS = 9
_SHORT_DEPTH = 200


@dataclass(frozen=True)
class PrefetchRange:
    """The `length` elements from `start` to prefetch at one step of K."""

    start: Load
    length: int

    @classmethod
    def from_partition(cls, start: Load, size: int, tile: Index, tiles: int, step: Index, steps: int) -> PrefetchRange:
        """Return the range for `tile` and `step`, with `size` elements split evenly over `tiles` x `steps`."""
        rate = ceil_div(size * UNROLL, tiles * steps)
        offset = tile * ceil_div(size, tiles) + step * rate // UNROLL
        return cls(start.tensor[start.address + offset], ceil_div(rate, UNROLL))

    def substitute(self, values: dict[Axis, Index]) -> PrefetchRange:
        return PrefetchRange(substitute(self.start, values), self.length)


@dataclass(frozen=True)
class Row:
    """One tile row's load from A, over the K axes and the column axis. `guard` is false in the padding."""

    load: Load
    guard: Expr = TRUE

    def substitute(self, values: dict[Axis, Index]) -> Row:
        return Row(substitute(self.load, values), substitute(self.guard, values))


@dataclass(frozen=True)
class Terms:
    """The operands of every row of a tile, and the ranges to prefetch."""

    rows: tuple[Row, ...]
    b: Expr | None
    prefetches: tuple[PrefetchRange, ...] = ()

    def substitute(self, values: dict[Axis, Index]) -> Terms:
        rows = tuple(row.substitute(values) for row in self.rows)
        prefetches = tuple(prefetch.substitute(values) for prefetch in self.prefetches)
        return Terms(rows, self.b and substitute(self.b, values), prefetches)

    def drop_conditions(self, conditions: Sequence[Expr]) -> Terms:
        rows = (Row(row.load, substitute(row.guard, dict.fromkeys(conditions, TRUE))) for row in self.rows)
        return replace(self, rows=tuple(rows))

    @property
    def guards(self) -> list[Expr]:
        return [row.guard for row in self.rows if row.guard is not FALSE]

    @property
    def shared_conditions(self) -> list[Expr]:
        first, *others = map(conjuncts, self.guards)
        return [condition for condition in first if all(condition in other for other in others)]

    @property
    def indices(self) -> list[Index]:
        parts = [part for row in self.rows for part in (row.load, row.guard)]
        return find_nodes(Index, *parts, *filter(None, [self.b]), *(prefetch.start for prefetch in self.prefetches))


@dataclass
class MicroKernel:
    """`vectors` holds the value of the column axis for each vector of a row."""

    code: Builder
    cpu: Cpu
    reducer: Reducer
    height: int
    column: Axis
    vectors: Sequence[Index]
    widths: Sequence[int]
    fill: Tensor | None = None  # a row of the reducer's identity, read in place of padding
    product: Product = field(default_factory=Product)
    unroll: int = UNROLL
    accumulators: list[list[Load]] = field(init=False)

    def __post_init__(self) -> None:
        (identity,) = self.reducer.identities
        self.accumulators = [
            [self.code.allocate_accumulator(identity, width) for width in self.widths] for _ in range(self.height)
        ]

    def accumulate(self, accumulator: Load, term: Expr) -> None:
        self.code.assign(accumulator, self.reducer.fold(accumulator, term))

    def emit_reduction(self, axes: Sequence[Axis], terms: Terms) -> None:
        """Emit the K loop and leave the sums in `accumulators`. Call it only once."""
        self.emit_k_loop(axes, terms)

    def emit_k_loop(self, axes: Sequence[Axis], terms: Terms) -> None:
        """Accumulate over `axes`, outermost first, with no predicate in the innermost loop.

        A condition common to all rows becomes a branch or loop bounds. A static condition splits the loop. Any other is
        resolved before the inner loops, by pointing the row at `fill`.
        """
        axes = [axis for axis in axes if axis.extent > 1]
        if not terms.guards:
            return
        if invariant := [cond for cond in terms.shared_conditions if cond.free_axes.isdisjoint(axes)]:
            for _ in self.code.emit_if(all_of(*invariant)):
                self.emit_k_loop(axes, terms.drop_conditions(invariant))
            return
        if all(guard.free_axes.isdisjoint(axes) for guard in terms.guards):
            terms = replace(terms, rows=tuple(self._redirect_padding(row, axes) for row in terms.rows))

        sliding = self._find_sliding_axis(axes, terms)
        if sliding and self.column in terms.rows[0].load.free_axes:  # unrolling lets rows share vector loads
            axes = sorted(axes, key=lambda axis: axis is sliding)
        elif sliding and not self.cpu.multiplies_by_lane and self._would_be_unrolled(sliding, axes):
            # LLVM would keep each element live for a second row, and spill the accumulators.
            self._emit_loop(sliding, [axis for axis in axes if axis is not sliding], terms, is_rolled=True)
            return
        is_static = all(guard.free_axes.issubset(axes) and not guard.tensors for guard in terms.guards)
        if is_static and prod(extents(axes)) <= _MAX_UNROLLED_STEPS:
            self._emit_steps([terms.substitute(point) for point in enumerate_points(axes)])
        elif len(axes) > 1 and (fusion := fuse_axes(axes[-2], axes[-1], terms.indices)):
            self.emit_k_loop([*axes[:-2], fusion[0]], terms.substitute(fusion[1]))
        else:
            # A bounded loop goes outermost, so that the others can be unrolled, unless its nest is long.
            bounded = [axis for axis in axes for cond in terms.shared_conditions if cond.free_axes & {*axes} == {axis}]
            first = bounded[0] if bounded and prod(extents(axes[axes.index(bounded[0]) :])) <= _SHORT_DEPTH else axes[0]
            self._emit_loop(first, [axis for axis in axes if axis is not first], terms)

    def _find_sliding_axis(self, axes: Sequence[Axis], terms: Terms) -> Axis | None:
        """Return the tap axis along which one row reads the elements of another row, if any."""
        first, *others = (row.load.address for row in terms.rows)
        offsets = [delta.offset for other in others if not (delta := other - first).terms]
        spans = {axis: range(step, step * axis.extent, step) for axis in axes if (step := abs(first.factor(axis)))}
        return next((axis for axis, span in spans.items() if any(abs(delta) in span for delta in offsets)), None)

    def _would_be_unrolled(self, axis: Axis, axes: Sequence[Axis]) -> bool:
        """Return whether `axis` would be unrolled, as with channels first or with few channels."""
        others, inner = prod(extents(axes)) // axis.extent, prod(extents(axes[axes.index(axis) + 1 :]))
        return others <= _MAX_UNROLLED_STEPS or inner < self.unroll

    def _emit_loop(self, axis: Axis, inner: Sequence[Axis], terms: Terms, *, is_rolled: bool = False) -> None:
        bounding = [
            condition
            for condition in terms.shared_conditions
            if isinstance(condition, Within) and condition.index.stride(axis) and condition.free_axes.isdisjoint(inner)
        ]
        terms = terms.drop_conditions(bounding)
        for low, high in split_at_conditions(axis, terms.guards):
            start, stop = solve_range(axis, bounding, low, high)
            step = Axis(axis.name, high - low)
            region = terms.substitute({axis: step.index + low})
            if is_rolled or inner or (stop - start).terms or any(guard is not TRUE for guard in region.guards):
                for k in self.code.loop(start - low, stop - low, axis.name):
                    self.emit_k_loop(inner, region.substitute({step: k}))
            elif region.guards:
                self._emit_unrolled_loop(step, start - low, (stop - start).offset, region)

    def _emit_unrolled_loop(self, axis: Axis, start: Index, count: int, terms: Terms) -> None:
        # LLVM reassociates consecutive integer additions until the accumulators spill.
        steps = self.unroll if self.product.select_instruction(self.cpu).is_fused else 1
        iterations, remainder = divmod(max(count, 0), steps)
        for iteration in self.code.loop(0, iterations, "k"):
            self._emit_steps([terms.substitute({axis: start + iteration * steps + index}) for index in range(steps)])
        self._emit_steps([terms.substitute({axis: start + iterations * steps + index}) for index in range(remainder)])

    def _redirect_padding(self, row: Row, axes: Sequence[Axis]) -> Row:
        if row.guard in (TRUE, FALSE):
            return row
        assert self.fill
        varying = Index(tuple(term for term in row.load.address.terms if term[0] in (*axes, self.column)), 0)
        varying -= varying.bounds[0]
        assert varying.bounds[1] < self.fill.size
        view = self.code.select_view(row.guard, row.load.tensor[row.load.address - varying], self.fill[0])
        return Row(view[varying])

    def _emit_steps(self, steps: list[Terms]) -> None:
        for ranges in zip(*(step.prefetches for step in steps), strict=True):
            self._emit_prefetches(ranges)
        reads = [(step, index, row.load) for step in steps for index, row in enumerate(step.rows) if row.guard is TRUE]
        if any(self.column in load.free_axes for _, _, load in reads):
            self._multiply_vectors(reads)
        else:
            self._multiply_scalars(reads)

    def _emit_prefetches(self, steps: Sequence[PrefetchRange]) -> None:
        """Emit one prefetch per distinct cache line in `steps`."""
        first, tensor = steps[0].start.address, steps[0].start.tensor
        line = LINE_BYTES // tensor.itemsize
        starts = (((step.start.address - first).offset, min(step.length, MAX_PREFETCHES * line)) for step in steps)
        lines = (index for start, length in starts for index in range(start // line, ceil_div(start + length, line)))
        for index in dict.fromkeys(lines):
            self.code.prefetch(tensor[first + index * line])

    def _load_b(self, step: Terms, vector: int, registers: dict[Any, Expr]) -> Expr | None:
        if step.b and (step.b, vector) not in registers:
            registers[step.b, vector] = self.code.to_register(substitute(step.b, {self.column: self.vectors[vector]}))
        return step.b and registers[step.b, vector]

    def _multiply_scalars(self, reads: list[tuple[Terms, int, Load]]) -> None:
        """Emit GEMM steps: NR / lanes vectors of B, multiplied by one broadcast element of A at a time."""
        registers: dict[Any, Expr] = {}
        elements = self._merge_loads([load for _, _, load in reads]) if reads and self.cpu.multiplies_by_lane else None
        for step, row, load in reads:
            factors = [self._load_b(step, vector, registers) for vector in range(len(self.vectors))]
            a = elements(load) if elements else self.code.to_register(self.product.read(load))
            for accumulator, b in zip(self.accumulators[row], factors, strict=True):
                self.accumulate(accumulator, self.product.make_term(a, b))

    def _merge_loads(self, loads: list[Load]) -> Callable[[Load], Expr]:
        """Return a reader that loads adjacent elements or packed values as one vector, on first use."""
        size = self.product.read(loads[0]).dtype.itemsize
        width, step = self.cpu.vector_bytes // size, size // loads[0].tensor.itemsize
        offsets = defaultdict(set)
        for load in loads:
            offsets[load.tensor, load.address.terms].add(load.address.offset)
        runs: dict[Load, tuple[Expr, int]] = {}
        for (tensor, terms), remaining in offsets.items():
            while remaining:
                first = min(remaining)
                spans = (range(first, first + length * step, step) for length in (width, width // 2, 2, 1))
                run = next(span for span in spans if remaining.issuperset(span))
                remaining -= set(run)
                vector = self.product.read(tensor[Index(terms, first) + lanes(len(run)) * step])
                for lane, offset in enumerate(run):
                    runs[tensor[Index(terms, offset)]] = vector, lane
        registers: dict[Expr, Load] = {}

        def read_element(load: Load) -> Expr:
            vector, lane = runs[load]
            if vector not in registers:
                registers[vector] = self.code.to_register(vector)
            return registers[vector].tensor[lane]

        return read_element

    def _multiply_vectors(self, reads: list[tuple[Terms, int, Load]]) -> None:
        """Emit depthwise or pooling steps in the order of A's addresses, so overlapping windows share each load."""
        uses = defaultdict(list)
        for step, row, load in sorted(reads, key=lambda read: read[2].address.offset):
            uses[load].append((step, row))
        for vector, columns in enumerate(self.vectors):
            registers: dict[Any, Expr] = {}
            for load, users in uses.items():
                a = self.code.to_register(self.product.read(substitute(load, {self.column: columns})))
                for step, row in users:
                    b = self._load_b(step, vector, registers)
                    self.accumulate(self.accumulators[row][vector], self.product.make_term(a, b))
