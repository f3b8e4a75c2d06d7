"""A stage: one assignment to a tensor, repeated over some axes. It is lowered to one kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from math import gcd, prod

from .expression import Load, Tensor, Variable, flatten_reads
from .index import Axis, Division, Index, as_index, clamp, extents
from .node import Expr, find_nodes, rewrite, substitute
from .reduction import Reduce


@dataclass(frozen=True)
class Stage:
    """`target = body` at every point of `axes`. The body holds at most one reduction.

    Several stages may each write a part of one tensor, as those of a concatenation do.
    """

    axes: tuple[Axis, ...]
    target: Load
    body: Expr
    alias: str = ""  # the name of its result, if that is stored in another tensor's buffer

    @property
    def name(self) -> str:
        return self.alias or self.output.name

    @property
    def members(self) -> tuple[Stage, ...]:
        """The stages that it comprises. Only a `FusionGroup` has several, or any `epilogue_reductions`."""
        return (self,)

    @property
    def epilogue_reductions(self) -> tuple[Stage, ...]:
        return ()

    @property
    def output(self) -> Tensor:
        return self.target.tensor

    @property
    def size(self) -> int:
        return prod(extents(self.axes))

    @cached_property
    def loads(self) -> list[Load]:
        return find_nodes(Load, self.body)

    @cached_property
    def inputs(self) -> list[Tensor]:
        """The tensors that its kernels read, which may include `output`."""
        return list(dict.fromkeys(load.tensor for load in self.loads))

    @property
    def assignments(self) -> list[Stage]:
        """Its members, each followed by its epilogue reductions."""
        return list(dict.fromkeys(stage for member in self.members for stage in (member, *member.epilogue_reductions)))

    @property
    def written_tensors(self) -> set[Tensor]:
        return {stage.output for stage in self.assignments}

    @cached_property
    def reduction(self) -> Reduce | None:
        return next(iter(find_nodes(Reduce, self.body)), None)

    @cached_property
    def epilogue(self) -> Expr:
        """The body, with a variable for its reduction."""
        return self.replace_reduction(Variable("total", self.reduction.dtype)).body if self.reduction else self.body

    @property
    def writes_full_tensor(self) -> bool:
        """Whether it writes the full output tensor, with one axis for each dimension."""
        indices = tuple(axis.index for axis in self.axes)
        return self.target.indices == indices and extents(self.axes) == self.output.shape

    @property
    def is_streaming_reduction(self) -> bool:
        """Whether it is a reduction that reads each element once. A matrix-vector product is not."""
        reduction = self.reduction
        return bool(
            reduction and min((tensor.size for tensor in reduction.tensors), default=0) >= self.size * reduction.length
        )

    def evaluate_at(self, indices: Sequence[Index]) -> Expr:
        """Return the element at `indices`. Requires `writes_full_tensor`. Data-dependent indices are clamped."""
        pairs = zip(self.axes, indices, strict=True)
        return substitute(self.body, {axis: clamp(i, *axis.bounds) if i.tensors else i for axis, i in pairs})

    def replace_reduction(self, total: Expr) -> Stage:
        """Return the stage with its reduction replaced by `total`."""
        assert self.reduction
        return Stage(self.axes, self.target, substitute(self.body, {self.reduction: total}))

    def map(self, rule: Callable[[Expr], Expr]) -> Stage:
        return Stage(self.axes, rewrite(self.target, rule), rewrite(self.body, rule))

    def reindex(self, values: Mapping[Axis, Index], new_axes: Sequence[Axis]) -> Stage:
        """Replace the axes in `values`, all spatial or all reduced, by their expressions in `new_axes`."""

        def replace_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            first = next((position for position, axis in enumerate(axes) if axis in values), None)
            if first is None:
                return axes
            return (*axes[:first], *new_axes, *(axis for axis in axes[first:] if axis not in values))

        def rewrite_node(node: Expr) -> Expr:
            if isinstance(node, Reduce):
                return Reduce(node.reducer, replace_axes(node.axes), node.sources, node.slot)
            return node

        return Stage(replace_axes(self.axes), substitute(self.target, values), rewrite(self.body, rewrite_node, values))

    def split(self, axis: Axis, inner_extent: int) -> Stage:
        outer = Axis(f"{axis.name}_outer", axis.extent // inner_extent)
        inner = Axis(f"{axis.name}_inner", inner_extent)
        return self.reindex({axis: outer.index * inner_extent + inner}, (outer, inner))

    def without_divisions(self, *, get_scope: Callable[[Stage], Expr] = lambda stage: stage.body) -> Stage:
        """Split each axis that occurs under `//` or `%` in `get_scope(stage)`, where the split is exact.

        This makes groups, a flatten or a channel shuffle affine.
        """
        axes = {*self.axes, *(self.reduction.axes if self.reduction else ())}
        for division in find_nodes(Division, get_scope(self)):
            for atom, factor in division.dividend.terms:
                inner = division.divisor // gcd(factor, division.divisor)
                if isinstance(atom, Axis) and atom in axes and 1 < inner < atom.extent and atom.extent % inner == 0:
                    return self.split(atom, inner).without_divisions(get_scope=get_scope)
        return self

    def flattened(self) -> Stage:
        return Stage(self.axes, self.output[self.target.address], flatten_reads(self.body))

    def simplified(self) -> Stage:
        """Return the stage with flat addresses, affine where possible, and a minimal number of axes."""
        return self.without_divisions().flattened().with_fused_axes()

    def with_fused_axes(self) -> Stage:
        """Fuse each pair of axes that is contiguous in every index of a flattened stage."""
        indices = find_nodes(Index, self.target, self.body)
        for axes in (self.axes, self.reduction.axes if self.reduction else ()):
            for outer, inner in permutations(axes, 2):
                if fusion := fuse_axes(outer, inner, indices):
                    return self.reindex(fusion[1], [fusion[0]]).with_fused_axes()
        return self


def fuse_axes(outer: Axis, inner: Axis, indices: Sequence[Index]) -> tuple[Axis, dict[Axis, Index]] | None:
    """Return the fused axis and its substitution, or None unless `outer` and `inner` are contiguous in `indices`."""
    if any(index.factor(outer) != index.factor(inner) * inner.extent for index in indices):
        return None
    fused = Axis(f"{outer.name}_{inner.name}", outer.extent * inner.extent)
    return fused, {outer: as_index(0), inner: fused.index}


def define_stage(name: str, axes: Sequence[Axis], body: Expr) -> Stage:
    """Return a stage that writes `body` to every element of a new tensor."""
    return Stage(tuple(axes), Tensor(name, extents(axes), body.dtype)[tuple(axes)], body)
