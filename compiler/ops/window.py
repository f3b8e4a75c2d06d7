"""Size and index arithmetic common to convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tvm import te

from stridec.ops.movement import pad
from stridec.ops.stages import Expr, Index, Shape, get_shape, require_integer
from stridec.targets.errors import Error

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Layout:
    """The position of the channel axis relative to the batch and spatial axes."""

    channels_last: bool

    def split(self, index: Index) -> tuple[Expr, Expr, tuple[Expr, ...]]:
        if self.channels_last:
            return index[0], index[-1], tuple(index[1:-1])
        return index[0], index[1], tuple(index[2:])

    def join(self, batch: Expr, channel: Expr, spatial: Index) -> tuple[Expr, ...]:
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    def get_axis_names(self, channel: str, spatial: int) -> tuple[str, ...]:
        return self.join("n", channel, "pqr"[:spatial] if spatial <= 3 else [f"p{n}" for n in range(spatial)])

    def get_extents(self, operator: str, x: te.Tensor) -> tuple[int, int, Shape]:
        shape = get_shape(x)
        if len(shape) < 3 or 0 in shape:
            raise Error(
                f"{operator} needs a batch axis, a channel axis and at least one spatial axis, not shape {shape}"
            )
        return self.split(shape)


@dataclass(frozen=True)
class Window:
    """Output `o` reads `o * stride + k * dilation - before` for each `k` below `kernel`, on every axis."""

    sizes: Shape  # of the input
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]  # before and after
    ceil_mode: bool = False

    @classmethod
    def from_arguments(
        cls,
        sizes: Shape,
        kernel: PerAxis,
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        ceil_mode: bool = False,
    ) -> Self:
        """Validate the user's arguments. `padding` may also be "valid", "same" or "same_lower"."""
        rank = len(sizes)
        kernel = normalize_per_axis("kernel", kernel, rank, minimum=1)
        stride = normalize_per_axis("stride", stride, rank, minimum=1)
        dilation = normalize_per_axis("dilation", dilation, rank, minimum=1)
        window = cls(sizes, kernel, stride, dilation, ((0, 0),) * rank, bool(ceil_mode))
        pairs = window._resolve_padding_mode(padding) if isinstance(padding, str) else normalize_padding(padding, rank)
        window = replace(window, padding=pairs)
        if any(span > size for span, size in zip(window.spans, window.padded_sizes, strict=True)):
            raise Error(
                f"the window {window.spans} (kernel {window.kernel}, dilation {window.dilation}) is larger "
                f"than the padded input {window.padded_sizes} (input {sizes}, padding {pairs})"
            )
        return window

    def _resolve_padding_mode(self, name: str) -> tuple[tuple[int, int], ...]:
        if name == "valid":
            return self.padding
        if name not in ("same", "same_lower"):
            raise Error(f'padding must be integers, "valid", "same" or "same_lower", not {name!r}')
        axes = zip(self.sizes, self.stride, self.spans, strict=True)
        totals = [max(0, (size - 1) // stride * stride + span - size) for size, stride, span in axes]
        return tuple(split_padding(total, larger_first=name == "same_lower") for total in totals)

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def padded_sizes(self) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(self.sizes, self.padding, strict=True))

    @property
    def output_sizes(self) -> Shape:
        return tuple(self._count_outputs(axis) for axis in range(len(self.sizes)))

    def _count_outputs(self, axis: int) -> int:
        max_start, stride = self.padded_sizes[axis] - self.spans[axis], self.stride[axis]
        if not self.ceil_mode:
            return max_start // stride + 1
        last = -(-max_start // stride)
        starts_in_padding = last * stride >= self.sizes[axis] + self.padding[axis][0]
        return last if starts_in_padding else last + 1

    @property
    def overhang(self) -> Shape:
        """The number of elements by which the last window exceeds the padding, in ceil mode."""
        axes = zip(self.output_sizes, self.stride, self.spans, self.padded_sizes, strict=True)
        return tuple(max(0, (count - 1) * stride + span - size) for count, stride, span, size in axes)

    def pad_input(self, x: te.Tensor, layout: Layout, value: float = 0) -> te.Tensor:
        """Pad `x` with `value` wherever a window reads out of bounds."""
        pairs = [(lo, hi + extra) for (lo, hi), extra in zip(self.padding, self.overhang, strict=True)]
        return pad(x, layout.join((0, 0), (0, 0), pairs), value=value)

    def get_input_index(self, output: Index, tap: Index) -> list[Expr]:
        """Return the index in the padded input that `tap` of the window at `output` reads."""
        return [o * s + k * d for o, s, k, d in zip(output, self.stride, tap, self.dilation, strict=True)]


def split_padding(total: int, *, larger_first: bool) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (large, small) if larger_first else (small, large)


def normalize_per_axis(label: str, value: PerAxis, rank: int, minimum: int) -> Shape:
    return tuple(require_integer(label, item, minimum) for item in _broadcast_items(label, value, rank))


def normalize_padding(padding: Padding, rank: int) -> tuple[tuple[int, int], ...]:
    pairs = [normalize_per_axis("padding", item, 2, minimum=0) for item in _broadcast_items("padding", padding, rank)]
    return tuple((before, after) for before, after in pairs)


def _broadcast_items(label: str, value: Expr, count: int) -> list[Expr]:
    items = list(value) if hasattr(value, "__len__") and not isinstance(value, str) else [value]
    if len(items) not in (1, count):
        raise Error(f"{label} {value!r} has {len(items)} entries where {count} are needed")
    return items * (count // len(items))
