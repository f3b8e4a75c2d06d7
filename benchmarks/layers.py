"""Single layers through `stridec.build`, in both layouts, compared with PyTorch's oneDNN in its faster layout.

python benchmarks/layers.py [dense depthwise ...] [--batch 8] [--threads 2] [--only "56x56"] [--explain]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import harness
import numpy as np
import torch
from tvm import te

import stridec
from stridec import ops


@dataclass(frozen=True)
class Layer:
    size: tuple[int, ...]
    channels: int
    filters: int
    kernel: int
    stride: int = 1
    groups: int = 1
    operator: str = "conv"

    def __str__(self) -> str:
        size, kernel = ("x".join(map(str, shape)) for shape in (self.size, [self.kernel] * len(self.size)))
        groups = f" g{self.groups}" * (self.groups > 1)
        return f"{self.operator} {size} {self.channels}→{self.filters} k{kernel} s{self.stride}{groups}"

    @property
    def keywords(self) -> dict[str, int]:
        window = {"stride": self.stride, "padding": (self.kernel - 1) // 2}
        return window if "pool" in self.operator else {**window, "groups": self.groups}

    def create_arrays(self, batch: int) -> list[torch.Tensor]:
        """Return the channels-first input, then the weights and the bias, unless it is a pooling."""
        x = torch.randn(batch, self.channels, *self.size)
        if "pool" in self.operator:
            return [x]
        outer, inner = (self.filters, self.channels)[:: 1 if self.operator == "conv" else -1]
        w = torch.randn(outer, inner // self.groups, *[self.kernel] * len(self.size))
        return [x, w, torch.randn(self.filters)]

    def build(self, x: torch.Tensor, *parameters: torch.Tensor, is_nhwc: bool, **options: Any) -> stridec.Module:
        image = te.placeholder(x.shape, name="x")
        constants = {te.placeholder(tensor.shape): tensor.numpy() for tensor in parameters}
        operator = getattr(ops, self.operator)
        y = operator(image, *(constants or [self.kernel]), **self.keywords, channels_last=is_nhwc)
        return stridec.build([image], y, constants=constants, **options)

    def prepare_pytorch(self, x: torch.Tensor, *parameters: torch.Tensor) -> harness.Benchmark:
        function = getattr(torch.nn.functional, f"{self.operator}{len(self.size)}d")
        return partial(function, x, *(parameters or [self.kernel]), **self.keywords)


def create_square(size: int, *arguments: Any, **keywords: Any) -> Layer:
    return Layer((size, size), *arguments, **keywords)


def create_depthwise(size: int, channels: int, kernel: int, stride: int = 1) -> Layer:
    return create_square(size, channels, channels, kernel, stride, channels)


FAMILIES = {
    "dense": [
        create_square(56, 64, 64, 3),
        create_square(28, 128, 128, 3),
        create_square(14, 256, 256, 3),
        create_square(7, 512, 512, 3),
    ],
    "strided": [create_square(224, 3, 64, 7, 2), create_square(224, 3, 32, 3, 2), create_square(56, 64, 128, 3, 2)],
    "1x1": [
        create_square(56, 64, 256, 1),
        create_square(14, 1024, 256, 1),
        create_square(112, 16, 96, 1),
        create_square(7, 960, 160, 1),
    ],
    "grouped": [
        create_square(56, 128, 128, 3, 1, 32),
        create_square(14, 512, 512, 3, 1, 32),
        create_square(28, 240, 240, 1, 1, 3),
    ],
    "depthwise": [
        create_depthwise(112, 32, 3),
        create_depthwise(56, 144, 3, 2),
        create_depthwise(14, 672, 5),
        create_depthwise(56, 96, 7),
    ],
    "large": [
        create_square(27, 96, 256, 5),
        create_square(64, 16, 16, 15),
        create_depthwise(56, 128, 31),
        create_depthwise(14, 512, 27),
    ],
    "1-D": [Layer((1000,), 128, 128, 3), Layer((16000,), 1, 64, 251), Layer((512,), 256, 256, 31, 1, 256)],
    "3-D": [Layer((8, 28, 28), 64, 64, 3), Layer((16, 56, 56), 3, 32, 3, 2)],
    "transposed": [
        create_square(28, 128, 64, 4, 2, operator="conv_transpose"),
        create_square(56, 64, 32, 2, 2, operator="conv_transpose"),
    ],
    "pooling": [
        create_square(112, 64, 64, 3, 2, operator="max_pool"),
        create_square(56, 128, 128, 2, 2, operator="avg_pool"),
    ],
}


def to_nhwc(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous()


def prepare_baselines(layer: Layer, arrays: list[torch.Tensor]) -> Iterator[harness.Benchmark]:
    """Yield PyTorch calls in the default layout, channels-last, and oneDNN's layout with prepacked weights."""
    yield layer.prepare_pytorch(*arrays)
    yield layer.prepare_pytorch(*(to_nhwc(tensor).movedim(-1, 1) if tensor.ndim > 1 else tensor for tensor in arrays))
    if layer.operator == "conv" and len(layer.size) > 1:
        from torch.utils.mkldnn import to_mkldnn

        x, w, bias = arrays
        module = getattr(torch.nn, f"Conv{len(layer.size)}d")
        conv = module(layer.channels, layer.filters, layer.kernel, **layer.keywords)
        conv.load_state_dict({"weight": w, "bias": bias})
        yield partial(to_mkldnn(conv.eval()), x.to_mkldnn())


def prepare_stridec(layer: Layer, arrays: list[torch.Tensor], is_nhwc: bool, **options: Any) -> partial[Any]:
    """Compile and check `layer`. PyTorch allocates both arrays, so that all calls have the same alignment."""
    to_layout = to_nhwc if is_nhwc else torch.Tensor.contiguous
    x, expected = to_layout(arrays[0]), to_layout(layer.prepare_pytorch(*arrays)())
    module = layer.build(x, *arrays[1:], is_nhwc=is_nhwc, **options)
    call = partial(module, x.numpy(), out=torch.empty_like(expected).numpy())
    harness.check_error(str(layer), call(), expected)
    return call


def compare_layer(layer: Layer, batch: int, repeats: int, explain: bool, **options: Any) -> np.ndarray:
    arrays = layer.create_arrays(batch)
    stridec_calls = [prepare_stridec(layer, arrays, last, **options) for last in (True, False)]
    calls = {str(index): call for index, call in enumerate([*stridec_calls, *prepare_baselines(layer, arrays)])}
    last_time, first_time, *base_times = harness.time_interleaved(calls, repeats, seconds=0.05).values()
    ratios = min(base_times) / np.array([last_time, first_time])
    times = (f"{seconds * 1e3:.3f}" for seconds in (min(base_times), last_time, first_time))
    harness.print_row([layer, *times, *(f"{ratio:.2f}x" for ratio in ratios)])
    if explain:
        print(*(call.func.explain() for call in stridec_calls), sep="\n")
    return ratios


@click.command()
@click.argument("families", nargs=-1, type=click.Choice(list(FAMILIES)))
@click.option("--batch", default=1)
@click.option("--threads", default=1)
@click.option("--turns", "repeats", default=5)
@click.option("--only", default="", help="Layers whose description contains this.")
@click.option("--explain", is_flag=True)
def main(families: tuple[str, ...], batch: int, threads: int, repeats: int, only: str, explain: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(harness.describe_machine(), end="\n\n")
    harness.print_header("Layer", "PyTorch ms", "Channels last ms", "Channels first ms", "Ratio, last", "Ratio, first")
    layers = [layer for name in families or FAMILIES for layer in FAMILIES[name] if only in str(layer)]
    ratios = np.array([compare_layer(layer, batch, repeats, explain, threads=threads) for layer in layers])
    for title, column in zip(("Channels last", "Channels first"), ratios.T, strict=True):
        print(f"\n{title}:", end="")
        harness.print_summary(column.tolist())


if __name__ == "__main__":
    main()
