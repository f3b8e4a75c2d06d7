"""Trial outcomes for synthetic timings."""

import json
import struct

import numpy as np
import pytest

from stridec import Error
from stridec.tuning.measurement.results import TrialMetadata, read_results
from stridec.tuning.records.store import RecordKey

EXACT_CHECK = f"0 {struct.pack('<2f', 0, 1).hex(' ')}"


def format_output(first, second, speedup=1.0, best=0, checks=None):
    """Format a trial's output. `first` and `second` are times by candidate and repeat, each after a cache flush."""
    count = len(checks or first)
    choices = [{"algorithm": "a", "number": index} for index in range(count)]
    plan = TrialMetadata(RecordKey("w", "t", 1), "layer", "b", speedup, best, 2e-5, choices, [(2, 1)] * count)
    lines = [f"trial {plan.to_json()}", *(f"check {check}" for check in checks or [EXACT_CHECK] * count)]
    for measurement in (first, second):
        steps = [[seconds for time in repeat for seconds in (9, time)] for repeat in zip(*measurement, strict=True)]
        lines.append(f"race 0 {json.dumps({'threads': 1, 'steps': steps})}")
    return "\n".join(lines) + "\n"


def parse_outcomes(text):
    (records,) = read_results(text)
    return {record.choice["number"]: (record.outcome, record.speedup) for record in records}


def constant_times(*times):
    return [[time] * 10 for time in times]


def test_winner_speedup_is_its_slower_measurement_times_the_incumbent_speedup():
    text = format_output(constant_times(1, 0.7, 0.9), constant_times(1, 0.8, 0.9), speedup=2)
    assert parse_outcomes(text) == {1: ("won", 2.5), 2: ("lost", 2.2222)}


def test_a_speedup_in_only_the_first_measurement_is_rejected():
    assert parse_outcomes(format_output(constant_times(1, 0.5), constant_times(1, 1)))[1][0] == "lost"


def test_common_drift_does_not_mask_a_speedup():
    drift = np.linspace(1, 1.3, 10)
    assert parse_outcomes(format_output([drift, drift / 1.02], [drift, drift / 1.02])) == {
        0: ("untuned", 1),
        1: ("won", 1.02),
    }


def test_preemption_of_the_incumbent_in_every_repeat_yields_no_winner():
    measurement = [[4.0] * 10, [1.1] * 8 + [4.1] * 2]
    assert [parse_outcomes(format_output(measurement, measurement, best=best))[1][0] for best in (0, 1, 4)] == [
        "lost",
        "lost",
        "won",
    ]
    assert parse_outcomes(format_output(measurement, [[1.0] + [4.0] * 9, measurement[1]], best=4))[1] == (
        "lost",
        0.9091,
    )
    short_times = (np.array(measurement) * 1e-5).tolist()
    assert parse_outcomes(format_output(short_times, short_times))[1][0] == "won"


def test_a_slower_kernel_seldom_wins_through_noise():
    rng = np.random.default_rng(0)
    means = np.array([[1], [1.03], [1.03], [1.03], [1.03]])
    trials = (means * rng.lognormal(0, 0.03, (200, 2, 5, 5))).tolist()
    assert sum("won" in str(parse_outcomes(format_output(*trial))) for trial in trials) <= 8


def test_times_map_to_the_correct_candidates_when_one_crashes():
    text = format_output(constant_times(1, 0.5), constant_times(1, 0.5), checks=[EXACT_CHECK, "139", EXACT_CHECK])
    assert parse_outcomes(text) == {0: ("untuned", 1), 1: ("crashed", 0), 2: ("won", 2)}


def test_truncated_output_yields_only_complete_trials():
    trial = format_output(constant_times(1, 0.5), constant_times(1, 0.5))
    for length in range(len(trial) - 1):
        assert len(list(read_results(f"a login banner\n{trial}{trial[:length]}"))) == 1


@pytest.mark.parametrize(("status", "message"), [("3", "lacks instructions"), ("126", "126"), ("137", "137")])
def test_a_machine_failure_is_not_recorded_as_a_kernel_fault(status, message):
    with pytest.raises(Error, match=message):
        parse_outcomes(format_output(constant_times(1), constant_times(1), checks=[EXACT_CHECK, status]))


def test_modified_results_are_rejected():
    with pytest.raises(Error, match="not the unmodified output"):
        parse_outcomes(format_output(constant_times(1, 1), constant_times(1, 1)).replace('"laps"', '"lapse"'))
