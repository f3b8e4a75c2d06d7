"""Predicts the mean and variance of unmeasured candidates' times, treating a choice as a set of named fields.

All times are logarithms. The cost model gives the prior mean. A linear correction, fitted on all of a model's layers,
captures their common error. A Gaussian process models each layer's residual.
"""

from collections.abc import Mapping, Sequence
from math import erf, log2

import numpy as np

from stridec.schedules.algorithm import Candidate

# Standard deviations of the cost model's error, by component.
_ALGORITHM_STD = 0.08
_FIELD_STD = 0.025  # of each field independently
_INTERACTION_STD = 0.05
_SHARED_STD = 0.03  # common to all layers, for one value of a field
_SLOPE_STD = 0.3  # of the ratio of actual to predicted differences
_NOISE_STD = 0.01

_normal_cdf = np.vectorize(lambda z: (1 + erf(z / 2**0.5)) / 2, otypes=[float])


class Surrogate:
    """The surrogate model of one workload. Times are relative to the first candidate's."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        choices = [vars(candidate.config) for candidate in candidates]
        self.estimates = np.log([max(1, candidate.cycles) / max(1, candidates[0].cycles) for candidate in candidates])
        self.features = [{(name, _quantize_size(value)) for name, value in config.items()} for config in choices]
        names = dict.fromkeys(name for config in choices for name in config)
        self._fields = {name: _compute_similarity([config.get(name) for config in choices]) for name in names}
        self.measured: dict[int, float] = {}
        self.expected = self.estimates  # before this workload's own measurements

    def _compute_covariance(self, others: list[int]) -> np.ndarray:
        """Return the covariance of every candidate's error with that of each index in `others`."""
        similarity = {name: table[values][:, values[others]] for name, (values, table) in self._fields.items()}
        total = sum(similarity.values())
        return (
            _ALGORITHM_STD**2 * similarity["algorithm"]
            + _FIELD_STD**2 * total
            + _INTERACTION_STD**2 * np.exp((total - len(similarity)) / 2)
            + _SLOPE_STD**2 * np.outer(self.estimates, self.estimates[others])
        )

    def propose_candidates(
        self, count: int, best: float, costs: Sequence[float], excluded: set[int], pending: list[int]
    ) -> dict[int, float]:
        """Return `count` candidates with the highest expected improvement on `best` per cost, and each improvement.

        `pending` and already proposed candidates are assumed to match their predictions, which diversifies the batch.
        """
        measured = {0: 0.0} | self.measured
        base_variance = _ALGORITHM_STD**2 + _FIELD_STD**2 * len(self._fields) + _INTERACTION_STD**2
        variance = base_variance + _SLOPE_STD**2 * self.estimates**2
        mean, factors = self.expected.copy(), np.empty((0, len(self.estimates)))

        def observe(index: int, time: float | None = None) -> None:
            """Condition on candidate `index`: one step of an incremental Cholesky factorization."""
            nonlocal mean, variance, factors
            column = self._compute_covariance([index])[:, 0] - factors[:, index] @ factors
            deviation = np.sqrt(column[index] + _NOISE_STD**2)
            if time is not None:
                mean = mean + column * (time - mean[index]) / deviation**2
            variance = variance - (column / deviation) ** 2
            factors = np.vstack([factors, column / deviation])

        for index, time in measured.items():
            observe(index, time)
        for index in pending:
            observe(index)
        unavailable, proposals = {*measured, *pending, *excluded}, {}
        for _ in range(min(count, len(mean) - len(unavailable))):
            deviation = np.sqrt(np.maximum(variance, 1e-12))
            z = (best - mean) / deviation
            gains = deviation * np.maximum(z * _normal_cdf(z) + np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5, 0)
            gains[list(unavailable)] = -1
            index = int((gains / costs).argmax())
            proposals[index] = float(gains[index])
            unavailable.add(index)
            observe(index)
            best = min(best, mean[index])
        return proposals


def fit_shared_correction(surrogates: Sequence[Surrogate]) -> None:
    """Update each surrogate's `expected` times by a ridge regression over the measurements of all `surrogates`."""
    measured_features = [surrogate.features[index] for surrogate in surrogates for index in surrogate.measured]
    columns = {feature: index for index, feature in enumerate(sorted(set().union(*measured_features), key=repr))}
    designs = [_build_design_matrix(surrogate, columns) for surrogate in surrogates]
    prior = np.array([_SLOPE_STD, *[_SHARED_STD] * len(columns)])
    precision, evidence = np.diag(prior**-2.0), np.zeros(len(prior))
    for surrogate, design in zip(surrogates, designs, strict=True):
        if indices := list(surrogate.measured):
            errors = np.array(list(surrogate.measured.values())) - surrogate.estimates[indices]
            covariance = surrogate._compute_covariance(indices)[indices] + _NOISE_STD**2 * np.eye(len(indices))
            weighted = np.linalg.solve(covariance, design[indices]).T  # one layer's errors are not independent
            precision, evidence = precision + weighted @ design[indices], evidence + weighted @ errors
    correction = np.linalg.solve(precision, evidence)
    for surrogate, design in zip(surrogates, designs, strict=True):
        surrogate.expected = surrogate.estimates + design @ correction


def _build_design_matrix(surrogate: Surrogate, columns: Mapping[tuple[str, object], int]) -> np.ndarray:
    features = np.zeros((len(surrogate.features), len(columns)))
    for row, row_features in zip(features, surrogate.features, strict=True):
        row[[columns[feature] for feature in row_features if feature in columns]] = 1
    return np.column_stack([surrogate.estimates, features - features[0]])


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _quantize_size(value: object) -> object:
    """Round an integer above 8 to a power of two, since block sizes differ slightly between layers."""
    return 2 ** round(log2(value)) if isinstance(value, int) and value > 8 else value


def _compute_similarity(values: list) -> tuple[np.ndarray, np.ndarray]:
    """Return an index for each of `values` and a similarity matrix in [0, 1]. Close sizes are partly similar."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    table = np.eye(len(indices))
    for a, row in indices.items():
        for b, column in indices.items():
            if a != b and _is_size(a) and _is_size(b):
                table[row, column] = 0.6 * min(a / b, b / a)
    return np.array([indices[value] for value in values]), table
