"""FFT convolution against float64, over random shapes and random tilings."""

import random
from itertools import count

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.schedules.math.fourier import choose_radices
from support import windows
from support.kernels import get_algorithms, register_simulated_target, relative_error, run_guarded

TARGETS = ("native", register_simulated_target("x86-avx512"), register_simulated_target("aarch64-neon"))


def to_layout(array, channels_last):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if channels_last else array


def create_unit_window(rank, padding=0):
    return {"stride": [1] * rank, "padding": [(padding, padding)] * rank, "dilation": [1] * rank}


def build_conv(image, weights, choice="fft", channels_last=False, options=None, **window):
    x, w = te.placeholder(to_layout(image, channels_last).shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, channels_last=channels_last, **window)
    return stridec.build([x], y, constants={w: weights}, choices={y: choice}, **options or {})


def sample_normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, "f") for shape in shapes]


def sample_window(rng):
    rank = rng.choice([1, 1, 2, 2, 2, 3])
    stride = [rng.choice([1, 1, 1, 2]) for _ in range(rank)]
    min_taps, tap_range = ((32, 90), (6, 7), (4, 1))[rank - 1]
    kernel = [s * min_taps + rng.randint(0, tap_range) for s in stride]
    padding = [(rng.randint(0, k), rng.randint(0, k)) for k in kernel]
    outputs = [min_taps + rng.randint(0, (400, 18, 3)[rank - 1]) for _ in kernel]
    sizes = [max(1, o * s + k - sum(p)) for o, s, k, p in zip(outputs, stride, kernel, padding, strict=True)]
    return sizes, kernel, {"stride": stride, "padding": padding, "dilation": [1] * rank}


def sample_config(rng, kernel, groups, filters):
    """Lengths that the cost model would never select must also be correct."""
    halves = [next(n for n in count(k // 2 + rng.randint(2, k)) if choose_radices(n)) for k in kernel[:1]]
    others = [next(n for n in count(rng.randint(k + 1, 3 * k)) if choose_radices(n)) for k in kernel[1:]]
    return {
        "algorithm": "fft",
        "lengths": "x".join(map(str, [2 * halves[0], *others])),
        "across": rng.choice(["groups", "tiles"]) if groups > 1 else "tiles",
        "filters": rng.randint(1, min(filters, 4)),
    }


@pytest.mark.parametrize("seed", range(24))
def test_convolution_with_its_epilogue(seed):
    rng = random.Random(seed)
    sizes, kernel, window = sample_window(rng)
    groups, inputs, filters = rng.choice(
        [(1, 1, 1), (rng.randint(2, 20), 1, 1), (1, rng.randint(1, 6), rng.randint(1, 9)), (3, 2, 2)]
    )
    channels_last, is_constant = rng.random() < 0.5, rng.random() < 0.5
    image, weights = sample_normal(
        (rng.randint(1, 2), groups * inputs, *sizes), (groups * filters, inputs, *kernel), seed=seed
    )
    sums = to_layout(windows.conv(image, weights, groups=groups, **window), channels_last)
    (residual,) = sample_normal(sums.shape)

    x, r, w = (te.placeholder(array.shape) for array in (to_layout(image, channels_last), residual, weights))
    y = ops.conv(x, w, groups=groups, channels_last=channels_last, **window)
    module = stridec.build(
        [x, r] if is_constant else [x, r, w],
        ops.relu(te.compute(y.shape, lambda *i: y(*i) + r(*i))),
        constants={w: weights} if is_constant else {},
        choices={y: sample_config(rng, kernel, groups, filters) if seed % 2 else "fft"},
        target=TARGETS[seed % 3],
        threads=rng.randint(1, 5),
    )
    (result,) = run_guarded(module, to_layout(image, channels_last), residual, *([] if is_constant else [weights]))
    assert "fft" in get_algorithms(module)
    assert relative_error(result, np.maximum(sums + residual, 0)) < 1e-6


@pytest.mark.parametrize(("groups", "channels_last"), [(1, False), (6, True)])
def test_input_and_weight_gradients(groups, channels_last):
    image, weights, out_grad = sample_normal((2, 6, 13, 17), (6, 6 // groups, 9, 7), (2, 6, 11, 17))
    window = create_unit_window(2, padding=3)
    x, w, dy = (
        te.placeholder(array.shape)
        for array in (to_layout(image, channels_last), weights, to_layout(out_grad, channels_last))
    )
    y = ops.conv(x, w, groups=groups, channels_last=channels_last, **window)
    module = stridec.build([x, w, dy], stridec.grad(y, [x, w], dy), algorithm="fft")
    dx, dw = run_guarded(module, to_layout(image, channels_last), weights, to_layout(out_grad, channels_last))

    expected = windows.conv_transpose(out_grad, weights, output_padding=0, groups=groups, **window)
    assert relative_error(dx, to_layout(expected, channels_last)) < 1e-6
    patches = windows.extract_windows(image, (9, 7), **window).reshape(2, groups, -1, 11, 17, 9, 7)
    expected = np.einsum("ngcyxij,ngfyx->gfcij", patches, out_grad.reshape(2, groups, -1, 11, 17))
    assert relative_error(dw, expected.reshape(weights.shape)) < 1e-6
    assert len({call.problem.stage for call in module.report.calls if call.function.startswith("fft")}) == 2


def test_long_1d_filter_selects_fft():
    signal, taps = sample_normal((1, 1, 60_000), (1, 1, 4097))
    module = build_conv(signal, taps, "auto")
    expected = np.correlate(signal.ravel().astype("float64"), taps.ravel())
    assert "fft" in get_algorithms(module)
    assert relative_error(module(signal).ravel(), expected) < 1e-6


@pytest.mark.parametrize("groups", [1, 4])
def test_non_finite_input_propagates_only_within_its_image(groups):
    image, weights = sample_normal((3, 4, 20, 20), (4, 4 // groups, 7, 7))
    module = build_conv(image, weights, groups=groups, padding=3)
    for non_finite in (np.nan, np.inf):
        image[1, 2, 5, 18] = non_finite
        result, expected = module(image), windows.conv(image, weights, groups=groups, **create_unit_window(2, 3))
        assert not np.isfinite(result[~np.isfinite(expected)]).any()
        assert relative_error(result[::2], expected[::2]) < 1e-6


def test_cancellation_error_is_close_to_a_direct_sum():
    (weights,) = sample_normal((8, 1, 9, 9))
    weights -= weights.mean((2, 3), keepdims=True)
    image = np.full((1, 8, 40, 40), 123.456, "f")
    expected = windows.conv(image, weights, groups=8, **create_unit_window(2))
    fft, direct = (
        np.linalg.norm(build_conv(image, weights, choice, groups=8)(image) - expected) for choice in ("fft", "direct")
    )
    assert fft < 20 * direct


@pytest.mark.parametrize(
    ("kernel", "window", "options", "reason"),
    [
        (3, {}, {}, "fewer than 32 taps"),
        (7, {"stride": 2}, {}, "fewer than 32 taps"),
        (7, {"dilation": 2}, {}, "dilation must be 1"),
        (7, {}, {"optimize": "size"}, "spectra would be too large"),
    ],
)
def test_explain_reports_why_fft_is_not_applicable(kernel, window, options, reason):
    module = build_conv(*sample_normal((1, 2, 20, 20), (2, 2, kernel, kernel)), options=options, **window)
    assert "fft" not in get_algorithms(module)
    assert reason in module.explain()


@pytest.mark.parametrize("lengths", ["6x8", "9x8", "22x8", "16", "axb", "", "4096x4096"])
def test_invalid_lengths_are_rejected(lengths):
    with pytest.raises(stridec.Error, match="lengths must be at least 7x7"):
        build_conv(*sample_normal((1, 2, 20, 20), (2, 2, 7, 7)), {"algorithm": "fft", "lengths": lengths})
