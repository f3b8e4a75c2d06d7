"""The Fourier transform of a real tile, as passes of small butterflies that work in place.

A tile is a polynomial, and a convolution a product. Overlap-save drops the outputs that wrap around, so it
does not matter that along the first dimension they wrap with a minus sign, modulo z^N + 1. Real polynomials
modulo that are complex ones modulo z^(N/2) - i: the tile's first half is the real part and its second half
the imaginary part, and no frequency is a special case.

A pass of radix r splits each remainder modulo z^L - t^r into r of them, modulo z^(L/r) - t * w^j, where w is
the r-th root of 1. The frequencies come out permuted, which does not affect a pointwise product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod

import numpy as np

from stridec.schedules.ir import (
    Apply,
    Axis,
    Const,
    Expr,
    Stage,
    Tensor,
    Variable,
    add,
    define_stage,
    find_nodes,
    multiply,
    ravel,
    reduce_over,
    subtract,
)
from stridec.schedules.math.winograd import apply_transform
from stridec.targets.dtype import DType

Complex = tuple[Expr, Expr]

_RADICES = range(2, 11)
_PASS_OPERATIONS = 8  # for each point: four for its twiddle, two loads and two stores


def multiply_complex(value: Complex, cosine: Expr | float, sine: Expr | float) -> Complex:
    real, imaginary = value
    negated = multiply(sine, -1) if isinstance(sine, Expr) else -sine
    return (
        add(multiply(real, cosine), multiply(imaginary, negated)),
        add(multiply(real, sine), multiply(imaginary, cosine)),
    )


def _rotate(value: Complex, revolutions: float) -> Complex:
    if revolutions == 0.25:
        return multiply(value[1], -1), value[0]
    angle = 2 * np.pi * revolutions
    return multiply_complex(value, np.cos(angle), np.sin(angle)) if revolutions else value


def _build_dft_matrix(count: int) -> np.ndarray:
    return np.exp(2j * np.pi * (np.outer(range(count), range(count)) % count) / count)


def _as_real(matrices: np.ndarray) -> np.ndarray:
    """Convert complex `[..., row, column]` matrices to real `[..., row, part, column, part]` ones."""
    real, imaginary = matrices.real, matrices.imag
    return np.stack([np.stack([real, -imaginary], -1), np.stack([imaginary, real], -1)], -3).astype("float32")


def compute_butterfly(values: Sequence[Complex]) -> list[Complex]:
    """Return the discrete Fourier transform of a few `values`."""
    count = len(values)
    if count == 2:
        return [(op(values[0][0], values[1][0]), op(values[0][1], values[1][1])) for op in (add, subtract)]
    factor = next(radix for radix in _RADICES if count % radix == 0)
    if factor == count:
        matrix = _as_real(_build_dft_matrix(count)).reshape(2 * count, -1)
        parts = apply_transform(matrix, [part for value in values for part in value])
        return list(zip(parts[::2], parts[1::2], strict=True))
    phases = [compute_butterfly(values[phase::factor]) for phase in range(factor)]
    rotated = ([_rotate(phase[k], n * k / count) for n, phase in enumerate(phases)] for k in range(count // factor))
    columns = list(map(compute_butterfly, rotated))
    return [column[row] for row in range(factor) for column in columns]


@cache
def count_pass_operations(radix: int) -> float:
    """Return the operations per point of a pass with `radix`. Negation is free."""
    values = [(Variable(f"real{n}", DType.FLOAT32), Variable(f"imaginary{n}", DType.FLOAT32)) for n in range(radix)]
    nodes = find_nodes(Apply, *(part for value in compute_butterfly(values) for part in value))
    sums = sum(node.op != "mul" for node in nodes)
    scalings = sum(isinstance(factor := node.args[1], Const) and factor.value != -1 for node in nodes)
    return (sums + scalings / 4) / radix + _PASS_OPERATIONS


@cache
def choose_radices(length: int) -> tuple[int, ...] | None:
    """Return the radices of the cheapest passes for `length`, or None if it has a large prime factor."""
    if length == 1:
        return ()
    splits = [(radix, choose_radices(length // radix)) for radix in _RADICES if length % radix == 0]
    options = [(radix, *rest) for radix, rest in splits if rest is not None]
    return min(options, key=lambda option: sum(map(count_pass_operations, option)), default=None)


@dataclass(frozen=True, eq=False)
class Pass:
    """One FFT pass over `[block, radix, stride]`. Block b multiplies its inputs by row `b % rows` of `twiddles`."""

    radix: int
    stride: int
    twiddles: np.ndarray

    @cached_property
    def table(self) -> Tensor:
        return Tensor("twiddles", (*self.twiddles.shape, 2), DType.FLOAT32)

    @property
    def is_twiddled(self) -> bool:
        return bool(np.any(self.twiddles != 1))


@dataclass(frozen=True)
class Fourier:
    """An unnormalized FFT: the forward transform followed by the inverse scales by `point_count`."""

    lengths: tuple[int, ...]

    @property
    def complex_lengths(self) -> tuple[int, ...]:
        return self.lengths[0] // 2, *self.lengths[1:]

    @property
    def point_count(self) -> int:
        return prod(self.complex_lengths)

    @property
    def is_supported(self) -> bool:
        return self.lengths[0] % 2 == 0 and all(n > 1 and choose_radices(n) for n in self.complex_lengths)

    @property
    def radices(self) -> list[int]:
        return [radix for length in self.complex_lengths for radix in choose_radices(length) or ()]

    @cached_property
    def passes(self) -> list[Pass]:
        passes, stride = [], self.point_count
        for dimension, length in enumerate(self.complex_lengths):
            revolutions = np.array([0.0 if dimension else 0.25])  # the angle of each block's t^r, in revolutions
            for radix in choose_radices(length) or ():
                stride //= radix
                passes.append(Pass(radix, stride, np.exp(2j * np.pi * np.outer(revolutions / radix, range(radix)))))
                revolutions = np.add.outer(revolutions, range(radix)).ravel() / radix
        return passes

    @property
    def tables(self) -> dict[Tensor, np.ndarray]:
        return {
            fft_pass.table: np.stack([fft_pass.twiddles.real, fft_pass.twiddles.imag], -1).astype("float32")
            for fft_pass in self.passes
        }

    def build_stages(self, tiles: Tensor) -> tuple[list[Stage], dict[Tensor, np.ndarray]]:
        """Return stages for constant folding, from `[outer, *lengths, signal]` to `[outer, point, part, signal]`.

        Each pass is a product with small matrices, which are returned too.
        """
        outer, signal = Axis("outer", tiles.shape[0]), Axis("signal", tiles.shape[-1])
        point, part, addend = Axis("point", self.point_count), Axis("part", 2), Axis("part", 2)
        address = ravel([outer, part, point, signal], [outer.extent, 2, point.extent, signal.extent])
        stages, matrices = [define_stage(tiles.name, [outer, point, part, signal], tiles[address])], {}
        for fft_pass in self.passes:
            values = _as_real(_build_dft_matrix(fft_pass.radix) * fft_pass.twiddles[:, None])
            matrix, source = Tensor("butterflies", values.shape, DType.FLOAT32), stages[-1].output
            matrices[matrix] = values
            row, column = Axis("row", fft_pass.radix), Axis("column", fft_pass.radix)
            block, inner = Axis("block", len(values)), Axis("inner", fft_pass.stride)
            repeat = Axis("repeat", self.point_count // (block.extent * fft_pass.radix * fft_pass.stride))
            shape = repeat.extent, block.extent, fft_pass.radix, fft_pass.stride
            term = source[outer, ravel([repeat, block, column, inner], shape), addend, signal]
            total = reduce_over("add", [column, addend], multiply(matrix[block, row, part, column, addend], term))
            result = Tensor(f"{tiles.name}/spectrum", source.shape, source.dtype)
            target = result[outer, ravel([repeat, block, row, inner], shape), part, signal]
            stages.append(Stage((outer, repeat, block, row, inner, part, signal), target, total))
        return stages, matrices
