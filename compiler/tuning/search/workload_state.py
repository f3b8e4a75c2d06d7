"""The search state of one workload. It is derived from the records, so a search can resume."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import log
from statistics import median

from stridec.schedules.algorithm import ScheduleConfig
from stridec.tuning.measurement.results import MIN_SPEEDUP
from stridec.tuning.records.lookup import compute_baseline_digest, find_matching_choice
from stridec.tuning.records.store import FAULT_OUTCOMES, SELECTABLE_OUTCOMES, Record, RecordStore
from stridec.tuning.search.surrogate import Surrogate
from stridec.tuning.search.workloads import Workload

_MAX_ESTIMATE_RATIO = 2.5  # candidates estimated above this multiple of the lowest estimate are pruned
_MAX_TRIALS = 3  # for a candidate that appears faster than the incumbent but is unconfirmed
_TYPICAL_GAIN = 0.05  # of a winner


class WorkloadSearchState:
    """Candidates are identified by their index in `choices`. Index 0 is the cost model's choice."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        max_cycles = _MAX_ESTIMATE_RATIO * workload.candidates[0].cycles
        viable = [candidate for candidate in workload.candidates if candidate.cycles <= max_cycles]
        self.choices = [candidate.config for candidate in viable]
        self.surrogate = Surrogate(viable)
        self.incumbent, self.speedup = 0, 1.0
        self.untuned_seconds = self.best_seconds = 0.0  # the latter is the incumbent's; 0 until measured
        self.trial_counts: Counter[int] = Counter()  # per candidate, in this run
        self.failed: set[int] = set()
        self._indices: dict[ScheduleConfig | None, int] = {config: index for index, config in enumerate(self.choices)}
        self._matches: dict[int, int | None] = {}
        self._speedups: dict[int, list[float]] = {}

    @property
    def tuned_seconds(self) -> float:
        return self.untuned_seconds / self.speedup

    @property
    def has_failed_baseline(self) -> bool:
        """Whether the reference or the incumbent has failed, so that no comparison is valid."""
        return not self.failed.isdisjoint({0, self.incumbent})

    def _find_index(self, record: Record) -> int | None:
        if id(record) not in self._matches:  # `RecordStore` keeps each one alive
            self._matches[id(record)] = self._indices.get(find_matching_choice(record, self.workload.candidates))
        return self._matches[id(record)]

    def load_records(self, records: RecordStore) -> None:
        baseline, winners, times = compute_baseline_digest(self.workload.candidates), [], []
        faulty, self._speedups = set(), defaultdict(list)
        for record in records[self.workload.key]:
            if (index := self._find_index(record)) is None:
                continue
            if record.outcome in FAULT_OUTCOMES:
                faulty.add(index)
            elif not record.speedup:  # a timeout, which may be due to the machine
                self.failed |= {index} if self.trial_counts[index] else set()
            elif record.baseline == baseline:
                self._speedups[index].append(record.speedup)
                times.append((index, record.microseconds / 1e6, record.speedup))
                winners += [(record.speedup, index)] * (record.outcome in SELECTABLE_OUTCOMES)
        self.failed |= faulty
        self.speedup, self.incumbent = max((winner for winner in winners if winner[1] not in faulty), default=(1, 0))
        self.untuned_seconds = median([seconds * speedup for _, seconds, speedup in times] or [0])
        self.best_seconds = min((seconds for index, seconds, _ in times if index == self.incumbent), default=0)
        self.surrogate.measured = {index: -median(map(log, speedups)) for index, speedups in self._speedups.items()}

    def select_challengers(
        self, count: int, costs: Sequence[float], pending: list[int], current_choice: ScheduleConfig
    ) -> dict[int, float]:
        """Return the next candidates to measure, with their expected savings as fractions of the incumbent's time."""
        if self.has_failed_baseline:
            return {}
        best, measured = -log(self.speedup), self.surrogate.measured
        unavailable = {0, self.incumbent, *pending, *self.failed}
        gains = {}
        # A winner over an earlier baseline must be in the first trial, whose records will supersede its own.
        previous_winner = self._indices.get(current_choice, 0)
        if previous_winner not in {*unavailable, *measured} and not self.trial_counts[previous_winner]:
            gains[previous_winner] = _TYPICAL_GAIN
        unconfirmed = [
            index
            for index, time in measured.items()
            if time < best - log(MIN_SPEEDUP)
            and max(len(self._speedups[index]), self.trial_counts[index]) < _MAX_TRIALS
            and index not in unavailable
        ]
        if unconfirmed:
            retry_index = min(unconfirmed, key=measured.__getitem__)
            gains[retry_index] = (best - measured[retry_index]) / 2
        excluded = unavailable | self.trial_counts.keys()
        return gains | self.surrogate.propose_candidates(count - len(gains), best, costs, excluded, [*pending, *gains])
