"""Sums and normalizations of equal or offset values, whose rounding errors do not average out."""

import numpy as np
import pytest
import torch
from tvm import te, topi

import stridec
from stridec import ops
from stridec.ops.normalization import standardize
from stridec.ops.reductions import mean, reduce
from support.gpu import gpu  # noqa: F401
from support.graphs import parse_model
from support.kernels import get_algorithms, register_simulated_target, run_guarded

CONSTANTS = np.float32([200.7, 0.1, 1.7, -10000.3, 255 / 7])
SMALL_CACHE = register_simulated_target("x86-avx2", l1_bytes=4096, l2_bytes=8192)


def check_mean(shape, axes, define_input=lambda x: x, **options):
    x = te.placeholder(shape, name="x")
    y = define_input(x)
    module = stridec.build([x], [mean(y, axes, keepdims=False), *[y] * (y is not x)], **options)
    for value in CONSTANTS:
        result = module(np.full(shape, value))
        np.testing.assert_allclose(result if y is x else result[0], value, rtol=5e-6)
    return module


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3_000_000,), [0]),
        ((1, 3, 1024, 1024), [2, 3]),
        ((1, 512, 512, 8), [1, 2]),
        ((2, 64, 64, 32), [1, 2]),
        ((2, 150, 150, 3), [1, 2]),
        ((500, 3, 8), [0, 2]),
        ((3000, 3, 100), [0, 2]),
    ],
)
def test_a_mean_of_equal_values(shape, axes):
    check_mean(shape, axes, threads=2)


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "general"])
def test_a_mean_of_equal_values_under_each_algorithm(algorithm):
    module = check_mean((1, 64, 63, 16), [1, 2], algorithm=algorithm)
    assert algorithm in get_algorithms(module)


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (1, 2), (5, 2)])
def test_an_epilogue_reduction_of_equal_values(batch, threads):
    module = check_mean(
        (batch, 128, 128, 8), [1, 2], lambda x: topi.maximum(x, -1e9), target=SMALL_CACHE, threads=threads
    )
    assert any(stage.epilogue_reductions for stage in module.report.fused.stages)


@pytest.mark.parametrize("team", [None, 1, 2])
def test_a_mean_of_equal_values_on_cuda(gpu, team):  # noqa: F811
    x = te.placeholder((7001, 8), name="x")
    y = mean(x, [0], keepdims=False)
    choices = {y: {"algorithm": "general", "team": team, "along_terms": False}} if team else {}
    module = stridec.build([x], y, target="cuda-sm90", choices=choices)
    for value in CONSTANTS:
        np.testing.assert_allclose(module(np.full((7001, 8), value)), value, rtol=5e-6)


def test_a_sum_of_equal_squares():
    x = te.placeholder((4000, 16), name="x")
    module = stridec.build([x], reduce(te.sum, topi.multiply(x, x), [0], keepdims=False))
    for value in CONSTANTS:
        np.testing.assert_allclose(module(np.full((4000, 16), value)), 4000 * float(value) ** 2, rtol=5e-6)


def check_standardization(module, shape, axes):
    for value in CONSTANTS:
        assert not module(np.full(shape, value)).any()
    offset = np.random.default_rng(0).standard_normal(shape, "f") + np.float32(1000)
    outlier = offset - np.float32(1000)
    outlier.flat[0] = 1e4  # the pivot
    for values, tolerance in ((offset, 1e-4), (outlier, 1e-5)):  # a float32 mean near 1000 has error 3e-5
        deviations = np.float64(values) - np.float64(values).mean(axes, keepdims=True)
        expected = deviations / np.sqrt(np.mean(deviations**2, axes, keepdims=True) + 1e-5)
        np.testing.assert_allclose(module(values), expected, atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes", "target"),
    [
        ((1, 2, 700, 700), (2, 3), "native"),
        ((50, 768), (1,), "native"),
        ((50, 197), (1,), SMALL_CACHE),
        ((6, 9001), (1,), SMALL_CACHE),
        ((3, 90, 90, 8), (0, 1, 2), SMALL_CACHE),
    ],
)
def test_standardization(shape, axes, target):
    x = te.placeholder(shape, name="x")
    y = standardize(topi.maximum(x, -1e9) if len(axes) == 3 else x, axes, 1e-5)[0]
    module = stridec.build([x], y, target=target, threads=2)
    check_standardization(lambda values: run_guarded(module, values)[0], shape, axes)


def test_instance_norm_on_cuda(gpu):  # noqa: F811
    x = te.placeholder(shape := (1, 2, 90, 101), name="x")
    check_standardization(stridec.build([x], ops.group_norm(x, 2), target="cuda-sm90"), shape, (2, 3))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MeanVarianceNormalization(x)",
        "m = ReduceMean<axes=[2, 3]>(x) y = Sub(x, m)",
        "m = GlobalAveragePool(x) y = Sub(x, m)",
        "y, a, b = BatchNormalization<training_mode=1>(x, one, zero, zero, one)",
    ],
)
def test_an_onnx_normalization_of_a_constant_image(nodes):
    header = "g (float[2, 2, 99, 101] x) => (float[2, 2, 99, 101] y) <float[2] one = {1, 1}, float[2] zero = {0, 0}>"
    module = stridec.compile(parse_model(f"{header} {{ {nodes} }}", opset=17))
    for value in CONSTANTS:
        assert not module(np.full((2, 2, 99, 101), value)).any()


def test_an_infinite_pivot_leaves_the_mean_infinite():
    x = te.placeholder((2, 5), name="x")
    module = stridec.build([x], [row_mean := mean(x, [1], keepdims=True), topi.subtract(x, row_mean)])
    np.testing.assert_array_equal(module(np.float32([[np.inf, 1, 2, 3, 4], [0, 1, 2, 3, 4]]))[0], [[np.inf], [2]])


@pytest.mark.parametrize("target", ["native", SMALL_CACHE])
def test_training_mode_batch_norm_of_a_constant_batch(target):
    x = torch.full((4, 8, 70, 71), -10000.3)
    model = torch.export.export(torch.nn.BatchNorm2d(8).eval(), (x,))
    step = stridec.train_step(model, loss="mse", optimizer=stridec.SGD(0.1), target=target)
    assert step(x.numpy(), np.zeros_like(x.numpy())) == 0
