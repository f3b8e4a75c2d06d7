"""Selects the vector axis of a stage by the cost of its loads and its store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import gcd, lcm, log2
from statistics import fmean
from typing import Self

from stridec.schedules.cost_model import Cost
from stridec.schedules.cpu import machine
from stridec.schedules.emit.loops import Tiling, ceil_div, split_at_conditions
from stridec.schedules.ir import (
    Axis,
    Division,
    Expr,
    Index,
    Load,
    Minimum,
    Quotient,
    Stage,
    Within,
    as_index,
    find_nodes,
    substitute,
)
from stridec.targets.cpu.description import Cpu

_MAX_PERIOD = 16


@dataclass(frozen=True)
class VectorizedStage:
    """A stage with its vector axis, which may be a reduction axis.

    With `store_axis`, values are computed along `vector`, transposed in square blocks and stored along `store_axis`.
    With a `period`, each phase of `vector` is computed separately, and the phases' vectors are interleaved.
    """

    stage: Stage
    cpu: Cpu
    width: int
    vector: Axis | None
    store_axis: Axis | None = None
    period: int = 1

    @classmethod
    @lru_cache(maxsize=256)  # the lowering repeats the cost model's call
    def select_best(cls, stage: Stage, cpu: Cpu) -> Self:
        options = (option for form in _enumerate_forms(stage) for option in cls._enumerate_options(form, cpu))
        return min(options, key=lambda option: option.compute_cycles)

    @classmethod
    def _enumerate_options(cls, stage: Stage, cpu: Cpu) -> list[Self]:
        width = min(machine.get_lane_count(cpu, tensor.dtype) for tensor in (stage.output, *stage.inputs))
        reduction = stage.reduction
        axes = [axis for axis in stage.axes if axis.extent > 1]
        options = [cls(stage, cpu, width, axis) for axis in (None, *reversed(axes))]
        if reduction and reduction.reducer.op:
            options += [cls(stage, cpu, width, axis) for axis in reduction.axes]
        elif not reduction:
            for last in (axis for axis in axes if stage.target.address.stride(axis) == 1):
                options += [cls(stage, cpu, width, axis, store_axis=last) for axis in axes if axis is not last]
                if 1 < (period := _compute_period(stage.body, last)) <= _MAX_PERIOD:
                    options.append(cls(stage, cpu, width, last, period=period))
        return options

    def tile_axis(self, axis: Axis, size: int) -> Tiling:
        """Return tiles of at most `size` along `axis` that cross no costly border.

        A vector that crosses a fixed border needs a shuffle and a blend, which is significant only in a plain copy.
        """
        is_copy = len(self.stage.loads) == 1 and self.period == 1 and not self.store_axis
        unit = 1 if is_copy or self._has_moving_borders(axis) else min(size, self.width * self.period)
        borders = [low for low, _ in _get_regions(axis, self.stage.body)]
        cuts = {min(count * unit, axis.extent) for edge in borders for count in (edge // unit, ceil_div(edge, unit))}
        spans = [high - low for low, high in pairwise(sorted({*cuts, axis.extent}))]
        return Tiling.from_sizes(pair for span in spans for pair in ((span // size, size), (1, span % size)))

    def _has_moving_borders(self, axis: Axis) -> bool:
        """Return whether the borders of `axis` depend on another axis, such as a tap. Loads near those are scalar."""
        return any(cond.free_axes > {axis} and cond.index.stride(axis) for cond in find_nodes(Within, self.stage.body))

    def _get_interior_values(self, axis: Axis, values: Sequence[Expr]) -> Iterator[tuple[Axis, Sequence[Expr]]]:
        """Yield (lane axis, `values` in the interior) for each phase. Borders have specialized code."""
        low, high = max(_get_regions(axis, self.stage.body), key=lambda region: region[1] - region[0])
        if self.period == 1 and high - low == axis.extent:
            yield axis, values
            return
        lane = Axis(axis.name, max(2, (high - low) // self.period))
        for phase in range(self.period):
            yield lane, [substitute(value, {axis: lane.index * self.period + low + phase}) for value in values]

    def estimate_access_cycles(self, load: Load, axis: Axis | None) -> float:
        stride, lanes = (load.address.stride(axis), min(self.width, axis.extent)) if axis else (0, 1)
        if load is self.stage.target and stride not in (0, 1):
            return lanes
        is_shuffled = axis and stride is None and self._is_shuffled(load, axis)
        return machine.estimate_read_cycles(self.cpu, 2 if is_shuffled else stride, lanes)

    def _is_shuffled(self, load: Load, axis: Axis) -> bool:
        """Return whether the divisions in `load` give every vector the same pattern of nearby addresses."""
        span = 0
        for atom, factor in load.address.terms:
            match atom:
                case Division(Index([(along, step)]), divisor) if along is axis and step * self.width % divisor == 0:
                    span += abs(factor * (step * self.width // divisor if isinstance(atom, Quotient) else divisor))
                case _ if axis in atom.free_axes:
                    return False
        return span < 2 * self.width

    def _estimate_value_cycles(self, axis: Axis | None, *values: Expr) -> float:
        inside = fmean(
            sum(self.estimate_access_cycles(load, lane) for load in find_nodes(Load, *exprs))
            + machine.estimate_operation_cycles(self.cpu, *exprs)
            for lane, exprs in (self._get_interior_values(axis, values) if axis else [(None, values)])
        )
        if not axis or not self._has_moving_borders(axis):
            return inside
        near_borders = 1 - max(high - low for low, high in _get_regions(axis, self.stage.body)) / axis.extent
        return inside + near_borders * self.width * sum(axis in load.free_axes for load in find_nodes(Load, *values))

    def _count_vectors(self, axis: Axis | None) -> float:
        """Return the number of vectors per element of `axis`."""
        if not axis:
            return 1
        runs = self.tile_axis(axis, self.width * self.period).runs
        return sum((run.stop - run.first) * min(run.size, self.period) for run in runs) / axis.extent

    @cached_property
    def compute_cycles(self) -> float:
        stage, reduction, costs = self.stage, self.stage.reduction, self.cpu.costs
        outer = self.vector if self.vector in stage.axes else None
        vectors = self._count_vectors(outer)
        # Each row of a transposed block is specialized, so the estimate is for one in the interior.
        row = {self.store_axis: as_index(self.store_axis.extent // 2)} if self.store_axis else {}
        epilogue = self._estimate_value_cycles(outer, substitute(stage.epilogue, row))
        cycles = (epilogue + costs.iteration_cycles + log2(self.period)) * vectors
        if self.store_axis:
            cycles += (log2(self.width) / 2 + 1) * self._count_vectors(self.store_axis) * vectors * self.width
        else:
            cycles += self.estimate_access_cycles(stage.target, outer) * vectors
        if reduction:
            term = self._estimate_value_cycles(self.vector, *reduction.sources, *reduction.reducer.updates)
            term += costs.iteration_cycles
            tests = find_nodes(Within, reduction) + find_nodes(Minimum, reduction)  # shared by an iteration's vectors
            term += len(tests) / min(machine.INDEPENDENT_VECTORS, ceil_div(outer.extent, self.width) if outer else 1)
            horizontal_cycles = costs.horizontal_reduction_cycles if self.vector is not outer else 0
            cycles += reduction.length * term * self._count_vectors(self.vector) + horizontal_cycles
        return cycles * stage.size

    @property
    def cost(self) -> Cost:
        read_count = self.stage.size * (self.stage.reduction.length if self.stage.reduction else 1)
        traffic_bytes = self.stage.size * self.stage.output.itemsize
        traffic_bytes += sum(min(tensor.size, read_count) * tensor.itemsize for tensor in self.stage.inputs)
        memory_cycles = traffic_bytes / machine.get_bandwidth(self.cpu, traffic_bytes)
        return Cost(self.compute_cycles + memory_cycles, memory_cycles)

    @property
    def chain_length(self) -> int:
        """The approximate maximum number of consecutive additions into one register."""
        reduction = self.stage.reduction
        if not reduction or reduction.reducer.op != "add":
            return 0
        if self.vector not in reduction.axes:
            return reduction.length
        return max(ceil_div(reduction.length, machine.MAX_CHAIN_LENGTH), reduction.length // self.vector.extent)


@lru_cache(maxsize=64)
def _get_regions(axis: Axis, body: Expr) -> list[tuple[int, int]]:
    return split_at_conditions(axis, [body], slack=max(1, axis.extent // 4))


def _enumerate_forms(stage: Stage) -> Iterator[Stage]:
    yield stage.simplified()
    if reduction := stage.reduction:
        if reduction.is_unrollable:
            yield from _enumerate_forms(stage.replace_reduction(reduction.unroll()))
    elif len(stage.without_divisions().axes) > len(stage.axes):
        # Splitting an axis under a division can leave too little of it for a vector, as in a resize.
        yield stage.flattened().with_fused_axes()


def _compute_period(body: Expr, axis: Axis) -> int:
    """Return the number of steps of `axis` after which all remainders in `body` repeat."""
    return lcm(*(div.divisor // gcd(div.divisor, div.dividend.factor(axis)) for div in find_nodes(Division, body)))
