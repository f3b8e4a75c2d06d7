"""Winograd and FFT are as accurate as a direct sum near non-finite, no-data and high-magnitude values."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from tvm import te, topi

import stridec
from stridec import ops
from stridec.ops.normalization import compute_moments
from support.kernels import get_algorithms, register_simulated_target, run_guarded
from support.tools import require_tool

TARGETS = ("native", register_simulated_target("x86-avx512"), register_simulated_target("aarch64-neon"))
OUTLIERS = (np.nan, np.inf, -np.inf, -3.4e38, 1e30, -9999)


@dataclass(frozen=True)
class Layer:
    algorithm: str
    channels: int
    filters: int
    sizes: tuple
    taps: tuple
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    channels_last: bool = False
    fields: tuple = ()

    def __str__(self):
        return "-".join(str(value).replace(" ", "") for value in vars(self).values())

    @property
    def config(self):
        return {"algorithm": self.algorithm, **dict(self.fields)}

    @property
    def window(self):
        padding = [count // 2 for count in self.taps]
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}

    def create_arrays(self):
        rng, shape = np.random.default_rng(0), (self.filters, self.channels // self.groups, *self.taps)
        weights = rng.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) ** 0.5 * 4)
        return rng.standard_normal((2, self.channels, *self.sizes), "f"), weights

    def to_layout(self, array):
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if self.channels_last else array

    def declare_conv(self, image, weights):
        x, w = te.placeholder(self.to_layout(image).shape, name="x"), te.placeholder(weights.shape, name="w")
        return x, w, ops.conv(x, w, channels_last=self.channels_last, **self.window)

    def convolve(self, image, weights):
        return getattr(torch, f"conv{len(self.taps)}d")(image, weights, **self.window)

    def compute_output(self, image, weights):
        return self.to_layout(self.convolve(torch.tensor(image).double(), torch.tensor(weights).double()).numpy())

    def compute_gradient(self, operand, image, weights, out_grad):
        arguments = [torch.tensor(array).double().requires_grad_() for array in (image, weights)]
        return torch.autograd.grad(self.convolve(*arguments), arguments[operand], torch.tensor(out_grad).double())[
            0
        ].numpy()


def generate_inputs(image):
    """Yield copies of `image` with outliers in all channels or in one, and with attenuated or zero regions."""
    rng = np.random.default_rng(1)
    for value in OUTLIERS:
        for channels in (slice(None), image.shape[1] - 1):
            changed = image.copy()
            for _ in range(2):
                changed[0, channels, *(rng.integers(size) for size in image.shape[2:])] = value
            yield changed
    for gain in (1e-4, 0):
        for axis in range(2, image.ndim):
            changed = image.copy()
            np.moveaxis(changed, axis, 0)[image.shape[axis] * 2 // 5 :] *= gain
            yield changed


def check_linear_map(actual, reference, values, weights):
    """Assert that errors are small relative to each output's terms, and that non-finite inputs propagate exactly.

    `reference(values, weights)` is the float64 result. Outputs that read a huge finite value may overflow.
    """
    is_finite = np.isfinite(values)
    values = np.where(is_finite, values, 0)
    reads_non_finite = reference(np.float32(~is_finite), np.ones_like(weights)) > 0
    assert not np.isfinite(actual[reads_non_finite]).any()
    level = np.sqrt(reference(np.float64(values) ** 2, np.full(weights.shape, np.mean(np.float64(weights) ** 2))))
    checked = ~reads_non_finite & (level < 1e37)
    assert np.all(np.abs(actual - reference(values, weights))[checked] <= 3e-5 * level[checked])


FORWARD = [
    Layer("winograd", 16, 24, (19, 22), (3, 3)),
    Layer("winograd", 96, 80, (9, 10), (3, 3), channels_last=True, fields=(("outputs", "4x4"),)),  # recovers its taps
    Layer("winograd", 96, 80, (9, 10), (3, 3), fields=(("outputs", "3x2"),)),
    Layer("winograd", 3, 21, (37, 41), (7, 7), stride=2, fields=(("dense", True),)),
    Layer("winograd", 12, 16, (23, 25), (5, 5), stride=2, channels_last=True, fields=(("dense", False),)),
    Layer("winograd", 20, 18, (17, 20), (3, 3), groups=2, dilation=2),
    Layer("winograd", 9, 17, (90,), (5,)),
    Layer("winograd", 8, 16, (7, 8, 9), (3, 3, 3), channels_last=True),
    Layer("fft", 1, 1, (5000,), (129,)),
    Layer("fft", 3, 5, (1500,), (67,), stride=2, channels_last=True),
    Layer("fft", 11, 11, (45, 50), (9, 11), groups=11, channels_last=True, fields=(("across", "groups"),)),
    Layer("fft", 6, 6, (50, 45), (13, 13), stride=2, groups=3, fields=(("across", "groups"),)),
    Layer("fft", 4, 7, (40, 43), (7, 7)),
    Layer("fft", 1, 2, (14, 15, 16), (5, 5, 5)),
]


@pytest.mark.parametrize("layer", FORWARD, ids=str)
def test_outlier_affects_only_dependent_outputs(layer):
    (image, weights), layer_index = layer.create_arrays(), FORWARD.index(layer)
    x, w, y = layer.declare_conv(image, weights)
    inputs, constants, arguments = ([x], {w: weights}, []) if layer_index % 2 else ([x, w], {}, [weights])
    options = {"target": TARGETS[layer_index % 3], "threads": 2, "choices": {y: layer.config}}
    module = stridec.build(inputs, y, constants=constants, **options)
    for values in generate_inputs(image):
        (actual,) = run_guarded(module, layer.to_layout(values), *arguments)
        check_linear_map(actual, layer.compute_output, values, weights)


@pytest.mark.parametrize("target", ["aarch64-neon", "armv7-neon"])
@pytest.mark.parametrize("layer", [FORWARD[0], FORWARD[10]], ids=str)
def test_outlier_affects_only_dependent_outputs_on_arm(layer, target):
    image, weights = layer.create_arrays()
    x, w, y = layer.declare_conv(image, weights)
    module = stridec.build([x], y, constants={w: weights}, choices={y: layer.config}, target=target)
    require_tool(f"qemu-{module.target.architecture.removesuffix('v7a')}")
    emulated = module.on("qemu")
    for values in list(generate_inputs(image))[::3]:
        check_linear_map(emulated(layer.to_layout(values)), layer.compute_output, values, weights)


@pytest.mark.parametrize(
    "layer",
    [
        Layer("winograd", 16, 12, (19, 22), (3, 3)),
        Layer("winograd", 16, 12, (24, 26), (5, 5), stride=2),
        Layer("fft", 2, 3, (900,), (65,)),
        Layer("fft", 2, 3, (900,), (131,), stride=2),
    ],
    ids=str,
)
def test_outlier_affects_only_dependent_input_gradients(layer):
    image, weights = layer.create_arrays()
    x, w, y = layer.declare_conv(image, weights)
    dy = te.placeholder(y.shape)
    module = stridec.build([dy, w], stridec.grad(y, [x], dy), algorithm=layer.algorithm, threads=2)
    assert layer.algorithm in get_algorithms(module)
    for out_grad in generate_inputs(np.float32(layer.compute_output(image, weights))):
        (actual,) = run_guarded(module, out_grad, weights)
        check_linear_map(actual, lambda dy, w: layer.compute_gradient(0, image, w, dy), out_grad, weights)


@pytest.mark.parametrize(
    "layer",
    [
        Layer("winograd", 19, 10, (18, 21), (3, 3)),
        Layer("winograd", 5, 8, (24, 26), (5, 5), stride=2),
        Layer("fft", 2, 3, (900,), (65,)),
    ],
    ids=str,
)
def test_a_weight_gradient_ignores_masked_no_data_values(layer):
    image, weights = layer.create_arrays()
    x, w, y = layer.declare_conv(image, weights)
    dy = te.placeholder(y.shape)
    module = stridec.build([x, dy], stridec.grad(y, [w], dy), algorithm=layer.algorithm, threads=2)
    assert layer.algorithm in get_algorithms(module)
    out_grad = np.random.default_rng(2).standard_normal([int(size) for size in y.shape], "f")
    for value in OUTLIERS[3:]:
        values = image.copy()
        values[0, :, *(size // 2 for size in layer.sizes)] = value
        masked_gradient = out_grad * (
            layer.compute_output(np.float32(values == np.float32(value)), np.ones_like(weights)) == 0
        )
        expected = layer.compute_gradient(1, values, weights, masked_gradient)
        np.testing.assert_allclose(*run_guarded(module, values, masked_gradient), expected, atol=1e-5 * expected.std())
    for value in OUTLIERS:  # some taps do not read a corner
        values = image.copy()
        values[0, 1].flat[0] = value
        (actual,) = run_guarded(module, values, out_grad)
        check_linear_map(actual, lambda x, dy: layer.compute_gradient(1, x, weights, dy), values, out_grad)


@pytest.mark.parametrize("layer", [FORWARD[0], FORWARD[10], FORWARD[12]], ids=str)
def test_an_epilogue_runs_once_on_the_recomputed_sums(layer):
    image, weights = layer.create_arrays()
    x, w, y = layer.declare_conv(image, weights)
    result = topi.nn.relu(y)
    module = stridec.build([x], result, constants={w: weights}, algorithm=layer.algorithm, accumulate=True)
    assert layer.algorithm in get_algorithms(module)
    image[0, :, 8, 8] = 1e30
    reads_outlier = layer.compute_output(np.float32(image > 100), np.ones_like(weights)) > 0
    expected = np.maximum(layer.compute_output(image, weights), 0) + 1
    actual = np.ones(expected.shape, "f")
    module(layer.to_layout(image), out=actual)
    np.testing.assert_allclose(actual[~reads_outlier], expected[~reads_outlier], atol=1e-5)


def test_an_epilogue_reduction_counts_each_recomputed_sum_once():
    layer = Layer("winograd", 8, 16, (30, 31), (3, 3))
    image, weights = layer.create_arrays()
    image[..., 13:] *= 1e-4
    x, w, y = layer.declare_conv(image, weights)
    options = {"choices": {y: "winograd"}, "target": register_simulated_target("x86-avx2", l2_bytes=8192)}
    module = stridec.build([x], compute_moments(y, [0, 2, 3])[1], constants={w: weights}, **options)
    assert any(stage.epilogue_reductions for stage in module.report.fused.stages)
    np.testing.assert_allclose(module(image).ravel(), layer.compute_output(image, weights).var((0, 2, 3)), rtol=1e-5)


@pytest.mark.parametrize("window", [np.ones, np.hanning, partial(np.kaiser, beta=20)])
def test_a_moving_sum_of_squares_is_not_negative(window):
    layer = Layer("fft", 1, 1, (40_000,), (257,))
    audio, weights = layer.create_arrays()[0], np.float32(window(257)).reshape(1, 1, -1)
    audio[0, 0, 9000:21_000], audio[1, 0, 15_000:] = 0, audio[1, 0, 15_000:] * 1e-4
    x, w, y = layer.declare_conv(audio, weights)
    actual = stridec.build([x], y, constants={w: weights}, algorithm="fft")(audio**2)
    expected = layer.compute_output(audio**2, weights)
    assert actual.min() == 0 and not actual[expected == 0].any()
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5)


@pytest.mark.parametrize("layer", [FORWARD[0], FORWARD[8]], ids=str)
def test_overflow_in_the_transform_is_recomputed(layer):
    image, weights = layer.create_arrays()
    image, weights = np.sign(image) * np.float32(3e38), weights / 1000
    x, w, y = layer.declare_conv(image, weights)
    actual = stridec.build([x], y, constants={w: weights}, choices={y: layer.config})(image)
    expected = layer.compute_output(image, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * expected.std())


def test_small_channel_is_accurate_where_a_large_channel_is_zero():
    layer = Layer("fft", 2, 1, (4000,), (129,))
    image, weights = layer.create_arrays()
    image[:, 0, 1700:], image[:, 1] = 0, image[:, 1] * 1e-4
    x, w, y = layer.declare_conv(image, weights)
    actual = stridec.build([x], y, constants={w: weights}, algorithm="fft")(image)
    check_linear_map(actual, layer.compute_output, image, weights)
