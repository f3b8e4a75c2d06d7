"""Fits the CPU cost model's constants to this machine, and prints predicted against measured cycles.

python benchmarks/fit_cost_model.py [--layers 16] [--configs 4] [--threads 1] [--seed 0]

It times random layers under several configs each. Gauss-Newton steps then minimize the logarithmic error, with a prior
that keeps each constant near the target's value unless the measurements determine it. Run it on an idle machine.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby, islice, zip_longest
from typing import Any

import click
import harness
import numpy as np
from scipy.optimize import approx_fprime, least_squares
from tvm import te

import stridec
from stridec import ops, targets
from stridec.diagnostics.roofline import measure_peak_flops
from stridec.schedules.algorithm import Candidate, CandidateGroup, Problem, ScheduleConfig
from stridec.schedules.cost_model import CostModel
from stridec.targets.cpu.description import Cpu

_BANDWIDTHS = ("l2_bytes_per_cycle", "l3_bytes_per_cycle", "memory_bytes_per_cycle")
_UNFITTED = ("usable_cache_fraction", "shuffle_cycles")  # a threshold, which has no gradient, and a table
_MAX_COST_RATIO = 3  # costlier candidates do not affect any decision
_MAX_MULTIPLY_ADDS = 4e8
_NOISE = 0.1  # the expected error of a sample's logarithm
_PRIOR_STD = 0.5  # of a constant's logarithm

type TreePath = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int
    groups: int
    follows_relu: bool

    def __str__(self) -> str:
        shape = f"{self.size}² {self.channels}→{self.filters} {self.kernel}x{self.kernel}/{self.stride}"
        return shape + " depthwise" * (self.groups > 1) + " after ReLU" * self.follows_relu


@dataclass(frozen=True)
class Sample:
    layer: Layer
    problems: list[Problem]  # of the layer's stages; the last is the convolution
    config: ScheduleConfig
    path: TreePath  # of `config`, among its algorithm's nested groups of candidates
    predicted: float  # with the target's constants
    measured: float


def generate_layers(rng: np.random.Generator) -> Iterator[Layer]:
    while True:
        size, kernel = int(rng.choice([7, 14, 28, 56, 112])), int(rng.choice([1, 1, 1, 3, 3, 3, 5, 11]))
        channels, filters = (8 * int(2 ** rng.uniform(1, 7)) for _ in range(2))
        groups = channels if kernel > 1 and rng.random() < 0.3 else 1
        filters, stride = channels if groups > 1 else filters, int(rng.choice([1, 1, 2]))
        multiply_adds = (size // stride * kernel) ** 2 * channels * filters / groups
        if kernel < size and _MAX_MULTIPLY_ADDS / 400 < multiply_adds < _MAX_MULTIPLY_ADDS:
            yield Layer(size, channels, filters, kernel, stride, groups, bool(groups == 1 and rng.random() < 0.4))


def enumerate_paths(entries: Iterable[Any], path: TreePath = ()) -> Iterator[tuple[Candidate, TreePath]]:
    for index, entry in enumerate(entries):
        if isinstance(entry, Candidate):
            yield entry, (*path, index)
        elif entry.min_cycles < np.inf:  # the others differ in a field that is not modelled
            yield from enumerate_paths(entry.expand(), (*path, index))


def sample_candidates(problem: Problem, count: int, rng: np.random.Generator) -> list[tuple[Candidate, TreePath]]:
    """Return `count` random candidates among the cheaper ones, of as many algorithms as possible."""
    candidates = problem.cost_model.list_candidates(problem)
    max_cycles, by_algorithm = _MAX_COST_RATIO * candidates[0].cycles, []
    for name in dict.fromkeys(candidate.config.algorithm for candidate in candidates if candidate.cycles < max_cycles):
        entries = enumerate_paths(problem.cost_model.algorithms[name].enumerate_candidates(problem))
        viable = [(candidate, path) for candidate, path in entries if candidate.cycles < max_cycles]
        by_algorithm.append([viable[index] for index in rng.permutation(len(viable))])
    return [entry for entries in zip_longest(*by_algorithm) for entry in entries if entry][:count]


def measure_layer(layer: Layer, count: int, threads: int, hertz: float, rng: np.random.Generator) -> Iterator[Sample]:
    image = rng.standard_normal((1, layer.size, layer.size, layer.channels), "f")
    weights = rng.standard_normal((layer.filters, layer.channels // layer.groups, layer.kernel, layer.kernel), "f")
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    window = {"stride": layer.stride, "padding": layer.kernel // 2, "groups": layer.groups}
    y = ops.conv(ops.relu(x) if layer.follows_relu else x, w, channels_last=True, **window)
    build = partial(stridec.build, [x], y, constants={w: weights}, threads=threads)
    reference = build(algorithm="direct")  # its last call for each stage has the stage's own problem
    problems = list({call.stage_index: call.problem for call in reference.report.calls}.values())
    other_cycles = sum(problem.cost_model.estimate(problem).cycles for problem in problems[:-1])
    chosen, expected, calls = sample_candidates(problems[-1], count, rng), reference(image), {}
    for candidate, _ in chosen:
        module = build(choices={y: asdict(candidate.config)})
        harness.check_error(f"{layer}, {candidate.config}", output := module(image), expected)
        calls[str(candidate.config)] = partial(module, image, out=output)
    seconds = harness.time_interleaved(calls, repeats=5, seconds=0.02).values()
    for (candidate, path), time in zip(chosen, seconds, strict=True):
        yield Sample(layer, problems, candidate.config, path, other_cycles + candidate.cycles, time * hertz)


def predict_cycles(samples: list[Sample], constants: dict[str, float]) -> np.ndarray:
    """Return each sample's cycles with `constants`. A config that is no longer enumerated keeps its prediction."""
    problem = samples[0].problems[0]
    costs = replace(problem.target.costs, **{name: constants[name] for name in constants if name not in _BANDWIDTHS})
    cpu = replace(problem.target, costs=costs, **{name: constants[name] for name in _BANDWIDTHS})
    model, predictions = CostModel(problem.cost_model.algorithms.values()), []
    for _, group in groupby(samples, lambda sample: id(sample.problems)):
        layer_samples = list(group)
        *others, convolution = (replace(each, target=cpu, cost_model=model) for each in layer_samples[0].problems)
        for sample in layer_samples:
            entry: Any = CandidateGroup(
                0, partial(model.algorithms[sample.config.algorithm].enumerate_candidates, convolution)
            )
            for index in sample.path:
                entry = dict(enumerate(entry.expand())).get(index) if isinstance(entry, CandidateGroup) else None
            is_found = isinstance(entry, Candidate) and entry.config == sample.config
            other_cycles = sum(model.estimate(other).cycles for other in others)
            predictions.append(other_cycles + entry.cycles if is_found else sample.predicted)
    return np.array(predictions)


def fit_constants(samples: list[Sample], initial: dict[str, float], step_count: int) -> dict[str, float | None]:
    """Return the fitted constants, or None for one on which no sample depends."""
    measured, prior = np.log([sample.measured for sample in samples]), np.log(list(initial.values()))
    lower = np.array([0 if name.endswith("slowdown") else -np.inf for name in initial])
    upper = np.array([0 if name.endswith(("efficiency", "fraction")) else np.inf for name in initial])

    def compute_errors(logs: np.ndarray) -> np.ndarray:
        return np.log(predict_cycles(samples, dict(zip(initial, np.exp(logs).tolist(), strict=True)))) - measured

    def take_step(start: np.ndarray, errors: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        def compute_residuals(logs: np.ndarray) -> np.ndarray:
            return np.concatenate([(errors + jacobian @ (logs - start)) / _NOISE, (logs - prior) / _PRIOR_STD])

        bounds = np.maximum(start - 1, lower), np.minimum(start + 1, upper)
        return least_squares(compute_residuals, start, bounds=bounds, loss="soft_l1").x

    logs = prior
    for _ in range(step_count):
        jacobian = approx_fprime(logs, compute_errors, 1e-4)
        logs = take_step(logs, compute_errors(logs), jacobian)
    fitted = zip(initial, np.exp(logs).tolist(), jacobian.any(axis=0), strict=True)
    return {name: value if is_used else None for name, value, is_used in fitted}


def format_errors(samples: list[Sample], predicted: np.ndarray) -> str:
    """Summarize the error, and the regret: how much slower each layer's predicted best is than its measured best."""
    measured = np.array([sample.measured for sample in samples])
    layers = [[index for index, _ in group] for _, group in groupby(enumerate(samples), lambda item: item[1].layer)]
    regrets = [measured[indices][predicted[indices].argmin()] / measured[indices].min() for indices in layers]
    error = np.exp(np.median(np.abs(np.log(predicted / measured)))) - 1
    return f"median error {error:.0%}, mean regret {np.mean(regrets) - 1:.1%}"


def get_constants(cpu: Cpu) -> dict[str, float]:
    costs = {name: value for name, value in asdict(cpu.costs).items() if name not in _UNFITTED}
    return {name: getattr(cpu, name) for name in _BANDWIDTHS} | costs


@click.command(context_settings={"show_default": True})
@click.option("--layers", "layer_count", type=click.IntRange(1), default=16)
@click.option("--configs", "config_count", type=click.IntRange(1), default=4, help="For each layer.")
@click.option("--steps", "step_count", type=click.IntRange(1), default=2, help="Gauss-Newton steps.")
@click.option("--threads", type=click.IntRange(1), default=1, help="Above 1, barrier_cycles is fitted too.")
@click.option("--seed", type=click.IntRange(0), default=0)
def main(layer_count: int, config_count: int, step_count: int, threads: int, seed: int) -> None:
    cpu, rng = targets.find_target("native"), np.random.default_rng(seed)
    hertz = measure_peak_flops("native") / (2 * cpu.vector_bytes / 4 * cpu.fmas_per_cycle)
    print(f"{harness.describe_machine()}, which implies {hertz / 1e9:.2f} GHz\n")
    layers = list(islice(generate_layers(rng), layer_count))
    samples = [sample for layer in layers for sample in measure_layer(layer, config_count, threads, hertz, rng)]
    initial = get_constants(cpu)
    fitted = fit_constants(samples, initial, step_count)
    refitted = predict_cycles(samples, {name: fitted[name] or value for name, value in initial.items()})

    harness.print_header("Layer", "Algorithm", "Measured cycles", "Predicted", "Predicted after the fit")
    for sample, cycles in zip(samples, refitted, strict=True):
        cells = (f"{value:,.0f} ({value / sample.measured:.2f}x)" for value in (sample.predicted, cycles))
        harness.print_row([sample.layer, sample.config.algorithm, f"{sample.measured:,.0f}", *cells])
    print(f"\nTarget's constants: {format_errors(samples, np.array([sample.predicted for sample in samples]))}")
    print(f"Fitted constants, on the same samples: {format_errors(samples, refitted)}\n")
    harness.print_header("Constant", "Target", "Fitted")
    for name, value in fitted.items():
        harness.print_row([name, f"{initial[name]:g}", f"{value:.4g}" if value else "no sample depends on it"])


if __name__ == "__main__":
    main()
