"""The search loop. Each round plans trials, compiles them on all cores, then measures them sequentially."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.targets.execution import processes
from stridec.targets.platforms import HOST
from stridec.tuning.measurement.bundle import write_bundle
from stridec.tuning.measurement.executors import MeasurementExecutor
from stridec.tuning.measurement.results import read_results, report_bug
from stridec.tuning.measurement.trial import Trial
from stridec.tuning.records.store import RecordStore
from stridec.tuning.search.kernel_builder import KernelBuilder
from stridec.tuning.search.surrogate import fit_shared_correction
from stridec.tuning.search.time_estimator import TuningTimeEstimator
from stridec.tuning.search.workload_state import WorkloadSearchState
from stridec.tuning.search.workloads import TuningJob, Variant, find_workloads

_CHALLENGER_COUNT = 4  # per trial: more would amortize its overhead, fewer would update the surrogate sooner
_ROUND_COUNT = 10  # a round takes about 1/_ROUND_COUNT of the budget,
_MAX_ROUND_SECONDS = 10  # but no more than this many seconds


@dataclass
class _TrialPlan:
    """A trial whose candidates are selected but may not be compiled yet."""

    state: WorkloadSearchState
    challengers: list[int]
    gain: float  # expected seconds saved per run of the model
    cost: float  # expected seconds to compile and measure it, on one core
    built: dict[int, Variant] = field(default_factory=dict)

    @property
    def candidate_indices(self) -> list[int]:
        return list(dict.fromkeys([0, self.state.incumbent, *self.challengers]))

    @property
    def variants(self) -> list[Variant]:
        """The compiled variants, incumbent first. Empty without the reference, the incumbent and a challenger."""
        indices = [self.state.incumbent, *(index for index in self.challengers if index in self.built)]
        is_ready = len(indices) > 1 and self.built.keys() >= {0, self.state.incumbent}
        return [self.built[index] for index in indices] if is_ready else []


class Search:
    def __init__(self, job: TuningJob, selector: AlgorithmSelector, records: RecordStore) -> None:
        self._job, self._selector, self._records = job, selector, records
        self.kernel_builder, self._estimator = KernelBuilder(selector, job.backend), TuningTimeEstimator()
        self._state_cache: dict[Hashable, WorkloadSearchState] = {}
        self._pending: dict[WorkloadSearchState, list[int]] = defaultdict(list)  # planned, and not yet measured
        self.states: list[WorkloadSearchState] = []
        self.measured_count = 0
        self._refresh_states()

    def run(self, deadline: float, executor: MeasurementExecutor, on_progress: Callable[[], None]) -> None:
        """Search until the `monotonic` time `deadline`, or until no candidate is left."""
        round_seconds = min(_MAX_ROUND_SECONDS, (deadline - monotonic()) / _ROUND_COUNT)
        while plans := self._plan_round(round_seconds, executor.machine_count):
            is_complete = self._compile_plans(plans, deadline, min(executor.machine_count, len(plans)))
            if ready := [plan for plan in plans if plan.variants]:
                self._measure_plans(ready, executor, on_progress)
            self._refresh_states()
            if not is_complete:
                break

    def compile_trials(self, deadline: float) -> list[Trial]:
        """Compile trials until `deadline` without measuring any, for an exported bundle."""
        trials = []
        while plans := self._plan_round(0, HOST.count_usable_cores()):
            is_complete = self._compile_plans(plans, deadline, machine_count=inf)
            trials += [self._make_trial(plan) for plan in plans if plan.variants]
            if not is_complete:
                break
        return trials

    def _refresh_states(self) -> None:
        """Reload the workloads and records: winners may have new subproblems, and other tuners may have appended."""
        self._records.refresh()
        self._pending.clear()
        self.states = []
        for workload in find_workloads(self._job, self._selector):
            if len(workload.candidates) > 1:
                identity = workload.key, workload.request
                state = self._state_cache[identity] = self._state_cache.get(identity) or WorkloadSearchState(workload)
                state.workload = workload
                state.load_records(self._records)
                self.states.append(state)
        fit_shared_correction([state.surrogate for state in self.states])
        self._estimator.calibrate(self.states)

    def _plan_round(self, seconds: float, min_count: int) -> list[_TrialPlan]:
        """Plan at least `min_count` trials or `seconds` of work, by highest expected gain per unit of cost."""
        proposals = [plan for plan in map(self._propose_trial, self.states) if plan.challengers]
        plans: list[_TrialPlan] = []
        while proposals and (seconds > 0 or len(plans) < min_count):
            proposals.sort(key=lambda plan: plan.gain / plan.cost)
            plans.append(best := proposals.pop())
            seconds -= best.cost / min_count
            self._pending[best.state] += best.challengers
            if (next_plan := self._propose_trial(best.state)).challengers:
                proposals.append(next_plan)
        return plans

    def _propose_trial(self, state: WorkloadSearchState) -> _TrialPlan:
        workload, estimator = state.workload, self._estimator
        measure_seconds = estimator.estimate_measurement(state)
        costs = [measure_seconds + estimator.estimate_build(state, index) for index in range(len(state.choices))]
        current_choice = self._selector.select_config(workload.problem, workload.request).config
        gains = state.select_challengers(_CHALLENGER_COUNT, costs, self._pending[state], current_choice)
        gain = sum(gains.values()) * estimator.estimate_run(state) * workload.count
        incumbent_cost = measure_seconds if state.trial_counts[0] else costs[0]
        return _TrialPlan(state, list(gains), gain, incumbent_cost + sum(costs[index] for index in gains))

    def _compile_plans(self, plans: list[_TrialPlan], deadline: float, machine_count: float) -> bool:
        """Compile `plans`, stopping in time to measure them before `deadline`. Returns whether all were compiled."""
        is_complete = True

        def build_candidate(item: tuple[_TrialPlan, int]) -> None:
            nonlocal deadline, is_complete
            (plan, index), start = item, monotonic()
            state, config = plan.state, plan.state.choices[index]
            is_new = not state.trial_counts[index]
            measure_seconds = self._estimator.estimate_measurement(state) / machine_count
            is_complete &= start + is_new * self._estimator.estimate_build(state, index) + measure_seconds < deadline
            if not is_complete or state.has_failed_baseline:
                return
            deadline -= measure_seconds
            state.trial_counts[index] += 1
            try:
                plan.built[index] = self.kernel_builder.build_variant(state.workload.problem, config)
            except Exception as error:  # no compilation error should abort the other candidates
                report_bug(state.workload.layer, config, f"did not compile: {error!r}")
                state.failed.add(index)
            if is_new:
                self._estimator.record_build(state, index, monotonic() - start)

        with ThreadPoolExecutor(HOST.count_usable_cores()) as workers:  # an interrupt cancels the builds not started
            list(workers.map(build_candidate, [(plan, index) for plan in plans for index in plan.candidate_indices]))
        return is_complete

    def _make_trial(self, plan: _TrialPlan) -> Trial:
        state = plan.state
        seconds = state.best_seconds, self._estimator.estimate_run(state)
        return Trial(state.workload, plan.built[0], plan.variants, state.speedup, *seconds)

    def _measure_plans(
        self, plans: list[_TrialPlan], executor: MeasurementExecutor, on_progress: Callable[[], None]
    ) -> None:
        start = monotonic()
        expected = sum(self._estimator.estimate_measurement(plan.state) * len(plan.variants) for plan in plans)
        with processes.create_temporary_directory() as directory:
            bundle = write_bundle([self._make_trial(plan) for plan in plans], self.kernel_builder, directory)
            for results in executor.measure(bundle):
                for records in read_results(results):
                    self._records.add(records)
                    self.measured_count += sum(record.outcome != "untuned" for record in records)
                on_progress()
        self._estimator.record_measurements(expected / min(executor.machine_count, len(plans)), monotonic() - start)
