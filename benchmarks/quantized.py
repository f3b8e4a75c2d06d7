"""Pretrained models in int8, untuned, compared with ONNX Runtime and OpenVINO: speed, accuracy and size.

python benchmarks/quantized.py PHOTOS [resnet18 ...] [--threads 2]

PHOTOS is a directory of photographs. Half of them calibrate the quantizer, and the others measure the accuracy.
"""

from collections.abc import Sequence
from pathlib import Path

import click
import harness
import numpy as np
import zoo
from onnxruntime import quantization
from PIL import Image, ImageOps

import stridec

MODELS = ("resnet18", "resnet50", "mobilenetv2_100")
_MEAN, _STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def load_crops(paths: Sequence[Path]) -> list[np.ndarray]:
    """Return each photograph's center crop, and two tighter crops towards opposite corners."""
    views = [
        ImageOps.fit(Image.open(path).convert("RGB"), (224, 224), bleed=bleed, centering=(center, center))
        for path in paths
        for bleed, center in ((0, 0.5), (0.1, 0), (0.2, 1))
    ]
    return [((np.float32(view) - _MEAN) / _STD).transpose(2, 0, 1)[None].copy() for view in views]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._feeds = ({"x": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_model(original: Path, path: Path, images: Sequence[np.ndarray]) -> None:
    """Use unsigned activations and signed weights, for which both baselines have their fastest x86 kernels."""
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(original, path, Calibration(images), per_channel=True, **types)


def compute_logits(run: harness.Benchmark, x: np.ndarray, images: Sequence[np.ndarray]) -> np.ndarray:
    """Return the logits of each image. `run` must read its input from `x`."""
    rows = []
    for image in images:
        x[...] = image
        rows.append(np.array(run()))
    return np.concatenate(rows)


def format_accuracy(logits: np.ndarray, reference: np.ndarray) -> str:
    """Format the relative L2 error, and the top-1 agreement with the float model."""
    error = np.linalg.norm(logits - reference) / np.linalg.norm(reference)
    return f"{error:.3f}, {np.sum(logits.argmax(1) == reference.argmax(1))}/{len(reference)}"


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--threads", default=1)
@click.option("--target", default="native")
def main(photos: Path, names: tuple[str, ...], threads: int, target: str) -> None:
    print(harness.describe_machine(target), end="\n\n")
    paths = sorted(photos.iterdir())
    calibration, images = load_crops(paths[::2]), load_crops(paths[1::2])
    x, ratios, runtimes = images[0].copy(), [], ("stridec", "ONNX Runtime", "OpenVINO")
    harness.print_header(
        "Model",
        *(f"{runtime} ms" for runtime in runtimes),
        "Ratio",
        *(f"{runtime} error, top-1" for runtime in runtimes),
        "Weights",
    )
    for name in names or MODELS:
        original, path = zoo.get_onnx_path(name), zoo.CACHE / f"{name}.int8.onnx"
        if not path.exists():
            quantize_model(original, path, calibration)
        model = stridec.compile(path, shapes={"x": x.shape}, threads=threads, target=target)
        benchmarks = {
            "stridec": lambda model=model: model(x),
            **{
                baseline.__name__: baseline(path, {"x": x}, threads)
                for baseline in (harness.prepare_onnx_runtime, harness.prepare_openvino)
            },
        }
        reference = compute_logits(harness.prepare_onnx_runtime(original, {"x": x}, threads), x, images)
        errors = [format_accuracy(compute_logits(run, x, images), reference) for run in benchmarks.values()]
        own_time, *base_times = harness.time_interleaved(benchmarks).values()
        ratios.append(min(base_times) / own_time)
        times = (f"{seconds * 1e3:.2f}" for seconds in (own_time, *base_times))
        size = len(model.program.weights) / original.stat().st_size
        harness.print_row([name, *times, f"{ratios[-1]:.2f}x", *errors, f"{size:.1%}"])
    harness.print_summary(ratios)


if __name__ == "__main__":
    main()
