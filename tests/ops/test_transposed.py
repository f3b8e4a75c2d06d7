"""Transposed convolutions with fused stride phases, and the gradients of transposed convolutions."""

import random

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.ops.transposed import conv_transpose_cropped, make_transposed_window
from stridec.ops.window import Layout
from support import windows
from support.gradients import assert_matches_finite_differences, declare_head
from support.kernels import SIMULATED_AVX2, relative_error, run_guarded
from support.networks import normal


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("odd_taps", [0, 1])
def test_few_filters(odd_taps, seed):
    """Covers every crop that ONNX allows: larger than the stride, or negative at the end."""
    rng, rank, layout = random.Random(seed), 1 + seed % 3, Layout(channels_last=seed % 2 == 1)
    stride = [rng.randint(2 - bool(axis), 3) for axis in range(rank)]
    kernel = [s * rng.randint(2 - bool(axis), 3) + odd_taps for axis, s in enumerate(stride)]
    crops = [(rng.randrange(k), rng.randrange(-2 * s, k)) for k, s in zip(kernel, stride, strict=True)]
    image, weights = normal(2, 13, *(rng.randint(4, 7) for _ in stride)), normal(13, rng.choice([1, 2, 3]), *kernel)
    padding, output_padding = (
        [(before, max(after, 0)) for before, after in crops],
        [max(-after, 0) for _, after in crops],
    )
    expected = windows.conv_transpose(image, weights, stride, padding, output_padding, [1] * rank)
    if layout.channels_last:
        image, expected = np.moveaxis(image, 1, -1), np.moveaxis(expected, 1, -1)
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    y = conv_transpose_cropped(x, w, None, make_transposed_window(x, w, layout, stride, 1), crops, 1, layout)
    module = stridec.build([x], y, constants={w: weights}, threads=3)
    assert relative_error(*run_guarded(module, image), expected) < 1e-6


@pytest.mark.parametrize(("stride", "rows"), [(2, 4), (2, 5), (3, 6), (4, 4), (4, 6), (2, None), (3, None)])
def test_interleaved_output_rows(stride, rows):
    image, weights = normal(2, 6, 3, 21), normal(6, 5, stride, stride)
    expected = windows.conv_transpose(image, weights, [stride] * 2, [(0, 0)] * 2, 0, (1, 1))
    x, w, shortcut = (te.placeholder(array.shape) for array in (image, weights, expected))
    y = ops.conv_transpose(x, w, stride=stride)
    total, residual = te.compute(y.shape, lambda *i: y(*i) + shortcut(*i)), normal(*expected.shape)
    override = {"algorithm": "direct", "orientation": 2, "rows": rows, "vectors": 2} if rows else "shuffled"
    module = stridec.build(
        [x, shortcut], total, constants={w: weights}, choices={total: override}, target=SIMULATED_AVX2
    )
    assert ("/columns" in module.explain()) == (rows is None)
    assert relative_error(*run_guarded(module, image, residual), expected + residual) < 1e-6


@pytest.mark.parametrize("planar", [False, True])
def test_phase_axes_merge_with_filter_axis(planar):
    image, weights = normal(2, 5, 4, 7), normal(5, 3, 12, 12)
    x, w = te.placeholder(image.shape), te.placeholder(weights.shape)
    y = ops.conv_transpose(x, w, stride=6, padding=2)
    module = stridec.build([x], y, constants={w: weights}, choices={y: {"algorithm": "shuffled", "planar": planar}})
    assert "/columns" in module.explain()
    expected = windows.conv_transpose(image, weights, [6, 6], [(2, 2)] * 2, 0, (1, 1))
    assert relative_error(*run_guarded(module, image), expected) < 1e-6


@pytest.mark.parametrize(
    "window",
    [
        {"stride": 2, "padding": 1},
        {"stride": 3, "padding": ((2, 0), (1, 3)), "output_padding": (2, 1), "groups": 2},
        {"stride": (5, 2), "dilation": (1, 3), "padding": 2, "channels_last": True},
    ],
)
def test_each_gradient_is_one_sum(window):
    x, w = te.placeholder((2, 4, 5, 4), "float64", name="x"), te.placeholder((4, 3, 4, 4), "float64", name="w")
    y = ops.conv_transpose(x, w, **window)
    head = declare_head(y)
    assert stridec.build([x, w, head], stridec.grad(y, [x, w], head)).source("fused").count("sum(") == 2
    assert_matches_finite_differences(y, [x, w])
