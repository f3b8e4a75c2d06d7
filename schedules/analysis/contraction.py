"""Matches a stage as a contraction: `out[o] = epilogue(reduce over r of A[affine(o, r)] * B[affine(o, r)])`.

Convolutions, their gradients and matrix products all fit. Pooling is the case with no B.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import permutations
from math import prod

import numpy as np

from stridec.schedules.analysis.products import Product, load_packed, match_zero_point
from stridec.schedules.ir import (
    Apply,
    Axis,
    Expr,
    Index,
    Load,
    Reduce,
    Stage,
    Tensor,
    Within,
    all_of,
    clamp,
    conjuncts,
    constant,
    define_stage,
    find_nodes,
    fuse_axes,
    select,
    weighted_sum,
    within,
)


class NotAContractionError(Exception):
    pass


@dataclass(frozen=True)
class Coordinate:
    """One dimension of an operand, indexed by e.g. `2 * row + tap`. The valid range is `low .. high - 1`."""

    index: Index
    stride: int
    low: int
    high: int

    @property
    def span(self) -> int:
        return self.index.bounds[1] - self.index.bounds[0] + 1

    @property
    def is_padded(self) -> bool:
        return self.high - self.low < self.span

    @property
    def is_window(self) -> bool:
        return self.is_padded or len(self.index.terms) > 1

    @cached_property
    def valid_fraction(self) -> float:
        """The fraction of the points of its axes at which it is in the valid range."""
        if not self.is_padded:
            return 1
        *others, (major_axis, factor) = sorted(self.index.terms, key=lambda term: term[0].bounds[1])
        starts = reduce(np.add.outer, (np.arange(axis.bounds[1] + 1) * step for axis, step in others), np.zeros(()))
        ends = [np.clip((end - starts) / factor, 0, major_axis.bounds[1] + 1) for end in (self.low, self.high)]
        return float(np.mean(np.abs(ends[1] - ends[0]))) / (major_axis.bounds[1] + 1)


@dataclass(frozen=True)
class Operand:
    """`tensor[offset + sum(stride * coordinate)]`, or `fill` outside the valid window.

    No axis is in two coordinates. A term that contains `fill` is the identity, so for narrow integers `fill` is
    the zero point. If `fill` has a packed type, the elements are loaded as that type.
    """

    tensor: Tensor
    offset: int
    coordinates: tuple[Coordinate, ...]
    fill: Expr

    @property
    def indices(self) -> list[Index]:
        return [dim.index for dim in self.coordinates]

    @property
    def elements_per_term(self) -> int:
        return self.fill.dtype.itemsize // self.tensor.itemsize

    @cached_property
    def address(self) -> Index:
        return self.compute_address(self.indices)

    @cached_property
    def guard(self) -> Expr:
        return self.compute_guard(self.indices)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(dim.index.free_axes for dim in self.coordinates))

    @cached_property
    def window_axes(self) -> frozenset[Axis]:
        return frozenset().union(*(dim.index.free_axes for dim in self.coordinates if dim.is_window))

    @cached_property
    def size(self) -> int:
        """The number of elements read, including padding."""
        return prod(dim.span for dim in self.coordinates)

    @cached_property
    def valid_fraction(self) -> float:
        """The fraction of reads that are not padding. It is low for a wide dilation on a small map."""
        return prod(dim.valid_fraction for dim in self.coordinates)

    @property
    def nbytes(self) -> int:
        return self.size * self.tensor.itemsize

    @cached_property
    def value(self) -> Expr:
        return self.read(self.indices)

    def stride(self, axis: Axis) -> int:
        return self.address.factor(axis)

    def compute_address(self, indices: Sequence[Index]) -> Index:
        return weighted_sum(zip(indices, (dim.stride for dim in self.coordinates), strict=True), self.offset)

    def compute_guard(self, indices: Sequence[Index]) -> Expr:
        pairs = zip(indices, self.coordinates, strict=True)
        return all_of(*(within(index, dim.low, dim.high) for index, dim in pairs))

    def read(self, indices: Sequence[Index]) -> Expr:
        """Return the value with the coordinates at `indices`, or `fill` if one is out of range."""
        pairs = zip(indices, self.coordinates, strict=True)
        clamped = [clamp(index, dim.low, dim.high - 1) for index, dim in pairs]
        value = load_packed(self.tensor[self.compute_address(clamped)], self.fill.dtype)
        return select(self.compute_guard(indices), value, self.fill)

    def index_windows(self, windows: Iterable[Coordinate]) -> tuple[dict[Coordinate, Axis], Expr, dict[Axis, Index]]:
        """Return an axis over each window's valid range, the value over those axes, and each window's index on them."""
        axes = {window: Axis("position", window.high - window.low) for window in windows}
        value = self.read([axes[dim].index + dim.low if dim in axes else dim.index for dim in self.coordinates])
        return axes, value, {axis: clamp(window.index - window.low, *axis.bounds) for window, axis in axes.items()}

    def make_staged_copy(
        self, innermost: frozenset[Axis], *, padded: bool = True, fixed: frozenset[Axis] = frozenset()
    ) -> tuple[Stage, Operand]:
        """Return a stage that copies the operand with the `innermost` coordinates last, and the copy's operand.

        If `padded`, the copy materializes the padding. It covers one value of each `fixed` axis.
        """
        kept = [dim for dim in self.coordinates if dim.index.free_axes.isdisjoint(fixed)]
        kept.sort(key=lambda dim: (bool(dim.index.free_axes & innermost), -abs(dim.stride)))
        if padded:
            kept = [replace(dim, low=dim.index.bounds[0], high=dim.index.bounds[1] + 1) for dim in kept]
        axes = [Axis(f"i{n}", dim.high - dim.low) for n, dim in enumerate(kept)]
        indices = {dim.index: axis.index + dim.low for dim, axis in zip(kept, axes, strict=True)}
        body = self.read([indices.get(dim.index, dim.index) for dim in self.coordinates])
        copy = define_stage(f"{self.tensor.name}/staged", axes, body)
        coordinates = [replace(dim, stride=prod(copy.output.shape[n:])) for n, dim in enumerate(kept, 1)]
        offset = -sum(dim.low * dim.stride for dim in coordinates)
        return copy, Operand(copy.output, offset, tuple(coordinates), self.fill)


@dataclass(frozen=True)
class Contraction:
    """`stage` is flattened. Its `reduction` is a placeholder for the sum, whose terms `a` and `b` describe."""

    stage: Stage
    reduction: Reduce
    a: Operand
    b: Operand | None
    product: Product

    @property
    def reduction_axes(self) -> tuple[Axis, ...]:
        """The K axes."""
        return self.reduction.axes

    @property
    def term_count(self) -> float:
        """The number of terms of all sums, without those that read padding."""
        b_fraction = self.b.valid_fraction if self.b else 1
        return self.stage.size * self.reduction.length * self.a.valid_fraction * b_fraction

    def _select_spatial_axes(self, in_a: bool | None, in_b: bool) -> tuple[Axis, ...]:
        axes = [
            axis
            for axis in self.stage.axes
            if axis.extent > 1 and in_a in (None, axis in self.a.axes) and in_b == bool(self.b and axis in self.b.axes)
        ]
        return tuple(sorted(axes, key=lambda axis: -abs(self.output_stride(axis))))

    @cached_property
    def groups(self) -> tuple[Axis, ...]:
        """The axes that both operands use. Sorted in the output's memory order, like `rows` and `columns`."""
        return self._select_spatial_axes(in_a=True, in_b=True)

    @cached_property
    def rows(self) -> tuple[Axis, ...]:
        """The M axes, which B does not use."""
        return self._select_spatial_axes(in_a=None, in_b=False)

    @cached_property
    def columns(self) -> tuple[Axis, ...]:
        """The N axes, which only B uses."""
        return self._select_spatial_axes(in_a=False, in_b=True)

    @cached_property
    def epilogue_reads(self) -> list[Load]:
        return find_nodes(Load, self.stage.epilogue)

    @property
    def epilogue_accesses(self) -> list[Load]:
        """The stage's store and the epilogue's loads."""
        return list(dict.fromkeys([self.stage.target, *self.epilogue_reads]))

    def output_stride(self, axis: Axis) -> int:
        return self.stage.target.address.factor(axis)

    def with_fused_depth(self) -> Contraction:
        return _fuse_axes(self, lambda stage: stage.reduction.axes if stage.reduction else ())

    def swap_operands(self) -> Contraction:
        if not self.b or self.product.is_dot:
            return self
        product = replace(self.product, zero_points=self.product.zero_points[::-1])
        return replace(self, a=self.b, b=self.a, product=product)


@dataclass(frozen=True)
class Factor:
    """`value` where all the `guards` hold, and `fill` elsewhere."""

    guards: list[Expr]
    value: Expr
    fill: Expr


def analyse_contraction(stage: Stage) -> Contraction:
    stage, operands, product = read_operands(stage)
    return _fuse_axes(_make_contraction(stage.flattened(), operands, product), lambda flat: flat.axes)


def is_contraction(stage: Stage) -> bool:
    try:
        read_operands(stage)
    except NotAContractionError:
        return False
    return True


def read_operands(stage: Stage) -> tuple[Stage, list[Operand], Product]:
    """Return `stage` with its axes split until the operands are affine, the operands, and their product."""
    if stage.reduction is None or stage.reduction.reducer.op is None:
        raise NotAContractionError("the stage is not a sum, product, maximum or minimum reduction")
    stage = stage.without_divisions(get_scope=lambda stage: stage.reduction or stage.body)
    assert stage.reduction
    factors, product = extract_guarded_factors(stage.reduction)
    operands = [_make_operand(factor.value, factor.guards, factor.fill) for factor in factors]
    for axis in stage.reduction.axes:
        if names := [operand.tensor.name for operand in operands if axis.extent > 1 and axis not in operand.axes]:
            raise NotAContractionError(f"operand {names[0]!r} is broadcast along reduction axis {axis.name!r}")
    return stage, operands, product


def extract_guarded_factors(reduction: Reduce) -> tuple[list[Factor], Product]:
    """Return the factors of a standard reduction's term, and the `Product` that combines them."""
    (source,), (identity,) = reduction.sources, reduction.reducer.identities
    common_guards, term = _split_guards(source, identity)
    values, fills, product = [term], [identity], Product(term.dtype, term.dtype)
    if reduction.reducer.op == "add":
        values, fills, product = _split_term(term, identity)
    factors = [Factor(*_split_guards(value, fill), fill) for value, fill in zip(values, fills, strict=True)]
    for condition in common_guards:
        matching_factors = (factor for factor in factors if condition.free_axes <= factor.value.free_axes)
        next(matching_factors, factors[0]).guards.append(condition)
    return factors, product


def _split_term(term: Expr, identity: Expr) -> tuple[list[Expr], list[Expr], Product]:
    """Return the factors of `term`, the padding value of each, and the `Product` that combines them."""
    if isinstance(term, Apply) and term.op == "dot":
        return list(term.args), [constant(0, arg.dtype) for arg in term.args], Product(term.args[0].dtype, term.dtype)
    factors = term.args if isinstance(term, Apply) and term.op == "mul" else [term]
    values, zero_points = zip(*(match_zero_point(factor) or (factor, None) for factor in factors), strict=True)
    pairs = zip(values, zero_points, strict=True)
    fills = [identity if zero_point is None else constant(zero_point, value.dtype) for value, zero_point in pairs]
    return list(values), fills, Product(term.dtype, term.dtype, (*zero_points, None)[:2])


def _split_guards(value: Expr, identity: Expr) -> tuple[list[Expr], Expr]:
    match value:
        case Apply("select", [condition, true_value, false_value]) if false_value is identity:
            return list(conjuncts(condition)), true_value
    return [], value


def _make_operand(load: Expr, guards: list[Expr], fill: Expr) -> Operand:
    if isinstance(load, Apply) and load.op == "word":
        (load,) = load.args
    if not isinstance(load, Load):
        raise NotAContractionError("the reduction's term is not a load or a product of two loads")
    windows = [guard for guard in conjuncts(all_of(*guards)) if isinstance(guard, Within) and guard.index.is_affine]
    if not load.address.is_affine or all_of(*windows) is not all_of(*guards):
        raise NotAContractionError(f"the index or the guard of operand {load.tensor.name!r} is not affine")

    ranges = {window.index: (window.low, window.high) for window in windows}
    for index in load.indices:  # windows that overlap but need no padding
        base = Index(index.terms, 0)
        overlaps = base.bounds[1] - base.bounds[0] + 1 < prod(axis.extent for axis in base.free_axes)
        if overlaps and base.is_affine and all(base.free_axes.isdisjoint(covered.free_axes) for covered in ranges):
            ranges[base] = base.bounds[0], base.bounds[1] + 1
    for atom in load.address.children:
        if isinstance(atom, Axis) and all(atom not in covered.free_axes for covered in ranges):
            ranges[atom.index] = 0, atom.extent

    coordinates = []
    for index, (low, high) in ranges.items():
        stride = load.address.factor(first := min(index.free_axes, key=lambda axis: axis.serial)) // index.factor(first)
        coordinates.append(Coordinate(index, stride, max(low, index.bounds[0]), min(high, index.bounds[1] + 1)))
    operand = Operand(load.tensor, load.address.offset, tuple(coordinates), fill)
    if operand.address is not load.address or len(operand.axes) < sum(len(index.terms) for index in ranges):
        raise NotAContractionError(f"the windows of operand {load.tensor.name!r} are not independent")
    extremes = [sorted((dim.low * dim.stride, (dim.high - 1) * dim.stride)) for dim in coordinates]
    first_read, last_read = (operand.offset + sum(end[side] for end in extremes) for side in (0, 1))
    if first_read < 0 or last_read >= load.tensor.size:
        raise NotAContractionError(f"a window of operand {load.tensor.name!r} is out of bounds")
    return operand


def _fuse_axes(contraction: Contraction, get_axes: Callable[[Stage], Sequence[Axis]]) -> Contraction:
    """Fuse the axes that are contiguous in every access, such as a 1x1 convolution's pixel axes."""
    stage, operands = contraction.stage, list(filter(None, [contraction.a, contraction.b]))
    fusible = [axis for axis in get_axes(stage) if axis.extent > 1 and not any(axis in o.window_axes for o in operands)]
    indices = find_nodes(Index, stage.target, stage.body)
    for outer, inner in permutations(fusible, 2):
        if fusion := fuse_axes(outer, inner, indices):
            fused, values = fusion
            operands = [_fuse_operand_axes(operand, outer, inner, fused) for operand in operands]
            fused_stage = stage.reindex(values, [fused])
            return _fuse_axes(_make_contraction(fused_stage, operands, contraction.product), get_axes)
    return contraction


def _make_contraction(stage: Stage, operands: list[Operand], product: Product) -> Contraction:
    assert stage.reduction
    return Contraction(stage, stage.reduction, operands[0], operands[1] if len(operands) > 1 else None, product)


def _fuse_operand_axes(operand: Operand, outer: Axis, inner: Axis, fused: Axis) -> Operand:
    coordinates = [
        Coordinate(fused.index, coordinate.stride, 0, fused.extent) if coordinate.index is inner.index else coordinate
        for coordinate in operand.coordinates
        if coordinate.index is not outer.index
    ]
    return replace(operand, coordinates=tuple(coordinates))
