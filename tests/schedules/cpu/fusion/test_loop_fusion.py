"""Memory-bound stages whose loops over rows are fused. A tiny L2 makes small tensors worth fusing."""

import os
from importlib import import_module

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops
from support.fusion import count_epilogue_reductions, count_groups
from support.kernels import get_algorithms, register_simulated_target, relative_error, run_guarded
from support.networks import normal

SMALL_CACHE = [register_simulated_target(name, l2_bytes=14_336) for name in ("x86-avx2", "x86-avx512", "aarch64-neon")]


def compute_input_gradient(heads, weights, sizes, stride):
    """The input gradient of an unpadded depthwise layer, channels last, in float64."""
    result = np.zeros((len(heads), *sizes, len(weights)))
    for taps in np.ndindex(weights.shape[2:]):
        window = (slice(tap, tap + step * n, step) for tap, step, n in zip(taps, stride, heads.shape[1:], strict=False))
        result[:, *window] += np.float64(heads) * weights[:, 0, *taps]
    return result


@pytest.mark.parametrize(
    ("target", "sizes", "kernel", "stride"),
    [
        (SMALL_CACHE[0], (15, 21), (3, 3), (2, 2)),
        (SMALL_CACHE[1], (14, 24), (5, 5), (2, 2)),
        (SMALL_CACHE[2], (11, 25), (2, 2), (3, 3)),
        (SMALL_CACHE[0], (9, 18), (3, 3), (1, 2)),
        (SMALL_CACHE[0], (4, 6, 16), (1, 3, 3), (1, 2, 2)),
    ],
)
def test_the_phases_are_one_kernel(target, sizes, kernel, stride):
    x, w = te.placeholder((5, *sizes, 21)), te.placeholder((21, 1, *kernel))
    y = ops.conv(x, w, stride=stride, groups=21, channels_last=True)
    dy = te.placeholder(y.shape)
    module = stridec.build([w, dy], stridec.grad(y, [x], dy), target=target, threads=2, algorithm="fused")
    weights, heads = (normal(*map(int, each.shape)) for each in (w, dy))
    assert (
        relative_error(*run_guarded(module, weights, heads), compute_input_gradient(heads, weights, sizes, stride))
        < 1e-6
    )
    assert count_groups(module, "global") == 1


def test_phases_of_a_product_with_channels_first_are_not_fused(monkeypatch):
    monkeypatch.setattr(
        import_module("stridec.passes.select_polyphase_decomposition"), "_enumerate_forms", lambda phases: [phases]
    )
    x, w = te.placeholder((1, 4, 20, 24)), te.placeholder((4, 16, 2, 2))
    y = ops.conv_transpose(x, w, stride=2, padding=1)
    module = stridec.build(
        [x], y, constants={w: normal(4, 16, 2, 2)}, target=SMALL_CACHE[0], threads=1, algorithm="fused"
    )
    assert not count_groups(module, "global")


def add_shifted_rows(x, rows):
    """`x` plus itself some rows further on, where there is such a row."""
    height, k = int(x.shape[1]), te.reduce_axis((0, 2))

    def element(n, i, j, c):
        return te.sum(
            te.if_then_else(te.all(i + k * rows >= 0, i + k * rows < height), x[n, i + k * rows, j, c], 0.0), k
        )

    return te.compute(x.shape, element)


@pytest.mark.parametrize("shifts", [(1, 2), (-2, 3), (1, -1)])
def test_a_member_is_shifted_past_the_rows_that_it_reads(shifts):
    y = x = te.placeholder((4, 17, 13, 24))
    values = normal(4, 17, 13, 24)
    expected = np.float64(values)
    for rows in shifts:
        y, expected = (
            add_shifted_rows(y, rows),
            expected + np.pad(expected, [(0, 0), (3, 3), (0, 0), (0, 0)])[:, 3 + rows :][:, :17],
        )
    module = stridec.build([x], y, target=SMALL_CACHE[0], threads=2, algorithm="fused")
    assert relative_error(*run_guarded(module, values), expected) < 1e-6
    assert get_algorithms(module) == ["fused"]


def test_rows_that_are_read_backwards_are_not_fused():
    x, values = te.placeholder((4, 17, 13, 24)), normal(4, 17, 13, 24)
    first = te.compute(x.shape, lambda *at: te.exp(x[at]))
    y = te.compute(x.shape, lambda n, i, j, c: first[n, 16 - i, j, c] + 1)
    module = stridec.build([x], [first, y], target=SMALL_CACHE[0], threads=1, algorithm="fused")
    assert relative_error(run_guarded(module, values)[1], np.exp(np.float64(values))[:, ::-1] + 1) < 1e-6


def create_random_blocks(random):
    """Pointwise and depthwise layers with batch norm, some with a shortcut."""
    x = te.placeholder((int(random.choice([4, 6])), 8, *random.integers(25, 32, 2).tolist()), name="x")
    y, constants = x, {}

    def parameter(value):
        constants[tensor := te.placeholder(value.shape, name=f"p{len(constants)}")] = np.float32(value)
        return tensor

    for number in range(3):
        width, size, stride = int(y.shape[1]), int(random.choice([3, 3, 5])), int(random.choice([1, 2]))
        if number % 2:
            filters = parameter(random.normal(size=(width, 1, size, size)))
            z = ops.conv(y, filters, groups=width, stride=stride, padding=int(random.choice([0, size // 2])))
        else:
            z = ops.conv(y, parameter(random.normal(size=(random.choice([8, 12, 16]), width, 1, 1))))
        z = ops.batch_norm(z, *(parameter(random.uniform(0.5, 1.5, int(z.shape[1]))) for _ in range(4)))
        y = topi.tanh(topi.add(y, z) if list(y.shape) == list(z.shape) else z)
    return x, y, constants


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRIDEC_TEST_EXAMPLES", "3"))))
def test_a_step_is_the_same_fused_as_when_the_cache_holds_every_tensor(seed):
    random = np.random.default_rng(seed)
    x, y, constants = create_random_blocks(random)
    settings = {"loss": "mse", "optimizer": stridec.SGD(1, 0.9), "threads": 1 + seed % 2, "algorithm": "fused"}
    plain, fused = (
        stridec.train_step(y, inputs=[x], constants=constants, target=target, **settings)
        for target in (register_simulated_target("x86-avx2", l2_bytes=1 << 20), SMALL_CACHE[seed % 3])
    )
    arrays = [np.float32(random.normal(size=[*map(int, each.shape)])) for each in (x, y)]
    assert fused(*arrays) == pytest.approx(plain(*arrays), rel=1e-5)
    for name, value in plain.parameters.items():
        np.testing.assert_allclose(fused.parameters[name], value, rtol=1e-5, atol=1e-5, err_msg=name)
    assert count_groups(fused, "global") and not count_groups(plain, "global")
    assert count_epilogue_reductions(fused) and not count_epilogue_reductions(plain)


def test_a_member_does_not_read_a_later_image():
    x, w, k = te.placeholder((4, 17, 13, 8)), te.placeholder((8, 8)), te.reduce_axis((0, 8))
    stacked = ops.concat([topi.expand_dims(topi.multiply(x, float(n + 2)), 1) for n in range(4)], 1)
    y = te.compute(x.shape, lambda m, i, j, c: te.sum(stacked[3, m, i, j, k] * w[k, c], k))
    module = stridec.build([x, w], y, target=SMALL_CACHE[0], threads=1, algorithm="fused")
    values, weights = normal(4, 17, 13, 8), normal(8, 8)
    expected = np.arange(2, 6).reshape(4, 1, 1, 1) * values[3] @ weights
    assert relative_error(*run_guarded(module, values, weights), expected) < 1e-6


def test_many_rows_are_not_added_one_after_another():
    x, values = te.placeholder((50_000, 12, 8)), np.full((50_000, 12, 8), 0.05, "f")
    module = stridec.build(
        [x], [topi.sum(x, 0), topi.sum(topi.multiply(x, x), 0)], target=SMALL_CACHE[0], threads=1, algorithm="fused"
    )
    for result, expected in zip(module(values), (2500, 125), strict=True):
        np.testing.assert_allclose(result, expected, rtol=5e-5)
