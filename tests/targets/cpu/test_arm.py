"""A sample of the forward and backward properties, on NEON code under QEMU."""

import random
import re

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.kernels import get_algorithms, relative_error
from support.tools import require_tool

# The oldest processor that each target supports.
OLDEST_CPUS = {"aarch64-neon": "cortex-a53", "armv7-neon": "cortex-a7", "neoverse-v1": "max,sve256=on"}
BASELINE_TARGETS = ["aarch64-neon", "armv7-neon"]


def move_to_qemu(module):
    require_tool(f"qemu-{module.target.architecture.removesuffix('v7a')}")
    return module.on(f"qemu:{OLDEST_CPUS[module.target.name]}")


def build_and_run(target, outputs, feeds, **options):
    module = stridec.build(list(feeds), outputs, target=target, threads=2, **options)
    return module, move_to_qemu(module)(*feeds.values())


class RandomConvolution:
    def __init__(self, seed, depthwise=False, dtype="float32"):
        sampler, rng = random.Random(seed), np.random.default_rng(random.Random(seed).getrandbits(32))
        kernel = [sampler.choice([2, 3, 3, 5]) for _ in range(sampler.choice([1, 2, 2]))]
        self.window = {
            "stride": [sampler.choice([1, 1, 2]) for _ in kernel],
            "padding": [(sampler.randint(0, k // 2), sampler.randint(0, k // 2)) for k in kernel],
            "dilation": [sampler.choice([1, 1, 1, 2]) for _ in kernel],
        }
        self.groups = sampler.randint(5, 20) if depthwise else sampler.choice([1, 1, 2])
        inputs, outputs = (1, 1) if depthwise else (sampler.randint(3, 14), sampler.randint(5, 19))
        sizes = [2 * k + sampler.randint(0, 9) for k in kernel]
        self.image = rng.standard_normal((sampler.randint(1, 2), self.groups * inputs, *sizes), dtype)
        self.weights = rng.standard_normal((self.groups * outputs, inputs, *kernel), dtype)
        self.x, self.w = te.placeholder(self.image.shape, dtype), te.placeholder(self.weights.shape, dtype)
        self.y = ops.conv(self.x, self.w, groups=self.groups, **self.window)
        self.expected = self.compute_reference(self.image, self.weights)

    def compute_reference(self, image, weights):
        return windows.conv(image, weights, groups=self.groups, **self.window)


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "winograd"])
@pytest.mark.parametrize("target", BASELINE_TARGETS)
def test_convolution(target, algorithm):
    layers = [RandomConvolution(f"{target} {algorithm} {index}", depthwise=index == 2) for index in range(3)]
    module, results = build_and_run(
        target,
        [layer.y for layer in layers],
        {layer.x: layer.image for layer in layers},
        constants={layer.w: layer.weights for layer in layers},
        algorithm=algorithm,
    )
    assert algorithm in get_algorithms(module)
    for layer, result in zip(layers, results, strict=True):
        assert relative_error(result, layer.expected) < 1e-5


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("target", OLDEST_CPUS)
def test_gradients_are_the_adjoints_of_the_convolution(target, depthwise):
    layer, rng = RandomConvolution(target, depthwise), np.random.default_rng(0)
    dy, output_gradient = te.placeholder(layer.y.shape), rng.standard_normal(layer.expected.shape, "float32")
    feeds = {layer.x: layer.image, layer.w: layer.weights, dy: output_gradient}
    _, (y, dx, dw) = build_and_run(target, [layer.y, *stridec.grad(layer.y, [layer.x, layer.w], dy)], feeds)
    assert relative_error(y, layer.expected) < 1e-5
    for _ in range(4):
        u, v = rng.standard_normal(dx.shape), rng.standard_normal(dw.shape)
        assert abs(
            np.vdot(dx, u) - np.vdot(output_gradient, layer.compute_reference(u, layer.weights))
        ) < 1e-5 * np.linalg.norm(dx)
        assert abs(
            np.vdot(dw, v) - np.vdot(output_gradient, layer.compute_reference(layer.image, v))
        ) < 1e-5 * np.linalg.norm(dw)


@pytest.mark.parametrize("target", BASELINE_TARGETS)
def test_pooling_its_gradient_and_nans(target):
    image = -np.abs(np.random.default_rng(0).standard_normal((1, 7, 9, 11), "float32"))
    image_with_nans = np.where(image < -2, np.float32("nan"), image)
    x, other = te.placeholder(image.shape), te.placeholder(image.shape)
    window = {"stride": 2, "padding": 1}
    outputs = [ops.max_pool(other, 3, **window), ops.relu(other), ops.avg_pool(x, 3, **window)]
    outputs += stridec.grad(ops.max_pool(x, 3, **window), [x])
    _, (maxima, rectified, mean, dx) = build_and_run(target, outputs, {x: image, other: image_with_nans})

    def extract_patches(array, fill):
        return windows.extract_windows(array, (3, 3), (2, 2), [(1, 1)] * 2, (1, 1), fill)

    np.testing.assert_array_equal(maxima, extract_patches(image_with_nans, -np.inf).max((4, 5)))
    np.testing.assert_array_equal(rectified, np.maximum(image_with_nans, 0))
    assert relative_error(mean, extract_patches(image, 0).mean((4, 5))) < 1e-6
    window_maxima = extract_patches(image, -np.inf).max((4, 5))
    np.testing.assert_array_equal(dx, (image[..., None, None] == window_maxima[:, :, None, None]).sum((4, 5)))


@pytest.mark.parametrize("target", BASELINE_TARGETS)
def test_float64_integers_and_libm(target):
    layer = RandomConvolution(0, dtype="float64")
    numbers, angles = np.arange(-9, 10, dtype="int64") * 10**10, np.linspace(-9, 9, 19, dtype="float32")
    n, a = te.placeholder((19,), "int64"), te.placeholder((19,))
    outputs = [layer.y, te.compute((19,), lambda i: n[i] // (n[18 - i] + 7)), te.compute((19,), lambda i: te.tan(a[i]))]
    feeds = {layer.x: layer.image, layer.w: layer.weights, n: numbers, a: angles}
    _, (y, quotients, tangents) = build_and_run(target, outputs, feeds)
    assert relative_error(y, layer.expected) < 1e-14
    np.testing.assert_array_equal(quotients, numbers // (numbers[::-1] + 7))
    np.testing.assert_allclose(tangents, np.tan(angles), rtol=1e-5)


@pytest.mark.parametrize("target", BASELINE_TARGETS)
def test_a_training_step_matches_the_host(target):
    layer = RandomConvolution(1)
    scores = ops.relu(layer.y)
    labels = np.zeros(layer.expected.shape, "float32")

    def build_step(name):
        constants = {layer.w: layer.weights}
        optimizer = stridec.SGD(0.05, momentum=0.9)
        return stridec.train_step(
            scores, inputs=[layer.x], constants=constants, loss="mse", optimizer=optimizer, target=name
        )

    host_step, arm_step = build_step("native"), move_to_qemu(build_step(target))
    losses = [[step(layer.image, labels) for _ in range(3)] for step in (host_step, arm_step)]
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    assert losses[1][0] == pytest.approx(np.mean(np.maximum(layer.expected, 0) ** 2), rel=1e-5)
    assert losses[1][2] < losses[1][0]


def find_inner_loops(assembly):
    """Return the single-block loops that contain `fmla` and no stores except spills."""
    loops = (body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tb\.\w+\t\1$", assembly, re.MULTILINE))
    return [body for body in loops if "fmla" in body and not re.search(r"\tst\w+\t(?!.*\[sp)", body)]


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "winograd"])
@pytest.mark.parametrize(("target", "filters"), [("neoverse-n1", 128), ("cortex-a72", 16)])
def test_inner_loops_multiply_by_lane_and_do_not_spill(target, filters, algorithm):
    x, w = te.placeholder((1, 28, 28, 128)), te.placeholder((filters, 128, 3, 3))
    y = ops.relu(ops.conv(x, w, padding=1, channels_last=True))
    weights = {w: np.ones((filters, 128, 3, 3), "float32")}
    loops = find_inner_loops(stridec.build([x], y, constants=weights, target=target, algorithm=algorithm).source("asm"))
    micro_kernels = [body for body in loops if "fmul" not in body]  # Winograd's fallback also scales its weights
    assert micro_kernels and not any("[sp" in body for body in loops)
    for body in micro_kernels:
        assert body.count("fmla") == len(re.findall(r"fmla.*\.s\[\d\]", body))
