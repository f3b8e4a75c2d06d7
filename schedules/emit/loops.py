"""Loops whose bodies are specialized into a few static variants, so that they contain no predicates."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from math import prod

from stridec.schedules.emit.statements import StatementBuilder
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    IndexLike,
    Within,
    as_index,
    clamp,
    extents,
    find_nodes,
    index_max,
    index_min,
    substitute,
    unravel,
    weighted_sum,
    within,
)

_MIN_WORK_ITEMS_PER_TASK = 8  # limits the load imbalance between tasks to 1/8


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class TileRun:
    """Tiles `first .. stop - 1`, all of one size, the first of them at `origin`."""

    first: int
    stop: int
    origin: int
    size: int

    def get_start(self, tile: IndexLike) -> Index:
        return (as_index(tile) - self.first) * self.size + self.origin


@dataclass(frozen=True)
class Tiling:
    runs: tuple[TileRun, ...]

    @classmethod
    def from_sizes(cls, sizes: Iterable[tuple[int, int]]) -> Tiling:
        """Build a tiling from (tile count, tile size) pairs."""
        runs, first, origin = [], 0, 0
        for count, size in sizes:
            if count and size:
                runs.append(TileRun(first, first + count, origin, size))
                first, origin = first + count, origin + count * size
        return cls(tuple(runs))

    @classmethod
    @lru_cache(maxsize=4096)
    def regular(cls, extent: int, size: int) -> Tiling:
        """Return full tiles of `size`, then one tile for the remainder."""
        return cls.from_sizes([(extent // size, size), (1, extent % size)])

    @classmethod
    @lru_cache(maxsize=4096)
    def balanced(cls, extent: int, max_size: int) -> Tiling:
        """Return as many tiles as `regular`, of near-equal sizes: (49, 6) gives 4 x 6 + 5 x 5, not 8 x 6 + 1."""
        count = ceil_div(extent, max_size)
        size, larger_count = divmod(extent, count)
        return cls.from_sizes([(larger_count, size + 1), (count - larger_count, size)])

    @property
    def count(self) -> int:
        return self.runs[-1].stop

    @cached_property
    def size(self) -> int:
        """The size of the largest tile."""
        return max(run.size for run in self.runs)

    def get_origin(self, tile: Index) -> Index:
        """Return the start of `tile` without branching. For `tile == count`, that is the extent."""
        return weighted_sum((clamp(tile - run.first, 0, run.stop - run.first), run.size) for run in self.runs)

    def split_runs(self, key: Callable[[int, int], Hashable]) -> Tiling:
        """Return the same tiles, with a new run wherever `key(start, size)` changes."""
        sizes = []
        for run in self.runs:
            keys = (key(run.origin + index * run.size, run.size) for index in range(run.stop - run.first))
            sizes += [(len(list(group)), run.size) for _, group in groupby(keys)]
        return Tiling.from_sizes(sizes)

    def emit_branches(self, code: StatementBuilder, tile: Index) -> Iterator[tuple[Index, int]]:
        """Emit a branch for each run, and yield the start and size of `tile` in each."""
        for run in self.runs:
            for bounded_tile in code.emit_if_in_range(tile, run.first, run.stop):
                yield run.get_start(bounded_tile), run.size

    def emit_loops(self, code: StatementBuilder) -> Iterator[tuple[Index, int]]:
        """Emit a loop for each run, and yield the start and size of the current tile in each."""
        for run in self.runs:
            for tile in code.loop(run.first, run.stop):
                yield run.get_start(tile), run.size


def split_at_conditions(axis: Axis, values: Sequence[Expr], slack: int = 0) -> list[tuple[int, int]]:
    """Split `axis` into ranges in which every condition on `axis` alone in `values` is invariant.

    Also split off the range where a condition always holds, if other axes shift it by at most `slack` steps.
    """
    boundaries = {0, axis.extent}
    for condition in find_nodes(Within, *values):
        if step := condition.index.stride(axis):
            low, high = (condition.index - axis.index * step).bounds
            in_bounds = within(axis.index * step, condition.low - low, condition.high - high)
            if high - low <= slack * abs(step) and isinstance(in_bounds, Within):
                boundaries.update(end for end in (in_bounds.low, in_bounds.high) if 0 < end < axis.extent)
    return list(pairwise(sorted(boundaries)))


def solve_range(axis: Axis, conditions: Iterable[Within], start: int, stop: int) -> tuple[Index, Index]:
    """Return the subrange of `start .. stop - 1` in which `axis` satisfies `conditions`, which are affine in it."""
    first, last = as_index(start), as_index(stop)
    for condition in conditions:
        step, rest = condition.index.factor(axis), substitute(condition.index, {axis: as_index(0)})
        low, high = condition.index.bounds
        low, high = max(low, condition.low), min(high + 1, condition.high)
        if step < 0:
            step, rest, low, high = -step, -rest, 1 - high, 1 - low
        first = index_max(first, (low + step - 1 - rest) // step)
        last = index_min(last, (high + step - 1 - rest) // step)
    return first, last


Spans = dict[Axis, tuple[Index, int]]  # a start and a size along each axis


def get_starts(spans: Spans) -> dict[Axis, Index]:
    return {axis: start for axis, (start, _) in spans.items()}


def emit_loop_nest(code: StatementBuilder, tilings: dict[Axis, Tiling], tasks: int | None = None) -> Iterator[Spans]:
    """Emit loops over the tiles of each axis, outermost first. The outer loops are partitioned among any `tasks`."""
    counters: dict[Axis, Axis] = {}
    for axis, tiling in tilings.items():
        if tasks and tasks > 1 and prod(extents(counters.values())) < _MIN_WORK_ITEMS_PER_TASK * tasks:
            counters[axis] = Axis(axis.name, tiling.count)

    def emit_inner_loops(spans: Spans, indices: dict[Axis, Index]) -> Iterator[Spans]:
        axis = next((axis for axis in tilings if axis not in spans), None)
        if axis is None:
            yield spans
            return
        tiling = tilings[axis]
        tiles = tiling.emit_branches(code, indices[counters[axis]]) if axis in counters else tiling.emit_loops(code)
        for span in tiles:
            yield from emit_inner_loops({**spans, axis: span}, indices)

    for work_item in code.parallel_for(prod(extents(counters.values())), tasks) if tasks else [as_index(0)]:
        yield from emit_inner_loops({}, unravel(work_item, list(counters.values())))


def emit_point_loops(code: StatementBuilder, axes: Sequence[Axis]) -> Iterator[dict[Axis, Index]]:
    """Emit untiled loops over `axes`, outermost first."""
    return map(get_starts, emit_loop_nest(code, {axis: Tiling.regular(axis.extent, 1) for axis in axes}))
