"""Narrow properties of the GEMM algorithms and their code."""

import re

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.kernels import SIMULATED_AVX2, get_algorithms, register_simulated_target, relative_error, run_guarded

RNG = np.random.default_rng(0)
SAME = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


def build_convolution(shape, weights, override, target=SIMULATED_AVX2, **options):
    """Build a channels-last convolution with "same" padding."""
    x, w = te.placeholder(shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, padding=weights.shape[-1] // 2, channels_last=True)
    return stridec.build([x], y, constants={w: weights}, choices={y: override}, target=target, threads=1, **options)


def find_inner_loops(assembly):
    """Return the body of each branch-free loop that contains an FMA."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1$", assembly, re.MULTILINE)
    return [body for _, body in blocks if "vfmadd" in body and "\tj" not in body]


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col"])
@pytest.mark.parametrize(("target", "register"), [("x86-avx2", "ymm"), ("x86-avx512", "zmm")])
def test_ragged_sizes_use_full_vectors_without_spills(algorithm, target, register):
    module = build_convolution((1, 13, 13, 58), np.ones((58, 58, 3, 3), "f"), algorithm, target=target)
    loops = find_inner_loops(module.source("asm"))
    assert loops
    for loop in loops:
        assert all(register in line for line in loop.splitlines() if "vfmadd" in line)
        assert not re.search(r"mm\d+, -?\d*\(%rsp\)", loop)


def build_channels_first_loops(shape, kernel, override, **window):
    weights = np.ones((16, shape[1], *kernel), "f")
    x, w = te.placeholder(shape), te.placeholder(weights.shape)
    y = ops.conv(x, w, **window)
    module = stridec.build([x], y, constants={w: weights}, choices={y: override}, target="x86-avx2", threads=1)
    return find_inner_loops(module.source("asm"))


@pytest.mark.parametrize(
    ("shape", "kernel", "window"),
    [((1, 32, 9, 60), (3, 3), {"stride": 2}), ((1, 48, 200), (9,), {"dilation": 2}), ((1, 1, 200), (31,), {})],
)
def test_channels_first_window_has_no_spills(shape, kernel, window):
    override = {"algorithm": "direct", "orientation": 0, "staged": False, "rows": 6, "vectors": 2}
    loops = build_channels_first_loops(shape, kernel, override, **window)
    assert loops
    assert not any(re.search(r"mm\d+, -?\d*\(%rsp\)", loop) for loop in loops)


def test_winograd_transform_constants_cause_no_micro_kernel_spills():
    override = {"algorithm": "winograd", "outputs": "3x5", "rows": 6, "vectors": 2, "row_block": 6}
    loops = build_channels_first_loops((4, 128, 20, 14), (2, 2), override, padding=1)
    assert "%rsp" not in max(loops, key=lambda loop: loop.count("vfmadd231ps"))


def test_prefetch_count_is_bounded_when_taps_are_outermost():
    override = {"algorithm": "direct", "staged": False, "rows": 4, "vectors": 2, "prefetch": True, "rows_outer": False}
    loops = build_channels_first_loops((1, 32, 10, 14), (5, 5), override, stride=4, padding=2)
    assert any("prefetch" in loop for loop in loops)
    assert all(loop.count("prefetch") < loop.count("vbroadcastss") for loop in loops)


def test_the_offset_table_does_not_grow_with_channels_or_batch():
    def get_table_bytes(batch, channels):
        module = build_convolution((batch, 10, 10, channels), np.ones((16, channels, 3, 3), "f"), "indirect")
        return [tensor.nbytes for tensor in module.report.calls[0].arguments if tensor.name == "offsets"]

    assert get_table_bytes(1, 16) == get_table_bytes(3, 160) == [10 * 10 * 9 * 4]


def test_im2col_copies_a_panel_at_a_time_and_nothing_for_1x1():
    one, three = (build_convolution((1, 56, 56, 64), np.ones((64, 64, k, k), "f"), "im2col").program for k in (1, 3))
    assert one.workspace_bytes == 0
    assert 0 < three.steps[-1].scratch_bytes < 56 * 56 * 64 * 9 * 4 / 10


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "winograd"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_propagates_only_to_dependent_outputs(algorithm, value):
    image, weights = RNG.standard_normal((3, 7, 7, 8), "f"), RNG.standard_normal((20, 8, 3, 3), "f")
    image[1, 0, 6, 3] = value
    non_finite = ~np.isfinite(build_convolution(image.shape, weights, algorithm)(image))
    expected = np.zeros_like(non_finite)
    expected[1, :2, 5:] = True
    np.testing.assert_array_equal(non_finite, expected)


@pytest.mark.parametrize(("channels", "size"), [(8, 3), (64, 3), (256, 3), (1024, 3), (16, 5), (128, 5)])
def test_largest_winograd_candidate_meets_the_error_bound(channels, size):
    image, weights = (
        RNG.standard_normal((1, channels, 12, 12), "f"),
        RNG.standard_normal((16, channels, size, size), "f"),
    )
    with pytest.raises(stridec.Error, match="accurate enough are") as error:
        build_convolution((1, 12, 12, channels), weights, {"algorithm": "winograd", "outputs": "9x9"})
    largest = max(
        re.findall(r"(\d)x(\d)", str(error.value).partition("enough")[2]), key=lambda m: int(m[0]) * int(m[1])
    )
    module = build_convolution((1, 12, 12, channels), weights, {"algorithm": "winograd", "outputs": "x".join(largest)})
    expected = windows.conv(image, weights, (1, 1), [(size // 2,) * 2] * 2, (1, 1))
    assert relative_error(*run_guarded(module, image.transpose(0, 2, 3, 1)), expected.transpose(0, 2, 3, 1)) < 1e-5


@pytest.mark.parametrize("channels", [3, 16, 128])
def test_winograd_error_on_a_constant_image_with_a_zero_sum_filter(channels):
    weights = RNG.standard_normal((16, channels, 3, 3), "f")
    weights -= weights.mean((2, 3), keepdims=True)
    image = np.broadcast_to(RNG.uniform(50, 200, (1, channels, 1, 1)), (1, channels, 24, 24)).astype("f")
    expected = windows.conv(image, weights, **SAME).transpose(0, 2, 3, 1)
    direct, winograd = (
        np.linalg.norm(build_convolution((1, 24, 24, channels), weights, name)(image.transpose(0, 2, 3, 1)) - expected)
        for name in ("direct", "winograd")
    )
    assert winograd < 20 * direct


def test_explain_reports_why_winograd_is_not_applicable():
    module = build_convolution((1, 8, 8, 16), np.ones((16, 16, 1, 1), "f"), "winograd")
    assert get_algorithms(module) == ["direct"]
    assert "winograd does not apply: it has no sliding window" in module.explain()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 300, 70), (67, 129, 35), (5, 50_021, 17), (40, 33, 1)])
def test_matrix_products_in_every_orientation(rows, depth, columns):
    a, b = RNG.standard_normal((3, rows, depth), "f"), RNG.standard_normal((3, depth, columns), "f")
    arrays = a, a.swapaxes(1, 2), b, b.swapaxes(1, 2)
    x, xt, y, yt = inputs = [te.placeholder(array.shape) for array in arrays]

    def define_product(term):
        k = te.reduce_axis((0, depth))
        return te.compute((3, rows, columns), lambda g, i, j: te.sum(term(g, i, j, k), axis=k))

    products = [
        define_product(lambda g, i, j, k: x[g, i, k] * y[g, k, j]),
        define_product(lambda g, i, j, k: x[g, i, k] * yt[g, j, k]),
        define_product(lambda g, i, j, k: y[g, k, j] * xt[g, k, i]),
    ]
    for result in run_guarded(stridec.build(inputs, products, threads=2), *arrays):
        assert relative_error(result, a.astype("float64") @ b) < 1e-5


def test_optimizing_for_size_does_not_expand_the_weights():
    weights = np.ones((64, 64, 3, 3), "f")
    small, fast = (
        len(build_convolution((1, 28, 28, 64), weights, "auto", optimize=goal).program.weights)
        for goal in ("size", "speed")
    )
    assert small < 1.25 * weights.nbytes < fast


@pytest.mark.parametrize(
    ("shape", "stride", "dilation", "outputs"),
    [
        ((2, 11, 13, 10), 1, 1, "4x3"),
        ((1, 8, 21, 18), 2, 1, "4x2"),
        ((3, 5, 15, 14), 1, 2, "2x4"),
        ((9, 4, 48, 48), 1, 1, "4x4"),
    ],
)
def test_winograd_weight_gradient(shape, stride, dilation, outputs):
    image, window = RNG.standard_normal(shape, "f"), ((stride,) * 2, SAME["padding"], (dilation,) * 2)
    patches = windows.extract_windows(image, (3, 3), *window)
    dy_array = RNG.standard_normal((shape[0], 19, *patches.shape[2:4]), "f")
    x, w, dy = te.placeholder(shape), te.placeholder((19, shape[1], 3, 3)), te.placeholder(dy_array.shape)
    (dw,) = stridec.grad(ops.conv(x, w, stride=stride, padding=1, dilation=dilation), [w], dy)
    module = stridec.build([x, dy], dw, choices={dw: {"algorithm": "winograd", "outputs": outputs}}, threads=2)
    assert (
        relative_error(*run_guarded(module, image, dy_array), np.einsum("nchwij,nfhw->fcij", patches, dy_array)) < 1e-5
    )
    assert "winograd" in get_algorithms(module)


def test_default_algorithm_error_is_close_to_direct():
    """A deep network amplifies each layer's error, so meeting the bound for one kernel is not enough."""
    image, weights = RNG.standard_normal((1, 32, 54, 54), "f"), RNG.standard_normal((64, 32, 3, 3), "f")
    expected = windows.conv(image, weights, **SAME).transpose(0, 2, 3, 1)
    direct, auto = (
        relative_error(build_convolution((1, 54, 54, 32), weights, name)(image.transpose(0, 2, 3, 1)), expected)
        for name in ("direct", "auto")
    )
    assert auto < 3.5 * direct


def test_activations_exceeding_l2_are_prefetched_with_correct_results():
    image, weights = RNG.standard_normal((1, 24, 40, 40), "f"), RNG.standard_normal((16, 24, 1, 1), "f")
    override, tiny = (
        {"algorithm": "direct", "prefetch": False},
        register_simulated_target("x86-avx2", l2_bytes=16_384, l3_bytes=65_536),
    )
    fitting, streaming = (
        build_convolution((1, 40, 40, 24), weights, override, target) for target in (SIMULATED_AVX2, tiny)
    )
    assert "prefetch" in streaming.source("asm") and "prefetch" not in fitting.source("asm")
    expected = np.einsum("nchw,fc->nhwf", image.astype("float64"), weights[..., 0, 0])
    assert relative_error(*run_guarded(streaming, image.transpose(0, 2, 3, 1)), expected) < 1e-5
