"""How tuning records select schedules during compilation."""

from dataclasses import replace

import numpy as np
import pytest

import stridec
from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.targets import NAMED_CPUS
from stridec.tuning.records.lookup import compute_record_key, find_fastest_choice
from stridec.tuning.records.store import RecordStore
from stridec.tuning.search.workloads import find_workloads
from support.tuning import make_convolution, make_job, make_record


@pytest.fixture(scope="module")
def workload():
    job = make_job(*make_convolution())
    return next(
        workload
        for workload in find_workloads(job, AlgorithmSelector(job.cost_model))
        if workload.problem.stage.reduction
    )


def get_last_choice(workload, algorithm):
    return [candidate.config for candidate in workload.candidates if candidate.config.algorithm == algorithm][-1]


def look_up_choice(workload, *records):
    store = RecordStore()
    store.add(records)
    result = find_fastest_choice(store, workload.problem, workload.candidates)
    return result and result[0]


def build_with_records(path, records, **options):
    path.write_bytes(b"".join(record.to_json_line() for record in records))
    inputs, output, constants = make_convolution()
    return stridec.build(inputs, output, constants=constants, records=path, **{"threads": 1} | options)


def test_lookup_selects_the_fastest_confirmed_winner(workload):
    untuned, good, better, unconfirmed = (candidate.config for candidate in workload.candidates[:4])
    records = [
        make_record(workload, untuned, 1, "untuned"),
        make_record(workload, good, 1.1),
        make_record(workload, better, 1.2),
        make_record(workload, unconfirmed, 1.3, "lost"),
    ]
    assert look_up_choice(workload, *records) == better
    assert look_up_choice(workload, *records, make_record(workload, better, 0, "crashed")) == good


def test_lookup_returns_only_current_candidates(workload):
    untuned, choice = (
        make_record(workload, workload.candidates[0].config, 1, "untuned"),
        get_last_choice(workload, "im2col"),
    )
    for change in ({"algorithm": "retired"}, {"rows": 1000}, {"rows": "six"}, {"rows": [6]}, {"retired": 3}):
        stale = make_record(workload, vars(choice) | change)
        assert look_up_choice(workload, untuned, stale) == workload.candidates[0].config
    partial_match = look_up_choice(
        workload, untuned, make_record(workload, {"algorithm": "im2col", "rows": choice.rows})
    )
    assert (partial_match.algorithm, partial_match.rows) == ("im2col", choice.rows)


def test_a_winner_over_an_earlier_baseline_applies_until_superseded(workload):
    untuned = workload.candidates[0].config
    other = next(
        candidate.config for candidate in workload.candidates if candidate.config.algorithm != untuned.algorithm
    )
    winner = make_record(workload, other, baseline="earlier")
    loser = make_record(workload, get_last_choice(workload, untuned.algorithm), 0.5, "lost", baseline="earlier")
    assert look_up_choice(workload, winner) is None  # it was never compared with the algorithm that is now preferred
    assert look_up_choice(workload, winner, loser) == other
    assert look_up_choice(workload, winner, loser, make_record(workload, untuned, 1, "untuned")) == untuned


def test_records_are_keyed_by_workload_target_and_threads(workload):
    problem, host = workload.problem, workload.problem.target
    others = [
        replace(problem, options=replace(problem.options, threads=2)),
        replace(problem, target=NAMED_CPUS["cortex-a76"]),
        replace(problem, target=replace(host, l2_bytes=host.l2_bytes * 2)),  # another machine's "native"
        replace(problem, constants=frozenset()),
    ]
    assert len({compute_record_key(variant) for variant in (problem, *others)}) == 5
    assert compute_record_key(replace(problem, target=replace(host, cores=64))) == workload.key


def test_the_same_records_in_any_order_give_the_same_bytes(workload, tmp_path):
    tied = [make_record(workload, get_last_choice(workload, name)) for name in ("im2col", "indirect")]
    records = [make_record(workload, workload.candidates[0].config, 1, "untuned"), *tied]
    modules = [build_with_records(tmp_path / "records", order) for order in (records, records[::-1] * 2)]
    exports = []
    for index, module in enumerate(modules):
        module.export(tmp_path / str(index))
        exports.append({file.name: file.read_bytes() for file in (tmp_path / str(index)).iterdir()})
    assert exports[0] == exports[1]

    untuned_module, x = (
        build_with_records(tmp_path / "records", []),
        np.random.default_rng(0).random((1, 8, 8, 16), "float32"),
    )
    assert "tuned, 2.00x" in modules[0].explain() and "records apply to 0 of" in untuned_module.explain()
    assert modules[0].code.objects != untuned_module.code.objects
    np.testing.assert_allclose(modules[0](x), untuned_module(x), atol=1e-4)


def test_a_user_override_takes_precedence_over_a_record(workload, tmp_path):
    records = [make_record(workload, workload.candidates[0].config, 1, "untuned")]
    records.append(make_record(workload, get_last_choice(workload, "im2col")))
    assert "   indirect(" in build_with_records(tmp_path / "records", records, algorithm="indirect").explain()
    with pytest.raises(stridec.Error, match="cannot compute"):
        build_with_records(tmp_path / "records", records, choices={"relu": {"algorithm": "direct", "orientation": 9}})


@pytest.mark.parametrize(
    "options",
    [{"tune": -1}, {"tune": True}, {"tune": "60"}, {"tune": float("nan")}, {"records": 3}, {"records": "missing"}],
)
def test_invalid_tune_and_records_options_are_rejected(options):
    inputs, output, constants = make_convolution()
    with pytest.raises(stridec.Error, match=next(iter(options))):
        stridec.build(inputs, output, constants=constants, **options)
