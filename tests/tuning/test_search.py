"""Searches that compile and run kernels. The budgets are large enough to exhaust each small search space."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops
from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.lowering.scheduling import schedule_graph
from stridec.passes.manager import PassContext
from stridec.schedules.cost_model import CostModel
from stridec.tuning import session
from stridec.tuning.measurement import bundle
from stridec.tuning.measurement.executors import SingleHostExecutor
from stridec.tuning.records.lookup import find_fastest_choice
from stridec.tuning.records.store import RecordStore
from stridec.tuning.search.workloads import find_workloads, lower_variant
from support.tuning import (
    TwoCandidateAlgorithm,
    collect_outcomes,
    make_convolution,
    make_job,
    make_mock_job,
    make_record,
)

BUDGET_SECONDS = 600


def list_workloads(job):
    return find_workloads(job, AlgorithmSelector(job.cost_model))


def test_faults_are_reported_and_the_search_continues(caplog, monkeypatch):
    monkeypatch.setattr(bundle, "_MIN_TIMEOUT", 2)
    faults = {
        "one wrong element": "wrong",
        "imprecise": "wrong",
        "nan": "wrong",
        "crashes": "crashed",
        "hangs": "timed out",
    }
    job, records = make_mock_job("slow", *faults, "does not compile", "fast"), RecordStore()
    summary = session.tune(job, records, BUDGET_SECONDS)
    (workload,) = list_workloads(job)
    expected = {"slow": "untuned", "fast": "won"} | faults
    assert collect_outcomes(records, workload) == {behavior: {outcome} for behavior, outcome in expected.items()}
    assert find_fastest_choice(records, workload.problem, workload.candidates)[0].manner == "fast"
    for behavior in (*faults, "does not compile"):
        assert sum("COMPILER BUG" in line and behavior in line for line in caplog.messages) == 1
    assert summary.tuned_seconds < summary.untuned_seconds


def test_a_crashing_reference_ends_the_search_without_excluding_other_candidates(caplog):
    job, records = make_mock_job("crashes", "fast", "slow"), RecordStore()
    session.tune(job, records, BUDGET_SECONDS)
    assert collect_outcomes(records, *list_workloads(job)) == {"crashes": {"crashed"}} and "SIGSEGV" in caplog.text


def test_an_interrupt_keeps_finished_trials_and_a_second_run_resumes(tmp_path, monkeypatch):
    job, path, measure = make_mock_job("fast", *["slow"] * 6), tmp_path / "records", SingleHostExecutor.measure

    def measure_then_interrupt(executor, bundle):
        yield from islice(measure(executor, bundle), 1)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SingleHostExecutor, "measure", measure_then_interrupt)
        session.tune(job, RecordStore(path, writable=True), BUDGET_SECONDS)
    before = path.read_text()
    assert before.count('"lost"') == 4
    assert [
        session.tune(job, RecordStore(path, writable=True), BUDGET_SECONDS).measured_candidates for _ in range(2)
    ] == [2, 0]
    assert path.read_text().startswith(before) and '"won"' not in path.read_text()


def test_a_winner_over_an_earlier_baseline_is_measured_first(monkeypatch):
    job, records = make_mock_job(*["slow"] * 12, "fast"), RecordStore()
    (workload,) = list_workloads(job)
    records.add([make_record(workload, workload.candidates[-1].config, baseline="earlier")])

    def assert_and_interrupt(trials, *_):
        assert trials[0].variants[1].config.manner == "fast"
        raise KeyboardInterrupt

    monkeypatch.setattr("stridec.tuning.search.rounds.write_bundle", assert_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        session.tune(job, records, 8)


def test_the_layer_with_the_highest_expected_gain_is_planned_first(monkeypatch):
    (small,), small_output, weights = make_convolution(16, 4)
    (large,), large_output, large_weights = make_convolution(16, 32)

    def assert_and_interrupt(search, plans, *_):
        assert plans[0].state.workload.problem.stage.output.shape[1] == 32
        raise KeyboardInterrupt

    monkeypatch.setattr("stridec.tuning.search.rounds.Search._compile_plans", assert_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        session.tune(
            make_job([small, large], [small_output, large_output], weights | large_weights, algorithm="direct"),
            RecordStore(),
            8,
        )


def make_residual_network():
    x = y = te.placeholder((1, 6, 6, 8), name="x")
    weights = [te.placeholder((8, 8, 3, 3), name="w") for _ in range(5)]
    for w in weights:
        y = ops.relu(topi.add(ops.conv(y, w, padding=1, channels_last=True), y))
    return [x], y, {w: np.ones((8, 8, 3, 3), "float32") for w in weights}


def test_equal_layers_are_one_workload():
    counts = [workload.count for workload in list_workloads(make_job(*make_residual_network(), algorithm="direct"))]
    assert sum(counts) >= 5 and max(counts) >= 3


def make_backward_pass():
    x, w = te.placeholder((2, 6, 6, 8), name="x"), te.placeholder((8, 8, 3, 3), name="w")
    y = ops.conv(x, w, padding=1, channels_last=True)
    dy = te.placeholder(y.shape, name="dy")
    return [x, w, dy], stridec.grad(y, [x, w], dy), {}


@pytest.mark.parametrize("network", [make_residual_network, make_backward_pass])
@pytest.mark.parametrize("algorithm", ["auto", "indirect", "col2im"])
def test_the_tuner_and_the_compiler_lower_the_same_kernels(network, algorithm):
    job = make_job(*network(), algorithm=algorithm)
    selector = AlgorithmSelector(job.cost_model)
    calls = schedule_graph(job.graph, PassContext(job.backend.target, job.backend.options, selector, job.request)).calls
    seen = [
        call.function_key[:2]
        for workload in find_workloads(job, selector)
        for call in lower_variant(
            selector, workload.problem, selector.select_config(workload.problem, workload.request).config
        ).calls
        * (0 if workload.is_subproblem else workload.count)
    ]
    assert sorted(seen, key=str) == sorted(((c.problem.signature, c.decision.config) for c in calls), key=str)


@pytest.mark.parametrize("network", [make_convolution, make_backward_pass])
def test_every_algorithm_passes_the_check_forward_and_backward(network, caplog):
    job, records = make_job(*network()), RecordStore()
    job = replace(job, cost_model=CostModel(map(TwoCandidateAlgorithm, job.cost_model.algorithms.values())))
    summary = session.tune(job, records, BUDGET_SECONDS)
    assert not caplog.messages and not summary.unmeasured_layers
    assert all(len(layer.surrogate.measured) == len(layer.choices) for layer in summary.layers)
    tried = {record.choice["algorithm"] for workload in list_workloads(job) for record in records[workload.key]}
    assert tried >= {"direct", "indirect", "im2col"}


def test_an_in_place_layer_is_checked_and_measured_with_cache_flushing(caplog):
    job = make_job(*make_residual_network(), algorithm="indirect")
    job = replace(job, cost_model=CostModel(map(TwoCandidateAlgorithm, job.cost_model.algorithms.values())))
    assert all(workload.other_bytes > 4 * 8 * 8 * 9 * 4 for workload in list_workloads(job))
    assert any(workload.warm_tensors for workload in list_workloads(job))
    assert session.tune(job, RecordStore(), BUDGET_SECONDS).measured_candidates and not caplog.messages


def test_tuning_from_build_gives_the_module_that_its_records_give(tmp_path):
    inputs, output, constants = make_convolution()
    options = {"constants": constants, "records": tmp_path / "records", "threads": 2}
    tuned, rebuilt = stridec.build(inputs, output, tune=3, **options), stridec.build(inputs, output, **options)
    assert tuned.explain() == rebuilt.explain() and tuned.code.objects == rebuilt.code.objects


def test_another_architecture_is_never_timed_under_an_emulator():
    inputs, output, constants = make_convolution()
    with pytest.raises(stridec.Error, match="--on ssh://HOST or --export"):
        stridec.build(inputs, output, constants=constants, target="armv7-neon", tune=1)
