"""Accumulates sums over a large tensor, such as batch norm's, in the kernels that store it, so no stage rereads it.

partial[row, c] = 0
x[p, c] = ...;  partial[any row, c] += term(x[p, c])
total[c] = sum(partial[row, c] for row)
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from stridec.passes.cpu.fusion.policy import FusionPolicy
from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.fusion.epilogue_reductions import count_partial_rows
from stridec.schedules.ir import (
    Apply,
    Axis,
    Expr,
    Load,
    Reduce,
    Stage,
    Tensor,
    add,
    binary,
    cast,
    constant,
    extents,
    find_nodes,
    multiply,
    ravel,
    reduce_over,
    select,
    substitute,
    subtract,
    with_epilogue_reductions,
)
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.scatter import find_scatter_indices
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_MIN_TERMS_PER_ROW = 16  # or the partial sums would be a large tensor themselves


@dataclass(frozen=True)
class _Sum:
    """A sum that reads each element of `operand` once."""

    stage: Stage
    reduction: Reduce
    operand: Load

    @property
    def axes(self) -> list[Axis]:
        """Its spatial and reduction axes, in the operand's memory order."""
        axes = [axis for axis in (*self.stage.axes, *self.reduction.axes) if axis.extent > 1]
        return sorted(axes, key=lambda axis: -self.operand.address.factor(axis))

    @property
    def spatial_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis in self.stage.axes]

    @property
    def center(self) -> Expr | None:
        """`m` in a sum of `x - m` or of its square. It is seldom available before `x` is complete."""
        (term,) = self.reduction.sources
        match term.children[0] if self.is_of_squares else term:
            case Apply("sub", [self.operand, center]) if center.free_axes.isdisjoint(self.reduction.axes):
                return center
        return None

    @property
    def is_of_squares(self) -> bool:
        match self.reduction.sources:
            case [Apply("mul", [first, second])]:
                return first is second
        return False


def fuse_epilogue_reductions(graph: Graph, policy: FusionPolicy) -> Graph:
    groups: dict[tuple[tuple[int, ...], object], dict[int, _Sum]] = defaultdict(dict)
    intermediates = {stage.output for stage in graph.stages}
    for index, stage in enumerate(graph.stages):
        for total in (total for total in _enumerate_sums(stage, policy) if total.operand.tensor in intermediates):
            with policy.record_rejection(stage):
                policy.check_requests([stage])
                pattern = tuple((axis.extent, axis in stage.axes) for axis in total.axes)
                groups[_find_writers(graph.stages[:index], total, policy.cpu), pattern][index] = total

    stages, initializations = list(graph.stages), defaultdict[int, list[Stage]](list)
    for (writers, _), sums in groups.items():
        partials = _PartialSums(list(sums.values()), policy.threads)
        for index, total in sums.items():
            policy.clear_rejection(total.stage)  # which was for another of its operands
            stages[index] = replace(stages[index], body=partials.rewrite_body(total))
        for index in writers:
            reductions = *stages[index].epilogue_reductions, *partials.updates.values()
            stages[index] = with_epilogue_reductions(stages[index], reductions)
        initializations[writers[0]] += partials.define_initializations()
    return graph.with_stages(new for index, stage in enumerate(stages) for new in (*initializations[index], stage))


def _enumerate_sums(stage: Stage, policy: FusionPolicy) -> Iterator[_Sum]:
    """Yield `stage` as a sum over each tensor that exceeds L2, and that it reads in order with the channels last."""
    reduction = stage.reduction
    if not reduction or reduction.reducer.op != "add" or reduction.dtype != DType.FLOAT32:
        return
    if reduction.length < _MIN_TERMS_PER_ROW * count_partial_rows(reduction.length, policy.threads):
        return
    for load in find_nodes(Load, reduction):
        if load.tensor.nbytes > policy.cpu.l2_bytes and load.tensor.size == stage.size * reduction.length:
            total = _Sum(stage, reduction, load)
            if load.address is ravel(total.axes, extents(total.axes)) and total.axes[-1] in stage.axes:
                yield total


def _find_writers(earlier: Sequence[Stage], total: _Sum, cpu: Cpu) -> tuple[int, ...]:
    """Return the indices in `earlier` of the stages that together store each element of the operand once."""
    tensor, writers, unwritten = total.operand.tensor, list[int](), total.operand.tensor.size
    factors = {load.tensor for load in find_nodes(Load, total.reduction) if load is not total.operand}
    is_ragged = total.axes[-1].extent % machine.get_lane_count(cpu, tensor.dtype)
    for index, stage in reversed(list(enumerate(earlier))):
        if stage.output in factors and not total.center:
            raise NotApplicableError("another operand of the sum is computed after the summed tensor")
        if stage.output is tensor:
            if find_scatter_indices(stage):
                raise NotApplicableError("a scatter stores elements of the summed tensor repeatedly")
            if is_ragged and not stage.members[-1].reduction:
                raise NotApplicableError("the vectors that store the summed tensor may span two pixels")
            writers, unwritten = [index, *writers], unwritten - stage.size
            if not unwritten:
                return tuple(writers)
    raise NotApplicableError("the summed tensor is not stored exactly once")


class _PartialSums:
    """The partial sums for several sums of one tensor over the same axes."""

    def __init__(self, sums: Sequence[_Sum], threads: int) -> None:
        self.axes, self.spatial_axes = sums[0].axes, sums[0].spatial_axes
        self.row = Axis("row", count_partial_rows(sums[0].reduction.length, threads))
        self.dtype = DType.FLOAT64 if any(total.center for total in sums) else DType.FLOAT32
        self.updates: dict[Expr, Stage] = {}  # the epilogue reduction for each distinct term

    def define_initializations(self) -> list[Stage]:
        axes = self.row, *self.spatial_axes
        return [Stage(axes, update.output[axes], constant(0, self.dtype)) for update in self.updates.values()]

    def _read_partial(self, total: _Sum, term: Expr) -> Load:
        """Return the partial sum of `term` in `row`, and define its epilogue reduction if it is new."""
        term = substitute(term, {old: new.index for old, new in zip(total.axes, self.axes, strict=True)})
        if term not in self.updates:
            partials = Tensor(f"{total.stage.name}/partial_sums", extents([self.row, *self.spatial_axes]), self.dtype)
            target = partials[0, *self.spatial_axes]
            self.updates[term] = Stage(tuple(self.axes), target, add(target, term))
        return self.updates[term].output[self.row, *total.spatial_axes]

    def rewrite_body(self, total: _Sum) -> Expr:
        """Return the body of the stage of `total`, computed from the partial sums."""
        reduction = total.reduction
        if not total.center:
            result = reduce_over("add", [self.row], self._read_partial(total, cast(reduction.sources[0], self.dtype)))
        else:  # sum((x - m)^2) = sum(x^2 - 2 m x) + n m^2. In float64 it loses less than a second pass in float32
            x, m = cast(total.operand, self.dtype), cast(total.center, self.dtype)
            sums, n_m = self._read_partial(total, x), multiply(m, reduction.length)
            if total.is_of_squares:
                squares = self._read_partial(total, multiply(x, x))
                finite_sums = select(binary("lt", squares, inf), sums, constant(0, self.dtype))  # inf - inf is NaN
                terms = subtract(squares, multiply(finite_sums, multiply(m, 2)))
                result = binary("max", add(reduce_over("add", [self.row], terms), multiply(n_m, m)), 0)
            else:
                result = subtract(reduce_over("add", [self.row], sums), n_m)
        return substitute(total.stage.body, {reduction: cast(result, reduction.dtype)})
