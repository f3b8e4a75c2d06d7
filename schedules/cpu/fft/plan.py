"""The geometry of one FFT convolution, and the stages that lay out its operands and its result.

Each lane of a vector holds an independent signal, so a butterfly needs no shuffle. The signals are the groups
of a depthwise convolution, or else the tiles of all images.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

from stridec.schedules.algorithm import ScheduleConfig
from stridec.schedules.analysis.contraction import Contraction, Operand
from stridec.schedules.analysis.sliding_windows import SlidingWindow, find_sliding_windows, get_channel_axes
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    Stage,
    Tensor,
    all_of,
    define_stage,
    extents,
    index_min,
    multiply,
    ravel,
    select,
    substitute,
    unravel,
    within,
)
from stridec.schedules.math.fourier import Fourier
from stridec.targets.dtype import DType


@dataclass(frozen=True)
class FftConfig(ScheduleConfig):
    lengths: str  # of one tile's transform, along each window: "72x72"
    across: str  # a vector's lanes are "groups" or "tiles"
    filters: int  # per panel; the micro-kernel has two rows per filter


def get_single_tile_length(window: SlidingWindow) -> int:
    """Return the minimum length at which one tile gives all outputs. Both ends share the same circular padding."""
    coordinate = window.coordinate
    first, last = coordinate.index.bounds
    shared_padding = min(coordinate.low - first, last + 1 - coordinate.high)
    return max(coordinate.span - shared_padding, window.tap.extent, window.output.extent)


def count_tile_outputs(window: SlidingWindow, length: int) -> int:
    if length >= get_single_tile_length(window):
        return window.output.extent
    return Tiling.balanced(window.output.extent, length - window.tap.extent + 1).size


@dataclass(frozen=True, eq=False)
class Convolution:
    """A contraction with unit stride and dilation, whose channels and filters are each flattened to one axis."""

    contraction: Contraction

    @cached_property
    def windows(self) -> tuple[SlidingWindow, ...]:
        return find_sliding_windows(self.contraction)

    @cached_property
    def outputs(self) -> list[Axis]:
        return [window.output for window in self.windows]

    @cached_property
    def batch_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.contraction.rows if axis not in self.outputs)

    @cached_property
    def channel(self) -> Axis:
        return Axis("channel", prod(extents(get_channel_axes(self.contraction))))

    @cached_property
    def filter_count(self) -> int:
        return prod(extents(self.contraction.columns))

    def read_input(self, a: Operand, offsets: list[Index]) -> Expr:
        """Return A's value at `offsets` from the start of the first window. `a` may be a copy of A."""
        pairs = zip(self.windows, offsets, strict=True)
        window_indices = {window.coordinate.index: window.get_coordinate(offset) for window, offset in pairs}
        value = a.read([window_indices.get(index, index) for index in a.indices])
        return substitute(value, unravel(self.channel, get_channel_axes(self.contraction)))


@dataclass(frozen=True)
class Signals:
    """The kernels' input and result, and the stages that run before and after the kernels."""

    source: Expr  # over the plan's `outer_axes`, `lane` and `position_axes`, and the channel
    result: Contraction
    tiles: tuple[tuple[Axis, Tiling], ...]  # of the result, along each window
    pre_stages: tuple[Stage, ...] = ()
    post_stages: tuple[Stage, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    convolution: Convolution
    fourier: Fourier
    across_groups: bool
    panel_width: int
    lane_count: int

    @cached_property
    def tile_steps(self) -> list[int]:
        return list(map(count_tile_outputs, self.convolution.windows, self.fourier.lengths, strict=True))

    @cached_property
    def tile_axes(self) -> list[Axis]:
        pairs = zip(self.convolution.windows, self.tile_steps, strict=True)
        return [Axis("tile", ceil_div(window.output.extent, step)) for window, step in pairs]

    @cached_property
    def position_axes(self) -> list[Axis]:
        return [Axis("position", length) for length in self.fourier.lengths]

    @cached_property
    def lane(self) -> Axis:
        if self.across_groups:
            return max(self.convolution.contraction.groups, key=lambda axis: axis.extent)
        return Axis("signal", prod(extents([*self.convolution.batch_axes, *self.tile_axes])))

    @cached_property
    def block(self) -> Axis:
        """Counts the vectors along `lane`."""
        return Axis("block", ceil_div(self.lane.extent, self.lane_count))

    @cached_property
    def panel(self) -> Axis:
        return Axis("panel", ceil_div(self.convolution.filter_count, self.panel_width))

    @cached_property
    def group_axes(self) -> list[Axis]:
        """The group axes other than `lane`."""
        return [axis for axis in self.convolution.contraction.groups if axis is not self.lane]

    @cached_property
    def weight_axes(self) -> list[Axis]:
        """The axes among `outer_axes` and `panel` that index the weights."""
        return [*self.group_axes, *[self.block] * self.across_groups, self.panel]

    @cached_property
    def outer_axes(self) -> list[Axis]:
        """The axes that index a vector of tiles. `block` is innermost, since adjacent blocks share cache lines."""
        return [*self.group_axes, *([*self.convolution.batch_axes, *self.tile_axes] * self.across_groups), self.block]

    @property
    def work_item_count(self) -> int:
        return prod(extents(self.outer_axes)) * self.panel.extent

    @property
    def weight_lanes(self) -> int:
        return self.lane_count if self.across_groups else 1

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the weights' spectra: `[weight_axes, point, part, (channel, filter, lane)]`."""
        signals = self.convolution.channel.extent * self.panel_width * self.weight_lanes
        return prod(extents(self.weight_axes)), self.fourier.point_count, 2, signals

    @property
    def weight_bytes(self) -> int:
        return prod(self.weight_shape) * DType.FLOAT32.itemsize

    @property
    def input_bytes(self) -> int:
        return prod(self.input_shape) * DType.FLOAT32.itemsize

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the tiles' spectra: `[outer, point, channel, part, lane]`."""
        vector_count = prod(extents(self.outer_axes))
        return vector_count, self.fourier.point_count, self.convolution.channel.extent, 2, self.lane_count

    @property
    def is_one_to_one(self) -> bool:
        return self.convolution.channel.extent == self.convolution.filter_count == 1

    def define_packed_weights(self) -> Stage:
        """Return the scaled weights as `[weight_axes, *taps, (channel, filter, lane)]`, padded with the last filter."""
        convolution, contraction = self.convolution, self.convolution.contraction
        assert contraction.b
        steps = [Axis("step", window.tap.extent) for window in convolution.windows]
        inner = [convolution.channel, Axis("filter", self.panel_width), Axis("lane", self.weight_lanes)]
        filter_index = self.panel.index * self.panel_width + inner[1]
        group = self.block.index * self.lane_count + inner[2]
        values = {
            **{window.tap: window.get_tap(step) for window, step in zip(convolution.windows, steps, strict=True)},
            **unravel(convolution.channel, get_channel_axes(contraction)),
            **unravel(index_min(filter_index, convolution.filter_count - 1), contraction.columns),
            self.lane: index_min(group, self.lane.extent - 1),
        }
        value = multiply(substitute(contraction.b.value, values), 1 / self.fourier.point_count)
        outer, *_, signals = self.weight_shape
        packed = Tensor(f"{contraction.b.tensor.name}/packed", (outer, *extents(steps), signals), value.dtype)
        target = packed[ravel_axes(self.weight_axes), *steps, ravel_axes(inner)]
        return Stage((*self.weight_axes, *steps, *inner), target, value)

    def read_padded_weights(self, packed: Tensor, outer: Axis, signal: Axis) -> Expr:
        pairs = list(zip(self.position_axes, packed.shape[1:-1], strict=True))
        value = packed[outer, *(index_min(position, taps - 1) for position, taps in pairs), signal]
        inside = all_of(*(within(position, high=taps) for position, taps in pairs))
        return select(inside, value, self.convolution.contraction.a.fill)

    @cached_property
    def signals(self) -> Signals:
        return self._create_group_signals() if self.across_groups else self._create_tile_signals()

    @property
    def _input_offsets(self) -> list[Index]:
        terms = zip(self.tile_axes, self.tile_steps, self.position_axes, strict=True)
        return [tile.index * step + position for tile, step, position in terms]

    def _get_tilings(self) -> list[Tiling]:
        return list(map(Tiling.regular, extents(self.convolution.outputs), self.tile_steps, strict=True))

    def _create_group_signals(self) -> Signals:
        contraction, pre_stages = self.convolution.contraction, []
        if (a := contraction.a).stride(self.lane) != 1:
            copy, a = a.make_staged_copy(frozenset([self.lane]), padded=False)
            pre_stages.append(copy)
        tiles = tuple(zip(self.tile_axes, self._get_tilings(), strict=True))
        return Signals(self.convolution.read_input(a, self._input_offsets), contraction, tiles, tuple(pre_stages))

    def _create_tile_signals(self) -> Signals:
        """Materialize the padding first, so that extracting the tiles is a plain transposition."""
        convolution, contraction = self.convolution, self.convolution.contraction
        name, planes = contraction.a.tensor.name, [*contraction.groups, convolution.channel]
        pixels = [Axis("pixel", offset.bounds[1] + 1) for offset in self._input_offsets]
        value = convolution.read_input(contraction.a, [pixel.index for pixel in pixels])
        padded = define_stage(f"{name}/padded", [*convolution.batch_axes, *planes, *pixels], value)
        axes = [*planes, *self.position_axes, *convolution.batch_axes, *self.tile_axes]
        pixel_value = padded.output[*convolution.batch_axes, *planes, *self._input_offsets]
        tiled = define_stage(f"{name}/tiles", axes, pixel_value)
        source = tiled.output[ravel_axes([*planes, *self.position_axes, self.lane])]

        outer_axes, outputs = [*contraction.groups, *contraction.columns], convolution.outputs
        shape = *extents(outer_axes), *self.tile_steps, self.lane.extent
        sums = Tensor(f"{contraction.stage.name}/tiles", shape, value.dtype)
        result = Stage((), sums[*outer_axes, *outputs, self.lane], contraction.reduction)
        single_tiles = tuple((Axis("tile", 1), Tiling.regular(step, step)) for step in self.tile_steps)
        epilogue_stages = self._define_epilogue_stages(result)
        return Signals(source, replace(contraction, stage=result), single_tiles, (padded, tiled), epilogue_stages)

    def _define_epilogue_stages(self, sums: Stage) -> tuple[Stage, ...]:
        """Return one epilogue stage for the full tiles, and one for each shape of partial edge tile."""
        convolution, stage, stages = self.convolution, self.convolution.contraction.stage, []
        outputs, signals = convolution.outputs, [*convolution.batch_axes, *self.tile_axes]
        for runs in product(*(tiling.runs for tiling in self._get_tilings())):
            indices: dict[Axis, Index] = {}
            values, axes = {}, [axis for axis in stage.axes if axis not in outputs]
            for output, tiles, run in zip(outputs, self.tile_axes, runs, strict=True):
                tile, position = Axis("tile", run.stop - run.first), Axis("position", run.size)
                indices |= {tiles: tile.index + run.first, output: position.index}
                values[output] = run.get_start(indices[tiles]) + position
                axes += [tile, position]
            total = substitute(substitute(sums.target, {self.lane: ravel_axes(signals)}), indices)
            body = substitute(stage.body, {**values, sums.body: total})
            stages.append(Stage(tuple(axes), substitute(stage.target, values), body))
        return tuple(stages)


def ravel_axes(axes: list[Axis]) -> Index:
    return ravel(axes, extents(axes))
