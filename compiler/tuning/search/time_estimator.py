"""Estimates the tuner's compile and measurement times, from defaults refined by observations."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, median

from stridec.tuning.measurement.bundle import plan_repeats
from stridec.tuning.search.workload_state import WorkloadSearchState

_SECONDS_PER_CYCLE = 1 / 3e9
_COMPILE_SECONDS = 0.3
_OVERHEAD_SECONDS = 0.05  # per candidate, for linking and starting processes


class TuningTimeEstimator:
    def __init__(self) -> None:
        self._build_seconds: dict[Hashable, list[float]] = defaultdict(list)
        self._seconds_per_cycle = _SECONDS_PER_CYCLE
        self._observed = self._predicted = 0.5  # measurement seconds; a prior that observations soon outweigh

    def calibrate(self, states: Sequence[WorkloadSearchState]) -> None:
        timed = [state for state in states if state.untuned_seconds]
        rates = [state.untuned_seconds / state.workload.candidates[0].cycles for state in timed]
        self._seconds_per_cycle = median(rates or [_SECONDS_PER_CYCLE])

    def estimate_run(self, state: WorkloadSearchState) -> float:
        """Estimate the seconds of one run of the incumbent."""
        estimate = state.workload.candidates[0].cycles * self._seconds_per_cycle
        return (state.untuned_seconds or estimate) / state.speedup

    def estimate_build(self, state: WorkloadSearchState, index: int) -> float:
        """Estimate the seconds to compile candidate `index`, from the most similar earlier builds."""
        histories = (self._build_seconds[key] for key in _list_history_keys(state, index))
        return fmean(next(filter(None, histories), [_COMPILE_SECONDS]))

    def record_build(self, state: WorkloadSearchState, index: int, seconds: float) -> None:
        for key in _list_history_keys(state, index):
            self._build_seconds[key].append(seconds)

    def estimate_measurement(self, state: WorkloadSearchState) -> float:
        """Estimate the seconds for one candidate's check and two measurements."""
        repeat_count, seconds = plan_repeats(state.workload, self.estimate_run(state))
        return (_OVERHEAD_SECONDS + 2 * (repeat_count + 1) * seconds) * self._observed / self._predicted

    def record_measurements(self, expected: float, seconds: float) -> None:
        self._predicted = self._predicted / 2 + expected * self._predicted / self._observed
        self._observed = self._observed / 2 + seconds


def _list_history_keys(state: WorkloadSearchState, index: int) -> list[Hashable]:
    algorithm = state.choices[index].algorithm
    return [(state, algorithm), algorithm, None]
