"""Prints the time to compile and link ONNX files: with no cache, and with the cache after the weights change.

python benchmarks/compile_time.py resnet50.onnx yolov8n.onnx

The imports and the first link are excluded. It uses only the documented API, so it also runs with earlier releases.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import numpy_helper, parser

import stridec


def save_retrained(source: Path, destination: Path) -> Path:
    """Save `source` with its weights scaled. Tensors of rank 0 or 1, which include constants such as sizes, stay."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1:
            array = numpy_helper.to_array(tensor)
            changed = array * np.array(0.99, array.dtype) if array.dtype.kind == "f" else array // 2
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    onnx.save(model, destination)
    return destination


def time_compilation(model: Path | onnx.ModelProto, **options: object) -> tuple[float, float]:
    """Return the elapsed seconds, and the CPU seconds of this process and its children."""
    start, start_cpu = time.perf_counter(), sum(os.times()[:4])
    _ = stridec.compile(model, **options).device  # links the library
    return time.perf_counter() - start, sum(os.times()[:4]) - start_cpu


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--threads", default=1, show_default=True)
@click.option("--retrained/--no-retrained", default=True, help="Whether to also time the retrained models.")
def main(models: Sequence[Path], threads: int, retrained: bool) -> None:
    warmup = '<ir_version: 8, opset_import: ["" : 17]> warmup (float[4] x) => (float[4] y) { y = Relu (x) }'
    time_compilation(parser.parse_model(warmup), cache=False)
    print("| Model | No cache, s | No cache, CPU s |" + retrained * " Retrained, s |")
    print("|---|--:|--:|" + retrained * "--:|")
    rows = []
    for model in models:
        row = list(time_compilation(model, threads=threads, cache=False))
        if retrained:
            with tempfile.TemporaryDirectory() as directory:
                os.environ["STRIDEC_CACHE_DIR"] = directory
                stridec.compile(model, threads=threads)
                row.append(time_compilation(save_retrained(model, Path(directory, "new.onnx")), threads=threads)[0])
        rows.append(row)
        print(f"| {model.stem} |", *(f"{seconds:.2f} |" for seconds in row), flush=True)
    print("| Geometric mean |", *(f"{statistics.geometric_mean(column):.2f} |" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
