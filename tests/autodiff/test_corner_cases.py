"""Corner cases in which other implementations have computed incorrect gradients."""

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.gradients import assert_matches_finite_differences, build_and_run, declare_head
from support.graphs import assert_close, randn


def compute_gradient(declare, values):
    """Return the gradient of `declare` at `values`, with a head of ones."""
    x = te.placeholder((1, 1, *np.shape(values)), name="x")
    return build_and_run(stridec.grad(declare(x), [x]), {x: [[values]]})[0][0, 0]


def test_tie_selects_first_maximum_in_row_major_order():
    values = [[0, 7, 3, 3], [7, 7, 3, 3]]
    np.testing.assert_array_equal(compute_gradient(lambda x: ops.max_pool(x, 2), values), [[0, 1, 1, 0], [0, 0, 0, 0]])
    np.testing.assert_array_equal(compute_gradient(ops.global_max_pool, values), [[0, 1, 0, 0], [0, 0, 0, 0]])


def test_overlapping_windows_accumulate():
    dx = compute_gradient(lambda x: ops.max_pool(x, 2, stride=1), [[1, 2, 1], [2, 9, 2], [1, 2, 1]])
    np.testing.assert_array_equal(dx, [[0, 0, 0], [0, 4, 0], [0, 0, 0]])


def test_max_pool_gradient_skips_padding_and_selects_nan():
    dx = compute_gradient(lambda x: ops.max_pool(x, 3, stride=3, padding=1), [-np.inf, -np.inf, 5, np.nan, 7])
    np.testing.assert_array_equal(dx, [1, 0, 0, 1, 0])


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (ops.relu, [0, 0, 0, 1, 1, 1]),
        (lambda x: te.compute(x.shape, lambda *i: te.max(0.0, x(*i))), [0, 0, 0, 1, 1, 1]),
        (ops.relu6, [0, 0, 0, 1, 0, 0]),
    ],
)
def test_relu_gradient_is_zero_at_breakpoints(activation, expected):
    np.testing.assert_array_equal(compute_gradient(activation, [-1, -0.0, 0, 1, 6, 7]), expected)


def test_average_pool_in_ceil_mode():
    dx = compute_gradient(lambda x: ops.avg_pool(x, 3, stride=3, ceil_mode=True), np.zeros(5))
    np.testing.assert_allclose(dx, [1 / 3, 1 / 3, 1 / 3, 1 / 2, 1 / 2], rtol=1e-6)


def test_rows_skipped_by_stride_have_zero_gradient():
    x, w = te.placeholder((1, 1, 7, 4)), te.placeholder((1, 1, 3, 3))
    (dx,) = build_and_run(stridec.grad(ops.conv(x, w, stride=(3, 2)), [x]), {w: np.arange(1, 10).reshape(1, 1, 3, 3)})
    np.testing.assert_array_equal(dx[0, 0], [[1, 2, 3, 0], [4, 5, 6, 0], [7, 8, 9, 0]] * 2 + [[0] * 4])


def test_non_finite_head_propagates_only_to_its_window():
    x, w = te.placeholder((1, 2, 8)), te.placeholder((3, 2, 3))
    y = ops.conv(x, w, stride=2, padding=1)
    dy, head = declare_head(y), randn(1, 3, 4)
    head[0, 0, 3] = np.inf
    (dx,) = build_and_run(stridec.grad(y, [x], dy), {w: randn(3, 2, 3), dy: head})
    np.testing.assert_array_equal(np.isfinite(dx[0]), [[True] * 5 + [False] * 3] * 2)


@pytest.mark.parametrize("algorithm", ["im2col", "indirect", "direct"])
def test_a_weight_gradient_with_fewer_channels_than_lanes(algorithm):
    x, w, image = te.placeholder((2, 3, 9, 9)), te.placeholder((2, 3, 3, 3)), randn(2, 3, 9, 9)
    y = ops.conv(x, w, stride=2, padding=1)
    dy, head = declare_head(y), randn(2, 2, 5, 5)
    (dw,) = build_and_run(stridec.grad(y, [w], dy), {x: image, dy: head}, algorithm=algorithm)
    patches = windows.extract_windows(image, (3, 3), (2, 2), [(1, 1)] * 2, (1, 1))
    assert_close(dw, np.einsum("nfpq,ncpqij->fcij", head, patches).astype(np.float32))


def test_gradients_accumulate_into_output_buffers():
    x, w, b = te.placeholder((2, 5, 9, 9)), te.placeholder((7, 5, 1, 1)), te.placeholder((7,))
    y = ops.conv(x, w, b, stride=2)
    dy = declare_head(y)
    arrays, gradients = ([randn(2, 5, 9, 9), randn(7, 5, 1, 1), randn(2, 7, 5, 5)], stridec.grad(y, [x, w, b], dy))
    once = stridec.build([x, w, dy], gradients)(*arrays)
    buffers = [np.ones_like(array) for array in once]
    accumulating = stridec.build([x, w, dy], gradients, accumulate=True)
    for _ in range(2):
        accumulating(*arrays, out=buffers)
    for total, single in zip(buffers, once, strict=True):
        assert_close(total, 1 + 2 * single)


def test_guard_relating_reduction_axis_to_output_axis():
    x, j, k = te.placeholder((6,), "float64", name="x"), te.reduce_axis((0, 4)), te.reduce_axis((0, 3))
    y = te.compute((4,), lambda i: te.sum(x[i - k + 2] * x[i - k + 2], axis=[j, k], where=3 * k == 2 * i))
    assert_matches_finite_differences(y, [x])


@pytest.mark.parametrize(
    ("power", "root", "p"),
    [
        (lambda v: v * v, te.sqrt, 2),
        (lambda v: te.power(v, 2.0), lambda total: te.power(total, 0.5), 2),
        (lambda v: te.power(te.abs(v), 3.0), lambda total: te.power(total, 1 / 3), 3),
    ],
)
def test_the_gradient_of_a_norm_is_zero_at_the_zero_vector(power, root, p):
    x, k = te.placeholder((2, 3)), te.reduce_axis((0, 3))
    total = te.compute((2,), lambda row: te.sum(power(x[row, k]), axis=k))
    values = np.float32([[0, 0, 0], [1, -2, 0]])
    gradient = stridec.build([x], stridec.grad(te.compute((2,), lambda row: root(total[row])), x))(values)
    expected = np.sign(values[1]) * (abs(values[1]) / np.linalg.norm(values[1], p)) ** (p - 1)
    np.testing.assert_allclose(gradient, [[0, 0, 0], expected], rtol=1e-5)


def test_no_gradient_flows_through_stop_gradient():
    x = te.placeholder((3,))
    stopped = ops.stop_gradient(x)
    gradient = stridec.build([x], stridec.grad(te.compute((3,), lambda i: x[i] * stopped[i]), x))
    assert gradient([1.0, 2.0, 3.0]).tolist() == [1, 2, 3]
