"""Exact integer Winograd, for processors whose dot product takes int16 and so has headroom for the transforms.

With integer interpolation points only G has fractions. G is scaled to integers, and the result is divided exactly by
the scale. Sums may wrap around, since its odd factor is invertible modulo 2^32: only its power of two needs headroom.
Weights stay int8 in memory, and each panel is transformed just before its use.
"""

from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from math import lcm, prod

import numpy as np

from stridec.schedules.algorithm import NotApplicableError, Problem
from stridec.schedules.analysis.products import unpack
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.machine import pad_to_odd_lines
from stridec.schedules.cpu.winograd.kernel import WinogradKernel
from stridec.schedules.cpu.winograd.plan import Plan, TiledConvolution
from stridec.schedules.cpu.winograd.transform import Point, TilePosition, apply_matrix, get_line_positions
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import (
    Axis,
    Expr,
    Index,
    Load,
    Stage,
    Tensor,
    as_index,
    binary,
    cast,
    define_stage,
    multiply,
    ravel,
)
from stridec.schedules.math.winograd import Bilinear
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType

_TRANSFORM_DTYPE = DType.INT16
_MAX_ACTIVATION, _MAX_WEIGHT = 255, 128


def require_int16_dot_product(problem: Problem[Cpu]) -> None:
    product = problem.contraction.product
    if not product.is_dot:
        raise NotApplicableError("the operands are neither float32 nor packed int8")
    if (dtype := product.multiply_dtype.element) is not _TRANSFORM_DTYPE:
        raise NotApplicableError(f"transformed activations need int16, but the dot product takes {dtype}")


@cache
def _compute_scale(matrices: Bilinear) -> int:
    return lcm(*(Fraction(entry).limit_denominator(1000).denominator for entry in matrices.taps.flat))


def _scale_tap_matrices(shape: TiledConvolution) -> list[np.ndarray]:
    return [np.rint(dim.matrices.taps * _compute_scale(dim.matrices)) for dim in shape.dimensions]


def _compute_divisors(shape: TiledConvolution) -> tuple[int, int]:
    """Return the result's scale as an odd factor and a power of two."""
    factor = prod(_compute_scale(dim.matrices) for dim in shape.dimensions)
    return factor // (factor & -factor), factor & -factor


def is_exact(shape: TiledConvolution) -> bool:
    """Return whether the transformed values fit int16, and the result times its even divisor fits int32."""

    def compute_gain(matrices: Iterable[np.ndarray]) -> float:
        return prod(np.abs(matrix).sum(axis=1).max() for matrix in matrices)

    terms = shape.orientation.contraction.reduction.length * shape.orientation.a.elements_per_term
    return (
        compute_gain(dim.matrices.inputs for dim in shape.dimensions) * _MAX_ACTIVATION < 2**15
        and compute_gain(_scale_tap_matrices(shape)) * _MAX_WEIGHT < 2**15
        and terms * _MAX_ACTIVATION * _MAX_WEIGHT * _compute_divisors(shape)[1] < 2**31
    )


def define_int8_weights(plan: Plan) -> list[Stage]:
    """Return the stages that pack the weights as `[group and panel, channel, tap..., column * depth + byte]`."""
    packed = plan.define_packed_weights()
    taps = len(plan.convolution.dimensions)
    *outer, channel, column = packed.axes
    byte = Axis("byte", packed.output.dtype.depth)
    axes = [*outer[:-taps], channel, *outer[-taps:], column, byte]
    return [packed, define_stage(f"{packed.output.name}/bytes", axes, unpack(packed.target, byte))]


class IntegerWinogradKernel(WinogradKernel):
    def __init__(self, code: Builder, plan: Plan, cpu: Cpu, weights: Tensor, zeros: Tensor) -> None:
        self.int8_weights, shape = weights, plan.convolution
        self.row_length = plan.panel_width * shape.orientation.a.elements_per_term
        pitch = pad_to_odd_lines(shape.channel.extent * self.row_length, _TRANSFORM_DTYPE)
        transformed = code.allocate_scratch("u", [shape.product_count * pitch], _TRANSFORM_DTYPE)
        super().__init__(code, plan, cpu, transformed, zeros)
        self.pitch = pitch // self.depth

    def _prepare_panel(self, panel: Index) -> Index:
        code, matrices, channels = self.code, _scale_tap_matrices(self.shape), self.shape.channel.extent
        counts, taps = zip(*(matrix.shape for matrix in matrices), strict=True)
        lane_count = min(self.reader.lane_count, self.row_length)
        for channel in code.loop(0, channels, "channel"):
            for start in range(0, self.row_length, lane_count):
                vector = lanes(min(lane_count, self.row_length - start)) + start
                first = (panel * channels + channel) * prod(taps)
                values: dict[tuple, Expr] = {
                    position: cast(self.int8_weights[(first + index) * self.row_length + vector], _TRANSFORM_DTYPE)
                    for index, position in enumerate(np.ndindex(taps))
                }
                for dimension, matrix in enumerate(matrices):
                    values = self._transform_dimension(dimension, matrix, values)
                for position, value in values.items():
                    product = ravel(position, counts) * self.pitch * self.depth
                    code.assign(self.weights[product + channel * self.row_length + vector], value)
        return as_index(0)

    def _transform_dimension(self, dimension: int, matrix: np.ndarray, values: dict[tuple, Expr]) -> dict[tuple, Expr]:
        results: dict[tuple, Expr] = {}
        for line in (position for position in values if position[dimension] == 0):
            targets, sources = (map(tuple, get_line_positions(line, dimension, count)) for count in matrix.shape)
            transformed = apply_matrix(self.code, matrix, [values[source] for source in sources])
            results.update(zip(targets, transformed, strict=True))
        return results

    def _store_line(self, tile: Point, line: TilePosition, results: list[Load], start: Index, width: int) -> None:
        odd, even = _compute_divisors(self.shape)
        inverse = np.uint32(pow(odd, -1, 2**32)).view("int32").item()
        exact = (binary("shift_right", multiply(result, inverse), even.bit_length() - 1) for result in results)
        super()._store_line(tile, line, list(map(self.code.to_register, exact)), start, width)
