"""Implements `tune=`, `records=` and `stridec tune`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.options import Options
from stridec.schedules.algorithm import Candidate, Problem, ScheduleConfig
from stridec.targets.errors import Error, convert_os_errors
from stridec.targets.execution import processes
from stridec.tuning import display
from stridec.tuning.display import TuningSummary
from stridec.tuning.measurement.bundle import write_bundle
from stridec.tuning.measurement.bundle_directory import copy_bundle, require_empty_directory
from stridec.tuning.measurement.executors import open_executor
from stridec.tuning.records.lookup import compute_record_key, find_fastest_choice
from stridec.tuning.records.store import RecordStore
from stridec.tuning.search.rounds import Search
from stridec.tuning.search.workloads import TuningJob, find_workloads


def create_selector(job: TuningJob, options: Options) -> tuple[AlgorithmSelector, list[str]]:
    """Return the algorithm selector for `job` and the notes for `explain`, after tuning if `options.tune` is set.

    Both depend only on the content of the records, so equal records give identical exports.
    """
    if not options.tune and options.records is None:
        return AlgorithmSelector(job.cost_model), []
    records = RecordStore(options.records, writable=options.tune > 0)
    if options.tune:
        display.print_summary_if_terminal(tune(job, records, options.tune))
    selector = _create_record_selector(job, records)
    return selector, _format_notes(job, selector, records)


def tune(job: TuningJob, records: RecordStore, seconds: float, location: str | None = None) -> TuningSummary:
    """Measure candidates and append to `records` for `seconds`, or until every candidate has been measured."""
    start = monotonic()
    with open_executor(location, job.backend) as executor, display.show_progress(seconds) as update:
        search = Search(job, _create_record_selector(job, records), records)
        search.run(start + seconds, executor, lambda: update(TuningSummary.from_search(search, monotonic() - start)))
    return TuningSummary.from_search(search, monotonic() - start)


def export_bundle(job: TuningJob, records: RecordStore, seconds: float, directory: Path) -> int:
    """Compile the best-ranked candidates for `seconds` into a bundle in `directory`. Returns their count."""
    start = monotonic()
    with convert_os_errors(f"cannot write a bundle to {directory}"):
        require_empty_directory(directory)
        with display.show_progress(seconds), processes.create_temporary_directory() as temporary:
            search = Search(job, _create_record_selector(job, records), records)
            if not (trials := search.compile_trials(start + seconds)):
                raise Error(f"no unmeasured candidate remains, or none compiles in {seconds:g} seconds")
            copy_bundle(write_bundle(trials, search.kernel_builder, temporary), directory)
    return sum(len(trial.variants) - 1 for trial in trials)


def _create_record_selector(job: TuningJob, records: RecordStore) -> AlgorithmSelector:
    def lookup_record(
        problem: Problem, get_candidates: Callable[[], Sequence[Candidate]]
    ) -> tuple[ScheduleConfig, float] | None:
        return find_fastest_choice(records, problem, get_candidates()) if records[compute_record_key(problem)] else None

    return AlgorithmSelector(job.cost_model.with_records(lookup_record))


def _format_notes(job: TuningJob, selector: AlgorithmSelector, records: RecordStore) -> list[str]:
    tunable = [workload for workload in find_workloads(job, selector) if len(workload.candidates) > 1]
    covered = [workload for workload in tunable if find_fastest_choice(records, workload.problem, workload.candidates)]
    notes = [f"tuning records apply to {len(covered)} of {len(tunable)} distinct layers"]
    if unread_count := records.newer_format_count:
        notes.append(f"{unread_count} tuning records are from a later release of stridec, and were not read")
    return notes
