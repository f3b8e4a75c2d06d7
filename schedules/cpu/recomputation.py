"""Detects the sums that Winograd or FFT has computed inaccurately, and recomputes them as direct sums.

A transform spreads the rounding error of a tile's largest value over the whole tile, and likewise a NaN or an
overflow. So a kernel leaves a tile's sums in memory, compares them with a threshold that it derives from the tile's
peak, recomputes those at or below it, and only then runs the epilogue.

A magnitude is the int32 bit pattern of `abs(x)`. Magnitudes order as the values do, with infinity and then NaN
largest, so one integer maximum finds the peak and any non-finite value.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.emit.masks import compute_nonzero_mask
from stridec.schedules.emit.loops import ceil_div, emit_point_loops
from stridec.schedules.emit.values import get_width
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    Load,
    add,
    apply,
    binary,
    cast,
    constant,
    index_min,
    multiply,
    select,
    substitute,
    subtract,
)
from stridec.targets.dtype import DType

MIN_MAGNITUDE, MAX_MAGNITUDE = constant(0, DType.INT32), constant(0x7FFFFFFF, DType.INT32)
_INFINITY_MAGNITUDE = 0x7F800000
_MANTISSA_BITS = 23

# Maps a point of the outer reduction axes to one factor per sum, and the factor common to all sums.
OperandReader = Callable[[dict[Axis, Index]], tuple[Sequence[Expr], Expr]]


def get_magnitude(value: Expr) -> Expr:
    return binary("bit_and", apply("reinterpret", value, dtype=DType.INT32), MAX_MAGNITUDE)


def reduce_magnitudes(op: str, magnitudes: Iterable[Expr]) -> Expr:
    """Return the lane-wise reduction of `magnitudes` by `op`, which is "max" or "min"."""
    return reduce(partial(binary, op), magnitudes)


def accumulate_magnitudes(code: Builder, op: str, accumulator: Load, magnitudes: Iterable[Expr]) -> None:
    code.assign(accumulator, binary(op, accumulator, reduce_magnitudes(op, magnitudes)))


def broadcast_max(code: Builder, magnitudes: Expr) -> Load:
    """Return a vector with the maximum of all lanes in each lane."""
    result, width = code.to_register(magnitudes), get_width(magnitudes)
    for level in range((width - 1).bit_length()):
        distance = 1 << level
        partners = [(lane + distance) % width if width & (width - 1) else lane ^ distance for lane in range(width)]
        result = code.to_register(binary("max", result, code.shuffle([result], partners)))
    return result


def compute_threshold(peak: Expr, range_bits: int) -> Expr:
    """Return the magnitude of `peak / 2^range_bits`.

    No magnitude exceeds the threshold of a non-finite peak, and every magnitude exceeds that of a zero peak.
    """
    scaled = subtract(peak, range_bits << _MANTISSA_BITS)
    return select(binary("lt", peak, _INFINITY_MAGNITUDE), scaled, MAX_MAGNITUDE)


def is_true_in_any_lane(code: Builder, condition: Expr) -> Expr:
    return binary("ne", compute_nonzero_mask(code, code.to_register(cast(condition, DType.INT32))), 0)


def iterate_overlapping(code: Builder, extent: int, size: int) -> Iterable[Index]:
    """Loop over the starts of ranges of `size` that cover `extent`. The last range overlaps the previous one."""
    return (index_min(number * size, extent - size) for number in code.loop(0, ceil_div(extent, size)))


def emit_direct_sums(
    code: Builder, axes: Sequence[Axis], sum_count: int, width: int, read_operands: OperandReader
) -> list[Load]:
    """Return `sum_count` vectors of `width` lanes, each a sum of products over `axes`.

    `read_operands` runs inside the loops over all axes but the last, and returns expressions over the last.
    """
    *outer_axes, inner_axis = axes
    zero = constant(0, DType.FLOAT32)
    accumulators = [code.allocate_accumulator(zero, width) for _ in range(sum_count)]
    for point in emit_point_loops(code, outer_axes):
        factors, shared_factor = read_operands(point)
        # Shorter chains have less rounding error.
        partial_sums = [code.allocate_accumulator(zero, width) for _ in accumulators]
        for inner_point in emit_point_loops(code, [inner_axis]):
            shared = code.to_register(substitute(shared_factor, inner_point))
            for partial_sum, factor in zip(partial_sums, factors, strict=True):
                code.assign(partial_sum, add(partial_sum, multiply(substitute(factor, inner_point), shared)))
        for accumulator, partial_sum in zip(accumulators, partial_sums, strict=True):
            code.assign(accumulator, add(accumulator, partial_sum))
    return accumulators
