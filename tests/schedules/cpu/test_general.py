"""The general schedule, and the arithmetic that every schedule shares."""

import math
import platform

import numpy as np
import pytest
from tvm import te, tirx, topi

import stridec
from stridec import ops
from support import windows
from support.kernels import SIMULATED_AVX2, get_algorithms, register_simulated_target, relative_error, run_guarded

RNG = np.random.default_rng(0)


def run_elementwise(functions, *arrays, **options):
    inputs = [te.placeholder(array.shape, array.dtype.name) for array in arrays]
    outputs = [te.compute(arrays[0].shape, lambda i: f(*(x[i] for x in inputs))) for f in functions]  # noqa: B023
    return run_guarded(stridec.build(inputs, outputs, **options), *arrays)


def test_vector_functions_are_accurate_and_call_no_library():
    x = np.concatenate([np.linspace(-12, 12, 50_001), np.geomspace(1e-30, 1, 1000)]).astype("f")
    exact = {
        te.exp: np.exp,
        te.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
        te.tanh: np.tanh,
        te.erf: np.vectorize(math.erf),
    }
    for result, function in zip(run_elementwise(exact, x), exact.values(), strict=True):
        np.testing.assert_allclose(result, function(x.astype("float64")), rtol=1e-6)
    x = te.placeholder((64,))
    assert "call" not in stridec.build([x], topi.tanh(topi.erf(topi.sigmoid(topi.exp(x))))).source("asm")


def test_vector_functions_at_range_limits():
    x = np.array([-np.inf, -1e30, -200, -100, 88.7, 89, 1e30, np.inf, np.nan], "f")
    exp, sigmoid, tanh, erf = run_elementwise([te.exp, te.sigmoid, te.tanh, te.erf], x)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(exp, np.exp(x), rtol=1e-6, atol=2e-45)
    np.testing.assert_array_equal(sigmoid, [0, 0, 0, 0, 1, 1, 1, 1, np.nan])
    np.testing.assert_array_equal([tanh, erf], [np.sign(x)] * 2)


def test_integer_division_rounds_as_declared_and_never_traps():
    int_min = np.iinfo("int32").min
    a, b = np.array([7, -7, 7, -7, 6, int_min, 5], "int32"), np.array([2, 2, -2, -2, -1, -1, 0], "int32")
    results = run_elementwise([tirx.floordiv, tirx.floormod, tirx.truncdiv, tirx.truncmod], a, b)
    expected = ([3, -4, -4, 3, -6, int_min], [1, 1, -1, -1, 0, 0], [3, -3, -3, 3, -6, int_min], [1, -1, 1, -1, 0, 0])
    assert [result[:-1].tolist() for result in results] == list(expected)


def test_nan_is_unequal_to_itself_and_propagates_through_min_and_max():
    a, b = np.array([np.nan, 1, np.nan, 2], "f"), np.array([1, np.nan, np.nan, 3], "f")
    results = run_elementwise([te.max, te.min, lambda a, b: a != b, lambda a, b: te.max(0.0, a)], a, b)
    for result, expected in zip(results, [np.maximum(a, b), np.minimum(a, b), a != b, a], strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "target", ["native", register_simulated_target("x86-avx512"), register_simulated_target("aarch64-neon")]
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_transposes(target, dtype):
    array = RNG.integers(0, 255, (3, 19, 37)).astype(dtype)
    x, orders = te.placeholder(array.shape, dtype), [(0, 2, 1), (2, 0, 1), (2, 1, 0), (1, 0, 2)]
    module = stridec.build([x], [topi.transpose(x, order) for order in orders], target=target)
    for result, order in zip(run_guarded(module, array), orders, strict=True):
        np.testing.assert_array_equal(result, array.transpose(order))


def test_reductions_along_every_set_of_axes():
    array = RNG.standard_normal((5, 43, 37), "f")
    x, exact = te.placeholder(array.shape), array.astype("float64")
    cases = [(topi.sum(topi.multiply(x, x), axes), np.sum(exact**2, axes)) for axes in [0, 1, 2, (0, 2), (0, 1, 2)]]
    cases += [(topi.min(x, 2), exact.min(2)), (topi.argmax(x, 1), exact.argmax(1))]
    module = stridec.build([x], [y for y, _ in cases], threads=3)
    for result, (_, expected) in zip(run_guarded(module, array), cases, strict=True):
        assert relative_error(result, expected) < 1e-6


@pytest.mark.parametrize("shape", [(4_000_037,), (400_009, 9)])
def test_a_long_sum_keeps_its_accuracy(shape):
    array = RNG.random(shape, "f")
    x = te.placeholder(shape)
    assert relative_error(stridec.build([x], topi.sum(x, 0))(array), array.sum(0, "float64")) < 1e-6


def test_data_dependent_index_is_clamped():
    table, indices = np.arange(20, dtype="f").reshape(4, 5), np.array([2, -(2**62), 2**62, -1, 4, 0], "int64")
    x, i = te.placeholder(table.shape), te.placeholder(indices.shape, "int64")
    module = stridec.build([x, i], te.compute((6, 5), lambda row, column: x[i[row], column]))
    np.testing.assert_array_equal(*run_guarded(module, table, indices), table[indices.clip(0, 3)])


def test_float64_convolution_uses_the_general_schedule():
    image, weights = RNG.standard_normal((2, 6, 9, 11)), RNG.standard_normal((10, 3, 3, 2))
    x, w = (te.placeholder(array.shape, "float64") for array in (image, weights))
    window = {"stride": (2, 1), "padding": ((1, 2), (0, 3)), "dilation": (1, 2), "groups": 2}
    module = stridec.build([x, w], ops.conv(x, w, **window), algorithm="direct")
    assert relative_error(*run_guarded(module, image, weights), windows.conv(image, weights, **window)) < 1e-14
    assert get_algorithms(module) == ["general"]


def test_logarithms_over_the_full_range():
    special_values = [0, -0.0, -1, -2, np.inf, -np.inf, np.nan, 1]
    x = np.concatenate([np.geomspace(1e-45, 3e38, 20_000), np.linspace(-1, 2, 20_000), special_values]).astype("f")
    with np.errstate(all="ignore"):
        expected = np.log(x.astype("float64")), np.log1p(x.astype("float64"))
    np.testing.assert_allclose(run_elementwise([te.log, tirx.log1p], x), expected, rtol=1e-6)


def test_trigonometric_functions_over_the_full_range():
    values = np.concatenate([np.geomspace(1e-45, 3e38, 20_000), np.linspace(0, 7, 5000), np.arange(5000) * np.pi / 2])
    x = np.concatenate([values, -values, [np.inf, -np.inf, np.nan]]).astype("f")
    with np.errstate(all="ignore"):
        expected = [function(x.astype("float64")) for function in (np.sin, np.cos, np.arctan)]
    np.testing.assert_allclose(run_elementwise([te.sin, te.cos, te.atan], x), expected, rtol=1e-6)


def test_powers_over_the_full_range_and_special_cases():
    values = [0, 1e-45, 0.5, 1, 1.5, 2, 3, 2**23 + 1, 2**24 + 2, 3e38, np.inf, np.nan]
    specials = np.reshape(np.meshgrid(*[[*values, *np.negative(values, dtype="f")]] * 2), (2, -1))
    bases = np.concatenate([np.geomspace(1e-44, 3e38, 10_000), RNG.uniform(0.5, 2, 10_000)])
    x, y = np.hstack([specials, [bases, RNG.uniform(-100, 88, len(bases)) / np.log(bases)]]).astype("f")
    with np.errstate(all="ignore"):
        expected = np.power(x.astype("float64"), y).astype("f")
    (actual,) = run_elementwise([te.power], x, y)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-45)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_integer_powers_are_exact():
    x, y = np.reshape(np.meshgrid(np.arange(-27, 28), np.arange(6)), (2, -1))
    np.testing.assert_array_equal(*run_elementwise([te.power], x.astype("f"), y.astype("f")), x**y)


def test_data_dependent_index_is_clamped_to_an_inlined_tensor():
    x, i = te.placeholder((10,)), te.placeholder((3,), "int32")
    even = te.compute((5,), lambda p: x[2 * p])
    module = stridec.build([x, i], te.compute((3,), lambda k: even[i[k]]))
    np.testing.assert_array_equal(module(np.arange(10, dtype="f"), np.int32([-1, 1, 9])), [0, 2, 8])


def test_booleans_compare_as_zero_and_one():
    a, b = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    results = run_elementwise([tirx.EQ, tirx.NE, tirx.LT, tirx.LE], a, b)
    np.testing.assert_array_equal(results, [a == b, a != b, a < b, a <= b])


@pytest.mark.parametrize("length", [5, 16, 37])
def test_strided_reversed_and_repeated_vector_loads(length):
    array = RNG.standard_normal(2 * length - 1, "f")
    x, index_maps = (te.placeholder(array.shape), [lambda i: 2 * i, lambda i: 2 * length - 2 - 2 * i, lambda i: i // 3])
    outputs = [te.compute((length,), lambda i: x[index_map(i)]) for index_map in index_maps]  # noqa: B023
    expected = [array[index_map(np.arange(length))] for index_map in index_maps]
    np.testing.assert_array_equal(run_guarded(stridec.build([x], outputs), array), expected)


@pytest.mark.parametrize(
    "target", ["native", register_simulated_target("x86-avx512"), register_simulated_target("aarch64-neon")]
)
@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_phases_are_interleaved_and_deinterleaved(period, target):
    array = RNG.standard_normal((period, 37), "f")
    x, length = te.placeholder(array.shape), 37 * period - 2
    interleaved = te.compute((length,), lambda i: x[(i + 1) % period, (i + 1) // period])
    deinterleaved = te.compute((length // period,), lambda i: interleaved[period * i + period - 1])
    expected = array.T.ravel()[1:-1]
    for actual, step in zip(
        run_guarded(stridec.build([x], [interleaved, deinterleaved], target=target), array), (1, period), strict=True
    ):
        np.testing.assert_array_equal(actual, expected[step - 1 :: step])


def test_im2col_copies_full_vectors_between_tap_dependent_borders():
    image = RNG.standard_normal((1, 2, 9, 70), "f")
    x = te.placeholder(image.shape)
    module = stridec.build([x], ops.im2col(x, 5, padding=2), target=SIMULATED_AVX2)
    expected = windows.extract_windows(image, (5, 5), (1, 1), [(2, 2)] * 2, (1, 1)).transpose(0, 1, 4, 5, 2, 3)
    np.testing.assert_array_equal(*run_guarded(module, image), expected.reshape(1, 50, -1))
    assert "load <8 x float>" in module.source("llvm")


@pytest.mark.parametrize("target", ["native", *["x86-sse2"] * (platform.machine() == "x86_64")])
def test_specialized_softmax_exp_is_accurate_down_to_denormals(target):
    values = np.float32(np.append(np.linspace(-110, 0, 4001), [-np.inf, -3e38]))
    x, k = te.placeholder((2, len(values))), te.reduce_axis((0, len(values)))
    row_max = te.compute((2,), lambda i: te.max(x[i, k], k))
    same_row = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - row_max[i]))
    other_row = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - row_max[1 - i]))
    module = stridec.build([x], [same_row, other_row], target=target)
    assert module.source("fused").count("exp_nonpositive") == 1
    same_row, other_row = module(np.stack([values, values + 50]))
    np.testing.assert_allclose(same_row[0], np.exp(np.float64(values)), rtol=1e-6, atol=2e-45)
    np.testing.assert_allclose(other_row[1], np.exp(np.float64(values + 50)), rtol=1e-6, atol=2e-45)
    assert np.isnan(module(np.stack([values, np.append(values[1:], np.float32("nan"))]))[0][1]).all()


@pytest.mark.parametrize("dtype", ["uint32", "uint64", "int32"])
@pytest.mark.parametrize("size", [1, 40])
def test_integer_arithmetic_wraps_around(dtype, size):
    """LLVM folds `(x * c) >> 16` and `x + c < c` wrongly if it may assume that nothing overflows."""
    x, large = te.placeholder((size,), dtype), np.array(np.iinfo(dtype).max - 2**16 + 1, dtype)
    factor, shift = te.const(int(large), dtype), te.const(16, dtype)
    outputs = [
        te.compute((size,), lambda i: (x[i] * factor) >> shift),
        te.compute((size,), lambda i: x[i] + factor < factor),
    ]
    values = np.arange(70_000, 70_000 + size, dtype=dtype)
    for actual, expected in zip(
        stridec.build([x], outputs)(values), [values * large >> 16, values + large < large], strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
