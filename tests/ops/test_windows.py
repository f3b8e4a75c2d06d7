"""Convolution, pooling and their transposes against the definitions, over seeded random geometries."""

import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.graphs import as_tuple, assert_close, randn

CASES_PER_BUILD = 4
pytestmark = pytest.mark.parametrize("rank", [1, 2, 3])


@dataclass
class Case:
    inputs: list
    declare: object
    expected: np.ndarray


def draw_geometry(rng, rank):
    kernel, stride, dilation = ([rng.randint(1, maximum) for _ in range(rank)] for maximum in (3, 3, 2))
    sizes = [(k - 1) * d + 1 + rng.randint(1, 12 // rank) for k, d in zip(kernel, dilation, strict=True)]
    padding = [(rng.randrange(k), rng.randrange(k)) for k in kernel]
    return sizes, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


def check_cases(make_case, rank, channels_last=False, dtype="float32"):
    """With `channels_last`, the first input and the expected result of each case are transposed."""
    rng = random.Random(f"{make_case.__name__} {rank} {channels_last}")
    to_layout = (lambda a: np.moveaxis(a, 1, -1)) if channels_last else (lambda a: a)
    cases = [make_case(rng) for _ in range(CASES_PER_BUILD)]
    arrays = [[to_layout(case.inputs[0]).astype(dtype), *(a.astype(dtype) for a in case.inputs[1:])] for case in cases]
    tensors = [[te.placeholder(a.shape, dtype) for a in inputs] for inputs in arrays]
    outputs = [case.declare(*inputs) for case, inputs in zip(cases, tensors, strict=True)]
    module = stridec.build([x for inputs in tensors for x in inputs], outputs)
    for case, actual in zip(cases, as_tuple(module(*(a for inputs in arrays for a in inputs))), strict=True):
        assert_close(actual, to_layout(case.expected).astype(dtype), tolerance=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("channels_last", "dtype"), [(False, "float32"), (True, "float32"), (False, "float64")])
def test_conv(rank, channels_last, dtype):
    def conv(rng):
        sizes, kernel, window = draw_geometry(rng, rank)
        groups, depth, filters = rng.choice([1, 1, 3]), rng.choice([1, 5]), rng.choice([1, 6])
        x, w, b = (
            randn(2, groups * depth, *sizes),
            randn(groups * filters, depth, *kernel),
            randn(groups * filters),
        )
        expected = windows.conv(x, w, groups=groups, **window) + b.reshape(-1, *[1] * rank)
        return Case([x, w, b], lambda *t: ops.conv(*t, groups=groups, channels_last=channels_last, **window), expected)

    check_cases(conv, rank, channels_last, dtype)


@pytest.mark.parametrize("channels_last", [False, True])
def test_conv_transpose(rank, channels_last):
    def conv_transpose(rng):
        sizes, kernel, window = draw_geometry(rng, rank)
        window["output_padding"] = [
            rng.randrange(max(pair)) for pair in zip(window["stride"], window["dilation"], strict=True)
        ]
        groups, depth, filters = rng.choice([1, 1, 3]), rng.choice([1, 5]), rng.choice([1, 6])
        x, w, b = (
            randn(2, groups * depth, *sizes),
            randn(groups * depth, filters, *kernel),
            randn(groups * filters),
        )
        expected = windows.conv_transpose(x, w, groups=groups, **window) + b.reshape(-1, *[1] * rank)
        return Case(
            [x, w, b], lambda *t: ops.conv_transpose(*t, groups=groups, channels_last=channels_last, **window), expected
        )

    check_cases(conv_transpose, rank, channels_last)


@pytest.mark.parametrize("channels_last", [False, True])
def test_pooling(rank, channels_last):
    taps = tuple(range(-rank, 0))

    def pool(rng):
        sizes, kernel, window = draw_geometry(rng, rank)
        x, keywords = randn(2, rng.choice([3, 17]), *sizes), {"channels_last": channels_last, **window}
        mode = rng.choice(["max", "with padding", "without padding"])
        if mode == "max":
            expected = windows.extract_windows(x, kernel, fill=-math.inf, **window).max(taps)
            return Case([x], lambda t: ops.max_pool(t, kernel, **keywords), expected)
        include_padding = mode == "with padding"
        expected = np.nanmean(
            windows.extract_windows(x, kernel, fill=0 if include_padding else math.nan, **window), taps
        )
        return Case([x], lambda t: ops.avg_pool(t, kernel, count_include_pad=include_padding, **keywords), expected)

    check_cases(pool, rank, channels_last)


def test_im2col(rank):
    def im2col(rng):
        sizes, kernel, window = draw_geometry(rng, rank)
        x = randn(2, 3, *sizes)
        patches = windows.extract_windows(x, kernel, **window).reshape(2, 3, -1, math.prod(kernel))
        expected = patches.swapaxes(2, 3).reshape(2, 3 * math.prod(kernel), -1)
        return Case([x], lambda t: ops.im2col(t, kernel, **window), expected)

    check_cases(im2col, rank)


def test_col2im(rank):
    def col2im(rng):
        sizes, kernel, window = draw_geometry(rng, rank)
        indices = np.arange(6 * math.prod(sizes)).reshape(2, 3, *sizes)
        targets = windows.extract_windows(indices, kernel, fill=indices.size, **window).astype(int)
        targets = targets.reshape(2, 3, -1, math.prod(kernel)).swapaxes(2, 3)
        columns = randn(2, 3 * math.prod(kernel), targets.shape[-1])
        expected = np.bincount(targets.ravel(), columns.ravel(), indices.size + 1)[:-1].reshape(indices.shape)
        return Case([columns], lambda t: ops.col2im(t, sizes, kernel, **window), expected)

    check_cases(col2im, rank)
