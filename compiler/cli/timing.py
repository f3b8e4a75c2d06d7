"""Checks and times a module against ONNX Runtime, and prints the results."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from textwrap import wrap
from typing import TYPE_CHECKING

import numpy as np

from stridec.diagnostics import console
from stridec.runtime.module import Module
from stridec.targets.errors import Error
from stridec.targets.execution.device import Timing
from stridec.targets.execution.library import Library

if TYPE_CHECKING:
    from stridec.cli.verification.reference import Reference

Inputs = Sequence[np.ndarray]

_ROUND_COUNT = 10  # per runtime: enough interleaving that system load and thermal throttling affect both equally
_SETTLE_SECONDS = 0.02  # lets the previous runtime's threads stop spinning
_MIN_RUNS, _MAX_RUNS = 3, 20_000


class MismatchError(Error):
    """The outputs differ from ONNX Runtime's by more than the tolerance."""


def verify_outputs(module: Module, reference: Reference, inputs: Inputs, tolerance: float | None = None) -> None:
    from stridec.cli.verification.comparison import compare_outputs  # an export is timed without ONNX

    with console.show_spinner("Checking"):
        comparisons = compare_outputs(module, reference, map_inputs_by_name(module, inputs), tolerance)
    rows = [(c.spec, c.basis, c.format_value(c.error), c.format_value(c.tolerance)) for c in comparisons]
    console.print_table(("Output", "Criterion", "Error", "Tolerance"), rows, text_columns=2)
    if failures := [comparison.describe_failure() for comparison in comparisons if not comparison.passed]:
        raise MismatchError("\n".join(failures))
    console.print_message("\nThe results match ONNX Runtime's.")


def time_against_reference(
    module: Module, reference: Reference, inputs: Inputs, warmup: Timing, seconds: float
) -> None:
    """Time both alternately, called from Python. `warmup` gives the thread count."""
    runtimes: dict[str, Callable[[], object]] = {
        "stridec": lambda: module(*inputs),
        "ONNX Runtime": reference.bind_for_timing(map_inputs_by_name(module, inputs), warmup.threads),
    }
    runs: dict[str, list[float]] = {name: [] for name in runtimes}
    with console.show_spinner("Timing"):
        for _ in range(_ROUND_COUNT):
            for name, call in runtimes.items():
                runs[name] += time_calls(call, seconds / _ROUND_COUNT / len(runtimes))
    _print_timings(runs, warmup.threads)
    ratio = median(runs["ONNX Runtime"]) / median(runs["stridec"])
    console.print_message(f"\nstridec runs at {ratio:.2f}x ONNX Runtime's speed.")


def time_module(module: Module, inputs: Inputs, warmup: Timing, seconds: float) -> None:
    _print_timings({"stridec": _measure_module(module, inputs, warmup, seconds, steps=False).runs[1:]}, warmup.threads)


def time_steps(module: Module, inputs: Inputs, warmup: Timing, seconds: float) -> None:
    times = np.median(_measure_module(module, inputs, warmup, seconds, steps=True).steps[1:], axis=0)
    columns = {
        "Median": [console.format_duration(step_seconds) for step_seconds in times],
        "Fraction": [f"{step_seconds / times.sum():.1%}" for step_seconds in times],
    }
    footnote = "Roofline bounds are shown only for a model that this command compiles and runs on this processor."
    if hasattr(module, "report") and isinstance(module.device, Library):
        from stridec.diagnostics import roofline  # an export is timed without TVM

        with console.show_spinner("Measuring this machine"):
            bounds = roofline.compute_roofline_bounds(module, warmup.threads)
            peak = roofline.measure_peak_flops(module.target.name)
        min_seconds = np.array([bound.seconds for bound in bounds])
        columns["Bound"] = list(map(console.format_duration, min_seconds))
        columns["Limited by"] = [bound.bottleneck for bound in bounds]
        columns["Excess"] = list(map(console.format_duration, np.maximum(0, times - min_seconds)))
        footnote = (
            f"The bounds total {console.format_duration(min_seconds.sum())}, at a measured peak of {peak / 1e9:.0f} "
            "GFLOP/s per core. Winograd and FFT need fewer multiplications, so they can be faster than their bounds."
        )
    details = module.manifest.step_details or [("", "")] * len(times)
    kernels = [(index, label, *details[index]) for index, label in enumerate(module.manifest.steps)]
    console.print_message("\n".join(["", *console.format_kernel_table(kernels, columns), "", *wrap(footnote, 120)]))


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """Invoke `call` repeatedly for `seconds`, at least once. Returns the duration of each call."""
    time.sleep(_SETTLE_SECONDS)
    call()  # warms the caches
    runs: list[float] = []
    now = time.perf_counter()
    end = now + seconds
    while not runs or now < end:
        call()
        previous, now = now, time.perf_counter()
        runs.append(now - previous)
    return runs


def _measure_module(module: Module, inputs: Inputs, warmup: Timing, seconds: float, *, steps: bool) -> Timing:
    repeat = int(np.clip(seconds / max(warmup.runs[-1], 1e-9), _MIN_RUNS, _MAX_RUNS))
    with console.show_spinner("Timing"):
        return module.time(*inputs, repeat=repeat, threads=warmup.threads, steps=steps)


def _print_timings(runs: dict[str, list[float]], threads: int) -> None:
    rows = [
        (name, threads, len(times), console.format_duration(min(times)), console.format_duration(median(times)))
        for name, times in runs.items()
    ]
    console.print_message("")
    console.print_table(("", "Threads", "Runs", "Fastest", "Median"), rows)


def map_inputs_by_name(module: Module, inputs: Inputs) -> dict[str, np.ndarray]:
    return {spec.name: array for spec, array in zip(module.manifest.inputs, inputs, strict=True)}
