"""Operation and byte counts of roofline bounds. Peak FLOP/s and bandwidth are mocked, so nothing is timed."""

import re

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.cli import timing
from stridec.diagnostics import roofline


@pytest.fixture(autouse=True)
def mock_unit_throughput(monkeypatch):
    monkeypatch.setattr(roofline, "measure_peak_flops", lambda target: 1)
    monkeypatch.setattr(roofline, "measure_bandwidth", lambda footprint, target: 1)


def test_a_product_counts_its_multiplications_and_each_tensor_once():
    x, w = te.placeholder((12, 32)), te.placeholder((32, 64))
    module = stridec.build([x], ops.matmul(x, w), constants={w: np.ones((32, 64), "f")}, algorithm="direct")
    (bound,) = roofline.compute_roofline_bounds(module, threads=2)
    byte_count = 4 * (12 * 32 + 32 * 64 + 12 * 64)
    assert bound == roofline.RooflineBound(12 * 32 * 64, byte_count / 2, 2 * 12 * 32 * 64, byte_count)
    assert bound.bottleneck == "arithmetic"


def test_a_slice_counts_only_what_it_reads():
    x = te.placeholder((100, 64))
    module = stridec.build([x], te.compute((10, 64), lambda i, j: x[i + 5, j] * 2))
    assert roofline.compute_roofline_bounds(module, threads=1) == [
        roofline.RooflineBound(0, 2 * 4 * 10 * 64, 0, 2 * 4 * 10 * 64)
    ]


def test_a_layer_of_several_kernels_counts_its_multiplications_once():
    x, w = te.placeholder((1, 2, 20, 20)), te.placeholder((3, 2, 7, 7))
    steps = roofline.compute_roofline_bounds(stridec.build([x, w], ops.conv(x, w), algorithm="fft"), threads=1)
    assert len(steps) > 1 and sum(bound.arithmetic_seconds for bound in steps) == 2 * 3 * 14 * 14 * 2 * 49


def test_bench_prints_a_roofline_bound_for_each_kernel(capsys):
    x, data = te.placeholder((10, 25)), np.ones((10, 25), "f")
    module = stridec.build([x], ops.relu(x), threads=1)
    timing.time_steps(module, [data], module.time(data, repeat=1), seconds=0)
    assert re.search(r"relu .* 100.0% +2,000,000.00 ms +memory", capsys.readouterr().out)
