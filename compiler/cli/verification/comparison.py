"""Compares a module's outputs with the reference's, using tolerances derived from the model's dtypes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stridec.cli.verification.reference import NARROW_DTYPES, Arrays, Reference, Session
from stridec.cli.verification.rounding_noise import NoisyModel, Source
from stridec.runtime.module import Module
from stridec.targets.artifact.program import TensorSpec
from stridec.targets.errors import Error

TOLERANCE = 1e-4  # the maximum relative L2 error of an fp32 model

# A correct result is one more sample of the rounding errors. Even if it is a single normal variate and as noisy as
# the samples, it exceeds twice the largest of 32 with a probability of 4e-4.
_SAMPLE_COUNT = 32
_MARGIN = 2
_MIN_JUMP = 10 * TOLERANCE  # a change of this fraction of the RMS under fp32 noise comes from a discontinuity


@dataclass(frozen=True)
class ComparisonResult:
    spec: TensorSpec
    error: float
    tolerance: float
    basis: str  # what the tolerance was derived from
    is_count: bool = False  # whether `error` counts differing elements instead of being a relative L2 error

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def format_value(self, value: float) -> str:
        return f"{value:.0f} of {self.spec.elements}" if self.is_count else f"{value:.1e}"

    def describe_failure(self) -> str:
        error, tolerance = self.format_value(self.error), self.format_value(self.tolerance)
        return f"{self.spec.name!r} differs from ONNX Runtime's result by {error}; the tolerance is {tolerance}"


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error. It is infinite if the shapes or any non-finite values differ."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    distance, norm = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    return float(distance / (norm or 1))


def compare_outputs(
    module: Module, reference: Reference, inputs: Arrays, tolerance: float | None = None
) -> list[ComparisonResult]:
    """Run both on `inputs`. A `tolerance` replaces `TOLERANCE`, and those derived from narrow types."""
    specs = module.manifest.outputs
    if len(specs) != len(reference.output_names):
        raise Error(f"the model's outputs are {list(reference.output_names)}, but the compiled one has {len(specs)}")
    inputs = reference.round_inputs(inputs)
    results = module(*(inputs[spec.name] for spec in module.manifest.inputs))
    actual = results if isinstance(results, tuple) else (results,)
    comparator = _Comparator(reference, inputs, tolerance)
    expected = reference.run(inputs)
    return list(map(comparator.compare_output, specs, reference.output_names, actual, expected, strict=True))


class _Comparator:
    """Samples rounding noise only for an output that exceeds the fp32 bound."""

    def __init__(self, reference: Reference, inputs: Arrays, tolerance: float | None) -> None:
        self._reference, self._inputs, self._tolerance = reference, inputs, tolerance
        self._runs: dict[Source, list[Arrays]] = {}

    def compare_output(self, spec: TensorSpec, name: str, actual: np.ndarray, expected: np.ndarray) -> ComparisonResult:
        bound, basis = (TOLERANCE, "fp32") if self._tolerance is None else (self._tolerance, "--tolerance")
        if expected.dtype.name in NARROW_DTYPES and actual.dtype == np.float32:
            with np.errstate(over="ignore"):
                actual = actual.astype(expected.dtype)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return ComparisonResult(spec, np.inf, bound, f"expected {expected.dtype}{list(expected.shape)}")
        is_integer, error = expected.dtype.kind in "biu", compute_relative_error(actual, expected)
        if is_integer:
            strict = ComparisonResult(spec, int(np.count_nonzero(actual != expected)), 0, "exact", is_count=True)
        else:
            strict = ComparisonResult(spec, error, bound, basis)
        if strict.passed:
            return strict

        sources = self._noisy_model.sources.get(name, Source(0))
        if is_integer and Source.DECISION in sources:
            return _compare_labels(spec, actual, expected, self._sample_results(name, expected, ~Source(0)))
        if is_integer and Source.QUANTIZER not in sources:
            return strict
        narrow_sources = sources & (Source.NARROW | Source.QUANTIZER)
        if narrow_sources and self._tolerance is None:
            basis, enabled = "quantization" if Source.QUANTIZER in sources else "16-bit or tf32 rounding", ~Source(0)
        elif Source.SIGMOID in sources:
            enabled = Source.SIGMOID
        else:
            enabled = Source(0)
        if enabled:
            spread = max(_measure_spread(sample, expected) for sample in self._sample_results(name, expected, enabled))
            if _MARGIN * spread > bound:
                bound, basis = _MARGIN * spread, "the reference's Sigmoid" if enabled == Source.SIGMOID else basis
        if error > bound and Source.DECISION in sources and not narrow_sources:
            is_tied = _find_jumps(expected, self._sample_results(name, expected, ~Source(0)))
            if tie_count := np.count_nonzero(is_tied):
                error = compute_relative_error(np.where(is_tied, expected, actual), expected)
                basis += f", without {tie_count} elements near ties"
        return ComparisonResult(spec, error, bound, basis)

    def _sample_results(self, name: str, expected: np.ndarray, enabled: Source) -> list[np.ndarray]:
        """Return `expected` with each sample's perturbation: the effect of the `enabled` noise on output `name`."""
        (baseline,) = (run[name] for run in self._run_noisy_model(Source(0)))
        samples = [run[name] for run in self._run_noisy_model(enabled)]
        if any(result.shape != expected.shape for result in (baseline, *samples)):
            return [expected]
        if expected.dtype.kind in "biu":
            return [np.where(sample == baseline, expected, sample) for sample in samples]
        with np.errstate(invalid="ignore"):
            changes = (sample.astype(np.float64) - baseline for sample in samples)
            return [expected + np.nan_to_num(change, posinf=0, neginf=0) for change in changes]

    def _run_noisy_model(self, enabled: Source) -> list[Arrays]:
        if enabled not in self._runs:
            names = self._reference.output_names
            feed = self._reference.make_feed(self._inputs) | NoisyModel.make_switches(enabled)
            self._runs[enabled] = [
                dict(zip(names, self._session(names, feed), strict=True))
                for _ in range(_SAMPLE_COUNT if enabled else 1)
            ]
        return self._runs[enabled]

    @cached_property
    def _noisy_model(self) -> NoisyModel:
        return NoisyModel(self._reference.model, self._reference.input_types, self._reference.settings.precision)

    @cached_property
    def _session(self) -> Session:
        return self._reference.create_session(self._noisy_model.model)


def _measure_spread(sample: np.ndarray, expected: np.ndarray) -> float:
    finite = np.isfinite(expected)
    return compute_relative_error(sample[finite], expected[finite])


def _find_jumps(expected: np.ndarray, samples: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mask of the elements that some sample moves across a discontinuity."""
    finite_values = np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)
    threshold = _MIN_JUMP * np.sqrt(np.mean(finite_values**2))
    with np.errstate(invalid="ignore"):
        return np.any([np.abs(sample - expected) > threshold for sample in samples], axis=0)


def _compare_labels(
    spec: TensorSpec, actual: np.ndarray, expected: np.ndarray, samples: Sequence[np.ndarray]
) -> ComparisonResult:
    """Count the elements of `actual` that match no sample. The tolerance derives from that count for each sample.

    The tolerance is 0 if the samples cover every outcome, as for a tie of two classes.
    """
    results = np.stack([expected, *samples]).reshape(len(samples) + 1, -1)
    error = int(np.count_nonzero((results != actual.ravel()).all(axis=0)))
    tied = results[:, (results != results[0]).any(axis=0)]
    max_count = max(int(np.count_nonzero((tied == row).sum(axis=0) == 1)) for row in tied)
    tolerance = min(_MARGIN * max_count, spec.elements - 1)
    return ComparisonResult(spec, error, tolerance, f"{tied.shape[1]} elements near ties", is_count=True)
