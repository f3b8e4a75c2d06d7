"""The geometry of one Winograd convolution, and the stages that transform its weights."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from stridec.schedules.algorithm import NotApplicableError, ScheduleConfig
from stridec.schedules.analysis.sliding_windows import SlidingWindow, find_sliding_windows, get_channel_axes
from stridec.schedules.cpu.gemm.blocking import Orientation
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.ir import (
    Axis,
    Index,
    Stage,
    Tensor,
    define_stage,
    extents,
    index_min,
    multiply,
    reduce_over,
    select,
    substitute,
    unravel,
    within,
)
from stridec.schedules.math.winograd import MAX_PRODUCTS, Bilinear, build_minimal_filtering, estimate_rounding_error

_MAX_RECOVERY_LOADS = 9  # for one weight


@dataclass(frozen=True)
class WinogradConfig(ScheduleConfig):
    outputs: str  # of one tile, along each window: "4x4" for F(4x4, r x r)
    dense: bool  # the phases of a stride are first moved into the channels
    rows: int  # MR, in tiles
    vectors: int  # NR
    row_block: int  # tiles that are transformed together
    column_block: int  # NC, in panels


def enumerate_tile_sizes(window: SlidingWindow) -> range:
    if window.stride > 1 and window.dilation > 1:
        raise NotApplicableError(f"stride={window.stride} and dilation={window.dilation} cannot both exceed 1")
    taps = ceil_div(window.tap.extent, window.stride)
    return range(1, max(1, min(MAX_PRODUCTS + 1 - taps, ceil_div(window.output.extent, window.dilation))) + 1)


@dataclass(frozen=True)
class Dimension:
    """A window with its transforms. A tile's outputs are spaced by the window's dilation."""

    window: SlidingWindow
    matrices: Bilinear

    @classmethod
    def from_window(cls, window: SlidingWindow, tile_size: int, is_integer: bool = False) -> Dimension:
        return cls(window, build_minimal_filtering(tile_size, window.tap.extent, window.stride, is_integer))

    @cached_property
    def tile_axis(self) -> Axis:
        spacing = self.window.dilation
        return Axis("tile", ceil_div(ceil_div(self.window.output.extent, spacing), self.matrices.size) * spacing)

    def get_output_index(self, tile: Index, offset: Index | int) -> Index:
        spacing = self.window.dilation
        return (tile // spacing * self.matrices.size + offset) * spacing + tile % spacing

    def get_input_index(self, tile: Index, offset: Index | int) -> Index:
        window = self.window
        return window.get_coordinate(self.get_output_index(tile, 0) * window.stride + offset * window.dilation)


@dataclass(frozen=True, eq=False)
class TiledConvolution:
    """A convolution split into tiles: for each product of a tile, a GEMM of tiles x channels x columns."""

    orientation: Orientation
    tile_shape: tuple[int, ...]

    @cached_property
    def dimensions(self) -> tuple[Dimension, ...]:
        pairs = zip(find_sliding_windows(self.orientation.contraction), self.tile_shape, strict=True)
        is_integer = self.orientation.contraction.reduction.dtype.is_integer
        return tuple(Dimension.from_window(window, tile_size, is_integer) for window, tile_size in pairs)

    @cached_property
    def batch_axes(self) -> tuple[Axis, ...]:
        """The row axes along which no window slides."""
        outputs = [dim.window.output for dim in self.dimensions]
        return tuple(axis for axis in self.orientation.rows if axis not in outputs)

    @cached_property
    def tile_axes(self) -> tuple[Axis, ...]:
        return (*self.batch_axes, *(dim.tile_axis for dim in self.dimensions))

    @cached_property
    def tile_count(self) -> int:
        return prod(extents(self.tile_axes))

    @cached_property
    def product_count(self) -> int:
        return prod(dim.matrices.product_count for dim in self.dimensions)

    @cached_property
    def channel(self) -> Axis:
        return Axis("channel", prod(extents(get_channel_axes(self.orientation.contraction))))

    @cached_property
    def channel_indices(self) -> dict[Axis, Index]:
        return unravel(self.channel, get_channel_axes(self.orientation.contraction))

    @cached_property
    def recovers_taps(self) -> bool:
        """Whether direct sums recover the taps from the transformed weights, instead of reading a second copy."""
        recoveries = [dim.matrices.tap_recovery for dim in self.dimensions]
        load_count = prod(recovery.products.shape[1] for recovery in recoveries if recovery)
        return all(recoveries) and load_count <= _MAX_RECOVERY_LOADS

    @cached_property
    def expected_error(self) -> float:
        return estimate_rounding_error(prod(dim.matrices.amplification for dim in self.dimensions), self.channel.extent)


@dataclass(frozen=True)
class Plan:
    convolution: TiledConvolution
    config: WinogradConfig
    lane_count: int

    @cached_property
    def blocks(self) -> Tiling:
        return Tiling.balanced(self.convolution.tile_count, self.config.row_block)

    @cached_property
    def panels(self) -> Tiling:
        return Tiling.regular(self.convolution.orientation.column.extent, self.panel_width)

    @property
    def panel_width(self) -> int:
        vector_count = ceil_div(self.convolution.orientation.column.extent, self.lane_count)
        return self.lane_count * min(self.config.vectors, vector_count)

    @property
    def column_block_count(self) -> int:
        return ceil_div(self.panels.count, self.config.column_block)

    @property
    def work_item_count(self) -> int:
        return prod(extents(self.convolution.orientation.groups)) * self.blocks.count * self.column_block_count

    def define_packed_weights(self) -> Stage:
        """Return the stage that packs the weights as `[group, panel, tap..., channel, column]`."""
        shape, orientation = self.convolution, self.convolution.orientation
        b, columns = orientation.b, orientation.column.extent
        assert b
        panel, lane = Axis("panel", self.panels.count), Axis("column", self.panel_width)
        column = panel.index * self.panel_width + lane
        steps = [Axis("step", dim.window.tap.extent) for dim in shape.dimensions]
        taps = {dim.window.tap: dim.window.get_tap(step) for dim, step in zip(shape.dimensions, steps, strict=True)}
        indices = {**shape.channel_indices, **taps, orientation.column: index_min(column, columns - 1)}
        value = substitute(b.value, indices)
        axes = [*orientation.groups, panel, *steps, shape.channel, lane]
        return define_stage(f"{b.tensor.name}/packed", axes, select(within(column, high=columns), value, b.fill))

    def define_transformed_weights(self) -> tuple[list[Stage], dict[Tensor, np.ndarray]]:
        """Return the stages that pack the weights and transform taps to products, and the matrices that they read."""
        stages, matrices = [self.define_packed_weights()], {}
        b, dimensions = self.convolution.orientation.b, self.convolution.dimensions
        assert b
        axes = list(stages[0].axes)
        for dim, step in zip(dimensions, axes[-2 - len(dimensions) : -2], strict=True):
            matrix = Tensor("G", dim.matrices.taps.shape, b.tensor.dtype)
            product = Axis("product", dim.matrices.product_count)
            matrices[matrix] = dim.matrices.taps.astype(matrix.dtype)
            axes = [product if axis is step else axis for axis in axes]
            total = reduce_over("add", [step], multiply(matrix[product, step], stages[-1].target))
            stages.append(define_stage(f"{b.tensor.name}/transformed", axes, total))
        return stages, matrices
