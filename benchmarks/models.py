"""Complete models, untuned, compared with ONNX Runtime and OpenVINO.

python benchmarks/models.py [resnet18 ...] [--threads 1 --threads 2] [--batch 8] [--size 160] [--chart docs/speed.svg]
"""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import click
import harness
import numpy as np
import zoo

import stridec
from stridec.frontends.onnx import read_model
from stridec.frontends.te.reader import read_stages


def count_multiplications(path: Path, shape: tuple[int, ...]) -> int:
    """Count the multiplications that the model declares, so a fast algorithm can exceed the peak."""
    stages, _ = read_stages(read_model(path, shapes={"x": shape}).outputs.values())
    sums = [stage for stage in stages if stage.reduction and len(stage.reduction.tensors) > 1]
    return sum(stage.size * stage.reduction.length for stage in sums)


def draw_chart(names: Sequence[str], series: dict[str, list[float]], file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "stridec",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = pyplot.subplots(figsize=(7.5, 3.8), layout="constrained")
    rows, height = np.arange(len(names) + 1), 0.8 / len(series)
    for index, (title, ratios) in enumerate(series.items()):
        bars = axes.barh(rows + index * height, [*ratios, geometric_mean(ratios)], height, label=title)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.set_yticks(rows + 0.4 - height / 2, [*names, "geometric mean"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed, as a multiple of the faster of ONNX Runtime and OpenVINO")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


@click.command()
@click.argument("names", nargs=-1)
@click.option("--threads", "thread_counts", multiple=True, default=(1, 2))
@click.option("--batch", default=1)
@click.option("--size", default=224)
@click.option("--target", default="native")
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the ratios, with matplotlib.")
def main(
    names: tuple[str, ...], thread_counts: tuple[int, ...], batch: int, size: int, target: str, chart: Path | None
) -> None:
    print(harness.describe_machine(target), end="\n\n")
    x = np.random.default_rng(0).standard_normal((batch, 3, size, size), "float32")
    series: dict[str, list[float]] = {}
    for threads in thread_counts:
        columns = "stridec ms", "ONNX Runtime ms", "OpenVINO ms", "Ratio", "Of peak", "Error", "Compile s"
        harness.print_header(title := f"{threads} thread{'s' * (threads > 1)}", *columns)
        ratios = series[title] = []
        for name in names or zoo.BENCHMARKED:
            path, start = zoo.get_resized_path(name, size), time.perf_counter()
            model = stridec.compile(path, shapes={"x": x.shape}, threads=threads, target=target)
            result, compile_time = model(x), time.perf_counter() - start
            baselines = {
                baseline.__name__: baseline(path, {"x": x}, threads)
                for baseline in (harness.prepare_onnx_runtime, harness.prepare_openvino)
            }
            error = max(harness.check_error(name, result, baseline()) for baseline in baselines.values())
            own_time, *base_times = harness.time_interleaved(
                {"stridec": lambda model=model: model(x), **baselines}
            ).values()
            ratios.append(min(base_times) / own_time)
            peak_fraction = (
                2 * count_multiplications(path, x.shape) / own_time / (threads * harness.measure_peak_flops(target))
            )
            times = (f"{seconds * 1e3:.2f}" for seconds in (own_time, *base_times))
            harness.print_row(
                [name, *times, f"{ratios[-1]:.2f}x", f"{peak_fraction:.0%}", f"{error:.0e}", f"{compile_time:.1f}"]
            )
        harness.print_summary(ratios)
    if chart:
        draw_chart(names or zoo.BENCHMARKED, series, chart)


if __name__ == "__main__":
    main()
