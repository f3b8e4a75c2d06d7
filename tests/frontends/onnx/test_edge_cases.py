"""Corner cases that other implementations have got wrong, under each algorithm."""

import numpy as np
import pytest

import stridec
from support import windows
from support.graphs import assert_close, make_node_model, parse_model, randn

ALGORITHMS = ["auto", "im2col", "indirect", "direct"]
CHANNELS = 19  # one full vector and a partial one
parametrize_algorithms = pytest.mark.parametrize("algorithm", ALGORITHMS)


def run_node(call, x, algorithm="auto", **weights):
    return stridec.compile(make_node_model(call, x, **weights), algorithm=algorithm)(x)


def make_image(plane):
    return np.tile(np.float32(plane), (1, CHANNELS, *[1] * np.ndim(plane)))


POOLING_CASES = {
    "overhang is not counted": (
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)",
        np.arange(1, 17).reshape(4, 4),
        [[14 / 9, 10 / 3, 2], [19 / 3, 11, 6], [4.5, 7.5, 4]],
    ),
    "no window starts in the end padding": (
        "MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        np.arange(289).reshape(17, 17),
        np.arange(289).reshape(17, 17)[::2, ::2],
    ),
    "same lower": ('MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER">(x)', range(5), [1, 3, 4]),
    "dilated same upper": (
        'AveragePool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)',
        range(7),
        [1, 2, 2, 3, 4, 4, 5],
    ),
    "all -inf": ("MaxPool<kernel_shape=[2], pads=[1,1]>(x)", [-np.inf] * 3, [-np.inf] * 4),
    "NaN at each tap": ("MaxPool<kernel_shape=[3]>(x)", [9, 8, np.nan, 7, 6, 5], [np.nan, np.nan, np.nan, 7]),
    "padding is never the maximum": ("MaxPool<kernel_shape=[2], pads=[1,1]>(x)", [-3, -1, -2], [-3, -1, -1, -2]),
}


@parametrize_algorithms
@pytest.mark.parametrize("case", POOLING_CASES)
def test_pooling(case, algorithm):
    call, plane, expected = POOLING_CASES[case]
    np.testing.assert_allclose(
        run_node(call, make_image(plane), algorithm), make_image(expected), rtol=1e-6, strict=True
    )


@parametrize_algorithms
def test_max_pool_includes_zeros_from_a_pad_node(algorithm):
    text = "g (float[1,19,3] x) => (float[] y) { p = Pad(x, pads) y = MaxPool<kernel_shape=[2]>(p) }"
    module = stridec.compile(parse_model(text, pads=[0, 0, 1, 0, 0, 1]), algorithm=algorithm)
    np.testing.assert_array_equal(module(make_image([-3, -1, -2])), make_image([0, -1, -1, 0]))


@pytest.mark.parametrize("call", ["Relu(x)", "Clip(x, low, high)", "GlobalMaxPool(x)"])
def test_nan_propagates(call):
    assert np.isnan(run_node(call, make_image([1, np.nan, 2]), low=np.float32(0), high=np.float32(6))).any(-1).all()


@parametrize_algorithms
def test_dilated_same_convolution_keeps_the_size(algorithm):
    x, w = randn(1, 3, 22, 27), randn(5, 3, 3, 3)
    y = run_node('Conv<dilations=[2,2], auto_pad="SAME_UPPER">(x, w)', x, algorithm, w=w)
    assert_close(y, np.float32(windows.conv(x, w, (1, 1), [(2, 2)] * 2, (2, 2))))


@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        ("MaxPool<kernel_shape=[7,2], pads=[1,0,1,0]>(x)", r"\(7, 2\).*\(6, 4\)"),
        ("AveragePool<kernel_shape=[5,5], strides=[2,2], ceil_mode=1>(x)", r"\(5, 5\).*\(4, 4\)"),
        ("Conv<dilations=[2,2]>(x, w)", r"\(5, 5\).*\(4, 4\)"),
        ("ConvTranspose<pads=[3,0,3,0]>(x, w)", r"\(6, 6\) to \(0, 6\)"),
    ],
)
def test_an_empty_result_is_an_error_that_names_the_sizes(call, sizes):
    with pytest.raises(stridec.Error, match=sizes):
        run_node(call, randn(1, 2, 4, 4), w=randn(2, 2, 3, 3))


@parametrize_algorithms
@pytest.mark.parametrize("groups", [1, CHANNELS])
def test_non_finite_input_affects_only_the_outputs_that_read_it(groups, algorithm):
    x, w = randn(2, CHANNELS, 9, 9), randn(CHANNELS, CHANNELS // groups, 3, 3)
    x[0, 3, 0, 8], x[0, 18, 8, 8], x[0, 0, 4, 0] = np.inf, np.nan, -np.inf
    y = run_node(f"Conv<pads=[1,1,1,1], group={groups}>(x, w)", x, algorithm, w=w)
    affected = windows.conv(~np.isfinite(x), np.ones_like(w), (1, 1), [(1, 1)] * 2, (1, 1), groups) > 0
    np.testing.assert_array_equal(~np.isfinite(y), affected)


@parametrize_algorithms
def test_transposed_convolutions_that_differ_only_in_their_padding(algorithm):
    text = """g (float[1,3,28,28] x, float[1,3,4,4] small) => (float[] even, float[] odd, float[] same) {
        even = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)
        odd = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)
        same = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(small, w)
    }"""
    x, small, w = randn(1, 3, 28, 28), randn(1, 3, 4, 4), randn(3, 5, 3, 3)
    results = stridec.compile(parse_model(text, w=w), algorithm=algorithm)(x, small)
    assert [y.shape[2:] for y in results] == [(56, 56), (55, 55), (8, 8)]
    for y, source, pads, extra in zip(results, (x, x, small), ((1, 1), (1, 1), (0, 1)), (1, 0, 0), strict=True):
        assert_close(y, np.float32(windows.conv_transpose(source, w, (2, 2), [pads] * 2, extra, (1, 1))))
