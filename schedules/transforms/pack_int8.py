"""Rewrites a sum of products of bytes for a dot-product instruction, whose operands pack several elements along K.

    sum((a[c] - zero) * b[c])  =  sum(dot(word(a[depth * i]), words[i])) - zero * sum(b[c])

The result is a contraction with a shorter K and 32-bit terms, so the GEMM core runs it like a float one.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import prod

from stridec.schedules.analysis.contraction import NotAContractionError, Operand, read_operands
from stridec.schedules.analysis.products import (
    ACCUMULATOR_DTYPE,
    dot,
    load_packed,
    select_int8_instruction,
    subtract_zero_point,
)
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Index,
    Load,
    Reduce,
    Stage,
    Tensor,
    add,
    as_index,
    binary,
    cast,
    constant,
    define_stage,
    extents,
    find_nodes,
    index_min,
    multiply,
    reduce_over,
    select,
    substitute,
    unravel,
    within,
)
from stridec.targets.dtype import DType
from stridec.targets.instructions import MultiplyAccumulate
from stridec.targets.target import Target

_MIN_UNMERGED_CHANNELS = 8


@dataclass(frozen=True)
class Encoding:
    """Integers stored in another type, with `shift` added."""

    dtype: DType
    shift: int

    def encode(self, element: Expr) -> Expr:
        return cast(subtract_zero_point(element, -self.shift), self.dtype)


@dataclass(frozen=True)
class NarrowSum:
    """A matrix product or a convolution of activations A with int8 weights B."""

    stage: Stage
    reduction: Reduce
    a: Operand
    b: Operand
    zero_point: int  # the zero point of A
    channel: Axis  # the K axis that is packed
    instruction: MultiplyAccumulate

    @classmethod
    def from_stage(
        cls, stage: Stage, constants: Container[Tensor], target: Target, widened: Container[Tensor] = ()
    ) -> NarrowSum | None:
        """Match `stage`, or return None. A must have 8-bit elements or be in `widened`, the tensors cast from them."""
        if not stage.reduction or stage.reduction.dtype != ACCUMULATOR_DTYPE:
            return None
        try:
            stage, operands, product = read_operands(stage)
        except NotAContractionError:
            return None
        assert stage.reduction
        sides = list(zip(operands, product.zero_points, strict=False))
        for (a, zero_point), (b, b_zero_point) in (sides, sides[::-1]) if len(sides) == 2 else ():
            are_weights = (b.tensor.dtype, b_zero_point) == (DType.INT8, 0) and not b.window_axes and b.axes - a.axes
            channels = [axis for axis in stage.reduction.axes if axis in (a.axes - a.window_axes) & b.axes]
            are_bytes = a.tensor.itemsize == 1 or a.tensor in widened
            if zero_point is not None and are_weights and channels and are_bytes and a.tensor not in constants:
                channel = max(channels, key=lambda axis: (a.stride(axis) == 1, axis.extent))
                return cls(stage, stage.reduction, a, b, zero_point, channel, select_int8_instruction(target))
        return None

    @property
    def encoding(self) -> Encoding:
        """The encoding of A that the instruction requires. A wider dtype has the zero point subtracted."""
        source, required = self.a.tensor.dtype, self.instruction.a
        shift = -self.zero_point if required.bits > source.bits else required.limits[0] - source.limits[0]
        return Encoding(required, int(shift))

    @property
    def reads_in_place(self) -> bool:
        """Whether A needs no copy. Micro-kernels skip the padding, which is valid only if its value is 0."""
        a, depth = self.a, self.instruction.depth
        is_packable = depth == 1 or (a.stride(self.channel) == 1 and self.channel.extent % depth == 0)
        return a.tensor.dtype == self.instruction.a and is_packable and (a.guard is TRUE or not self.zero_point)

    @cached_property
    def packed_axes(self) -> tuple[Axis, ...]:
        """The K axes that are packed. A few channels that do not fill a lane are packed with the next pixel's."""
        windows = [coordinate for coordinate in self.a.coordinates if coordinate.is_window]
        if self.channel.extent % self.instruction.depth and self.channel.extent < _MIN_UNMERGED_CHANNELS and windows:
            innermost = min(windows, key=lambda coordinate: abs(coordinate.stride)).index
            taps = [axis for axis in self.reduction.axes if axis in innermost.free_axes]
            if len(taps) == 1 and innermost.factor(taps[0]) == 1 and taps[0] in self.b.axes:
                return taps[0], self.channel
        return (self.channel,)

    def build_packed_stages(self) -> list[Stage]:
        """Return the stages that pack the operands, followed by the sum."""
        depth, channel = self.instruction.depth, self.channel
        step_count = ceil_div(prod(extents(self.packed_axes)), depth)
        step = Axis(channel.name, step_count, channel.serial)  # overrides use the serial
        a_type, weights = self.instruction.a.pack(depth), self._pack_weights(step)
        stages, zero_point = [weights], self.zero_point
        if self.reads_in_place:
            load = next(load for load in find_nodes(Load, self.reduction) if load.tensor is self.a.tensor)
            first = substitute(load, {channel: step.index * depth})
            a = select(self.a.guard, load_packed(first, a_type), constant(0, a_type))
        else:
            copy, first = self._pack_activations(step)
            stages.append(copy)
            a, zero_point = load_packed(first, a_type), zero_point + self.encoding.shift
        term = dot(a, weights.target, self.instruction.accumulator)
        total = reduce_over("add", self._replace_packed_axes(step, self.reduction.axes), term)
        if zero_point:
            stages.append(self._define_correction(zero_point))
            total = add(total, stages[-1].target)
        body = substitute(self.stage.body, {self.reduction: total})
        return [*stages, Stage(self.stage.axes, self.stage.target, body, self.stage.alias)]

    @property
    def _weight_axes(self) -> list[Axis]:
        return sorted(self.b.axes, key=lambda axis: (-abs(self.b.stride(axis)), axis.serial))

    def _replace_packed_axes(self, step: Axis, axes: Iterable[Axis]) -> list[Axis]:
        return [step if axis is self.channel else axis for axis in axes if axis not in self.packed_axes[:-1]]

    def _pack_weights(self, step: Axis) -> Stage:
        depth, dtype = self.instruction.depth, self.b.tensor.dtype.pack(self.instruction.depth)
        elements = (_evaluate_at_position(self.packed_axes, self.b.value, step.index * depth + n) for n in range(depth))
        widened = (cast(cast(element, DType.UINT8), dtype.container) for element in elements)
        parts = (binary("shift_left", element, dtype.element.bits * n) for n, element in enumerate(widened))
        axes = self._replace_packed_axes(step, self._weight_axes)
        target = Tensor(f"{self.b.tensor.name}/words", extents(axes), dtype)[*axes]
        return Stage(tuple(axes), target, reduce(partial(binary, "bit_or"), parts))

    def _pack_activations(self, step: Axis) -> tuple[Stage, Load]:
        """Return a padded copy of A with `packed_axes` innermost, and the load of the first element of `step`."""
        a, depth, channels = self.a, self.instruction.depth, self.channel.extent
        order = sorted(a.coordinates, key=lambda dim: -abs(dim.stride))
        inner = [dim for axis in self.packed_axes for dim in order if axis in dim.index.free_axes]
        outer = [dim for dim in order if dim not in inner]
        pixel = substitute(inner[0].index - inner[0].index.bounds[0], dict.fromkeys(self.packed_axes, as_index(0)))
        start, axes = (pixel * channels + step.index * depth, {dim: Axis("i", dim.span) for dim in order})
        last = Axis("run", start.bounds[1] + depth)
        if inner[1:]:  # complete pixels, with extra padding to fill the last packed lane
            axes[inner[0]] = Axis("pixel", ceil_div(last.extent, channels))
            last = Axis("run", axes[inner[0]].extent * channels)
        value = self.encoding.encode(a.read([axes[dim].index + dim.index.bounds[0] for dim in a.coordinates]))
        body = _evaluate_at_position([axes[dim] for dim in inner], value, last.index)
        copy = define_stage(f"{a.tensor.name}/words", [*(axes[dim] for dim in outer), last], body)
        return copy, copy.output[*(dim.index - dim.index.bounds[0] for dim in outer), start]

    def _define_correction(self, zero_point: int) -> Stage:
        output_axes = [axis for axis in self._weight_axes if axis not in self.reduction.axes]
        total = reduce_over("add", self.reduction.axes, cast(self.b.value, ACCUMULATOR_DTYPE))
        return define_stage(f"{self.b.tensor.name}/sums", output_axes, multiply(total, -zero_point))


def _evaluate_at_position(axes: Sequence[Axis], value: Expr, position: Index) -> Expr:
    """Return `value` at the row-major `position` in `axes`, or 0 past the end, to fill a packed lane."""
    count = prod(extents(axes))
    clamped = substitute(value, {axis: index_min(i, axis.extent - 1) for axis, i in unravel(position, axes).items()})
    return select(within(position, high=count), clamped, constant(0, value.dtype))
