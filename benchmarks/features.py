"""Every feature, on a tiny and on a large shape, through Python, the command line and C, against its fastest baseline.

python benchmarks/features.py [TEXT ...] [--threads 2] [--explain]     # the cases whose names contain any TEXT
"""

import copy
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import harness
import numpy as np
import torch
from quantized import quantize_model
from torch import nn
from training import LEARNING_RATE, MOMENTUM, export_to_onnx, prepare_pytorch_step
from tvm import te

import stridec
from stridec.frontends.onnx import read_model

Shape = tuple[int, ...]


def create_bottleneck(channels: int, width: int) -> nn.Module:
    depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
    return nn.Sequential(
        nn.Conv2d(channels, width, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(width, channels, 1)
    )


def create_two_convs(channels: int, width: int, kernel: int) -> nn.Module:
    first = nn.Conv2d(channels, width, kernel, padding=kernel // 2)
    return nn.Sequential(first, nn.ReLU(), nn.Conv2d(width, width, kernel, padding=kernel // 2), nn.ReLU())


def create_classifier(channels: int, width: int) -> nn.Module:
    layers = [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(2 * width, 10))
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 1.5)  # the exporter would merge those that are equal
    return model


@dataclass(frozen=True)
class Feature:
    """`create_layer` takes the input's channel count."""

    name: str
    create_layer: Callable[[int], nn.Module]
    tiny: Shape
    large: Shape
    mode: str = "forward"  # or "gradient", "training" or "int8"


_2D, _3D = ((1, 5, 9, 11), (2, 72, 101, 135)), ((1, 3, 5, 6, 7), (1, 40, 18, 45, 37))
FEATURES = (
    Feature("1x1 (direct)", lambda c: nn.Conv2d(c, 2 * c, 1), *_2D),
    Feature("3x3 (winograd)", lambda c: nn.Conv2d(c, c, 3, padding=1), *_2D),
    Feature("3x3, stride 3", lambda c: nn.Conv2d(c, c, 3, 3, 1), *_2D),
    Feature("3x3, dilation 6", lambda c: nn.Conv2d(c, c, 3, 1, 6, 6), (1, 5, 9, 11), (3, 200, 11, 13)),
    Feature("25x25 (fft)", lambda c: nn.Conv2d(c, c, 25, padding=12), (1, 2, 9, 11), (1, 12, 150, 170)),
    Feature("after a ReLU (sparse)", lambda c: create_two_convs(c, 5 * c, 1), (1, 5, 9, 11), (2, 72, 31, 35)),
    Feature("inverted residual (fused)", lambda c: create_bottleneck(c, 5 * c), (1, 5, 9, 11), (1, 20, 150, 170)),
    Feature("depthwise 5x5", lambda c: nn.Conv2d(c, c, 5, padding=2, groups=c), *_2D),
    Feature("depthwise 3x3, stride 2", lambda c: nn.Conv2d(c, c, 3, 2, 1, groups=c), *_2D),
    Feature("groups of 4", lambda c: nn.Conv2d(c, c, 3, padding=1, groups=c // 4), (1, 8, 9, 11), _2D[1]),
    Feature("1-D", lambda c: nn.Conv1d(c, c, 5, padding=2), (1, 3, 21), (2, 88, 5001)),
    Feature("3-D", lambda c: nn.Conv3d(c, c, 3, padding=1), *_3D),
    Feature("transposed 1-D", lambda c: nn.ConvTranspose1d(c, c, 16, 8, 4), (1, 3, 21), (1, 120, 701)),
    Feature("transposed 2-D", lambda c: nn.ConvTranspose2d(c, c, 3, 2, 1, 1), (1, 5, 9, 11), (1, 72, 51, 67)),
    Feature("transposed 3-D", lambda c: nn.ConvTranspose3d(c, c, 2, 2), (1, 3, 5, 6, 7), (1, 40, 9, 23, 19)),
    Feature("max pooling", lambda c: nn.MaxPool2d(3, 2, 1), *_2D),
    Feature("max pooling 3-D", lambda c: nn.MaxPool3d(2), *_3D),
    Feature("average pooling", lambda c: nn.AvgPool2d(3, 1, 1, count_include_pad=False), *_2D),
    Feature("global pooling", lambda c: nn.AdaptiveAvgPool2d(1), *_2D),
    Feature("linear", lambda c: nn.Linear(c, 3 * c), (2, 7), (333, 600)),
    Feature("softmax", lambda c: nn.Softmax(1), (2, 7), (700, 1001)),
    Feature("layer norm", lambda c: nn.LayerNorm(c), (2, 7), (700, 1001)),
    Feature("bilinear resize", lambda c: nn.Upsample(scale_factor=2, mode="bilinear"), (1, 5, 9, 11), (1, 40, 75, 99)),
    Feature("gradient of 3x3", lambda c: nn.Conv2d(c, c, 3, padding=1), _2D[0], (2, 72, 51, 67), "gradient"),
    Feature("gradient, stride 2", lambda c: nn.Conv2d(c, c, 5, 2, 2), _2D[0], (2, 72, 51, 67), "gradient"),
    Feature("gradient of depthwise", lambda c: nn.Conv2d(c, c, 3, padding=1, groups=c), *_2D, "gradient"),
    Feature("gradient of max pooling", lambda c: nn.MaxPool2d(3, 2, 1), *_2D, "gradient"),
    Feature("training step", lambda c: create_classifier(c, 8 * c), (2, 1, 8, 8), (24, 5, 60, 76), "training"),
    Feature("int8 3x3", lambda c: create_two_convs(c, 2 * c, 3), (1, 5, 9, 11), (1, 44, 61, 75), "int8"),
    Feature("int8 inverted residual", lambda c: create_bottleneck(c, 5 * c), (1, 5, 9, 11), (1, 40, 61, 75), "int8"),
)

Comparison = tuple[stridec.Module, list[np.ndarray], dict[str, harness.Benchmark]]


def prepare_inference(model: nn.Module, x: torch.Tensor, directory: Path, threads: int, *, int8: bool) -> Comparison:
    path, feeds = directory / "model.onnx", {"x": x.numpy()}
    path.write_bytes(export_to_onnx(model, x).SerializeToString())
    baselines = {} if int8 else {"PyTorch": torch.no_grad()(lambda: model(x))}
    if int8:
        quantize_model(path, path := directory / "int8.onnx", [feeds["x"]])
    module = stridec.compile(path, threads=threads)
    baselines["ONNX Runtime"] = harness.prepare_onnx_runtime(path, feeds, threads)
    baselines["OpenVINO"] = harness.prepare_openvino(path, feeds, threads)
    harness.check_error("the result", module(x.numpy()), model(x).detach(), tolerance=0.1 if int8 else 1e-5)
    return module, [x.numpy()], baselines


def prepare_gradient(model: nn.Module, x: torch.Tensor, threads: int) -> Comparison:
    """Build the result, with the gradients of the input and of all parameters."""
    network, head = read_model(export_to_onnx(model, x)), torch.randn(model(x).shape)
    variables, (y,), dy = (
        [*network.inputs.values(), *network.constants],
        network.outputs.values(),
        te.placeholder(head.shape),
    )
    module = stridec.build([*variables, dy], [y, *stridec.grad(y, variables, dy)], threads=threads)
    arrays = [x.numpy(), *network.constants.values(), head.numpy()]

    def run_forward_backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(model(x.requires_grad_()), [x, *model.parameters()], head)

    harness.check_error("the input's gradient", module(*arrays)[1], run_forward_backward()[0])
    return module, arrays, {"PyTorch": run_forward_backward}


def prepare_training(model: nn.Module, x: torch.Tensor, threads: int) -> Comparison:
    labels, optimizer = torch.randint(10, x.shape[:1]), stridec.SGD(LEARNING_RATE, MOMENTUM)
    module = stridec.train_step(export_to_onnx(model, x), loss="cross_entropy", optimizer=optimizer, threads=threads)
    arrays, step = (
        [x.numpy(), labels.numpy(), np.float32(LEARNING_RATE)],
        prepare_pytorch_step(copy.deepcopy(model), x, labels),
    )
    harness.check_error("the loss", module(*arrays), step())
    return module, arrays, {"PyTorch": step}


def prepare_timers(module: stridec.Module, arrays: list[np.ndarray], directory: Path) -> list[Callable[[], float]]:
    """Return two functions that measure the median seconds: through `stridec bench`, and through the C runner."""
    module.export(directory)
    data, raw = [], []
    for index, array in enumerate(arrays):
        np.save(directory / f"{index}.npy", array)
        array.tofile(directory / f"{index}.bin")
        data, raw = [*data, "--data", directory / f"{index}.npy"], [*raw, "-i", directory / f"{index}.bin"]

    def time_cli() -> float:
        bench = subprocess.check_output(
            [sys.executable, "-m", "stridec", "bench", directory, "--seconds", "0.1", *data]
        )
        value, unit = re.findall(rb"([\d.,]+) (us|ms)", bench)[-1]
        return float(value.replace(b",", b"")) * (1e-6 if unit == b"us" else 1e-3)

    def time_runner() -> float:
        options = ["--repeat", "2000", "--seconds", "0.1", *([] if module.manifest.state else raw)]
        return median(json.loads(subprocess.check_output([directory / "model_runner", *options]))["runs"])

    return [time_cli, time_runner]


def measure_speedup(baseline: harness.Benchmark, measure: Callable[[], float]) -> float:
    """Return the median speedup over three processes. `baseline` is timed right after each, since speed drifts."""
    pairs = [
        (measure(), harness.time_interleaved({"baseline": baseline}, repeats=1, seconds=0.05)["baseline"])
        for _ in range(3)
    ]
    return median(base_time / own_time for own_time, base_time in pairs)


def compare_feature(feature: Feature, shape: Shape, directory: Path, threads: int, explain: bool) -> float:
    model, x = feature.create_layer(shape[1]), torch.randn(shape)
    if feature.mode in ("forward", "int8"):
        module, arrays, baselines = prepare_inference(model, x, directory, threads, int8=feature.mode == "int8")
    else:
        module, arrays, baselines = (prepare_gradient if feature.mode == "gradient" else prepare_training)(
            model, x, threads
        )
    seconds = harness.time_interleaved({"stridec": lambda: module(*arrays), **baselines}, repeats=9, seconds=0.02)
    own_time, baseline = seconds.pop("stridec"), min(seconds, key=seconds.get)
    ratios = [
        seconds[baseline] / own_time,
        *(
            measure_speedup(baselines[baseline], measure)
            for measure in prepare_timers(module, arrays, directory / "out")
        ),
    ]
    cells = [feature.name, "x".join(map(str, shape)), f"{own_time * 1e6:,.0f}", baseline]
    harness.print_row([*cells, *(f"{ratio:.2f}x" for ratio in ratios)])
    if explain:
        times = np.median(module.time(*arrays, steps=True).steps, axis=0)
        for line, step_time in zip(re.findall(r"^\d+\. .*\n.*", module.explain(), re.MULTILINE), times, strict=True):
            print(f"{step_time * 1e6:8.0f} us", " ".join(line.split()))
    return min(ratios)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[TEXTS]...")
@click.option("--threads", default=1)
@click.option("--large", is_flag=True, help="Leave out the tiny shapes.")
@click.option("--explain", is_flag=True)
def main(patterns: tuple[str, ...], threads: int, large: bool, explain: bool) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    print(harness.describe_machine(), end="\n\n")
    harness.print_header("Feature", "Input", "stridec µs", "Fastest peer", "Python", "Command line", "C")
    ratios = []
    for feature in (case for case in FEATURES if not patterns or any(pattern in case.name for pattern in patterns)):
        for shape in (feature.tiny, feature.large)[large:]:
            with tempfile.TemporaryDirectory() as directory:
                ratios.append(compare_feature(feature, shape, Path(directory), threads, explain))
    harness.print_summary(ratios)


if __name__ == "__main__":
    main()
