"""Parses a bundle's output into records. It needs neither the model nor the bundle.

For each trial the script prints its plan, a `check` line per candidate, and two measurements (`race` lines). The first
selects a challenger and the second must confirm it, since the minimum of several times is biased.
"""

import json
import logging
import re
import signal
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from math import sqrt
from typing import Any

import numpy as np

from stridec.targets.errors import Error
from stridec.targets.execution.runner import UNSUPPORTED_CPU_STATUS
from stridec.tuning.records.store import FORMAT, Record, RecordKey

log = logging.getLogger("stridec.tuning")

MIN_SPEEDUP = 1.01  # a winner's minimum speedup in each measurement, over the incumbent's best repeat in both
_MIN_WIN_FRACTION = 0.7  # of the second measurement's repeats, in which a winner must be faster
_BUSY_RATIO = 1.3  # the ratio of mean to minimum repeat time above which the machine counts as busy
_MAX_DRIFT = 1.03  # if busy, the incumbent must be within this factor of its best time in earlier trials,
_TIME_SLICE_SECONDS = 5e-4  # unless its repeat is too short to contain another process's time slice

_CRASH_SIGNALS = {
    128 + signum: signum.name
    for signum in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
}
_TIMEOUT_STATUSES = (124, 143)  # by the runner's --timeout or GNU's `timeout`, and by BusyBox's
_COMPLETE_MEASUREMENT = re.compile(r"0 \{.*\}|[1-9]\d* .*")


@dataclass(frozen=True)
class TrialMetadata:
    key: RecordKey
    layer: str
    baseline: str
    speedup: float  # the incumbent's
    best_seconds: float  # the incumbent's in earlier trials, or 0
    tolerance: float
    choices: list[dict[str, Any]]  # the incumbent first
    laps: list[tuple[int, int]]  # per candidate: the steps in one repeat, and how many trailing ones are timed

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self))

    @classmethod
    def from_json(cls, text: str) -> TrialMetadata:
        stored = json.loads(text)
        if (version := stored.pop("format")) != FORMAT:
            raise Error(f"these results have format {version}, and this stridec reads {FORMAT}")
        return cls(**stored | {"key": RecordKey(**stored["key"])})

    def make_record(self, index: int, outcome: str, seconds: float = 0, ratio: float = 0) -> Record:
        microseconds, speedup = round(seconds * 1e6, 3), round(self.speedup * ratio, 4)
        return Record(self.key, self.layer, outcome, microseconds, speedup, self.choices[index], self.baseline)


def report_bug(layer: str, config: object, symptom: str) -> None:
    log.error("stridec: COMPILER BUG, please report it: for the layer %s, %s %s", layer, config, symptom)


def read_results(text: str) -> Iterator[list[Record]]:
    """Yield the records of each complete trial in `text`. Truncated trials are skipped."""
    for section in f"\n{text}".split("\ntrial ")[1:]:
        heading, *lines = f"{section}\n".splitlines()
        checks, measurements = (
            [line.split(" ", 1)[1] for line in lines if line.startswith(prefix)] for prefix in ("check ", "race ")
        )
        if len(measurements) == 2 and _COMPLETE_MEASUREMENT.fullmatch(measurements[1]):
            try:
                yield _evaluate_trial(TrialMetadata.from_json(heading), checks, measurements)
            except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
                raise Error(f"the results are not the unmodified output of a bundle: {error}") from error


def _evaluate_trial(plan: TrialMetadata, checks: list[str], measurements: list[str]) -> list[Record]:
    timed_indices, faults = [], {}
    for index, (config, check) in enumerate(zip(plan.choices, checks, strict=True)):
        status, _, sums = check.partition(" ")
        if fault := _classify_status(plan, int(status), sums) or _find_mismatch(plan, sums):
            report_bug(plan.layer, config, fault[1])
            faults[index] = plan.make_record(index, fault[0])
            if index == 0:  # the others may have failed only because the reference did
                return [faults[0]]
        timed_indices += [index] * (int(status) == 0)
    times = []
    for measurement in measurements:
        status, _, report = measurement.partition(" ")
        if fault := _classify_status(plan, int(status), report):
            report_bug(plan.layer, f"one of {[plan.choices[index] for index in timed_indices]}", fault[1])
            return list(faults.values())
        repeat_times = _extract_repeat_times(plan, timed_indices, json.loads(report))
        times.append({index: samples for index, samples in repeat_times if index not in faults})
    return [*faults.values(), *_rank_candidates(plan, *times)]


def _classify_status(plan: TrialMetadata, status: int, message: str) -> tuple[str, str] | None:
    """Return the outcome and symptom for exit `status`, or None for 0. Raises if no kernel caused the failure."""
    if status in _CRASH_SIGNALS:
        return "crashed", f"crashed with {_CRASH_SIGNALS[status]}"
    if status in _TIMEOUT_STATUSES:
        return "timed out", "exceeded its timeout"
    if status == UNSUPPORTED_CPU_STATUS:
        raise Error(f"the measuring machine lacks instructions of the target {plan.key.target}")
    if status:
        raise Error(f"the measuring machine could not run kernels for {plan.key.target}: status {status} {message}")
    return None


def _find_mismatch(plan: TrialMetadata, sums: str) -> tuple[str, str] | None:
    error, norm = map(sqrt, struct.unpack("<2f", bytes.fromhex(sums)))
    if error <= plan.tolerance * norm:
        return None
    return "wrong", f"differs from the untuned kernel by {error:.3g}, in a result of norm {norm:.3g}"


@cache
def _warn_too_few_cores(threads: int, cores: int) -> None:
    log.warning("stridec: kernels for %d threads were timed on the machine's %d cores", threads, cores)


def _extract_repeat_times(
    plan: TrialMetadata, timed_indices: list[int], report: dict[str, Any]
) -> Iterator[tuple[int, np.ndarray]]:
    if report["threads"] < plan.key.threads:
        _warn_too_few_cores(plan.key.threads, report["threads"])
    steps, end = np.array(report["steps"], float), 0
    for index in timed_indices:
        length, timed_steps = plan.laps[index]
        end += length
        yield index, np.maximum(steps[:, end - timed_steps : end].sum(axis=1), 1e-9)


@cache
def _warn_machine_busy() -> None:
    log.warning("stridec: other processes are disturbing the timing, so fewer speedups can be confirmed")


def _rank_candidates(
    plan: TrialMetadata, first: dict[int, np.ndarray], second: dict[int, np.ndarray]
) -> Iterator[Record]:
    """Yield a record per candidate. Interruptions only add time, so its time is the minimum over its repeats."""
    combined = {index: np.concatenate([first[index], second[index]]) for index in first}
    challenger, incumbent_seconds = min(first, key=lambda index: first[index].min()), float(combined[0].min())
    # Time slices can synchronize with the repeats, and delay the same candidate in all of them.
    is_busy = max(samples.mean() / samples.min() for samples in combined.values()) > _BUSY_RATIO
    is_undisturbed = incumbent_seconds < _TIME_SLICE_SECONDS or incumbent_seconds <= plan.best_seconds * _MAX_DRIFT
    for index, samples in combined.items():
        seconds, slower = float(samples.min()), float(max(first[index].min(), second[index].min()))
        win_fraction = np.mean(second[index] < second[0])
        is_faster = win_fraction >= _MIN_WIN_FRACTION and slower * MIN_SPEEDUP <= incumbent_seconds
        if index == 0:
            yield from [plan.make_record(0, "untuned", seconds, 1)] * (plan.speedup == 1)
        elif index == challenger and is_faster and (is_undisturbed or not is_busy):
            yield plan.make_record(index, "won", seconds, incumbent_seconds / slower)
        else:
            if index == challenger and is_faster:
                _warn_machine_busy()
            yield plan.make_record(index, "lost", seconds, incumbent_seconds / seconds)
