"""Interpolation at positions that are computed at run time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from stridec.ops.elementwise import const_like, elementwise, select
from stridec.ops.movement import BORDER_MODES, clamp_index
from stridec.ops.stages import Expr, Index, declare_stage, get_shape, make_reduce_axes

_MAX_POSITION = 2.0**29  # outside any image, and still an int32 after the tap offsets are added
_TAP_COUNTS = {"nearest": 1, "linear": 2, "cubic": 4}


def evaluate_cubic_inner(d: Expr, a: float) -> Expr:
    """Evaluate Keys' cubic kernel at a distance `d` of at most 1."""
    return (d * (a + 2) - (a + 3)) * d * d + 1


def evaluate_cubic_outer(d: Expr, a: float) -> Expr:
    """Evaluate Keys' cubic kernel at a distance `d` from 1 to 2."""
    return (((d - 5) * d + 8) * d - 4) * a


@dataclass(frozen=True)
class InterpolationTaps:
    """The pixel indices and interpolation weights for a tensor of positions along one axis."""

    pixels: te.Tensor  # [*positions, taps]; -1 for zero padding
    weights: te.Tensor

    @classmethod
    def from_positions(cls, positions: te.Tensor, extent: int, mode: str, border: str) -> InterpolationTaps:
        """`border` is "zeros", or one of the modes of `pad`."""
        count = _TAP_COUNTS[mode]
        shape = (*get_shape(positions), count)

        def first_tap(p: Expr) -> Expr:
            # This also replaces NaN, which has no integer value.
            bounded = select(p > -_MAX_POSITION, te.min(p, const_like(p, _MAX_POSITION)), const_like(p, -_MAX_POSITION))
            return te.nearbyint(bounded) if mode == "nearest" else te.floor(bounded) - (count // 2 - 1)

        first = elementwise("first_tap", first_tap, positions)

        def pixel(index: Index) -> Expr:
            i = first(*index[:-1]).astype("int32") + index[-1]
            if border == "zeros":
                return select(te.all(i >= 0, i < extent), i, const_like(i, -1))
            return BORDER_MODES[border](i, extent)

        def weight(index: Index) -> Expr:
            d = te.abs(positions(*index[:-1]) - first(*index[:-1]) - index[-1].astype(positions.dtype))
            d = te.min(d, const_like(d, count // 2))
            if mode == "cubic":
                return select(d <= 1, evaluate_cubic_inner(d, -0.75), evaluate_cubic_outer(d, -0.75))
            return 1 - d

        return cls(declare_stage("pixels", shape, pixel), declare_stage("weights", shape, weight))


def interpolate_at(x: te.Tensor, leading: Index, axes: Sequence[InterpolationTaps], position: Index) -> Expr:
    """Return the weighted sum that interpolates the trailing axes of `x[leading]` at `position`."""
    k = make_reduce_axes([get_shape(axis.pixels)[-1] for axis in axes])
    pixels = [axis.pixels(*position, tap) for axis, tap in zip(axes, k, strict=True)]
    value = x(*leading, *map(clamp_index, pixels, get_shape(x)[len(leading) :], strict=True))
    value = select(te.all(*(pixel >= 0 for pixel in pixels)), value, const_like(value, 0))
    weights = (axis.weights(*position, tap) for axis, tap in zip(axes, k, strict=True))
    return te.sum(math.prod(weights, start=value), axis=k)
