"""Passes over rows that are fused by row tiles, where each row depends only on itself."""

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support.kernels import get_algorithms, register_simulated_target, relative_error, run_guarded
from support.networks import normal

SMALL_CACHE = register_simulated_target("x86-avx2", l1_bytes=4096, l2_bytes=8192)


def softmax(x, axis):
    powers = np.exp(np.float64(x) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def check_outputs(values, declare, expected):
    x = te.placeholder(values.shape, name="x")
    module = stridec.build([x], declare(x), target=SMALL_CACHE, threads=3)
    assert max(map(relative_error, run_guarded(module, values), expected, strict=True)) < 1e-6
    return get_algorithms(module)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((37, 203), 1), ((2, 3, 7, 131), 3), ((29, 5, 64), 1), ((1003, 20), 1), ((6, 70_001), 1), ((4099, 3), 1)],
)
def test_a_softmax_is_one_kernel(shape, axis):
    values = normal(*shape)
    assert check_outputs(values, lambda x: ops.softmax(x, axis), [softmax(values, axis)]) == ["fused"]


@pytest.mark.parametrize("shape", [(1003, 20), (3, 9001)])
def test_a_log_softmax_is_one_kernel(shape):
    values = normal(*shape).round(1)  # with ties for the peak
    assert check_outputs(values, ops.log_softmax, [np.log(softmax(values, 1))]) == ["fused"]


def test_a_long_row_is_summed_in_blocks():
    values = np.ones((3, 130_000), "f")
    values[:, 4064:4096] = 2**24  # which would swallow every 1 that followed in its lane

    def declare(x):
        k = te.reduce_axis((0, values.shape[1]))
        sums = te.compute((3,), lambda i: te.sum(x[i, k], k))
        return te.compute(x.shape, lambda i, j: x[i, j] * sums[i])

    assert check_outputs(values, declare, [values * np.float64(values).sum(1, keepdims=True)]) == ["fused"]


def test_a_softmax_that_is_added_to_the_output():
    values, x, before = normal(37, 203), te.placeholder((37, 203)), normal(37, 203)
    module, out = stridec.build([x], ops.softmax(x), target=SMALL_CACHE, accumulate=True), before.copy()
    module(values, out=out)
    assert get_algorithms(module) == ["fused"]
    assert relative_error(out, before + softmax(values, 1)) < 1e-6


def test_a_softmax_down_the_columns():
    values = normal(37, 203)
    check_outputs(values, lambda x: ops.softmax(x, 0), [softmax(values, 0)])


@pytest.mark.parametrize("other_row", [lambda i: 36 - i, lambda i: (i + 1) % 37, lambda i: 0 * i])
def test_a_row_that_reads_another_row_s_sum_is_not_fused(other_row):
    def declare(x):
        k = te.reduce_axis((0, 203))
        sums = te.compute((37,), lambda i: te.sum(x[i, k], k))
        return te.compute(x.shape, lambda i, j: x[i, j] - sums[other_row(i)])

    values = normal(37, 203)
    expected = values - np.float64(values).sum(1)[other_row(np.arange(37)), None]
    assert "fused" not in check_outputs(values, declare, [expected])


def test_a_sum_that_is_needed_elsewhere_is_still_stored():
    def declare(x):
        k = te.reduce_axis((0, 203))
        sums = te.compute((37,), lambda i: te.sum(x[i, k], k))
        return [te.compute(x.shape, lambda i, j: x[i, j] - sums[i]), sums]

    values = normal(37, 203)
    sums = np.float64(values).sum(1)
    check_outputs(values, declare, [values - sums[:, None], sums])


def test_two_poolings_and_two_reductions_in_a_row():
    values, x = normal(16, 23, 32, 64), te.placeholder((16, 23, 32, 64))
    pooled = ops.max_pool(ops.max_pool(x, 2, channels_last=True), 2, channels_last=True)
    j, i = te.reduce_axis((0, 8)), te.reduce_axis((0, 5))
    sums = te.compute((16, 5, 64), lambda n, i, c: te.sum(pooled[n, i, j, c], j))
    y = te.compute((16, 64), lambda n, c: te.max(sums[n, i, c], i))
    module = stridec.build([x], y, target=register_simulated_target("x86-avx2", l2_bytes=2 << 20), threads=1)
    expected = values[:, :20].reshape(16, 5, 4, 8, 4, 64).max((2, 4)).sum(2).max(1)
    assert relative_error(*run_guarded(module, values), expected) < 1e-6


def test_a_row_that_is_gathered_lane_by_lane():
    def declare(x):
        k = te.reduce_axis((0, 384))
        sums = te.compute((37,), lambda i: te.sum(x[i, k], k))
        return te.compute((37, 128), lambda i, j: te.tanh(x[i, 3 * j] / sums[i]))

    values = normal(37, 384) + 1
    assert check_outputs(values, declare, [np.tanh(values[:, ::3] / np.float64(values).sum(1)[:, None])]) == ["fused"]
