"""The cost model: its search, its lower bounds, its breakdown, and its use of tuning records."""

import pickle
from dataclasses import replace
from math import inf

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.lowering.algorithm_selection import AlgorithmSelector, Request
from stridec.lowering.problems import build_problems
from stridec.schedules.algorithm import Candidate, CandidateGroup, NotApplicableError, ScheduleConfig
from stridec.schedules.cost_model import Cost, CostModel
from support.tuning import make_convolution, make_job


class StubAlgorithm:
    def __init__(self, name, enumerate_candidates):
        self.name, self.enumerate_candidates = name, enumerate_candidates


def make_candidate(name, cycles):
    return Candidate(ScheduleConfig(name), Cost(cycles))


def make_problems(inputs, outputs, constants, **options):
    job = make_job(inputs, outputs, constants, **{"target": "x86-avx2"} | options)
    return list(build_problems(job.graph, job.backend.target, job.backend.options, job.cost_model))


def make_random_layer(rng):
    """A convolution after a ReLU, a pooling, or a gradient of the convolution."""
    size, kernel, stride = (int(rng.choice(values)) for values in ([5, 14, 57], [1, 3, 3, 5], [1, 1, 2, 4]))
    channels, filters = (int(rng.choice([3, 16, 40, 128])) for _ in range(2))
    groups, channels_last = channels if rng.random() < 0.25 else 1, bool(rng.random() < 0.7)
    x = te.placeholder((2, size, size, channels) if channels_last else (2, channels, size, size), name="x")
    w = te.placeholder((channels if groups > 1 else filters, channels // groups, kernel, kernel), name="w")
    window = {"stride": stride, "padding": kernel // 2, "channels_last": channels_last}
    y = ops.conv(ops.relu(x), w, groups=groups, **window)
    match rng.choice(["convolution", "convolution", "pooling", "gradient"]):
        case "convolution":
            return [x], y, {w: np.ones([int(extent) for extent in w.shape], "float32")}
        case "pooling":
            return [x], ops.max_pool(x, kernel, **window), {}
    dy = te.placeholder(y.shape, name="dy")
    return [x, w, dy], list(stridec.grad(y, [x, w], dy)), {}


def assert_bounds_hold(entries, min_cycles=0):
    for entry in entries:
        if isinstance(entry, Candidate):
            assert entry.cycles >= min_cycles, entry.config
            assert (
                min(entry.cost.compute, entry.cost.memory, entry.cost.overhead) >= -1e-9 * entry.cycles
                or entry.cycles == inf
            )
        elif entry.min_cycles < inf:
            assert_bounds_hold(entry.expand(), max(min_cycles, entry.min_cycles))


@pytest.mark.parametrize("seed", range(24))
def test_pruning_never_changes_the_winner(seed):
    target = ("x86-avx2", "x86-avx512", "raspberry-pi-5", "cuda-sm80")[seed % 4]
    threads = 1 if target.startswith("cuda") else 1 + seed % 3
    for problem in make_problems(*make_random_layer(np.random.default_rng(seed)), target=target, threads=threads):
        model, candidates = problem.cost_model, problem.cost_model.list_candidates(problem)
        assert model.rank_algorithms(problem).best == candidates[0]
        for name in {candidate.config.algorithm for candidate in candidates}:
            assert_bounds_hold(model.algorithms[name].enumerate_candidates(problem))


@pytest.fixture
def problem():
    return make_problems(*make_convolution())[-1]


def test_a_group_above_the_best_candidate_is_reported_by_its_bound_and_not_expanded(problem):
    def reject(_):
        raise NotApplicableError("no reason")

    model = CostModel(
        [
            StubAlgorithm("pruned", lambda _: [CandidateGroup(30, lambda: pytest.fail("the group was expanded"))]),
            StubAlgorithm("slow", lambda _: [CandidateGroup(1, lambda: [make_candidate("slow", 20)])]),
            StubAlgorithm("fast", lambda _: [make_candidate("fast", 10)]),
            StubAlgorithm("other", reject),
        ]
    )
    assert AlgorithmSelector(model).select_config(problem, Request()).format_lines() == [
        "fast(): the lowest estimate",
        "  fast: about 10 cycles, 1.00x",
        "  slow: about 20 cycles, 2.00x",
        "  pruned: at least 30 cycles, 3.00x",
        "  other does not apply: no reason",
    ]


def test_a_tie_goes_to_the_earlier_algorithm_even_if_it_is_deferred(problem):
    first = StubAlgorithm("first", lambda _: [CandidateGroup(10, lambda: [make_candidate("first", 10)])])
    second = StubAlgorithm("second", lambda _: [make_candidate("second", 10)])
    lines = AlgorithmSelector(CostModel([first, second])).select_config(problem, Request()).format_lines()
    assert lines[:2] == ["first(): the lowest estimate", "  first: about 10 cycles, 1.00x"]


def test_equal_problems_are_searched_once(problem):
    searched = []
    model = CostModel([StubAlgorithm("only", lambda problem: searched.append(problem) or [make_candidate("only", 1)])])
    two_threads = replace(problem, options=replace(problem.options, threads=2))
    for each in (problem, make_problems(*make_convolution())[-1], two_threads):
        model.estimate(each)
    assert [each.threads for each in searched] == [1, 2]


def test_the_cost_is_infinite_if_the_algorithm_does_not_apply(problem):
    assert problem.cost_model.estimate(problem, "scatter").cycles == inf


def test_a_record_of_a_subproblem_lowers_its_parent_but_not_the_untuned_baseline(problem):
    def lookup_record(subproblem, get_candidates):
        return (get_candidates()[1].config, 2.0) if subproblem.stage.name.endswith("/columns") else None

    untuned = problem.cost_model
    tuned = untuned.with_records(lookup_record)
    assert tuned.estimate(problem, "col2im").cycles < 0.9 * untuned.estimate(problem, "col2im").cycles
    assert tuned.list_candidates(problem) == untuned.list_candidates(problem)


def test_a_record_divides_the_estimate_by_its_speedup(problem):
    tuned = problem.cost_model.with_records(lambda _, get_candidates: (get_candidates()[1].config, 2.0))
    assert tuned.estimate(problem) == problem.cost_model.estimate(problem) * 0.5


def test_the_breakdown_names_the_bottleneck():
    x = te.placeholder((1 << 24,), name="x")
    (copy,), convolution = make_problems([x], ops.relu(x), {}), make_problems(*make_convolution(64, 28))[-1]
    copy_cost, convolution_cost = (each.cost_model.estimate(each) for each in (copy, convolution))
    assert copy_cost.memory > copy_cost.compute and convolution_cost.compute > convolution_cost.memory


def test_the_constants_come_from_the_target(problem):
    slow_start = replace(problem.target, costs=replace(problem.target.costs, kernel_start_cycles=1150))
    before, after = (
        problem.cost_model.estimate(each, "general") for each in (problem, replace(problem, target=slow_start))
    )
    assert (before.overhead, after.overhead, after.compute) == (150, 1150, pytest.approx(before.compute))


def test_a_decision_is_a_small_picklable_value(problem):
    decision = AlgorithmSelector(problem.cost_model).select_config(problem, Request())
    assert pickle.loads(data := pickle.dumps(decision)) == decision and len(data) < 4000
