"""Matches a convolution in a contraction: the sliding-window dimensions of A, and its channel axes."""

from dataclasses import dataclass

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.analysis.contraction import Contraction, Coordinate
from stridec.schedules.ir import Axis, Index, IndexLike, as_index


@dataclass(frozen=True)
class SlidingWindow:
    """A coordinate of the form `stride * output + dilation * tap`, with either sign on each axis."""

    coordinate: Coordinate
    output: Axis
    tap: Axis

    @property
    def stride(self) -> int:
        return abs(self.coordinate.index.factor(self.output))

    @property
    def dilation(self) -> int:
        return abs(self.coordinate.index.factor(self.tap))

    @property
    def _direction(self) -> int:
        return self.coordinate.index.factor(self.output) // self.stride

    def get_coordinate(self, distance: IndexLike) -> Index:
        """Return the coordinate at `distance` from the first input of the first window."""
        return as_index(distance) * self._direction + self.coordinate.index.bounds[self._direction < 0]

    def get_tap(self, step: IndexLike) -> Index:
        """Return the tap that multiplies input `step` of a window. A gradient's filter is reversed."""
        is_reversed = self.coordinate.index.factor(self.tap) * self._direction < 0
        return self.tap.extent - 1 - as_index(step) if is_reversed else as_index(step)


def find_sliding_windows(contraction: Contraction) -> tuple[SlidingWindow, ...]:
    """Return the sliding-window dimensions in A's memory order."""
    a, b, windows = contraction.a, contraction.b, []
    if not b or b.window_axes:
        raise NotApplicableError("operand B is missing or has a window, so the stage is not a convolution")
    if not a.axes.issuperset(contraction.rows):
        raise NotApplicableError("the result is broadcast along an axis that neither operand uses")
    for coordinate in sorted(a.coordinates, key=lambda coordinate: -abs(coordinate.stride)):
        outputs = [axis for axis in contraction.rows if axis in coordinate.index.free_axes]
        taps = [axis for axis in contraction.reduction_axes if axis in coordinate.index.free_axes]
        if len(outputs) == len(taps) == 1 and len(coordinate.index.terms) == 2:
            windows.append(SlidingWindow(coordinate, outputs[0], taps[0]))
        elif coordinate.is_window and (taps or len(coordinate.index.terms) > 1):
            raise NotApplicableError("a window's index is not the sum of one output axis and one tap axis")
    if not windows:
        raise NotApplicableError("it has no sliding window")
    return tuple(windows)


def get_channel_axes(contraction: Contraction) -> tuple[Axis, ...]:
    """Return the K axes that are not taps, in A's memory order."""
    channels = (axis for axis in contraction.reduction_axes if axis not in contraction.a.window_axes)
    return tuple(sorted(channels, key=lambda axis: -abs(contraction.a.stride(axis))))
