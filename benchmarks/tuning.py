"""The speedup from tuning, by time budget. One thread; every time is a new measurement of complete modules.

python benchmarks/tuning.py layers [NAME ...]       # 10 s against an exhaustive search
python benchmarks/tuning.py networks [NAME ...] [--seconds 60 --seconds 600]
python benchmarks/tuning.py metaschedule [NAME ...] # 10 s against TVM's tuner after 10 minutes; needs xgboost
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from statistics import geometric_mean

import click
import harness
import numpy as np
import zoo
from tvm import te

import stridec
from stridec import ops
from stridec.targets.execution import memory

UNLIMITED_SECONDS = 1e6


@dataclass(frozen=True)
class Layer:
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int = 1
    groups: int = 1
    batch: int = 1
    gradient: str = ""  # of "x" or of "w", instead of the result

    def declare_tensors(self) -> tuple[list[te.Tensor], te.Tensor, dict[te.Tensor, np.ndarray]]:
        x = te.placeholder((self.batch, self.size, self.size, self.channels), name="x")
        w = te.placeholder((self.filters, self.channels // self.groups, self.kernel, self.kernel), name="w")
        y = ops.conv(x, w, stride=self.stride, padding=self.kernel // 2, groups=self.groups, channels_last=True)
        dy = te.placeholder(y.shape, name="dy")
        if self.gradient == "w":
            return [x, dy], stridec.grad(y, [w], dy)[0], {}
        if self.gradient == "x":
            return [dy], stridec.grad(y, [x], dy)[0], {w: sample_array(w)}
        return [x], y, {w: sample_array(w)}

    def prepare_build(self) -> tuple[Callable[..., stridec.Module], list[np.ndarray]]:
        inputs, output, constants = self.declare_tensors()
        return partial(stridec.build, inputs, output, constants=constants, threads=1), list(map(sample_array, inputs))


LAYERS = {
    "3x3": Layer(28, 128, 128, 3),
    "1x1-deep": Layer(7, 960, 160, 1),
    "depthwise-3x3": Layer(56, 144, 144, 3, groups=144),
    "1x1-wide": Layer(56, 64, 256, 1),
    "1x1-narrow": Layer(56, 144, 24, 1),
    "1x1-strided": Layer(28, 256, 512, 1, stride=2),
    "depthwise-5x5-strided": Layer(28, 240, 240, 5, stride=2, groups=240),
    "stem": Layer(224, 3, 32, 3, stride=2),
    "dx-1x1": Layer(14, 32, 192, 1, batch=4, gradient="x"),
    "dw-1x1": Layer(14, 96, 32, 1, batch=4, gradient="w"),
    "grouped": Layer(14, 128, 128, 3, groups=8),
    "3x3-strided": Layer(28, 64, 128, 3, stride=2),
}


def sample_array(tensor: te.Tensor) -> np.ndarray:
    """Align the array to a cache line, as TVM aligns its own tensors."""
    shape = tuple(map(int, tensor.shape))
    array = memory.allocate_aligned(4 * prod(shape)).view("float32").reshape(shape)
    return np.random.default_rng(0).standard_normal(dtype="float32", out=array)


def measure_modules(modules: list[stridec.Module], arrays: list[np.ndarray], repeat: int) -> list[float]:
    """Sum each kernel's minimum time within complete runs. A median's noise would hide the differences."""
    results = [module(*arrays) for module in modules]
    for result in results:
        harness.check_error("a tuned module", result, results[0])
    runs: list[list[list[float]]] = [[] for _ in modules]
    for _ in range(30):
        for module_runs, module in zip(runs, modules, strict=True):
            module_runs += module.time(*arrays, repeat=1 + repeat, steps=True).steps[1:]
    return [float(np.min(module_runs, axis=0).sum()) for module_runs in runs]


@click.group()
@click.option("--keep", type=click.Path(path_type=Path), help="A new directory for the records.")
@click.pass_context
def main(context: click.Context, keep: Path | None) -> None:
    context.obj = keep or Path(context.with_resource(tempfile.TemporaryDirectory()))
    context.obj.mkdir(exist_ok=not keep)
    print(harness.describe_machine(), end="\n\n")


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(LAYERS))
@click.pass_obj
def layers(directory: Path, names: tuple[str, ...]) -> None:
    harness.print_header("Layer", "Untuned us", "10 s", "Exhaustive", "Tried in 10 s", "Of", "Exhaustive s")
    slowdowns = []
    for name in names or LAYERS:
        build, arrays = LAYERS[name].prepare_build()
        short_records, exhaustive_records = directory / f"{name}.10.jsonl", directory / f"{name}.all.jsonl"
        modules, start = [build(), build(tune=10, records=short_records)], time.perf_counter()
        modules.append(build(tune=UNLIMITED_SECONDS, records=exhaustive_records))
        elapsed, times = time.perf_counter() - start, measure_modules(modules, arrays, repeat=20)
        slowdowns.append((times[0] / times[2], times[1] / times[2]))
        cells = [f"{seconds * 1e6:.1f}" for seconds in times]
        harness.print_row(
            [
                name,
                *cells,
                count_tried_configs(short_records),
                count_tried_configs(exhaustive_records),
                f"{elapsed:.0f}",
            ]
        )
    untuned, tuned = map(geometric_mean, zip(*slowdowns, strict=True))
    print(f"\nOver the exhaustive search's time: untuned {untuned:.3f}, after 10 s {tuned:.3f}")


def count_tried_configs(records: Path) -> int:
    return len({line.partition('"choice"')[2] for line in records.read_text().splitlines()})


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(zoo.ARCHITECTURES))
@click.option("--seconds", "budgets", multiple=True, default=(60,))
@click.pass_obj
def networks(directory: Path, names: tuple[str, ...], budgets: tuple[int, ...]) -> None:
    """Each budget starts with no records."""
    columns = (title for budget in budgets for title in (f"Tuned for {budget} s", "Gain", "Took s"))
    harness.print_header("Network", "Untuned ms", "Compile s", *columns)
    for name in names or ["resnet50"]:
        x = np.random.default_rng(0).standard_normal((1, *zoo.get_input_shape(name)), "float32")
        modules, elapsed = [], []
        for budget in (0, *budgets):
            start, records = time.perf_counter(), directory / f"{name}.{budget}.jsonl" if budget else None
            options = {"shapes": {"x": x.shape}, "threads": 1, "tune": budget, "records": records}
            modules.append(stridec.compile(zoo.get_onnx_path(name), **options))
            elapsed.append(time.perf_counter() - start)
        untuned, *times = measure_modules(modules, [x], repeat=1)
        cells = [name, f"{untuned * 1e3:.2f}", f"{elapsed[0]:.0f}"]
        for tuned, seconds in zip(times, elapsed[1:], strict=True):
            cells += [f"{tuned * 1e3:.2f}", f"{untuned / tuned:.3f}x", f"{seconds - elapsed[0]:.0f}"]
        harness.print_row(cells)


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(LAYERS))
@click.option("--seconds", default=600)
@click.pass_obj
def metaschedule(directory: Path, names: tuple[str, ...], seconds: int) -> None:
    import tvm_tuner

    harness.print_header("Layer", "Untuned us", "stridec, 10 s", f"MetaSchedule, {seconds} s", "Its trials")
    for name in names or list(LAYERS)[:3]:
        layer = LAYERS[name]
        build, (x,) = layer.prepare_build()
        (w,) = layer.declare_tensors()[2].values()
        untuned, tuned = build(), build(tune=10)
        y = tuned(x)
        result, tvm_call, trials = tvm_tuner.tune_convolution(x, w, layer.stride, seconds, directory / name)
        harness.check_error(name, result, y)
        stridec_calls = {key: partial(module, x, out=y) for key, module in (("untuned", untuned), ("tuned", tuned))}
        times = harness.time_interleaved({**stridec_calls, "tvm": tvm_call}).values()
        harness.print_row([name, *(f"{duration * 1e6:.1f}" for duration in times), trials])


if __name__ == "__main__":
    main()
