"""Sums that are accumulated as their tensor is stored. A tiny L2 makes small tensors worth fusing."""

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops
from stridec.ops.normalization import compute_moments
from support.fusion import count_epilogue_reductions, count_groups
from support.kernels import get_algorithms, register_simulated_target, relative_error, run_guarded
from support.networks import Network, normal

SMALL_CACHE = [register_simulated_target(name, l2_bytes=8192) for name in ("x86-avx2", "x86-avx512", "aarch64-neon")]


def check_outputs(net, outputs, expected, target=SMALL_CACHE[0], threads=2, tolerance=1e-5, **options):
    module = stridec.build([net.x], outputs, constants=net.constants, target=target, threads=threads, **options)
    assert max(map(relative_error, run_guarded(module, net.image), expected, strict=True)) < tolerance
    return module


def check_moments(net, pair, axes=(0, 2, 3), **options):
    y, value = pair
    expected = [np.float64(value).mean(axes, keepdims=True), np.float64(value).var(axes, keepdims=True)]
    return check_outputs(net, compute_moments(y, axes), expected, **options)


@pytest.mark.parametrize(
    ("algorithm", "target", "threads"),
    [
        (algorithm, SMALL_CACHE[number % 3], 1 + number % 2)
        for number, algorithm in enumerate(["direct", "im2col", "indirect", "winograd", "fft", "sparse", "general"])
    ],
)
def test_every_algorithm_counts_each_element_once(algorithm, target, threads):
    net = Network(3, 5, 23, 19)
    pair = net.conv(net.input, 21, 7 if algorithm == "fft" else 3)
    module = check_moments(net, pair, target=target, threads=threads, choices={pair[0]: algorithm})
    assert algorithm in get_algorithms(module) and count_epilogue_reductions(module) == 2


def test_each_image_s_own_moments_after_a_line_buffer():
    net = Network(2, 4, 17, 51)
    module = check_moments(net, net.conv(net.conv(net.input, 21), 21, 3, groups=21), axes=(2, 3), algorithm="fused")
    assert count_groups(module, "line_buffer") and count_epilogue_reductions(module) == 2


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_the_parts_of_a_concatenation_share_their_partial_sums(axis):
    net = Network(2, 4, 15, 15)
    tensors, values = zip(net.conv(net.input, 12), net.conv(net.input, 12, 3), strict=True)
    assert count_epilogue_reductions(check_moments(net, (ops.concat(tensors, axis), np.concatenate(values, axis)))) == 2


@pytest.mark.parametrize("channels", [3, 12, 16])
def test_an_elementwise_stage_whose_vectors_span_pixels(channels):
    net = Network(900, channels)
    check_moments(net, (topi.exp(net.x), np.exp(np.float64(net.image))), axes=(0,))


def test_a_variance_survives_a_large_mean_and_is_never_negative():
    net = Network(5000, 16)
    net.image[:, 0] = 1234567.1
    y = te.compute(net.x.shape, lambda p, c: net.x[p, c] + 3000)
    module = stridec.build([net.x], compute_moments(y, [0]), target=SMALL_CACHE[0], threads=1)
    (variance,) = module(net.image)[1]
    assert count_epilogue_reductions(module) == 2 and 0 <= variance[0] < 0.01
    np.testing.assert_allclose(variance[1:], np.float64(net.image + 3000).var(0)[1:], rtol=1e-6)


def test_a_long_sum_is_as_accurate_as_one_in_parts():
    net, p = Network(400_000, 8), te.reduce_axis((0, 400_000))
    net.image[:] = 0.1 + net.image / 100
    y = topi.multiply(net.x, 2.0)
    outputs = [te.compute((8,), lambda c: te.sum(y[p, c], p)), y]
    assert count_epilogue_reductions(
        check_outputs(net, outputs, [2 * np.float64(net.image).sum(0), 2 * net.image], threads=1, tolerance=1e-6)
    )


def test_a_sum_is_accumulated_where_the_last_of_its_operands_is_stored():
    net = Network(2, 4, 15, 15)
    (first, a), (second, b) = net.conv(net.input, 16), net.conv(net.input, 16, 3)
    product = topi.sum(topi.multiply(first, second), (0, 2, 3))
    pooled = [ops.max_pool(each, 15) for each in (first, second)]
    module = check_outputs(
        net, [product, *pooled], [(a * b).sum((0, 2, 3)), *(v.max((2, 3), keepdims=True) for v in (a, b))]
    )
    assert [stage.reduction.length for stage in module.report.fused.stages if stage.epilogue_reductions] == [36]


def test_a_factor_that_comes_later_leaves_the_sum_a_pass_of_its_own():
    net = Network(2, 4, 15, 15)
    y, value = net.conv(net.input, 16)
    total = topi.sum(topi.multiply(y, topi.max(y, (0, 2, 3), keepdims=True)), (0, 2, 3))
    assert not count_epilogue_reductions(check_outputs(net, [total], [value.sum((0, 2, 3)) * value.max((0, 2, 3))]))


def test_a_scatter_stores_an_element_many_times_and_so_takes_no_epilogue_reduction():
    table, rows = te.placeholder((300, 16)), te.placeholder((500,), "int32")
    head = te.placeholder((500, 16))
    (gradient,) = stridec.grad(te.compute(head.shape, lambda p, c: table[rows[p], c]), [table], head)
    module = stridec.build([rows, head], [topi.sum(gradient, 0), gradient], target=SMALL_CACHE[0], threads=1)
    values = normal(500, 16)
    total, _ = run_guarded(module, np.arange(500, dtype="int32") % 7, values)
    assert relative_error(total, np.float64(values).sum(0)) < 1e-6


def test_an_infinite_square_stays_infinite():
    net = Network(5000, 16)
    net.image[7, 0], net.image[7, 1] = np.inf, np.nan
    y = topi.multiply(net.x, 2.0)
    deviations = topi.subtract(y, topi.min(y, 0))
    outputs = [topi.sum(topi.multiply(deviations, deviations), 0), compute_moments(y, [0])[1]]
    module = stridec.build([net.x], outputs, target=SMALL_CACHE[0], threads=1)
    squares, (variance,) = module(net.image)
    assert count_epilogue_reductions(module) and squares[0] == np.inf and np.isnan([squares[1], *variance[:2]]).all()
