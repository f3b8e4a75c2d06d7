"""Resize and Upsample, one axis at a time. Positions and weights are computed at compile time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from tvm import te

from stridec.frontends.onnx.registry import Floats, Ints, Node, lookup_option, operator
from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.movement import clamp_index
from stridec.ops.resampling import evaluate_cubic_inner, evaluate_cubic_outer
from stridec.ops.stages import (
    Expr,
    Index,
    Shape,
    declare_stage,
    get_dtype,
    get_shape,
    is_float,
    make_reduce_axes,
    normalize_axes,
    replace_at,
)
from stridec.targets.dtype import DType
from stridec.targets.errors import Error

MAX_AXIS_EXTENT = 2**24  # float32 cannot represent every larger integer position
MAX_UNROLLED_TAPS = 4

_HALF = Fraction(1, 2)
_MAX_SCALE_DENOMINATOR = 2048  # float32 resolves fractions with such denominators, for scales up to 2

# The rounding of `numerator / denominator`, in integers.
_ROUNDINGS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "round_prefer_floor": lambda numerator, denominator: -((denominator - 2 * numerator) // (2 * denominator)),
    "round_prefer_ceil": lambda numerator, denominator: (2 * numerator + denominator) // (2 * denominator),
    "floor": lambda numerator, denominator: numerator // denominator,
    "ceil": lambda numerator, denominator: -(-numerator // denominator),
}


@dataclass(frozen=True)
class AxisResize:
    """The resizing of `axis` from `old_size` to `new_size` elements."""

    axis: int
    old_size: int
    new_size: int
    scale: Fraction
    region: tuple[Fraction, Fraction]

    def get_position(self, transformation: str, o: int) -> Fraction:
        """Return the exact input coordinate of output index `o`. Every transformation is affine in `o`."""
        scale, last, (start, end) = self.scale, self.old_size - 1, self.region
        half_pixel = (o + _HALF) / scale - _HALF
        steps = Fraction(max(1, self.new_size - 1))
        cropped = start * last + o * (end - start) * last / steps if self.new_size > 1 else (start + end) * last / 2
        formulas = {
            "half_pixel": half_pixel,
            "half_pixel_symmetric": half_pixel + self.old_size * _HALF * (1 - self.new_size / (scale * self.old_size)),
            "pytorch_half_pixel": half_pixel if self.new_size > 1 else Fraction(0),
            "align_corners": o * last / steps,
            "asymmetric": o / scale,
            "tf_half_pixel_for_nn": (o + _HALF) / scale,
            "tf_crop_and_resize": cropped,
        }
        return lookup_option("coordinate_transformation_mode", transformation, formulas)

    def compute_positions(self, transformation: str) -> tuple[np.ndarray, int]:
        """Return the input coordinate of every output, as integer numerators over one denominator."""
        first, second = (self.get_position(transformation, o) for o in (0, 1))
        denominator = math.lcm(first.denominator, second.denominator)
        offset, slope = int(first * denominator), int((second - first) * denominator)
        fits_int64 = abs(offset) + abs(slope) * self.new_size + denominator * self.old_size < 2**61
        return np.arange(self.new_size, dtype=np.int64 if fits_int64 else object) * slope + offset, denominator


def _to_fraction(value: float) -> Fraction:
    """Return the simple fraction that a float32 was rounded from, such as 1/3, or else its exact value."""
    simple = Fraction(value).limit_denominator(_MAX_SCALE_DENOMINATOR)
    return simple if np.float32(simple) == np.float32(value) else Fraction(value)


def _plan_axes(shape: Shape, axes: Ints, roi: Floats, scales: Floats, sizes: Ints, policy: str) -> list[AxisResize]:
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(axes):
        raise Error(f"it needs either scales or sizes for each of {len(axes)} axes, not {scales} and {sizes}")
    old_sizes = [shape[axis] for axis in axes]
    if scales:
        sizes = [int(np.float32(scale) * np.float32(size)) for scale, size in zip(scales, old_sizes, strict=True)]
        ratios = list(map(_to_fraction, scales))
    else:
        ratios = [Fraction(size, old_size) for size, old_size in zip(sizes, old_sizes, strict=True)]
        common = {"stretch": None, "not_larger": min(ratios), "not_smaller": max(ratios)}
        if ratio := lookup_option("keep_aspect_ratio_policy", policy, common):
            ratios = [ratio] * len(axes)
            sizes = [int(ratio * old_size + _HALF) for old_size in old_sizes]
    if not all(0 < size <= MAX_AXIS_EXTENT for size in sizes):
        raise Error(f"it would resize {old_sizes} to {sizes}; each size must be from 1 to {MAX_AXIS_EXTENT:,}")
    bounds = list(map(_to_fraction, roi or [0] * len(axes) + [1] * len(axes)))
    regions = zip(bounds[: len(axes)], bounds[len(axes) :], strict=True)
    return [AxisResize(*fields) for fields in zip(axes, old_sizes, sizes, ratios, regions, strict=True)]


def _make_pixel_lookup(node: Node, pixels: np.ndarray, positions: np.ndarray) -> Callable[[Expr], Expr]:
    """Return a lookup of `pixels[o]`: `(a * o + b) // c` if exact, which exposes the access pattern, else a table."""
    count = len(pixels)
    slope = Fraction(float(positions[-1] - positions[0]) / max(1, count - 1)).limit_denominator(count)
    a, c = slope.numerator, slope.denominator
    b = int((pixels * c - a * np.arange(count)).max())
    if abs(a) * count + abs(b) < 2**31 and np.array_equal((a * np.arange(count) + b) // c, pixels):
        return lambda o: (o * a + b) // c
    return node.declare_table("pixels", pixels.astype(np.int32))


def _make_tap_reader(
    node: Node, x: te.Tensor, resizing: AxisResize, first: np.ndarray, positions: np.ndarray, count: int
) -> Callable[..., Expr]:
    """Return a function that reads one of the `count` taps starting at `first`, clamped to the edges."""
    source, axis = _make_pixel_lookup(node, first, positions), resizing.axis
    in_bounds = first.min() >= 0 and first.max() + count <= resizing.old_size

    def read(index: Index, tap: Expr = 0) -> Expr:
        pixel = source(index[axis]) + tap
        return x(*replace_at(index, axis, pixel if in_bounds else clamp_index(pixel, resizing.old_size)))

    return read


@dataclass(frozen=True)
class Filter:
    mode: str
    cubic_a: float
    antialias: bool
    exclude_outside: bool

    def compute_taps(self, resizing: AxisResize, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each output's first input pixel, and the weights of its taps."""
        filter_scale = min(float(resizing.scale), 1.0) if self.antialias else 1.0
        radius = math.ceil(lookup_option("mode", self.mode, {"linear": 1, "cubic": 2}) / filter_scale)
        first = np.floor(positions + 1e-9).astype(np.int64) + 1 - radius  # treat 2.9999999999 as 3
        pixels = first[:, None] + np.arange(2 * radius)
        d = np.abs(pixels - positions[:, None]) * filter_scale
        weights = np.maximum(1 - d, 0)
        if self.mode == "cubic":
            outer = evaluate_cubic_outer(np.minimum(d, 2), self.cubic_a)
            weights = np.where(d <= 1, evaluate_cubic_inner(d, self.cubic_a), outer)
        if self.exclude_outside:
            weights *= (pixels >= 0) & (pixels < resizing.old_size)
        totals = weights.sum(axis=1, keepdims=True)
        return first, weights / np.where(totals == 0, 1, totals)

    def apply(self, node: Node, x: te.Tensor, resizing: AxisResize, positions: np.ndarray) -> te.Tensor:
        node.reserve_bytes((resizing.new_size + resizing.old_size, 64), "float64")  # the table and its temporaries
        first, table = self.compute_taps(resizing, positions)
        count, axis = table.shape[1], resizing.axis
        weights = node.declare_table("weights", table.astype(get_dtype(x)))
        read = _make_tap_reader(node, x, resizing, first, positions, count)

        def element(index: Index) -> Expr:
            if count > MAX_UNROLLED_TAPS:
                (k,) = make_reduce_axes([count])
                return te.sum(read(index, k) * weights(index[axis], k), axis=k)
            return sum(read(index, tap) * weights(index[axis], tap) for tap in range(count))

        return declare_stage(self.mode, replace_at(get_shape(x), axis, resizing.new_size), element)


def _extrapolate(node: Node, x: te.Tensor, resizing: AxisResize, positions: np.ndarray, value: float) -> te.Tensor:
    outside = (positions < 0) | (positions > resizing.old_size - 1)
    mask = node.declare_table("outside", outside.reshape(-1, *[1] * (x.ndim - 1 - resizing.axis)))
    return elementwise("extrapolate", lambda v, out: select(out, const_like(v, value), v), x, mask)


def _round_to_integer(x: te.Tensor, dtype: DType) -> te.Tensor:
    low, high = (te.const(limit, get_dtype(x)) for limit in dtype.limits)
    return elementwise("round", lambda v: te.max(te.min(te.nearbyint(v), high), low).astype(dtype), x)


@operator("Resize")
def resize(
    x: te.Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> te.Tensor:
    transformation, legacy = coordinate_transformation_mode, node.opset < 11
    if legacy:  # the second input holds the scales, and there is one transformation
        scales, transformation = scales or roi, "asymmetric"
    crops = transformation == "tf_crop_and_resize"
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    regions = roi if roi and crops else []
    resizings = _plan_axes(get_shape(x), axes, regions, scales or [], sizes or [], keep_aspect_ratio_policy)
    kernel = Filter(mode.removeprefix("bi"), cubic_coeff_a, bool(antialias), bool(exclude_outside))
    y = x if mode == "nearest" or is_float(x) else cast(x, "float64")
    # Downsample first. The last axis is gathered per element, so it is resized when the tensor is smallest.
    resizings.sort(key=lambda s: (s.new_size > s.old_size, -s.axis if s.new_size > s.old_size else s.axis))
    for resizing in resizings:
        numerators, denominator = resizing.compute_positions(transformation)
        positions = (numerators / denominator).astype(np.float64)
        if np.array_equal(positions, np.arange(resizing.old_size)):
            continue
        if mode == "nearest":
            rounding = ("ceil" if resizing.scale < 1 else "floor") if legacy else nearest_mode
            pixels = lookup_option("nearest_mode", rounding, _ROUNDINGS)(numerators, denominator)
            read = _make_tap_reader(node, y, resizing, pixels.astype(np.int64), positions, 1)
            y = declare_stage("nearest", replace_at(get_shape(y), resizing.axis, resizing.new_size), read)
        else:
            y = kernel.apply(node, y, resizing, positions)
        if crops:
            y = _extrapolate(node, y, resizing, positions, extrapolation_value)
    return y if get_dtype(y) == get_dtype(x) else _round_to_integer(y, get_dtype(x))


@operator("Upsample")
def upsample(x: te.Tensor, scales: Floats, *, mode: str = "nearest", node: Node) -> te.Tensor:
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor", node=node
    )
