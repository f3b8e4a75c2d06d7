"""Compiles many architectures, and prints each one's error, compile time and speed against ONNX Runtime.

python benchmarks/sweep.py                      # all zoo models, from both of PyTorch's exporters
python benchmarks/sweep.py unet model.onnx      # selected ones, or your own files
"""

import sys
import time
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import onnx
import zoo

import stridec
from stridec.cli.timing import map_inputs_by_name
from stridec.cli.verification.comparison import ComparisonResult, compare_outputs
from stridec.cli.verification.random_inputs import generate_inputs
from stridec.cli.verification.reference import Reference


def iterate_models(names: Sequence[str], exporters: Sequence[str]) -> Iterator[tuple[str, str, Path | onnx.ModelProto]]:
    for name in names:
        if name in zoo.ARCHITECTURES:
            yield from ((name, exporter, zoo.get_onnx_path(name, exporter)) for exporter in exporters)
        elif name in zoo.CLASSICS:
            yield name, "onnx", zoo.load_classic(name)
        else:
            yield Path(name).stem, "file", Path(name)


def time_model(
    model: Path | onnx.ModelProto, threads: int, repeats: int
) -> tuple[list[ComparisonResult], float, float, float]:
    """Return the outputs' verdicts, and the seconds to compile and link and of each runtime's fastest run."""
    reference = Reference(model)
    start = time.perf_counter()
    module = stridec.compile(model, threads=threads, cache=False)
    _ = module.device  # links the library
    compile_time = time.perf_counter() - start
    inputs = generate_inputs(module.manifest.inputs, reference.run, reference.model)
    verdicts = compare_outputs(module, reference, map_inputs_by_name(module, inputs))
    calls = (lambda: module(*inputs), reference.bind_for_timing(map_inputs_by_name(module, inputs), threads))
    runs = [[min(timeit.repeat(call, number=1, repeat=2)) for call in calls] for _ in range(repeats)]
    run_time, base_time = map(min, zip(*runs, strict=True))
    return verdicts, compile_time, run_time, base_time


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--exporter", "exporters", multiple=True, type=click.Choice(zoo.EXPORTERS), default=zoo.EXPORTERS)
@click.option("--threads", default=1, show_default=True)
@click.option("--turns", "repeats", default=5, show_default=True, help="Timing repeats for each runtime.")
def main(names: Sequence[str], exporters: Sequence[str], threads: int, repeats: int) -> None:
    print("| Model | From | Error | Compile, s | stridec, ms | ONNX Runtime, ms | Speed |")
    print("|---|---|--:|--:|--:|--:|--:|")
    failures = []
    for name, source, model in iterate_models(names or (*zoo.ARCHITECTURES, *zoo.CLASSICS), exporters):
        try:
            verdicts, compile_time, run_time, base_time = time_model(model, threads, repeats)
        except stridec.Error as error:
            failures.append(f"{name} from {source}: {error}")
            continue
        speedup = base_time / run_time
        times = f"{compile_time:.1f} | {run_time * 1e3:.2f} | {base_time * 1e3:.2f} | {speedup:.2f}x"
        print(f"| {name} | {source} | {max(verdict.error for verdict in verdicts):.0e} | {times} |", flush=True)
        failures += [
            f"{name} from {source}: {verdict.describe_failure()}" for verdict in verdicts if not verdict.passed
        ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
