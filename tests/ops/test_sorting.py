"""TopK against NumPy's stable sort."""

import numpy as np
import pytest
from tvm import te

import stridec
from stridec.ops.sorting import top_k
from support.gradients import assert_matches_finite_differences
from support.kernels import run_guarded


@pytest.mark.parametrize(
    ("extent", "k", "dtype"),
    [
        (1, 1, "float32"),
        (1000, 1, "int8"),
        (1013, 5, "float32"),
        (700, 40, "float64"),
        (333, 7, "int64"),
        (90, 90, "float32"),
    ],
)
def test_ties_extremes_and_nan(extent, k, dtype):
    rng = np.random.default_rng(extent)
    extremes = [-np.inf, np.inf, np.nan, 0.0, -0.0] if "float" in dtype else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    extremes = np.array(extremes, dtype)
    uniform = rng.integers(-120, 120, extent).astype(dtype)
    few_extremes = np.where(rng.random(extent) < 3 / extent, rng.choice(extremes, extent), uniform)
    rows = np.stack(
        [
            uniform,
            few_extremes,
            np.sort(few_extremes),
            rng.choice(extremes, extent),
            *(np.full(extent, extreme) for extreme in extremes),
        ]
    )
    x = te.placeholder(rows.shape, dtype)
    module = stridec.build([x], [*top_k(x, k, largest=False), *top_k(x, k, largest=True)], threads=3)
    ascending = np.argsort(rows, kind="stable")
    descending = extent - 1 - np.argsort(rows[:, ::-1], kind="stable")[:, ::-1]
    expected = [array for order in (ascending, descending) for array in (np.take_along_axis(rows, order, 1), order)]
    for actual, sorted_rows in zip(run_guarded(module, rows), expected, strict=True):
        np.testing.assert_array_equal(actual, sorted_rows[:, :k])


def test_gradient_flows_to_selected_elements():
    x = te.placeholder((3, 150), "float64", name="x")
    assert_matches_finite_differences(top_k(x, 4, largest=True)[0], [x])
