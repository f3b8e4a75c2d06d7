"""The partitioning of a contraction into register tiles, cache blocks and tasks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from stridec.schedules.algorithm import NotApplicableError, ScheduleConfig
from stridec.schedules.analysis.contraction import Contraction, Operand
from stridec.schedules.cpu.gemm.micro_kernel import UNROLL
from stridec.schedules.cpu.gemm.position import DepthBlock
from stridec.schedules.emit.loops import TileRun, Tiling, ceil_div
from stridec.schedules.ir import TRUE, Axis, Index, Stage, extents

_MIN_ROW_LENGTH = 8  # pixels
_MAX_STREAMS = 4  # streams that hardware prefetchers can track


@dataclass(frozen=True)
class GemmConfig(ScheduleConfig):
    orientation: int  # index into `enumerate_orientations`
    staged: bool  # the image is first copied, to channels last or with explicit padding
    packing: str  # B is packed "whole" beforehand, a "block" at a time, or read in place ("none")
    rows: int  # MR
    vectors: int  # NR, in vectors
    row_block: int  # MC, in tiles
    column_block: int  # NC, in panels
    depth_block: int  # KC
    rows_outer: bool  # within a block, the loop over row tiles is outside the loop over panels
    prefetch: bool  # the next panel of B and the next block of K, partitioned among the tiles
    unroll: int = UNROLL  # steps of K per iteration of the inner loop


@dataclass(frozen=True, eq=False)
class Orientation:
    """A contraction with its vector axis. B is the operand that every row of a tile shares."""

    contraction: Contraction
    column: Axis

    @property
    def a(self) -> Operand:
        return self.contraction.a

    @property
    def b(self) -> Operand | None:
        return self.contraction.b

    @cached_property
    def is_channelwise(self) -> bool:
        """Whether each column reads its own A, as in a depthwise convolution or pooling."""
        return self.column in self.a.axes

    @cached_property
    def rows(self) -> tuple[Axis, ...]:
        return self.sort_by_a_stride(axis for axis in self.contraction.rows if axis is not self.column)

    @cached_property
    def groups(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.contraction.groups + self.contraction.columns if axis is not self.column)

    @cached_property
    def depth(self) -> tuple[Axis, ...]:
        return self.sort_by_a_stride(self.contraction.reduction_axes)

    def sort_by_a_stride(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: -abs(self.a.stride(axis))))

    @cached_property
    def contiguous_rows(self) -> tuple[Axis, ...]:
        """The innermost row axes that together have a constant stride in A and no padding condition."""
        line = list(self.rows[-1:])
        for axis in reversed(self.rows[:-1]):
            is_uniform = self.a.stride(axis) == self.a.stride(line[0]) * line[0].extent
            if not is_uniform or self.a.guard.free_axes & {axis, *line}:
                break
            line.insert(0, axis)
        return tuple(line)

    @property
    def has_windows_in_b(self) -> bool:
        """Whether vectors run along a row of pixels, and the rows of a tile are filters."""
        return bool(self.b and len(self.b.window_axes) > len(self.a.window_axes))

    @property
    def may_stage(self) -> bool:
        if self.b and self.has_windows_in_b:
            return self.b.guard is not TRUE and self.b.stride(self.column) == 1
        return self.a.guard is not TRUE or self.is_scattered or self.needs_staging

    @property
    def needs_staging(self) -> bool:
        return self.column in self.a.guard.free_axes or self.a.stride(self.column) not in (-1, 0, 1, 2)

    @property
    def is_scattered(self) -> bool:
        """Whether A has no unit-stride channel axis."""
        return all(abs(self.a.stride(axis)) != 1 for axis in {*self.depth, self.column} - self.a.window_axes)

    @cached_property
    def plane_pixel_axes(self) -> tuple[Axis, ...]:
        """The row axes within a plane, if K spans many planes with several taps each, as with channels first."""
        channel, *taps = self.depth
        pixels = tuple(axis for axis in self.rows if 0 < self.a.stride(axis) < self.a.stride(channel))
        are_planes = channel.extent > _MAX_STREAMS and channel not in self.a.window_axes and not self.is_channelwise
        return pixels if are_planes and 0 < len(taps) <= len(pixels) else ()

    def stage_operand(self, *, padded: bool) -> tuple[Stage, Orientation]:
        """Return the stage that copies A to channels last, or B with padding, and this orientation on the copy."""
        if self.b and self.has_windows_in_b:
            copy, b = self.b.make_staged_copy(frozenset([self.column]))
            return copy, Orientation(replace(self.contraction, b=b), self.column)
        windows = self.a.window_axes
        # Channels are on the side of the short window axes: K in a convolution, M in its weight gradient.
        sides = sorted((self.depth, self.rows), key=lambda side: prod(extents(windows.intersection(side))))
        channels = [self.column] if self.is_channelwise else [axis for axis in sides[0] if axis not in windows]
        return self.stage_with_innermost(channels, padded=padded)

    def stage_with_innermost(self, channels: Sequence[Axis], *, padded: bool = False) -> tuple[Stage, Orientation]:
        copy, a = self.a.make_staged_copy(frozenset(channels), padded=padded)
        return copy, Orientation(replace(self.contraction, a=a), self.column)


def enumerate_orientations(contraction: Contraction) -> list[Orientation]:
    """Return the candidate vector axes: an N axis, or without one, the channels or the output's last axis.

    A convolution's pixel axis is a candidate only if the output is contiguous along it. Those orientations come last.
    """
    candidates = []
    for variant in dict.fromkeys((contraction, contraction.swap_operands())):
        if variant.columns:
            axes = [variant.columns[-1], max(variant.columns, key=lambda axis: axis.extent)]
        else:
            spatial = sorted(variant.groups + variant.rows, key=lambda axis: abs(variant.output_stride(axis)))
            channels = [axis for axis in spatial if axis in variant.a.axes - variant.a.window_axes]
            axes = [*sorted(channels, key=lambda axis: abs(variant.a.stride(axis)))[:1], *spatial[:1]]
        candidates += [Orientation(variant, axis) for axis in dict.fromkeys(axes)]
    if not (valid := [option for option in candidates if not option.has_windows_in_b or _is_along_pixels(option)]):
        raise NotApplicableError("the output is a scalar, so there is no vector axis")
    return sorted(valid, key=lambda option: option.has_windows_in_b)


def _is_along_pixels(orientation: Orientation) -> bool:
    contraction, b, column = orientation.contraction, orientation.b, orientation.column
    is_row = b is not None and column in b.window_axes and contraction.output_stride(column) == 1
    return is_row and column.extent >= _MIN_ROW_LENGTH and column in contraction.columns and bool(contraction.rows)


@dataclass(frozen=True)
class DepthBlocks:
    """A block spans one index of each `outer` axis, one tile of `split_axis`, and all of the other K axes."""

    order: tuple[Axis, ...]
    outer: tuple[Axis, ...]
    split_axis: Axis
    tiling: Tiling

    @classmethod
    @lru_cache(maxsize=64)
    def from_orientation(cls, orientation: Orientation, max_depth: int, leading: Axis | None) -> DepthBlocks:
        # Keep taps in one block if possible: they share rows of A, and their borders stay static.
        inner = sorted(orientation.depth, key=lambda axis: axis in orientation.a.window_axes)
        outer = [inner.pop(0)]
        while prod(extents(inner)) > max_depth:
            outer.append(inner.pop(0))
        split = outer.pop()
        order = tuple(sorted(orientation.depth, key=lambda axis: axis is not leading))
        return cls(order, tuple(outer), split, Tiling.balanced(split.extent, max_depth // prod(extents(inner))))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The block count along each `outer` axis and `split_axis`."""
        return (*extents(self.outer), self.tiling.count)

    @cached_property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of the largest block."""
        return tuple(self.tiling.size if axis is self.split_axis else axis.extent for axis in self.inner)

    @cached_property
    def inner(self) -> list[Axis]:
        return [axis for axis in self.order if axis not in self.outer]

    def get_block(self, outer: list[Index], index: Index, run: TileRun) -> DepthBlock:
        step = Axis(self.split_axis.name, run.size)
        values = {**dict(zip(self.outer, outer, strict=True)), self.split_axis: run.get_start(index) + step}
        axes = tuple(step if axis is self.split_axis else axis for axis in self.inner)
        return DepthBlock((*outer, index), axes, values)

    def enumerate_runs(self) -> Iterator[tuple[tuple[Axis, ...], DepthBlock]]:
        """Yield (stage axes, block) for each run of equally sized blocks."""
        for run in self.tiling.runs:
            outer, index = [Axis(a.name, a.extent) for a in self.outer], Axis("block", run.stop - run.first)
            yield (*outer, index), self.get_block([axis.index for axis in outer], index.index + run.first, run)


@dataclass(frozen=True)
class Blocking:
    """Rows are tiled along `line`, flattened; a tile never crosses a step of any other row axis."""

    orientation: Orientation
    config: GemmConfig
    lanes: int
    line: tuple[Axis, ...]
    leading_axis: Axis | None = None  # a K axis that goes outermost in each block, whatever the order of A

    @cached_property
    def outer_rows(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.orientation.rows if axis not in self.line)

    @cached_property
    def line_tiles(self) -> Tiling:
        return Tiling.balanced(prod(extents(self.line)), self.config.rows)

    @cached_property
    def row_tile_count(self) -> int:
        return prod(extents(self.outer_rows)) * self.line_tiles.count

    @cached_property
    def panel_width(self) -> int:
        return self.lanes * min(self.config.vectors, ceil_div(self.orientation.column.extent, self.lanes))

    @cached_property
    def panels(self) -> Tiling:
        return Tiling.regular(self.orientation.column.extent, self.panel_width)

    @cached_property
    def depth(self) -> DepthBlocks:
        return DepthBlocks.from_orientation(self.orientation, self.config.depth_block, self.leading_axis)

    @cached_property
    def row_block_count(self) -> int:
        return ceil_div(self.row_tile_count, self.config.row_block)

    @cached_property
    def column_block_count(self) -> int:
        return ceil_div(self.panels.count, self.config.column_block)

    @property
    def tiles_per_block(self) -> int:
        """The maximum number of row tiles in a block. Blocks differ by at most one."""
        return ceil_div(self.row_tile_count, self.row_block_count)

    @property
    def panels_per_block(self) -> int:
        return ceil_div(self.panels.count, self.column_block_count)

    @cached_property
    def item_count(self) -> int:
        """The number of independent work items."""
        return prod(extents(self.orientation.groups)) * self.row_block_count * self.column_block_count

    def get_stream_stride(self, operand: Operand) -> int:
        """Return the stride in elements between blocks of K if K is outermost in `operand`, else 0.

        K is outermost in a weight gradient, where blocks are contiguous and consecutive. They are with channels first
        too, but a work item may then read only a few rows of each plane.
        """
        if prod((depth := self.depth).shape) == 1 or self.orientation.plane_pixel_axes:
            return 0
        step, others = operand.stride(depth.split_axis), operand.axes - {*depth.order, *self.orientation.groups}
        if any(abs(operand.stride(axis)) > step for axis in (*others, *depth.inner)):
            return 0
        per_step = self.panel_width if self.orientation.column in operand.axes else 1
        per_step *= self.line_tiles.size if operand.axes.intersection(self.line) else 1
        reads = self.tiles_per_block * self.panels_per_block * prod(depth.block_shape) * per_step
        return step * depth.tiling.size if step * depth.tiling.size <= 2 * reads else 0
