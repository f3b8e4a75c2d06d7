"""Computes several convolutions of the same two tensors, such as stride phases, with one wider product.

As a plain GEMM followed by col2im, it multiplies first, and slides the window afterwards:

    columns[pixel, tap, f] = sum(x[pixel, c] * w[c, f, tap] for c)
    out[o, f] = sum(columns[o + tap, tap, f] for tap)

Phases with equal numbers of taps can instead be the filters of one convolution, followed by a pixel shuffle:

    columns[pixel, phase, f] = sum(x[pixel + tap, c] * w[c, f, stride * tap + phase] for tap, c)

Both fill the vector lanes when there are few filters, at the cost of storing and reloading the columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Self

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.analysis.contraction import extract_guarded_factors
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Index,
    Load,
    Stage,
    all_of,
    conjuncts,
    constant,
    define_stage,
    extents,
    get_covering_range,
    multiply,
    reduce_over,
    select,
    substitute,
    weighted_sum,
)

_MIN_WIDE_FILTERS = 64  # this many filters fill the micro-kernel without a weight copy


@dataclass(frozen=True)
class _Convolution:
    """`sum(x * w if guard else 0 for reduction_axes)`. Its `shared` axes are summed in the shared product."""

    stage: Stage
    reduction_axes: tuple[Axis, ...]
    guard: Expr
    x: Load
    w: Load
    with_taps: bool

    @classmethod
    def from_stage(cls, stage: Stage, with_taps: bool) -> Self:
        if not stage.reduction or stage.reduction.reducer.op != "add":
            raise NotApplicableError("the stage is not a sum reduction")
        factors, product = extract_guarded_factors(stage.reduction)
        loads = [factor.value for factor in factors if isinstance(factor.value, Load)]
        if len(loads) != 2 or product.widens:
            raise NotApplicableError("the sum's term is not a product of two loads")
        if any(index.tensors for load in loads for index in load.indices):
            raise NotApplicableError("an operand has a data-dependent index")
        guard = all_of(*(condition for factor in factors for condition in factor.guards))
        x, w = sorted(loads, key=lambda load: (load.in_bounds is TRUE, -len(load.free_axes.intersection(stage.axes))))
        return cls(stage, stage.reduction.axes, guard, x, w, with_taps)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (*self.x.indices, *self.w.indices)

    @cached_property
    def shared(self) -> list[Axis]:
        """The axes that the shared product reduces, in the order of x's dimensions."""
        axes = [axis for index in self.x.indices for axis in self.reduction_axes if axis in index.free_axes]
        shared = [axis for axis in dict.fromkeys(axes) if self.with_taps or self._is_channel(axis)]
        if not shared or any(index.stride(axis) is None for index in self.indices for axis in shared):
            raise NotApplicableError("the sum has no affine channel axis")
        unmatched = {*conjuncts(self.guard)} ^ {*conjuncts(self.x.in_bounds)}
        if any(condition.free_axes.intersection(shared) for condition in unmatched):
            raise NotApplicableError("the sum's guard differs from the bounds check of its input")
        return shared

    def _is_channel(self, axis: Axis) -> bool:
        """Return whether `axis` spans a full dimension or a full group in every index that uses it."""
        starts = [(index - axis) % axis.extent for index in self.indices if axis in index.free_axes]
        return axis not in self.guard.free_axes and all(start.bounds == (0, 0) for start in starts)

    @cached_property
    def steps(self) -> tuple[tuple[int, ...], ...]:
        """The stride of each shared axis in each index."""
        return tuple(tuple(index.factor(axis) for axis in self.shared) for index in self.indices)

    @cached_property
    def base_indices(self) -> list[Index]:
        """Each index where the shared axes are 0."""
        return [index - weighted_sum((axis, index.factor(axis)) for axis in self.shared) for index in self.indices]

    def read_from_columns(self, column: Load) -> Stage:
        """Return the stage with its products loaded from `column`."""
        guard = all_of(*(check for check in conjuncts(self.guard) if check.free_axes.isdisjoint(self.shared)))
        term = select(guard, column, constant(0, column.dtype))
        axes = [axis for axis in self.reduction_axes if axis not in self.shared]
        return self.stage.replace_reduction(reduce_over("add", axes, term))


@dataclass(frozen=True)
class _Dimension:
    """One dimension of the shared product, and the index of each convolution along it.

    Equal spans in x and in w are one dimension, which counts the groups.
    """

    indices: tuple[Index, ...]
    extent: int


def _clamp_range(values: range, size: int) -> range:
    """Restrict `values` to `0 .. size - 1`, since out-of-bounds loads are guarded or clamped."""
    first, last = (min(max(end, 0), size - 1) for end in (values[0], values[-1]))
    return values if (first, last) == (values[0], values[-1]) else range(first, last + 1)


@dataclass(frozen=True)
class Columns:
    weights: tuple[Stage, ...]  # a copy in column order, where that allows several axes to be fused
    product: Stage
    readers: tuple[Stage, ...]  # one for each convolution
    width: int  # the columns for one pixel and group

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.weights, self.product, *self.readers)


def build_shared_product(stages: Sequence[Stage], *, with_taps: bool = False, planar: bool = False) -> Columns:
    """`with_taps` sums the taps in the shared product too. `planar` columns have their pixels last."""
    convolutions = [_Convolution.from_stage(stage, with_taps) for stage in stages]
    if len({(conv.x.tensor, conv.w.tensor, extents(conv.shared), conv.steps) for conv in convolutions}) != 1:
        raise NotApplicableError("the stages differ in their operands, shared extents or strides")
    first = convolutions[0]
    x, w, shared = first.x.tensor, first.w.tensor, first.shared
    if (len(first.x.indices), len(first.w.indices)) != (len(x.shape), len(w.shape)):
        raise NotApplicableError("the loads have flat indices")

    axes: dict[_Dimension, Axis] = {}
    indices = []
    for n, (size, steps) in enumerate(zip((*x.shape, *w.shape), first.steps, strict=True)):
        base_indices = [conv.base_indices[n] for conv in convolutions]
        covering_range = get_covering_range(base_indices)
        values = covering_range if any(steps) else _clamp_range(covering_range, size)
        span = _Dimension(tuple((index - values.start) // values.step for index in base_indices), len(values))
        axis = axes.setdefault(span, Axis(f"i{n}", span.extent))
        indices.append(weighted_sum([(axis, values.step), *zip(shared, steps, strict=True)], values.start))
    pixel, weight = x[*indices[: len(x.shape)]], w[*indices[len(x.shape) :]]
    if weight.in_bounds is not TRUE:
        raise NotApplicableError("both operands are padded")
    spans = {axis: span for span, axis in axes.items()}
    groups, pixels, columns = (
        [axis for axis in spans if (axis in pixel.free_axes, axis in weight.free_axes) == sides]
        for sides in ((True, True), (True, False), (False, True))
    )
    if not planar:  # the filters go last, as they are in the result
        columns.sort(key=lambda axis: not spans[axis].indices[0].free_axes.isdisjoint(first.stage.axes))

    copy = define_stage(f"{w.name}/columns", [*groups, *shared, *columns], weight)
    is_wide = not planar and any(axis.extent >= _MIN_WIDE_FILTERS for axis in columns[-1:])
    weights = () if is_wide or copy.target.address is weight.address else (copy,)
    term = multiply(select(pixel.in_bounds, pixel, constant(0, x.dtype)), copy.target if weights else weight)
    order = [*groups, *columns, *pixels] if planar else [*pixels, *groups, *columns]
    product = define_stage(f"{first.stage.output.name}/columns", order, reduce_over("add", shared, term))
    readers = (
        conv.read_from_columns(substitute(product.target, {axis: span.indices[n] for axis, span in spans.items()}))
        for n, conv in enumerate(convolutions)
    )
    return Columns(weights, product, tuple(readers), prod(extents(columns)))
