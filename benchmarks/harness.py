"""Utilities for all benchmarks: the baselines, a result check, and interleaved timing."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import onnxruntime

from stridec import targets
from stridec.cli.timing import time_calls
from stridec.diagnostics.roofline import measure_peak_flops

Benchmark = Callable[[], Any]

os.environ["STRIDEC_CACHE_MB"] = "0"  # compile times are measured too


def time_interleaved(benchmarks: Mapping[str, Benchmark], repeats: int = 9, seconds: float = 0.15) -> dict[str, float]:
    """Return each benchmark's median seconds per call. Repeats are interleaved, because the machine's speed drifts."""
    medians: dict[str, list[float]] = {name: [] for name in benchmarks}
    for _ in range(repeats):
        for name, call in benchmarks.items():
            medians[name].append(median(time_calls(call, seconds)))
    return {name: median(times) for name, times in medians.items()}


def check_error(name: str, actual: Any, expected: Any, tolerance: float = 1e-4) -> float:
    """Return the relative L2 error. Exit if it exceeds `tolerance`, since the timing would be meaningless."""
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    if not error <= tolerance:
        raise SystemExit(f"{name}: relative error {error:.1e} exceeds {tolerance:g}")
    return error


def prepare_onnx_runtime(path: Path, feeds: Mapping[str, np.ndarray], threads: int) -> Benchmark:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # it spins within a run only
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, dict(feeds))[0]


def prepare_openvino(path: Path, feeds: Mapping[str, np.ndarray], threads: int) -> Benchmark:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(dict(feeds), share_inputs=True, share_outputs=True)[0]


def describe_machine(target: str = "native") -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), os.uname().machine)
    bits = 8 * targets.find_target(target).vector_bytes
    return f"{name}, {bits}-bit vectors, measured peak {measure_peak_flops(target) / 1e9:.0f} GFLOP/s a core"


def print_row(cells: Iterable[Any]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    """Tables are Markdown, to be pasted into the docs."""
    print_row(titles)
    print_row("---" for _ in titles)


def print_summary(ratios: Sequence[float]) -> None:
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x\n")
