"""Rewrites `gradient[index(axes)] += term` as a formula for one element of the gradient.

A strided read reaches each element through only some taps, which depend on the element's position modulo the
stride: its phase. Each phase becomes a separate dense sum, so nothing is multiplied by an inserted zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

from stridec.autodiff.index_equations import cancel_divisions, select_pivot, solve_equations
from stridec.autodiff.summation import build_sum
from stridec.autodiff.terms import Scatter, Tape, Term
from stridec.schedules.ir import (
    FALSE,
    TRUE,
    Axis,
    Division,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    clamp,
    conjuncts,
    constant,
    extents,
    ravel,
    select_first,
    substitute,
    walk,
    within,
)
from stridec.targets.dtype import DType

# Each phase is a kernel to compile. Above this count, the phase becomes an axis of one kernel instead.
_MAX_PHASES = 32
# Solving nested divisions can leave a sum whose guard excludes most terms. An index table is then cheaper.
_MAX_WORK_RATIO = 64


@dataclass(frozen=True)
class _Phase:
    """The positions along one dimension where `condition` holds, expressed as `coordinate` over new axes."""

    coordinate: Index
    axes: dict[Axis, Index] = field(default_factory=dict)  # each new axis, and its value at such a position
    condition: Expr = TRUE
    label: str = ""


def convert_to_gather(scatter: Scatter, axes: Sequence[Axis], name: str, tape: Tape) -> Expr:
    """Return the gradient's element at `axes`. Sums are stored on `tape` under `name`."""
    fresh_axes = {Axis(axis.name, axis.extent): axis.index for axis in axes}  # the reader may iterate over `axes` too
    return substitute(_gather(scatter, list(fresh_axes), name, tape), fresh_axes)


def _gather(scatter: Scatter, axes: Sequence[Axis], name: str, tape: Tape) -> Expr:
    scatter, indices = _add_index_tables(scatter, axes, name, tape)
    spatial, zero = scatter.axes[: scatter.spatial_rank], constant(0, scatter.read.dtype)
    strides = [_count_phases(index, axis, spatial) for index, axis in zip(indices, axes, strict=True)]
    split = _split_into_phases if prod(strides) <= _MAX_PHASES else _add_phase_axis
    axis_phases = [
        split(axis, stride, index) if stride > 1 else [_Phase(axis.index, {axis: axis.index})]
        for axis, stride, index in zip(axes, strides, indices, strict=True)
    ]

    def interleave_phases(phases: tuple[_Phase, ...]) -> Expr:
        if len(phases) == len(axes):
            return _gather_phase(scatter, indices, phases, name, tape)
        cases = [(phase.condition, interleave_phases((*phases, phase))) for phase in axis_phases[len(phases)]]
        return select_first(cases)

    return interleave_phases(()) if scatter.read.tensor.size else zero


def _gather_phase(scatter: Scatter, indices: Sequence[Index], phases: Sequence[_Phase], name: str, tape: Tape) -> Expr:
    shape, coordinates = scatter.read.tensor.shape, [phase.coordinate for phase in phases]
    term, reduction_axes = _solve_indices(scatter, indices, coordinates)
    if term.guard is FALSE:
        return constant(0, term.value.dtype)

    in_bounds = all_of(*(within(coordinate, 0, size) for coordinate, size in zip(coordinates, shape, strict=True)))
    term = Term(all_of(*(c for c in conjuncts(term.guard) if c not in conjuncts(in_bounds))), term.value)
    values = {axis: value for phase in phases for axis, value in phase.axes.items()}
    if labels := "_".join(phase.label for phase in phases if phase.label):
        name = f"{name}_phase_{labels}"
    return substitute(build_sum(term, list(values), reduction_axes, name, tape), values)


def _solve_indices(scatter: Scatter, indices: Sequence[Index], coordinates: Sequence[Index]) -> tuple[Term, list[Axis]]:
    equations = [index - coordinate for index, coordinate in zip(indices, coordinates, strict=True)]
    if not all(index.is_affine for index in indices) and tuple(indices) == scatter.read.indices:
        address = cancel_divisions(scatter.read.address)
        if address.is_affine:  # a reshape
            equations = [address - ravel(coordinates, scatter.read.tensor.shape)]
    return solve_equations(equations, scatter.term, scatter.axes, scatter.axes[: scatter.spatial_rank])


def _count_phases(index: Index, axis: Axis, spatial: Sequence[Axis]) -> int:
    unknowns = [(atom, factor) for atom, factor in index.terms if isinstance(atom, Axis)]
    if not unknowns or not index.is_affine:
        return 1
    is_bijective = index.bounds == axis.bounds and prod(extents(index.free_axes)) == axis.extent
    return 1 if is_bijective else abs(select_pivot(unknowns, spatial)[1])


def _split_into_phases(axis: Axis, stride: int, index: Index) -> list[_Phase]:
    phases = []
    for phase in range(min(stride, axis.extent)):
        dense = Axis(axis.name, len(range(phase, axis.extent, stride)))
        condition = within(axis.index % stride, phase, phase + 1)
        phases.append(_Phase(dense.index * stride + phase, {dense: axis.index // stride}, condition, str(phase)))
    return phases


def _add_phase_axis(axis: Axis, stride: int, index: Index) -> list[_Phase]:
    shifted = axis.index + -index.offset % stride  # so that tap 0 maps to phase 0
    dense, phase = Axis(axis.name, shifted.bounds[1] // stride + 1), Axis(f"{axis.name}_phase", stride)
    coordinate = dense.index * stride + phase - shifted.offset
    return [_Phase(coordinate, {dense: shifted // stride, phase: shifted % stride}, label="all")]


def _add_index_tables(scatter: Scatter, axes: Sequence[Axis], name: str, tape: Tape) -> tuple[Scatter, list[Index]]:
    """Replace each unsolvable index, such as a data-dependent one, by `table[...] == axis` in the guard.

    The scatter schedule runs a sum of that form in time proportional to the updates.
    """
    read, term = scatter.read, scatter.term
    indices = [
        index if _is_solvable(index, axis.extent, term.guard) else axis.index
        for index, axis in zip(read.indices, axes, strict=True)
    ]
    if not all(index.is_affine for index in indices):
        work = prod(extents([*axes, *_solve_indices(scatter, indices, [axis.index for axis in axes])[1]]))
        if work > _MAX_WORK_RATIO * max(read.tensor.size, prod(extents(scatter.axes))):
            indices = [index if index.is_affine else axis.index for index, axis in zip(indices, axes, strict=True)]

    for index, solvable, axis in zip(read.indices, indices, axes, strict=True):
        if solvable is not index and axis.extent > 1:
            used = [other for other in scatter.axes if other in index.free_axes]
            dtype = DType.INT32 if axis.extent < 2**31 else DType.INT64
            table = tape.store(f"{name}_{axis.name}", used, cast(clamp(index, 0, axis.extent - 1), dtype))
            term = Term(all_of(term.guard, apply("eq", table, cast(axis, dtype))), term.value)
    return replace(scatter, term=term), indices


def _is_solvable(index: Index, size: int, guard: Expr) -> bool:
    """Return whether `index` is quasi-affine and within `size` under `guard`, so that the load never clamps it."""
    is_static = all(isinstance(node, Index | Axis | Division) for node in walk(index))
    return is_static and all(all_of(guard, out) is FALSE for out in (within(index, high=0), within(index, size)))
