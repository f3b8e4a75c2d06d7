"""Every algorithm against float64, over random shapes and random tilings."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.kernels import SIMULATED_AVX2, get_algorithms, register_simulated_target, relative_error, run_guarded

TARGETS = ("native", register_simulated_target("x86-avx512"), register_simulated_target("aarch64-neon"))
TINY_CACHE = register_simulated_target(
    "x86-avx2", l2_bytes=512, l3_bytes=1024
)  # every tensor is prefetched on this target

seeded_settings = settings(
    max_examples=int(os.environ.get("STRIDEC_TEST_EXAMPLES", "8")),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@dataclass
class Window:
    sizes: list
    kernel: list
    stride: list
    padding: list
    dilation: list

    @classmethod
    def draw(cls, random, pooling=False):
        rank = random.choice([1, 2, 2, 2, 3])
        kernel = [random.choice([1, 2, 3, 3, 3, 5, 7][: 7 - rank // 3 * 2]) for _ in range(rank)]
        stride, dilation = ([random.choice([1, 1, 1, 2, 3]) for _ in kernel] for _ in range(2))
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        padding = [tuple(random.randint(0, k // 2 if pooling else k) for _ in range(2)) for k in kernel]
        sizes = [span + random.randint(0, (60, 17, 5)[rank - 1]) for span in spans]
        return cls(sizes, kernel, stride, padding, dilation)

    @property
    def options(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}


def draw_config(random, algorithm):
    """Return a random config override, including sizes that the cost model would never select."""
    sizes = {"rows": (1, 8), "vectors": (1, 3), "row_block": (1, 9), "column_block": (1, 3)}
    if algorithm != "winograd":
        sizes |= {"depth_block": (1, 80), "unroll": (1, 9)}
    config = {name: random.randint(*bounds) for name, bounds in sizes.items()}
    if algorithm != "winograd":
        config |= {name: random.random() < 0.5 for name in ("staged", "rows_outer", "prefetch")}
        config["packing"] = random.choice(["whole", "block", "none"])
    return {"algorithm": algorithm, **(config if random.random() < 0.6 else {})}


def to_layout(array, channels_last):
    return np.moveaxis(array, 1, -1) if channels_last else array


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "winograd", "auto"])
@pytest.mark.parametrize("target", TARGETS)
@seeded_settings
@given(random=st.randoms(use_true_random=True))
def test_convolution(algorithm, target, random):
    window, rng = Window.draw(random), np.random.default_rng(random.getrandbits(32))
    groups, inputs, outputs = random.choice([1, 1, 1, 2, 3]), random.randint(1, 35), random.randint(2, 70)
    if algorithm != "winograd" and random.random() < 0.3:
        groups, inputs, outputs = random.randint(2, 40), 1, random.choice([1, 1, 1, 2])
    assume(inputs * np.prod(window.kernel) > 1)
    channels_last, is_constant = random.random() < 0.5, random.random() < 0.6
    image = rng.standard_normal((random.randint(1, 2), groups * inputs, *window.sizes), "f")
    weights = rng.standard_normal((groups * outputs, inputs, *window.kernel), "f")
    bias = rng.standard_normal(groups * outputs, "f")

    x, w, b = (te.placeholder(array.shape) for array in (to_layout(image, channels_last), weights, bias))
    y = ops.conv(x, w, b, groups=groups, channels_last=channels_last, **window.options)
    module = stridec.build(
        [x] if is_constant else [x, w],
        y,
        constants={b: bias, w: weights} if is_constant else {b: bias},
        choices={} if algorithm == "auto" else {y: draw_config(random, algorithm)},
        target=target,
        threads=random.randint(1, 5),
    )
    (result,) = run_guarded(module, to_layout(image, channels_last), *([] if is_constant else [weights]))
    expected = windows.conv(image, weights, groups=groups, **window.options)
    expected += bias.reshape(-1, *[1] * len(window.sizes))
    assert relative_error(result, to_layout(expected, channels_last)) < 1e-5
    assert algorithm in (*get_algorithms(module), "winograd", "auto")


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col"])
@seeded_settings
@given(random=st.randoms(use_true_random=True))
def test_vectorization_along_pixels(algorithm, random):
    window, rng = Window.draw(random), np.random.default_rng(random.getrandbits(32))
    window.kernel[-1], window.padding[-1], window.sizes[-1] = 4, (1, random.randint(0, 3)), random.randint(40, 70)
    groups, inputs, outputs = random.choice([1, 1, 3]), random.randint(1, 5), random.randint(2, 9)
    image = rng.standard_normal((random.randint(1, 2), groups * inputs, *window.sizes), "f")
    weights = rng.standard_normal((groups * outputs, inputs, *window.kernel), "f")
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, groups=groups, **window.options)
    choices = {y: draw_config(random, algorithm) | {"orientation": 1}}
    module = stridec.build([x, w], y, choices=choices, target=random.choice([*TARGETS, TINY_CACHE]), threads=3)
    expected = windows.conv(image, weights, groups=groups, **window.options)
    assert relative_error(*run_guarded(module, image, weights), expected) < 1e-5


def test_small_channels_first_groups_vectorize_along_pixels():
    x, w = te.placeholder((1, 12, 30, 50)), te.placeholder((12, 2, 3, 3))
    module = stridec.build([x, w], ops.conv(x, w, groups=6, padding=1), target=SIMULATED_AVX2)
    assert module.report.calls[-1].decision.config.orientation == 1


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "general"])
@seeded_settings
@given(random=st.randoms(use_true_random=True))
def test_pooling(algorithm, random):
    window, rng = Window.draw(random, pooling=True), np.random.default_rng(random.getrandbits(32))
    assume(np.prod(window.kernel) > 1)
    image = rng.standard_normal((random.randint(1, 2), random.randint(2, 70), *window.sizes), "f") - 2
    channels_last, taps = random.random() < 0.7, tuple(range(-len(window.kernel), 0))
    x = te.placeholder(to_layout(image, channels_last).shape)
    if random.random() < 0.5:
        y = ops.max_pool(x, window.kernel, channels_last=channels_last, **window.options)
        expected = windows.extract_windows(image, window.kernel, fill=-np.inf, **window.options).max(taps)
    else:
        window.dilation = [1] * len(window.kernel)
        y = ops.avg_pool(x, window.kernel, stride=window.stride, padding=window.padding, channels_last=channels_last)
        expected = windows.extract_windows(image, window.kernel, **window.options).mean(taps)
    override = algorithm if algorithm == "general" else draw_config(random, algorithm)
    module = stridec.build([x], y, choices={y: override}, target=random.choice(TARGETS), threads=3)
    assert (
        relative_error(*run_guarded(module, to_layout(image, channels_last)), to_layout(expected, channels_last)) < 1e-5
    )
    assert algorithm in get_algorithms(module)


@pytest.mark.parametrize("target", [*TARGETS, TINY_CACHE])
@seeded_settings
@given(random=st.randoms(use_true_random=True))
def test_planes(target, random):
    window, rng = Window.draw(random, pooling=True), np.random.default_rng(random.getrandbits(32))
    window.kernel[-1], window.padding[-1], window.sizes[-1] = 3, (1, random.randint(0, 1)), random.randint(9, 40)
    channels, taps = random.randint(1, 6), tuple(range(-len(window.kernel), 0))
    image = rng.standard_normal((random.randint(1, 2), channels, *window.sizes), "f") - 2
    weights = rng.standard_normal((channels, 1, *window.kernel), "f")
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    ys = [ops.conv(x, w, groups=channels, **window.options), ops.max_pool(x, window.kernel, **window.options)]
    config = {"algorithm": "planes", "rows": random.randint(1, 8), "vectors": random.randint(1, 3)}
    module = stridec.build([x, w], ys, choices=dict.fromkeys(ys, config), target=target, threads=3)
    convolved, pooled = run_guarded(module, image, weights)
    assert relative_error(convolved, windows.conv(image, weights, groups=channels, **window.options)) < 1e-5
    assert (
        relative_error(pooled, windows.extract_windows(image, window.kernel, fill=-np.inf, **window.options).max(taps))
        == 0
    )
    assert get_algorithms(module) == ["planes"] * 2


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "winograd", "auto"])
@seeded_settings
@given(random=st.randoms(use_true_random=True))
def test_gradients_are_adjoint_to_the_convolution(algorithm, random):
    """<conv(x, w), dy> is linear in x and in w, so it equals <dx, x> and <dw, w> for any x and w."""
    window, rng = Window.draw(random), np.random.default_rng(random.getrandbits(32))
    groups, inputs, outputs = random.choice([(1, 19, 21), (1, 3, 16), (2, 8, 5), (24, 1, 1)])
    channels_last = random.random() < 0.7
    shapes = (2, groups * inputs, *window.sizes), (groups * outputs, inputs, *window.kernel)
    image, weights, other_image, other_weights = (rng.standard_normal(shape, "f") for shape in shapes * 2)
    x, w = te.placeholder(to_layout(image, channels_last).shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, groups=groups, channels_last=channels_last, **window.options)
    dy = te.placeholder(y.shape)
    dy_array = rng.standard_normal([int(size) for size in y.shape], "f")
    module = stridec.build(
        [x, w, dy],
        stridec.grad(y, [x, w], dy),
        algorithm=algorithm,
        target=random.choice([*TARGETS, TINY_CACHE]),
        threads=2,
    )
    dx, dw = run_guarded(module, to_layout(image, channels_last), weights, dy_array)
    for gradient, direction, operands in (
        (dx, to_layout(other_image, channels_last), (other_image, weights)),
        (dw, other_weights, (image, other_weights)),
    ):
        expected = np.vdot(to_layout(windows.conv(*operands, groups=groups, **window.options), channels_last), dy_array)
        assert abs(np.vdot(gradient.astype("float64"), direction) - expected) <= 1e-5 * np.linalg.norm(gradient)


BROADCASTS = [(operand, axis) for operand in range(3) for axis in range(3)]


@pytest.mark.parametrize(("operand", "axis"), BROADCASTS)
@pytest.mark.parametrize("algorithm", ["winograd", "fft", "sparse", "col2im"])
def test_broadcast_operand(algorithm, operand, axis):
    """Examples are a grayscale image expanded to all channels, and the gradient of a mean."""
    shapes, rng = [(2, 16, 40), (24, 16, 3), (2, 24, 40)], np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "f") for shape in shapes]
    placeholders = [te.placeholder(shape) for shape in shapes]
    x, w, dy = (
        te.compute(shape, lambda *i: placeholders[operand](*i[:axis], 0, *i[axis + 1 :]))
        if index == operand
        else placeholders[index]
        for index, shape in enumerate(shapes)
    )
    y = ops.conv(x, w, padding=1)
    module = stridec.build(placeholders, [y, *stridec.grad(y, [x, w], dy)], algorithm=algorithm, target=SIMULATED_AVX2)
    results = run_guarded(module, *arrays)
    arrays[operand] = np.broadcast_to(arrays[operand].take([0], axis), shapes[operand])
    (image, weights, dy_array), window = arrays, ([1], [(1, 1)])
    taps = windows.extract_windows(image, [3], *window, [1])
    expected = (windows.conv(image, weights, *window, [1]), windows.conv_transpose(dy_array, weights, *window, 0, [1]))
    for result, exact in zip(results, (*expected, np.einsum("ncok,nfo->fck", taps, dy_array)), strict=True):
        assert relative_error(result, exact) < 1e-5


@pytest.mark.parametrize("algorithm", ["winograd", "fft", "sparse", "col2im", "auto"])
@pytest.mark.parametrize(
    ("sizes", "kernel"), [((1, 40), (3, 3)), ((40, 1), (3, 3)), ((1, 90), (3, 33)), ((9, 40), (1, 3))]
)
def test_padded_axis_of_extent_one(algorithm, sizes, kernel):
    """The image or the filter has extent 1 along a padded axis."""
    rng, options = np.random.default_rng(0), Window(sizes, kernel, [1, 1], [(1, 1)] * 2, [1, 1]).options
    shapes = (3, 32, *sizes), (40, 32, *kernel)
    image, weights, other_image, other_weights = (rng.standard_normal(shape, "f") for shape in shapes * 2)
    x, w = te.placeholder(to_layout(image, True).shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, channels_last=True, **options)
    dy, dy_array = te.placeholder(y.shape), rng.standard_normal([*map(int, y.shape)], "f")
    module = stridec.build([x, w, dy], [y, *stridec.grad(y, [x, w], dy)], algorithm=algorithm, target=SIMULATED_AVX2)
    result, dx, dw = run_guarded(module, to_layout(image, True), weights, dy_array)
    expected, by_x, by_w = (
        to_layout(windows.conv(*operands, **options), True)
        for operands in ((image, weights), (other_image, weights), (image, other_weights))
    )
    assert relative_error(result, expected) < 1e-5
    for gradient, direction, delta in ((dx, to_layout(other_image, True), by_x), (dw, other_weights, by_w)):
        assert abs(np.vdot(np.float64(gradient), direction) - np.vdot(delta, dy_array)) <= 1e-5 * np.linalg.norm(
            gradient
        )
