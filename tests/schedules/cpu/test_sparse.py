"""The sparse algorithm preserves results, and is selected only where zeros are expected."""

import random

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops
from support import windows
from support.kernels import SIMULATED_AVX2, get_algorithms, register_simulated_target, relative_error, run_guarded
from support.networks import Network, normal
from support.tools import require_tool

TARGETS = ("native", register_simulated_target("x86-avx512"), register_simulated_target("cortex-a76"))


def run_convolution(image, weights, channels_last=True, override="sparse", target="native", **window):
    x, w = (
        te.placeholder(np.moveaxis(image, 1, -1).shape if channels_last else image.shape),
        te.placeholder(weights.shape),
    )
    y = ops.conv(x, w, channels_last=channels_last, **window)
    module = stridec.build([x], y, constants={w: weights}, choices={y: override}, target=target, threads=3)
    assert "sparse" in get_algorithms(module)
    input_array = np.moveaxis(image, 1, -1) if channels_last else image
    result = module.on("qemu")(input_array) if target == "cortex-a76" else run_guarded(module, input_array)[0]
    return np.moveaxis(result, -1, 1) if channels_last else result


@pytest.mark.parametrize("seed", range(18))
def test_random_convolutions(seed):
    py_rng, rng = random.Random(seed), np.random.default_rng(seed)
    rank, groups = py_rng.choice([1, 2, 2, 3]), py_rng.choice([1, 1, 2])
    kernel, inputs, outputs = (
        [py_rng.randint(1, 3) for _ in range(rank)],
        py_rng.choice([2, 9, 64, 65, 150]),
        py_rng.randint(2, 130),
    )
    window = {name: [py_rng.randint(1, 2) for _ in kernel] for name in ("stride", "dilation")}
    window["padding"] = [(py_rng.randint(0, k), py_rng.randint(0, k)) for k in kernel]
    image = rng.standard_normal((py_rng.randint(1, 2), groups * inputs, *(py_rng.randint(5, 7) for _ in kernel)), "f")
    image *= rng.random(image.shape) < py_rng.choice([0.02, 0.5, 1])  # half of those zeros are -0.0
    weights = rng.standard_normal((groups * outputs, inputs, *kernel), "f")
    sizes = {"vectors": 14, "row_block": 40, "column_block": 3, "depth_block": 64} if seed % 2 else {}
    override = {"algorithm": "sparse", **{name: py_rng.randint(1, max_size) for name, max_size in sizes.items()}}
    result = run_convolution(
        image, weights, py_rng.random() < 0.7, override, TARGETS[seed % 3], groups=groups, **window
    )
    assert relative_error(result, windows.conv(image, weights, groups=groups, **window)) < 1e-6


def test_on_arm():
    require_tool("qemu-aarch64")
    image, weights = np.maximum(normal(1, 70, 6, 6), 0), normal(50, 70, 3, 3)
    expected = windows.conv(image, weights, [1, 1], [(1, 1)] * 2, [1, 1])
    assert relative_error(run_convolution(image, weights, target="cortex-a76", padding=1), expected) < 1e-6


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_terms_are_never_skipped(value):
    image, weights = np.zeros((1, 20, 3, 3), "f"), normal(40, 20, 1, 1)
    image[0, 7, 1, 2], weights[33, 4] = value, value
    expected = np.ones((1, 40, 3, 3), bool)
    expected[0, :, 1, 2] = expected[0, 33] = False
    np.testing.assert_array_equal(np.isfinite(run_convolution(image, weights)), expected)


@pytest.mark.parametrize(
    ("activation", "is_selected"),
    [
        (ops.relu, True),
        (ops.relu6, True),
        (lambda x: ops.concat([ops.relu(x), ops.relu6(x)], 1), True),
        (lambda x: ops.concat([x, ops.relu(x)], 1), False),
        (lambda x: topi.multiply(r := ops.relu(x), ops.sigmoid(ops.global_avg_pool(r))), True),
        (lambda x: ops.clip(x, -1, 1), False),
        (lambda x: ops.max_pool(ops.relu(x), 3, stride=1, padding=1), False),
        (ops.silu, False),
    ],
)
def test_sparse_is_selected_only_after_a_rectifier(activation, is_selected):
    net = Network(1, 8, 10, 10)
    hidden = activation(net.conv(net.input, 128)[0])
    y, _ = net.conv((hidden, np.zeros([int(size) for size in hidden.shape])), 176)
    module = stridec.build([net.x], ops.global_avg_pool(y), constants=net.constants, target=SIMULATED_AVX2, threads=1)
    assert ("sparse" in get_algorithms(module)) == is_selected
