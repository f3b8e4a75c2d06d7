"""Convolution gradients, layer by layer, compared with PyTorch's oneDNN.

python benchmarks/backward.py [resnet50 ...] [--batch 1 --batch 16] [--only "3x3 s2"] [--explain]
python benchmarks/backward.py --col2im      # dX as GEMM and col2im, against the phase convolution
"""

from dataclasses import dataclass
from functools import partial

import click
import harness
import numpy as np
import torch
import zoo
from layers import FAMILIES
from tvm import te

import stridec
from stridec import ops

_ASSORTED = ("dense", "strided", "1x1", "grouped", "depthwise", "large")  # the model named "assorted"


@dataclass(frozen=True)
class Layer:
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int
    groups: int

    def __str__(self) -> str:
        window = f"{self.kernel}x{self.kernel} s{self.stride}{f' g{self.groups}' * (self.groups > 1)}"
        return f"{self.size}² {self.channels}→{self.filters} {window}"

    def declare_gradients(self, batch: int) -> tuple[list[te.Tensor], list[te.Tensor]]:
        """Return [x, w, dy] and [dx, dw]. Activations are channels-last."""
        x = te.placeholder((batch, self.size, self.size, self.channels), name="x")
        w = te.placeholder((self.filters, self.channels // self.groups, self.kernel, self.kernel), name="w")
        y = ops.conv(x, w, stride=self.stride, padding=self.kernel // 2, groups=self.groups, channels_last=True)
        dy = te.placeholder(y.shape, name="dy")
        return [x, w, dy], stridec.grad(y, [x, w], dy)

    def prepare_pytorch(self, arrays: list[np.ndarray], layout: torch.memory_format) -> harness.Benchmark:
        x, w, dy = map(torch.from_numpy, arrays)
        x, w, dy = (
            tensor.contiguous(memory_format=layout) for tensor in (x.permute(0, 3, 1, 2), w, dy.permute(0, 3, 1, 2))
        )
        window = [self.stride] * 2, [self.kernel // 2] * 2, [1, 1], False, [0, 0], self.groups
        return partial(torch.ops.aten.convolution_backward, dy, x, w, None, *window, [True, True, False])


def list_layers(name: str) -> list[Layer]:
    """Return the distinct convolutions of the model `name`."""
    if name == "assorted":
        layers = (layer for family in _ASSORTED for layer in FAMILIES[family])
        return [
            Layer(layer.size[0], layer.channels, layer.filters, layer.kernel, layer.stride, layer.groups)
            for layer in layers
        ]
    model, recorded = zoo.create_torch_model(name), []

    def record_layer(conv: torch.nn.Conv2d, inputs: tuple[torch.Tensor]) -> None:
        sizes = inputs[0].shape[-1], conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0]
        recorded.append(Layer(*sizes, conv.groups))

    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(record_layer)
    model(torch.zeros(1, *zoo.get_input_shape(name)))
    return list(dict.fromkeys(recorded))


def create_arrays(inputs: list[te.Tensor]) -> list[np.ndarray]:
    """Allocate with PyTorch, so that stridec and the baseline have the same alignment."""
    return [torch.randn(*map(int, x.shape)).numpy() for x in inputs]


def bind_arrays(module: stridec.Module, arrays: list[np.ndarray]) -> harness.Benchmark:
    return partial(module, *arrays, out=module(*arrays))


def compare_with_pytorch(layer: Layer, batch: int, repeats: int, explain: bool, **options: object) -> float:
    inputs, outputs = layer.declare_gradients(batch)
    module, arrays = stridec.build(inputs, outputs, **options), create_arrays(inputs)
    baselines = {
        str(layout): layer.prepare_pytorch(arrays, layout) for layout in (torch.channels_last, torch.contiguous_format)
    }
    (dx, dw), expected = module(*arrays), next(iter(baselines.values()))()
    harness.check_error(f"dX of {layer}", dx, expected[0].permute(0, 2, 3, 1))
    harness.check_error(f"dW of {layer}", dw, expected[1])

    own_time, *base_times = harness.time_interleaved(
        {"stridec": bind_arrays(module, arrays), **baselines}, repeats, seconds=0.05
    ).values()
    steps = np.median(module.time(*arrays, repeat=5, steps=True).steps, axis=0)
    dx_steps = max(index for index, label in enumerate(module.manifest.steps, 1) if label.startswith("dx"))
    dx_ratio = sum(steps[:dx_steps]) / sum(steps)
    flops = 4 * arrays[2].size * arrays[1][0].size
    times = (f"{seconds * 1e3:.3f}" for seconds in (own_time * dx_ratio, own_time * (1 - dx_ratio), min(base_times)))
    harness.print_row([layer, *times, f"{min(base_times) / own_time:.2f}x", f"{flops / own_time / 1e9:.0f}"])
    if explain:
        print(module.explain(), dict(zip(enumerate(module.manifest.steps), np.round(steps * 1e3, 3), strict=True)))
    return min(base_times) / own_time


def compare_with_col2im(layer: Layer, batch: int, repeats: int, **options: object) -> float:
    inputs, (dx, _) = layer.declare_gradients(batch)
    arrays, algorithms = create_arrays(inputs), ("col2im", "auto", "direct", "indirect", "im2col")
    calls = {name: bind_arrays(stridec.build(inputs, dx, algorithm=name, **options), arrays) for name in algorithms}
    expected = layer.prepare_pytorch(arrays, torch.channels_last)()[0].permute(0, 2, 3, 1)
    for name, call in calls.items():
        harness.check_error(f"{name} on {layer}", call(), expected)
    col2im_time, auto_time, *phase_times = harness.time_interleaved(calls, repeats, seconds=0.05).values()
    times = (f"{seconds * 1e3:.3f}" for seconds in (min(phase_times), col2im_time, auto_time))
    harness.print_row([layer, *times, f"{min(phase_times) / col2im_time:.2f}x"])
    return min(phase_times) / col2im_time


@click.command()
@click.argument("names", nargs=-1)
@click.option("--batch", "batches", multiple=True, default=(1, 16))
@click.option("--threads", default=1)
@click.option("--turns", "repeats", default=5)
@click.option("--only", default="", help="Layers whose description contains this.")
@click.option("--explain", is_flag=True)
@click.option("--col2im", is_flag=True)
def main(
    names: tuple[str, ...], batches: tuple[int, ...], threads: int, repeats: int, only: str, explain: bool, col2im: bool
) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    print(harness.describe_machine(), end="\n\n")
    for name in names or ("resnet50", "mobilenetv2_100"):
        layers = [layer for layer in list_layers(name) if only in str(layer)]
        for batch in batches if layers else ():
            title = f"{name}, batch {batch}"
            if col2im:
                harness.print_header(title, "Phases ms", "GEMM + col2im ms", "Automatic ms", "col2im's gain")
                windowed = [layer for layer in layers if layer.kernel > 1 and layer.groups == 1]
                ratios = [compare_with_col2im(layer, batch, repeats, threads=threads) for layer in windowed]
            else:
                harness.print_header(title, "dX ms", "dW ms", "PyTorch ms, faster layout", "Ratio", "GFLOP/s")
                ratios = [compare_with_pytorch(layer, batch, repeats, explain, threads=threads) for layer in layers]
            harness.print_summary(ratios)


if __name__ == "__main__":
    main()
