"""A contraction as a batch of matrix products, and the operand access modes of the GEMM core."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.analysis.contraction import Contraction, Operand
from stridec.schedules.analysis.offsets import build_offset_table
from stridec.schedules.cuda.emit.builder import VECTOR_WIDTH, Point, is_vector_access
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Load,
    Stage,
    Tensor,
    all_of,
    define_stage,
    extents,
    index_min,
    select,
    substitute,
    unravel,
    within,
)
from stridec.targets.dtype import DType

_PADDING = -VECTOR_WIDTH  # in a table of offsets; it keeps the address aligned, though nothing is read there


@dataclass(frozen=True)
class Matrix:
    """`element` where `guard` holds, and else zero. The rows of B are the result's columns."""

    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    element: Load
    guard: Expr
    along_depth: bool  # whether it is read, and laid out in shared memory, along K
    width: int  # elements in one copy
    pre_stages: tuple[Stage, ...] = ()  # the stages that compute its table or its packed copy

    @cached_property
    def row_count(self) -> int:
        return prod(extents(self.rows))

    @cached_property
    def is_indirect(self) -> bool:
        return len(self.element.tensors) > 1

    @cached_property
    def depth_count(self) -> int:
        return prod(extents(self.depth))


@dataclass(frozen=True, eq=False)
class GemmOperand:
    """One operand, with its axes in the GEMM core's iteration order."""

    operand: Operand
    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    depth: tuple[Axis, ...]

    @cached_property
    def direct_matrix(self) -> Matrix:
        """The operand read in place. Each copy computes its address, and padding is a zero-byte copy."""
        operand, lane = self.operand, Axis("lane", VECTOR_WIDTH)
        element = operand.tensor[operand.address]
        for along_depth, axes in ((True, self.depth), (False, self.rows)):
            if (
                axes
                and axes[-1].extent % VECTOR_WIDTH == 0
                and axes[-1] not in operand.guard.free_axes
                and is_vector_access(substitute(element, {axes[-1]: lane.index}), lane)
            ):
                return Matrix(self.groups, self.rows, self.depth, element, operand.guard, along_depth, VECTOR_WIDTH)
        # Along the rows a thread stays in one row, which is faster unless the row stride is large.
        row_step, depth_step = (abs(operand.stride(axes[-1])) if axes else 0 for axes in (self.rows, self.depth))
        along_depth = not self.rows or row_step > 2 * depth_step
        return Matrix(self.groups, self.rows, self.depth, element, operand.guard, along_depth, 1)

    @cached_property
    def indirect_matrix(self) -> Matrix:
        """The operand with the window-dependent part of each address read from an offset table."""
        matrix, operand = self.direct_matrix, self.operand
        order = (*self.rows, *self.depth) if matrix.along_depth else (*self.depth, *self.rows)
        axes = [axis for axis in (*self.groups, *order) if axis in operand.window_axes]
        table, element, guard = build_offset_table(operand, axes, _PADDING)
        return replace(matrix, element=element, guard=guard, pre_stages=(table,))

    @cached_property
    def packed_matrix(self) -> Matrix:
        """A dense copy of the operand, contiguous in its read direction. For a windowed operand this is im2col."""
        matrix = self.direct_matrix
        if not matrix.along_depth:
            return self.pack_panels(_round_up_to_vector(matrix.row_count))
        row, depth = Axis("row", matrix.row_count), Axis("depth", _round_up_to_vector(matrix.depth_count))
        return self._pack_dense([row, depth], (row,), depth, along_depth=True)

    def pack_panels(self, size: int) -> Matrix:
        """Return a copy in panels of `size` rows, so that each block reads one contiguous range."""
        panel = Axis("panel", ceil_div(self.direct_matrix.row_count, size))
        row, depth = Axis("row", size), Axis("depth", self.direct_matrix.depth_count)
        return self._pack_dense([panel, depth, row], (panel, row), depth, along_depth=False)

    def _pack_dense(self, axes: list[Axis], rows: tuple[Axis, ...], depth: Axis, along_depth: bool) -> Matrix:
        row = rows[0].index * rows[1].extent + rows[1] if len(rows) > 1 else rows[0].index
        point: Point = {}
        inside = []
        for position, source_axes in ((row, self.rows), (depth.index, self.depth)):
            point |= unravel(index_min(position, prod(extents(source_axes)) - 1), source_axes)
            inside.append(within(position, high=prod(extents(source_axes))))
        body = select(all_of(*inside), substitute(self.operand.value, point), self.operand.fill)
        copy = define_stage(f"{self.operand.tensor.name}/packed", [*self.groups, *axes], body)
        element, pre_stages = copy.output[copy.target.address], (copy.without_divisions(),)
        return Matrix(self.groups, rows, (depth,), element, TRUE, along_depth, VECTOR_WIDTH, pre_stages)


def _round_up_to_vector(count: int) -> int:
    return ceil_div(count, VECTOR_WIDTH) * VECTOR_WIDTH


@dataclass(frozen=True)
class MatrixProduct:
    """The operands are ordered so that the output is contiguous along B's rows, if along either's."""

    contraction: Contraction
    a: GemmOperand
    b: GemmOperand

    @classmethod
    def from_contraction(cls, contraction: Contraction, constants: frozenset[Tensor]) -> MatrixProduct:
        output_axes = (*contraction.rows, *contraction.columns)
        if min(output_axes, key=lambda axis: abs(contraction.output_stride(axis)), default=None) in contraction.rows:
            contraction = contraction.swap_operands()
        a, b = contraction.a, contraction.b
        if not b:
            raise NotApplicableError("the reduction is not a sum of products")
        if contraction.reduction.dtype != DType.FLOAT32:
            raise NotApplicableError(f"the reduction's dtype is {contraction.reduction.dtype}, not float32")

        def sort_by_stride(axes: tuple[Axis, ...], operand: Operand) -> tuple[Axis, ...]:
            return tuple(sorted(axes, key=lambda axis: -(abs(operand.stride(axis)) or operand.tensor.size)))

        # The operand that is most expensive to repack determines the order of K.
        dominant = max(a, b, key=lambda option: (option.tensor not in constants, bool(option.window_axes), option.size))
        depth = sort_by_stride(contraction.reduction_axes, dominant)

        def create_operand(operand: Operand, rows: tuple[Axis, ...]) -> GemmOperand:
            has_vectors = any(operand.stride(axis) == 1 and axis.extent % VECTOR_WIDTH == 0 for axis in rows)
            if has_vectors and operand.tensor not in constants:
                rows = sort_by_stride(rows, operand)
            return GemmOperand(operand, contraction.groups, rows, depth)

        return cls(contraction, create_operand(a, contraction.rows), create_operand(b, contraction.columns))

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """G, M, N and K."""
        a, b = self.a, self.b
        return prod(extents(a.groups)), prod(extents(a.rows)), prod(extents(b.rows)), prod(extents(a.depth))
