"""Writes a bundle: a directory that runs trials with only a minimal BusyBox, or for a GPU coreutils and nvcc."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from pathlib import Path
from typing import Any

import jinja2

from stridec.tuning.measurement.results import TrialMetadata
from stridec.tuning.measurement.trial import BenchmarkProgram, Trial
from stridec.tuning.records.lookup import compute_baseline_digest
from stridec.tuning.search.kernel_builder import KernelBuilder
from stridec.tuning.search.workloads import Workload

SCRIPT = "measure.sh"

_SECONDS_PER_CANDIDATE = 0.02  # per measurement, unless the minimum repeat count takes longer
_MIN_LONG_REPEATS, _MIN_REPEATS, _MAX_REPEATS = 3, 5, 200
_BYTES_PER_SECOND = 1e10  # an estimate, which only affects the repeat count
_MIN_TIMEOUT, _TIMEOUT_FACTOR = 10, 30  # a process's timeout is this minimum plus a multiple of its expected time

# Relative L2 error against the untuned kernel. In float32, each of the two may be 1e-5 from the exact result.
_TOLERANCE, _TOLERANCES = 2e-5, {"float16": 2e-3, "bfloat16": 2e-2, "tf32": 4e-3, "fp16": 4e-3}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True, keep_trailing_newline=True
)
_TEMPLATES.filters["quote"] = shlex.quote


@dataclass(frozen=True)
class Bundle:
    """An `Executable`, whose argument is a trial index."""

    directory: Path
    runner_files: list[str]
    trial_count: int
    runner: str = SCRIPT


def write_bundle(trials: Sequence[Trial], builder: KernelBuilder, directory: Path) -> Bundle:
    """Write a bundle of `trials` to `directory`, which should be temporary since it also receives build files."""
    backend = builder.backend
    programs = [BenchmarkProgram(builder) for _ in range(1 if backend.shares_trial_runner else len(trials))]
    contexts = list(map(_build_trial_context, trials, cycle(programs)))
    runners = backend.write_trial_runners([program.build_program() for program in programs], directory)
    script = _TEMPLATES.get_template(f"{SCRIPT}.j2").render(
        target=backend.target.name, trials=contexts, runner=runners.executable, build_command=runners.build_command
    )
    (directory / SCRIPT).write_text(script)
    (directory / SCRIPT).chmod(0o755)
    return Bundle(directory, [*runners.files, SCRIPT], len(trials))


def plan_repeats(workload: Workload, seconds: float) -> tuple[int, float]:
    """Return the repeat count for a kernel that runs in `seconds`, and the duration of one repeat."""
    repeat_seconds = seconds * (1 + workload.needs_warmup(seconds)) + workload.flush_bytes / _BYTES_PER_SECOND
    min_repeats = _MIN_REPEATS if seconds < _SECONDS_PER_CANDIDATE else _MIN_LONG_REPEATS
    return min(max(round(_SECONDS_PER_CANDIDATE / repeat_seconds), min_repeats), _MAX_REPEATS), repeat_seconds


def _build_trial_context(trial: Trial, program: BenchmarkProgram) -> dict[str, Any]:
    workload, (data_steps, candidate_steps) = trial.workload, program.add_trial(trial)
    repeat_count, repeat_seconds = plan_repeats(workload, trial.seconds)
    stage = workload.problem.stage
    dtypes = [*(tensor.dtype for tensor in (stage.output, *stage.inputs)), workload.problem.options.precision]
    plan = TrialMetadata(
        workload.key,
        workload.layer,
        compute_baseline_digest(workload.candidates),
        trial.speedup,
        trial.best_seconds,
        max(_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes),
        [vars(variant.config) for variant in trial.variants],
        [(sum(map(len, steps.repeat)), len(steps.repeat[-1])) for steps in candidate_steps],
    )
    return {
        "timeout": _MIN_TIMEOUT + ceil(_TIMEOUT_FACTOR * repeat_seconds * repeat_count * len(candidate_steps)),
        "plan": plan.to_json(),
        "options": f"--repeat={repeat_count} {_format_range_options('once', data_steps)}",
        "candidates": [
            (
                _format_range_options("once", steps.check),
                f"{_format_range_options('once', steps.setup)} {_format_range_options('only', steps.repeat)}",
            )
            for steps in candidate_steps
        ],
    }


def _format_range_options(name: str, ranges: Sequence[range]) -> str:
    return " ".join(f"--{name}={steps.start}:{steps.stop}" for steps in ranges if steps)
