"""im2col, indirect and direct on the dense convolutions of some models, at strides 1 and 2, on one thread.

python benchmarks/algorithms.py [resnet18 squeezenet1_1]
"""

from functools import partial
from statistics import geometric_mean

import click
import harness
import numpy as np
import onnx
import zoo
from tvm import te

import stridec
from stridec import ops

_UNBLOCKED = 2**30
CHOICES = {
    "full im2col": {"algorithm": "im2col", "row_block": _UNBLOCKED, "column_block": _UNBLOCKED},
    "im2col": "im2col",
    "indirect": "indirect",
    "direct": "direct",
}


def list_convolutions(name: str) -> list[tuple[int, int, int, int]]:
    """Return each distinct (image size, input channels, output channels, kernel size)."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(zoo.get_onnx_path(name))).graph
    heights = {
        value.name: value.type.tensor_type.shape.dim[2].dim_value
        for value in (*graph.input, *graph.value_info)
        if len(value.type.tensor_type.shape.dim) == 4
    }
    filters = {tensor.name: tensor.dims for tensor in graph.initializer}
    layers = [(heights[node.input[0]], filters[node.input[1]]) for node in graph.node if node.op_type == "Conv"]
    return list(dict.fromkeys((size, dims[1], dims[0], dims[2]) for size, dims in layers))


def count_bytes(module: stridec.Module) -> int:
    """Return the memory that the algorithm needs besides the packed weights: scratch, copies and tables."""
    tables = (
        tensor for call in module.report.calls for tensor in call.arguments if tensor.name in ("offsets", "padding")
    )
    return module.program.workspace_bytes + sum(tensor.nbytes for tensor in tables)


def measure_layer(size: int, c_in: int, c_out: int, kernel: int, stride: int) -> tuple[list[float], list[int]]:
    rng = np.random.default_rng(0)
    image = rng.standard_normal((1, size, size, c_in), "float32")
    weights = rng.standard_normal((c_out, c_in, kernel, kernel), "float32")
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, stride=stride, padding=kernel // 2, channels_last=True)
    depth = {"depth_block": min(4096, c_in * kernel**2)}
    build = partial(stridec.build, [x], y, constants={w: weights}, threads=1)
    modules = {
        name: build(choices={y: choice if isinstance(choice, str) else choice | depth})
        for name, choice in CHOICES.items()
    }
    expected = build(algorithm="general")(image) if c_in * kernel**2 <= 4096 else modules["direct"](image)
    for name, module in modules.items():
        harness.check_error(name, module(image), expected, 1e-5)
    calls = {name: partial(module, image, out=expected) for name, module in modules.items()}
    return list(harness.time_interleaved(calls, repeats=5, seconds=0.02).values()), list(
        map(count_bytes, modules.values())
    )


@click.command()
@click.argument("names", nargs=-1)
def main(names: tuple[str, ...]) -> None:
    print(harness.describe_machine(), end="\n\n")
    harness.print_header("Layer", "Stride", *(f"{name}: µs, KB" for name in CHOICES))
    speedups: dict[str, list[float]] = {}
    for name in names or ("resnet18", "squeezenet1_1"):
        for size, c_in, c_out, kernel in list_convolutions(name):
            for stride in (1, 2):
                times, sizes = measure_layer(size, c_in, c_out, kernel, stride)
                cells = [f"{time * 1e6:.0f}, {extra / 1e3:.0f}" for time, extra in zip(times, sizes, strict=True)]
                harness.print_row([f"{size}² {c_in}→{c_out} {kernel}x{kernel}", stride, *cells])
                category = f"{'1x1' if kernel == 1 else 'larger'} filters, stride {stride}"
                speedups.setdefault(category, []).append(times[0] / times[2])
    print()
    for category, ratios in sorted(speedups.items()):
        print(f"Indirect over full im2col, {category}: {geometric_mean(ratios):.2f}x, at most {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
