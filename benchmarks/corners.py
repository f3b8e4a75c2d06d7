"""Random channels-first layers, compared with the fastest baseline, to find the cost model's worst cases.

python benchmarks/corners.py 0 200 [--threads 2]      # the seeds from 0 to 199, slowest ratio first
"""

import random
import re
import tempfile
from pathlib import Path

import click
import features
import harness
import torch
from torch import nn

CHANNELS = (1, 2, 3, 4, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 256, 384, 512)

Layer = tuple[nn.Module, features.Shape]


class LayerSampler(random.Random):
    """Samples layers with up to `max_elements` per tensor and about `mac_count`, if the kernel allows."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rank, self.batch = self.choice([1, 2, 2, 2, 2, 3]), self.choice([1, 1, 1, 2, 4, 8])
        self.max_size, self.mac_count = 10 ** self.uniform(4.3, 6.3), 10 ** self.uniform(6.8, 8.6)

    def sample_shape(self, channels: int, pixels: float) -> features.Shape:
        side = (pixels / self.batch) ** (1 / self.rank)
        return self.batch, channels, *(max(5, int(side * self.uniform(0.6, 1.4))) for _ in range(self.rank))

    def get_layer_class(self, name: str) -> type[nn.Module]:
        return getattr(nn, f"{name}{self.rank}d")

    def sample_convolution(self) -> Layer:
        groups, c_in, filters = 1, self.choice(CHANNELS), self.choice(CHANNELS)
        if self.random() < 0.35:
            groups, depth = self.choice([(max(3, c_in), 1)] * 2 + [(self.choice([2, 4, 32]), self.choice([2, 4, 16]))])
            c_in, filters = groups * depth, groups * depth * self.choice([1, 1, 2])
        kernel = self.choice(
            {1: [1, 3, 5, 7, 9, 15, 31], 2: [1, 1, 2, 3, 3, 3, 4, 5, 7], 3: [1, 2, 3, 3, 5]}[self.rank]
        )
        stride = min(self.choice([1, 1, 1, 2, 2, 3, 4]), max(kernel, 2))
        dilation, reduction = self.choice([1, 1, 1, 2, 4]) if stride == 1 else 1, stride**self.rank
        layer = self.get_layer_class("Conv")(c_in, filters, kernel, stride, dilation * (kernel // 2), dilation, groups)
        pixels = min(self.mac_count * reduction / layer.weight.numel(), self.max_size / max(c_in, filters / reduction))
        return layer, self.sample_shape(c_in, pixels)

    def sample_transposed(self) -> Layer:
        c_in, filters = self.choice(CHANNELS), self.choice(CHANNELS)
        stride = self.choice({1: [2, 4, 5, 8], 2: [2, 2, 2, 3, 4], 3: [2]}[self.rank])
        kernel = self.choice([stride, 2 * stride, stride + 1])
        layer = self.get_layer_class("ConvTranspose")(c_in, filters, kernel, stride, (kernel - stride + 1) // 2)
        width = max(c_in, filters * stride**self.rank)
        return layer, self.sample_shape(c_in, min(self.mac_count / layer.weight.numel(), self.max_size / width))

    def sample_pooling(self) -> Layer:
        channels, kernel = self.choice(CHANNELS), self.choice([2, 2, 3, 3, 5])
        window = kernel, self.choice([1, 2, kernel]), self.choice([0, (kernel - 1) // 2])
        name, arguments = self.choice([("MaxPool", window), ("AvgPool", window), ("AdaptiveAvgPool", [1])])
        return self.get_layer_class(name)(*arguments), self.sample_shape(channels, self.max_size / channels)

    def sample_linear(self) -> Layer:
        c_in, c_out = (int(10 ** self.uniform(1, 3.5)) for _ in range(2))
        return nn.Linear(c_in, c_out), (max(1, min(20_000, int(self.mac_count / c_in / c_out))), c_in)

    def sample_norm(self) -> Layer:
        length = int(10 ** self.uniform(0.6, 5))
        layer = self.choice([nn.Softmax(1), nn.LogSoftmax(1), nn.LayerNorm(length)])
        return layer, (max(1, int(self.max_size / length)), length)

    def sample_resize(self) -> Layer:
        channels, self.rank = self.choice(CHANNELS), 2
        layer = nn.Upsample(scale_factor=self.choice([0.5, 2, 2, 4]), mode=self.choice(["nearest", "bilinear"]))
        return layer, self.sample_shape(channels, self.max_size / channels / max(1, layer.scale_factor) ** 2)


def compare_layer(seed: int, threads: int) -> tuple[float, list[object]]:
    torch.manual_seed(seed)
    sampler = LayerSampler(seed)
    windowed = [*[sampler.sample_convolution] * 9, *[sampler.sample_transposed] * 3, *[sampler.sample_pooling] * 2]
    sample_layer = sampler.choice([*windowed, sampler.sample_linear, sampler.sample_norm, sampler.sample_resize])
    (layer, shape), with_gradients = sample_layer(), sample_layer in windowed and sampler.random() < 0.15
    with tempfile.TemporaryDirectory() as directory:
        if with_gradients:
            module, arrays, baselines = features.prepare_gradient(layer, torch.randn(shape), threads)
        else:
            module, arrays, baselines = features.prepare_inference(
                layer, torch.randn(shape), Path(directory), threads, int8=False
            )
    seconds = harness.time_interleaved({"stridec": lambda: module(*arrays), **baselines}, repeats=9, seconds=0.01)
    own_time, baseline = seconds.pop("stridec"), min(seconds, key=seconds.get)
    name = re.sub(r"\w+=", "", repr(layer)) + " with gradients" * with_gradients
    return seconds[baseline] / own_time, [seed, name, "x".join(map(str, shape)), f"{own_time * 1e6:,.0f}", baseline]


@click.command()
@click.argument("first", type=int)
@click.argument("stop", type=int)
@click.option("--threads", default=1)
def main(first: int, stop: int, threads: int) -> None:
    torch.set_num_threads(threads)
    print(harness.describe_machine(), end="\n\n")
    results = sorted((compare_layer(seed, threads) for seed in range(first, stop)), key=lambda result: result[0])
    harness.print_header("Seed", "Layer", "Input", "stridec µs", "Fastest peer", "Ratio")
    for ratio, cells in results:
        harness.print_row([*cells, f"{ratio:.2f}x"])
    harness.print_summary([ratio for ratio, _ in results])


if __name__ == "__main__":
    main()
