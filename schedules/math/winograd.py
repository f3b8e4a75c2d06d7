"""Winograd's minimal filtering, F(m, r), for any m and r: `y = At @ ((G @ g) * (Bt @ d))`.

Toom-Cook multiplies two polynomials by their values at m + r - 1 points; a correlation is its transpose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import combinations
from math import gcd

import numpy as np
from numpy.polynomial import polynomial

from stridec.schedules.ir import Apply, Expr, add, constant, find_nodes, multiply, subtract
from stridec.targets.dtype import DType

# By point count: multiples of 1/8, in pairs p and -p, that minimize rounding error. They keep At and Bt exact.
_POINTS = {
    2: (0, 1),
    3: (0, 1, -1),
    4: (0.375, -0.375, 1.25, -1.25),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0.375, -0.375, 0.875, -0.875, 1.75, -1.75),
    7: (0, 1, -1, 2, -2, 0.5, -0.5),
}
_INTEGER_POINTS = (0, 1, -1, 2, -2, 3, -3)  # for integers, whose arithmetic is exact
MAX_EXPECTED_ERROR = 7e-6  # expected relative error, with a margin below the documented 1e-5
MAX_PRODUCTS = max(_POINTS) + 1  # the last point is infinity
_MAX_RECOVERY_TERMS = 3


@dataclass(frozen=True, eq=False)
class TapRecovery:
    """A sparse left inverse of G: `g[k] = scales[k] * sum(factors[k] * (G @ g)[products[k]])`.

    Each tap's first factor is 1. Taps that need fewer terms than the others have factors of 0.
    """

    products: np.ndarray
    factors: np.ndarray
    scales: np.ndarray


@dataclass(frozen=True, eq=False)
class Bilinear:
    inputs: np.ndarray  # Bt: products x the inputs of a tile
    taps: np.ndarray  # G: products x taps
    outputs: np.ndarray  # At: outputs x products

    @property
    def product_count(self) -> int:
        return len(self.inputs)

    @property
    def span(self) -> int:
        """The number of inputs that one tile reads."""
        return self.inputs.shape[1]

    @property
    def size(self) -> int:
        """The number of outputs of one tile."""
        return len(self.outputs)

    @cached_property
    def _variances(self) -> np.ndarray:
        """The variance of each product on white noise, as a multiple of an output's variance."""
        return np.sum(self.inputs**2, axis=1) * np.sum(self.taps**2, axis=1) / self.taps.shape[1]

    @cached_property
    def amplification(self) -> float:
        """The RMS ratio of products to outputs on white noise, which scales the rounding error."""
        return float(np.sqrt(np.mean(self.outputs**2 @ self._variances)))

    @cached_property
    def probes(self) -> list[tuple[int, float]]:
        """A few products that together read all inputs, each with the factor that scales it to an output."""
        probes, is_unread = [], self.inputs.any(axis=0)
        while is_unread.any():
            reads = np.abs(self.inputs) * is_unread
            index = int(np.argmax(reads.sum(axis=1) / np.linalg.norm(self.inputs, axis=1)))
            probes.append((index, float(self._variances[index] ** -0.5)))
            is_unread &= reads[index] == 0
        return probes

    def mixes_taps(self, product: int) -> bool:
        return bool(np.count_nonzero(self.taps[product]) > 1)

    @cached_property
    def tap_recovery(self) -> TapRecovery | None:
        """None if a tap needs more than `_MAX_RECOVERY_TERMS` transformed weights."""
        solutions = [solution for tap in range(self.taps.shape[1]) if (solution := _solve_for_tap(self.taps, tap))]
        if len(solutions) < self.taps.shape[1]:
            return None
        shape = len(solutions), max(map(len, solutions))
        products, factors = np.zeros(shape, int), np.zeros(shape)
        for tap, solution in enumerate(solutions):
            products[tap, : len(solution)], factors[tap, : len(solution)] = list(solution), list(solution.values())
        return TapRecovery(products, factors / factors[:, :1], factors[:, 0])

    @cached_property
    def transposed(self) -> Bilinear:
        """The algorithm that computes the taps' gradient from the inputs and the outputs' gradient."""
        return Bilinear(self.inputs, self.outputs.T, self.taps.T)


def _solve_for_tap(matrix: np.ndarray, tap: int) -> dict[int, float] | None:
    """Return a minimal set of `matrix` rows that combine to select `tap`, with the best-conditioned factors."""
    unit, norms = np.eye(matrix.shape[1])[tap], np.linalg.norm(matrix, axis=1)
    same_phase = np.flatnonzero(matrix[:, matrix[matrix[:, tap] != 0].any(axis=0)].any(axis=1)).tolist()
    for count in range(1, _MAX_RECOVERY_TERMS + 1):
        solutions = []
        for rows in map(list, combinations(same_phase, count)):
            factors = np.linalg.lstsq(matrix[rows].T, unit)[0]
            if np.allclose(factors @ matrix[rows], unit, rtol=0, atol=1e-12):
                solutions.append(dict(zip(rows, factors.tolist(), strict=True)))
        if solutions:
            return min(solutions, key=lambda factors: sum(abs(factor) * norms[row] for row, factor in factors.items()))
    return None


def estimate_rounding_error(amplification: float, terms: int) -> float:
    """Estimate the relative error on white noise: each of `terms` additions rounds, as do about ten other steps."""
    return 1.9e-8 * amplification * (terms + 10) ** 0.5


@cache
def build_minimal_filtering(outputs: int, taps: int, stride: int = 1, integral: bool = False) -> Bilinear:
    """Return F(`outputs`, `taps`). With a `stride`, each input phase has its own taps, and the results are summed.

    If `integral`, only G has fractions.
    """
    if stride == 1:
        return _build_toom_cook(outputs, taps, integral)
    tap_counts = [len(range(phase, taps, stride)) for phase in range(min(stride, taps))]
    phases = [_build_toom_cook(outputs, tap_count, integral) for tap_count in tap_counts]
    input_identity, tap_identity = np.eye(stride * (outputs - 1) + taps), np.eye(taps)
    return Bilinear(
        np.vstack([phase.inputs @ input_identity[n::stride][: phase.span] for n, phase in enumerate(phases)]),
        np.vstack([phase.taps @ tap_identity[n::stride] for n, phase in enumerate(phases)]),
        np.hstack([phase.outputs for phase in phases]),
    )


def _build_toom_cook(outputs: int, taps: int, integral: bool) -> Bilinear:
    count = outputs + taps - 1
    if outputs == 1:
        return Bilinear(np.eye(taps), np.eye(taps), np.ones((1, taps)))
    if taps == 1:
        return Bilinear(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    points = np.array(_INTEGER_POINTS[: count - 1] if integral else _POINTS[count - 1], "float64")

    def build_vandermonde(length: int) -> np.ndarray:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    # Lagrange's polynomials, with their denominators moved into G, where they cost nothing.
    bases = [polynomial.polyfromroots(np.delete(points, n)) for n in range(count - 1)]
    scales = [*(polynomial.polyval(point, basis) for point, basis in zip(points, bases, strict=True)), 1]
    inputs = np.vstack([*(np.append(basis, 0) for basis in bases), polynomial.polyfromroots(points)])
    return Bilinear(inputs, build_vandermonde(taps) / np.array(scales)[:, None], build_vandermonde(outputs).T)


def apply_transform(matrix: np.ndarray, values: Sequence[Expr]) -> list[Expr]:
    """Return `matrix @ values`, reusing the subexpressions common to the points p and -p.

    In At they are two columns that differ only in signs, and need only the sum and the difference of their
    values. In Bt they are two such rows, which reuse the sums of the equal-sign and the opposite-sign terms.
    """
    rows = [dict(zip(values, row.tolist(), strict=True)) for row in matrix]
    for first, second in _find_mirrored_pairs(matrix.T):
        for row in rows:
            weight, other = row.pop(values[first]), row.pop(values[second])
            row[(add if weight == other else subtract)(values[first], values[second])] = weight
    for first, second in _find_mirrored_pairs(matrix):
        upper, lower = rows[first], rows[second]
        rows[first], rows[second] = {}, {}
        for sign in (1, -1):
            terms = {value: weight for value, weight in upper.items() if weight and lower[value] == sign * weight}
            if terms:
                *_, scale = weights = list(terms.values())
                scale = gcd(*map(int, weights)) if values[0].dtype.is_integer else scale
                part = _dot({value: weight / scale for value, weight in terms.items()})
                rows[first][part], rows[second][part] = scale, sign * scale
    return [_dot(row) for row in rows]


def _find_mirrored_pairs(lines: np.ndarray) -> list[tuple[int, int]]:
    pairs, unpaired = [], dict[tuple[float, ...], int]()
    for index, line in enumerate(map(tuple, np.abs(lines).tolist())):
        if line in unpaired:
            pairs.append((unpaired.pop(line), index))
        elif len(line) - line.count(0) > 1:
            unpaired[line] = index
    return sorted(pairs)


def _dot(terms: dict[Expr, float]) -> Expr:
    """Return the weighted sum of `terms`, starting from a weight of 1 if any, so each other term is one instruction."""
    (first, weight), *others = sorted(filter(lambda term: term[1], terms.items()), key=lambda term: term[1] != 1)

    def accumulate(total: Expr, term: tuple[Expr, float]) -> Expr:
        value, factor = term
        return subtract(total, value) if factor == -1 else add(value if factor == 1 else multiply(value, factor), total)

    return reduce(accumulate, others, first if weight == 1 else multiply(first, weight))


def count_transform_operations(matrix: np.ndarray) -> int:
    """Count the additions and multiply-adds in `apply_transform`."""
    return _count_operations(tuple(map(tuple, matrix.tolist())))


@cache
def _count_operations(rows: tuple[tuple[float, ...], ...]) -> int:
    results = apply_transform(np.array(rows), [constant(number, DType.FLOAT32) for number in range(len(rows[0]))])
    return sum(node.op != "mul" for node in find_nodes(Apply, *results))
