"""Gathers, whose gradients are scatter-adds."""

import numpy as np
import pytest
from tvm import te, tirx

import stridec
from stridec import ops
from stridec.ops.reductions import product
from support.gradients import assert_matches_finite_differences, build_and_run, declare_head
from support.graphs import assert_close, randn
from support.kernels import run_guarded


def declare_lookup_gradient(rows, width, count):
    table, ids = te.placeholder((rows, width), name="table"), te.placeholder((count,), "int64", name="ids")
    y = te.compute((count, width), lambda n, d: table[ids[n], d], name="embedding")
    dy = declare_head(y)
    return [ids, dy], stridec.grad(y, [table], dy)


@pytest.mark.parametrize("width", [1, 5, 70])
def test_duplicate_indices_accumulate_in_order_for_any_thread_count(width):
    module = stridec.build(*declare_lookup_gradient(11, width, 3000), threads=3, algorithm="scatter")
    ids, head = np.random.default_rng(0).integers(-2, 13, 3000), randn(3000, width)
    expected = np.zeros((11, width), np.float32)
    np.add.at(expected, ids.clip(0, 10), head)  # as the forward read clamps
    np.testing.assert_array_equal(run_guarded(module, ids, head)[0], expected)


def test_time_is_linear_in_the_update_count():
    """Comparing every index with every row would take 10^12 steps."""
    size = 1_000_000
    ids, head = np.random.default_rng(0).permutation(size), randn(size, 1)
    module = stridec.build(*declare_lookup_gradient(size, 1, size))
    assert "scatter(" in module.explain()
    np.testing.assert_array_equal(module(ids, head)[ids], head)


def test_scatter_is_selected_when_the_result_is_read_with_stride_2():
    inputs, (gradient,) = declare_lookup_gradient(2000, 8, 3000)
    assert "scatter(" in stridec.build(inputs, te.compute((1000, 8), lambda i, j: gradient[2 * i, j])).explain()


def test_loads_of_masked_terms_stay_in_bounds():
    def locate(a, b, c):
        return 3 * a - b + c + 2, 3 * a + b - 2 * c + 12

    x, head, (a, b, c) = te.placeholder((27, 33)), randn(7, 3, 7), np.indices((7, 3, 7))
    y = te.compute(
        head.shape, lambda a, b, c: te.if_then_else(a + 2 * b + c == 1, x[locate(a, b, c)] * x[locate(a, b, c)], 0.0)
    )
    dy, values, expected = declare_head(y), randn(27, 33), np.zeros((27, 33), "f")
    np.add.at(expected, locate(a, b, c), 2 * values[locate(a, b, c)] * head * (a + 2 * b + c == 1))
    assert_close(*build_and_run(stridec.grad(y, [x], dy), {x: values, dy: head}, algorithm="scatter"), expected)


@pytest.mark.parametrize("order", [1, 2])
def test_bilinear_sampling(order):
    image, points = (te.placeholder((2, 5, 6, 3), "float64", "image"), te.placeholder((2, 7, 2), "float64", "points"))

    def sample(n, p, c):
        row, column = (points[n, p, axis] + 2.0 for axis in (0, 1))
        top, left = te.floor(row), te.floor(column)
        return sum(
            image[n, top.astype("int32") + down, left.astype("int32") + right, c]
            * (1.0 - te.abs(row - top - down))
            * (1.0 - te.abs(column - left - right))
            for down in (0, 1)
            for right in (0, 1)
        )

    assert_matches_finite_differences(ops.tanh(te.compute((2, 7, 3), sample)), [points, image], order=order)


@pytest.mark.parametrize(
    ("reducer", "function", "identity"),
    [(te.sum, np.add, 0), (product, np.multiply, 1), (te.max, np.maximum, -(2**31)), (te.min, np.minimum, 2**31 - 1)],
)
def test_standard_reducers_with_epilogue_and_out_of_bounds_indices(reducer, function, identity):
    rng, k = np.random.default_rng(1), te.reduce_axis((0, 9))
    indices, values = (te.placeholder((9, 4), "int32") for _ in range(2))
    index_values, updates = rng.integers(-1, 7, (9, 4), np.int32), rng.integers(-3, 4, (9, 4), np.int32)

    def compute_element(i, j):
        return reducer(tirx.Select(indices[k, j].equal(i), values[k, j], te.const(identity, "int32")), axis=k)

    totals = te.compute((6, 4), compute_element)
    expected = np.full((8, 4), identity, np.int32)
    function.at(expected, (index_values + 1, np.arange(4)), updates)
    y = te.compute((6, 4), lambda i, j: totals[i, j].astype("float32") * 0.5)
    (actual,) = build_and_run([y], {indices: index_values, values: updates}, algorithm="scatter")
    assert_close(actual, expected[1:7].astype(np.float32) / 2, tolerance=0)
