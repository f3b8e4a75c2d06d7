"""Large pooling windows, one dimension at a time."""

import random

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.kernels import SIMULATED_AVX2, get_algorithms, run_guarded
from support.networks import normal


@pytest.mark.parametrize("seed", range(8))
def test_random_windows(seed):
    rng, rank, channels_last = random.Random(seed), 2 + seed // 6, seed % 3 == 0
    kernel, dilation = [rng.randint(7, 9) for _ in range(rank)], [rng.randint(1, 2) for _ in range(rank)]
    window = {"stride": [rng.randint(1, 2), *[1] * (rank - 1)], "dilation": dilation}
    window["padding"] = [(rng.randrange(4), rng.randrange(4)) for _ in kernel]
    image = normal(2, 5, *(k * d + rng.randint(14, 20) for k, d in zip(kernel, dilation, strict=True))) - 3
    image.flat[rng.randrange(image.size)] = np.nan
    taps, to_layout = tuple(range(-rank, 0)), lambda array: np.moveaxis(array, 1, -1 if channels_last else 1)
    x = te.placeholder(to_layout(image).shape)
    outputs = [pool(x, kernel, channels_last=channels_last, **window) for pool in (ops.max_pool, ops.avg_pool)]
    overrides = dict.fromkeys(outputs, {"algorithm": "separable", "staged": seed % 2 == 0})  # noqa: RUF024
    module = stridec.build([x], outputs, choices=overrides, threads=3)
    assert module.explain().count("/lines:") >= 2
    maxima, means = run_guarded(module, to_layout(image))
    np.testing.assert_array_equal(
        maxima, to_layout(windows.extract_windows(image, kernel, **window, fill=-np.inf).max(taps))
    )
    np.testing.assert_allclose(means, to_layout(windows.extract_windows(image, kernel, **window).mean(taps)), rtol=1e-5)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("kernel", [(3, 3), (4, 2), (2, 3, 3)])
def test_windows_that_do_not_overlap(kernel, staged):
    image, rank = normal(2, 3, *(7, 13, 38)[-len(kernel) :]), len(kernel)
    x = te.placeholder(image.shape)
    y = ops.max_pool(x, kernel)
    module = stridec.build([x], y, choices={y: {"algorithm": "separable", "staged": staged}})
    assert "/lines:" in module.explain()
    expected = windows.extract_windows(image, kernel, kernel, [(0, 0)] * rank, [1] * rank).max(tuple(range(-rank, 0)))
    np.testing.assert_array_equal(*run_guarded(module, image), expected)


@pytest.mark.parametrize(("kernel", "stride", "kernels"), [(9, 1, 2), (9, 9, 1), (2, 2, 1), (3, 1, 1)])
def test_channels_last_selects_separable_only_for_large_overlap(kernel, stride, kernels):
    x = te.placeholder((1, 19, 19, 64))
    y = ops.max_pool(x, kernel, stride=stride, padding=kernel // 2, channels_last=True)
    assert len(get_algorithms(stridec.build([x], y, target=SIMULATED_AVX2, threads=1))) == kernels
