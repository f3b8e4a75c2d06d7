"""Depthwise convolution, pooling, the general schedule and scatters, run on the emulator."""

import os
import random

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.ops.reductions import reduce
from support import windows
from support.graphs import assert_close, assert_matches_onnxruntime, parse_model, randn
from support.kernels import get_algorithms, relative_error
from support.random_graphs import make_random_graph

SEEDS = range(int(os.environ.get("STRIDEC_SEEDS", "4")))


@pytest.mark.parametrize("seed", SEEDS)
def test_depthwise_convolution_and_pooling_in_any_strip(gpu, seed):
    rng = random.Random(seed)
    kernel, stride, channels_last = (rng.choice([2, 3, 5]), 3), (rng.choice([1, 2]),) * 2, seed % 4 > 0
    strip = {
        "algorithm": "channelwise",
        "width": rng.choice([2, 4]) if channels_last else 1,
        "length": rng.choice([2, 7]),
    }
    image, weights = randn(2, 12, 9, 14 * stride[1]), randn(12, 1, *kernel)
    to_layout = (lambda array: np.moveaxis(array, 1, -1)) if channels_last else (lambda array: array)
    x, w = te.placeholder(to_layout(image).shape), te.placeholder(weights.shape)
    window = {"stride": stride, "padding": 1, "channels_last": channels_last}
    outputs = [
        ops.conv(x, w, groups=12, **window),
        ops.max_pool(x, kernel, **window),
        ops.avg_pool(x, kernel, **window),
    ]
    module = stridec.build(
        [x], outputs, constants={w: weights}, choices=dict.fromkeys(outputs, strip), target="cuda-sm90"
    )
    geometry = stride, [(1, 1)] * 2, (1, 1)
    expected = [
        windows.conv(image, weights, *geometry, groups=12),
        windows.extract_windows(image, kernel, *geometry, fill=-np.inf).max((-2, -1)),
        windows.extract_windows(image, kernel, *geometry).mean((-2, -1)),
    ]
    assert get_algorithms(module) == ["channelwise"] * 3
    assert max(map(relative_error, module(to_layout(image)), map(to_layout, expected), strict=True)) < 1e-6


def test_the_gradients_of_depthwise_convolution_and_pooling(gpu):
    """The CPU kernels are the reference, and are themselves tested against finite differences."""
    x, w = te.placeholder((2, 12, 12, 8)), te.placeholder((8, 1, 3, 3))
    y = ops.conv(x, w, groups=8, padding=1, channels_last=True)
    y = ops.avg_pool(ops.max_pool(y, 3, stride=2, padding=1, channels_last=True), 2, channels_last=True)
    dy = te.placeholder(y.shape)
    arrays = [randn(*map(int, tensor.shape)) for tensor in (x, w, dy)]
    on_gpu, on_cpu = (
        stridec.build([x, w, dy], stridec.grad(y, [x, w], dy), target=target) for target in ("cuda-sm80", "native")
    )
    assert "channelwise" in get_algorithms(on_gpu)
    assert max(map(relative_error, on_gpu(*arrays), on_cpu(*arrays), strict=True)) < 1e-6


@pytest.mark.parametrize("along_terms", [False, True])
def test_a_reduction_by_any_team_and_width(gpu, along_terms):
    array, choices, expected = randn(3, 44, 76), {}, []
    array[1, 5, 9] = np.nan
    x, axis = te.placeholder(array.shape), 2 if along_terms else 1
    for (reduction, reference), team, width in zip(
        [(te.sum, np.sum), (te.max, np.max)] * 3, (1, 2, 4, 8, 16, 32), (4, 1, 2, 4, 4, 1), strict=True
    ):
        choices[reduce(reduction, x, [axis], keepdims=False)] = {
            "algorithm": "general",
            "team": team,
            "width": width,
            "along_terms": along_terms,
        }
        expected.append(reference(array.astype(float), axis))
    module = stridec.build([x], list(choices), choices=choices, target="cuda-sm80")
    for actual, expected_output in zip(module(array), expected, strict=True):
        np.testing.assert_allclose(actual, expected_output, atol=1e-5)


def test_a_long_sum_is_partitioned_across_blocks(gpu):
    array = np.abs(randn(400_003))
    x = te.placeholder(array.shape)
    module = stridec.build([x], reduce(te.sum, x, [0], keepdims=False), target="cuda-sm90")
    assert module.program.steps[0].tasks > 16
    assert module(array) == pytest.approx(array.sum(dtype=float), rel=1e-6)


def test_scatter_accumulates_duplicate_indices_in_order(gpu):
    table, ids = te.placeholder((11, 70)), te.placeholder((300,), "int64")
    y = te.compute((300, 70), lambda n, d: table[ids[n], d])
    dy = te.placeholder(y.shape)
    module = stridec.build([ids, dy], stridec.grad(y, [table], dy), target="cuda-sm80", algorithm="scatter")
    rows, out_grad, expected = (
        np.random.default_rng(0).integers(-2, 13, 300),
        randn(300, 70),
        np.zeros((11, 70), "f"),
    )
    np.add.at(expected, rows.clip(0, 10), out_grad)
    assert "scatter" in get_algorithms(module)
    np.testing.assert_array_equal(module(rows, out_grad), expected)


def test_int64_is_used_only_for_addresses_beyond_32_bits():
    def generate_source(rows):
        x = te.placeholder((rows, 3), "uint8")
        return stridec.build([x], te.compute((3, rows), lambda i, j: x[j, i]), target="cuda-sm80").source("cuda")

    assert "int64_t" in generate_source(2**30) and "int64_t" not in generate_source(2**29)


def test_an_axis_may_have_any_name(gpu):
    x, k = te.placeholder((5, 3)), te.reduce_axis((0, 3), "*/ do; é")
    y = te.compute((5,), lambda i: te.sum(x[i, k], k), name="*/ #error", varargs_names=["int"])
    assert_close(stridec.build([x], y, target="cuda-sm80")(randn(5, 3)), randn(5, 3).sum(1))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_onnxruntime(gpu, seed):
    assert_matches_onnxruntime(*make_random_graph(seed), tolerance=1e-4, target="cuda-sm90")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 2e-3), ("fp16", 2e-3)])
def test_a_small_network_matches_onnxruntime(gpu, precision, tolerance):
    """Tensor cores keep 11 bits of each factor, and 2^-11 is 5e-4."""
    shapes = {"stem": (16, 3, 7, 7), "wide": (16, 16, 3, 3), "up": (48, 16, 1, 1), "depthwise": (48, 1, 3, 3)}
    weights = {name: randn(*shape) / np.float32(np.prod(shape[1:])) ** 0.5 for name, shape in shapes.items()}
    model = parse_model(
        """network (float[2, 3, 40, 40] x) => (float[2, 10] y, int64[2, 1] best) {
            a = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, stem, bias)
            b = Relu (a)
            c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
            d = Conv <pads = [1, 1, 1, 1]> (c, wide)
            e = BatchNormalization (d, bias, bias, bias, variance)
            f = Add (e, c)
            g = Conv (f, up)
            h = HardSwish (g)
            i = Conv <group = 48, strides = [2, 2], pads = [1, 1, 1, 1]> (h, depthwise)
            j = GlobalAveragePool (i)
            k = Flatten (j)
            logits = Gemm <transB = 1> (k, classes)
            y = Softmax (logits)
            best = ArgMax <axis = 1> (logits)
        }""",
        **weights,
        bias=randn(16),
        variance=1 + randn(16) ** 2,
        classes=randn(10, 48) / 4,
    )
    options = {"tolerance": tolerance, "target": "cuda-sm90", "precision": precision}
    module = assert_matches_onnxruntime(model, randn(2, 3, 40, 40), **options)
    assert ("mma.sync" in module.source("cuda")) == (precision != "fp32")
