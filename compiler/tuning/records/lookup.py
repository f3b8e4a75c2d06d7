"""Maps tuning records to the current candidates of a problem.

A record can only select a current candidate. One with an obsolete algorithm, field or value stays in its file, but
cannot produce a kernel that the algorithm does not enumerate.
"""

import hashlib
from collections.abc import Sequence

from stridec.schedules.algorithm import Candidate, Problem, ScheduleConfig
from stridec.tuning.records.store import FAULT_OUTCOMES, SELECTABLE_OUTCOMES, Record, RecordKey, RecordStore


def compute_digest(text: object, length: int) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()[:length]


def compute_record_key(problem: Problem) -> RecordKey:
    target_key = problem.target.get_record_key(problem.options.precision)
    return RecordKey(compute_digest(problem.signature, 16), target_key, problem.threads)


def compute_baseline_digest(candidates: Sequence[Candidate]) -> str:
    fields = vars(candidates[0].config)
    formatted = ", ".join(f"{name}={value}" for name, value in fields.items() if name != "algorithm")
    return compute_digest(f"{fields['algorithm']}({formatted})", 8)


def find_matching_choice(record: Record, candidates: Sequence[Candidate]) -> ScheduleConfig | None:
    """Return the first candidate that matches every field of `record`. The cost model decides any other field."""
    matches = (candidate.config for candidate in candidates if record.choice.items() <= vars(candidate.config).items())
    return next(matches, None) if "algorithm" in record.choice else None


def find_fastest_choice(
    records: RecordStore, problem: Problem, candidates: Sequence[Candidate]
) -> tuple[ScheduleConfig, float] | None:
    """Return the fastest recorded choice and its speedup, preferring records with the current baseline.

    Records with another baseline apply only if they include the algorithm that the cost model now prefers.
    """
    stored, baseline = records[compute_record_key(problem)], compute_baseline_digest(candidates)
    preferred = candidates[0].config.algorithm
    valid_baselines = {record.baseline for record in stored if record.choice.get("algorithm") == preferred}
    excluded = {find_matching_choice(record, candidates) for record in stored if record.outcome in FAULT_OUTCOMES}
    selectable = [
        record for record in stored if record.outcome in SELECTABLE_OUTCOMES and record.baseline in valid_baselines
    ]
    for record in sorted(selectable, key=lambda record: (record.baseline != baseline, -record.speedup)):
        if (config := find_matching_choice(record, candidates)) and config not in excluded:
            return config, record.speedup
    return None
