"""Every operator's compiled gradient: against central differences in float64, and NumPy in float32."""

import random

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.gradients import assert_matches_finite_differences, build_and_run, declare_head
from support.graphs import assert_close, randn

IMAGE, CHANNELS_LAST = (2, 4, 7, 6), {"channels_last": True}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True}
WINDOW = {"stride": (2, 3), "padding": ((1, 2), (0, 1)), "dilation": (2, 1)}
ACTIVATIONS = [
    name
    for name in ops.__all__
    if getattr(ops, name).__module__.endswith("activations") and name not in ("clip", "prelu", "softmax", "log_softmax")
]


def square(x):
    return te.compute(x.shape, lambda *i: x(*i) * x(*i))


def join_flat(*tensors):
    return ops.concat([ops.reshape(x, [-1]) for x in tensors], 0)


# The operators that each case covers, its declaration, and the shapes of its inputs.
CASES = {
    " ".join(ACTIVATIONS): (lambda x: join_flat(*(getattr(ops, name)(x) for name in ACTIVATIONS)), (3, 11)),
    "clip prelu": (lambda x, slope: join_flat(ops.clip(x, -0.5, 0.5), ops.prelu(x, slope)), IMAGE, (4, 1, 1)),
    "softmax log_softmax": (lambda x: join_flat(ops.softmax(x, 1), ops.log_softmax(x)), (3, 4, 5)),
    "conv": (lambda x, w, b: ops.conv(x, w, b, groups=2, **WINDOW), IMAGE, (6, 2, 3, 2), (6,)),
    "conv last": (lambda x, w: ops.conv(x, w, groups=6, **WINDOW, **CHANNELS_LAST), IMAGE, (6, 1, 2, 3)),
    "conv_transpose": (
        lambda x, w, b: ops.conv_transpose(x, w, b, stride=2, padding=1, output_padding=1, groups=2),
        *(IMAGE, (4, 3, 3, 2), (6,)),
    ),
    "im2col col2im": (lambda x: ops.col2im(square(ops.im2col(x, 3, stride=2)), (7, 7), (3, 3), stride=(2, 3)), IMAGE),
    "max_pool": (
        lambda x: join_flat(ops.max_pool(x, 3, **POOL), ops.max_pool(x, 2, **WINDOW, **CHANNELS_LAST)),
        IMAGE,
    ),
    "avg_pool": (
        lambda x: join_flat(
            ops.avg_pool(x, 3, **POOL), ops.avg_pool(x, 2, count_include_pad=False, **POOL, **CHANNELS_LAST)
        ),
        IMAGE,
    ),
    "global_avg_pool global_max_pool": (
        lambda x: join_flat(ops.global_avg_pool(x), ops.global_max_pool(x, **CHANNELS_LAST)),
        IMAGE,
    ),
    "dense flatten": (lambda x, w, b: ops.dense(ops.flatten(x), w, b), (3, 2, 5), (4, 10), (4,)),
    "dropout stop_gradient": (lambda x: join_flat(ops.dropout(x), ops.stop_gradient(ops.clip(x, 0, 0))), (3, 4)),
    "matmul": (ops.matmul, (2, 1, 3, 4), (5, 4, 2)),
    "batch_norm": (lambda x, m, v, w, b: ops.batch_norm(x, m, square(v), w, b, eps=0.1), IMAGE, *[(4,)] * 4),
    "layer_norm": (ops.layer_norm, (3, 4, 5), (4, 5), (4, 5)),
    "group_norm": (lambda x, w, b: ops.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "concat pad reshape split transpose": (
        lambda x: join_flat(
            ops.concat(ops.split(ops.transpose(x, (1, 0)), [1, 3], 0)[::-1], 0),
            *(ops.pad(x, [(1, 2), (3, 0)], mode=mode) for mode in ("constant", "reflect", "edge")),
        ),
        (5, 4),
    ),
}


def test_every_operator_is_covered():
    assert set(ops.__all__) <= set(" ".join(CASES).split())


@pytest.mark.parametrize(
    ("name", "order"), [*((name, 1) for name in CASES), *((name, 2) for name in ("conv", "max_pool", "layer_norm"))]
)
def test_gradient_matches_central_differences(name, order):
    declare, *shapes = CASES[name]
    inputs = [te.placeholder(shape, "float64", name=f"input{n}") for n, shape in enumerate(shapes)]
    y = declare(*inputs)
    assert_matches_finite_differences(square(y) if order == 2 else y, inputs, order=order)


def compute_conv_gradients(x, w, dy, groups, **window):
    """Return dx and dw by the definition: each output propagates its gradient to the elements that it multiplied."""
    batch, depth = len(x), w.shape[1]
    indices = windows.extract_windows(np.arange(1.0, x.size + 1).reshape(x.shape), w.shape[2:], **window)
    patches = windows.extract_windows(x, w.shape[2:], **window).reshape(batch, groups, depth, dy[0, 0].size, -1)
    heads = dy.astype(np.float64).reshape(batch, groups, len(w) // groups, -1)
    contributions = np.einsum("ngfo,gfck->ngcok", heads, w.reshape(groups, len(w) // groups, depth, -1))
    dx = np.bincount(indices.astype(int).ravel(), contributions.ravel(), x.size + 1)[1:]
    return dx.reshape(x.shape), np.einsum("ngfo,ngcok->gfck", heads, patches).reshape(w.shape)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "rank"),
    [("auto", 1), ("auto", 2), ("auto", 3), *((a, 2) for a in ("im2col", "indirect", "direct", "col2im"))],
)
def test_convolutions_in_float32(algorithm, rank, channels_last):
    rng = random.Random(f"{algorithm} {rank} {channels_last}")
    to_layout = (lambda a: np.moveaxis(a, 1, -1)) if channels_last else (lambda a: a)
    feeds, gradients, expected = {}, [], []
    for groups, depth, filters in [(1, rng.randint(1, 20), rng.randint(1, 35)), (2, 3, 9), (rng.randint(9, 20), 1, 1)]:
        kernel, stride, dilation = ([rng.randint(1, maximum) for _ in range(rank)] for maximum in (3, 2, 2))
        sizes = [(k - 1) * d + rng.randint(2, 18 // rank) for k, d in zip(kernel, dilation, strict=True)]
        window = {"stride": stride, "dilation": dilation, "padding": [(rng.randrange(k), k // 2) for k in kernel]}
        image, weights = randn(2, groups * depth, *sizes), randn(groups * filters, depth, *kernel)
        head = randn(*windows.conv(image, weights, groups=groups, **window).shape, seed=1)
        x, w, dy = (te.placeholder(a.shape) for a in (to_layout(image), weights, to_layout(head)))
        feeds |= {x: to_layout(image), w: weights, dy: to_layout(head)}
        gradients += stridec.grad(ops.conv(x, w, groups=groups, channels_last=channels_last, **window), [x, w], dy)
        dx, dw = compute_conv_gradients(image, weights, head, groups, **window)
        expected += [to_layout(dx), dw]
    for actual, reference in zip(build_and_run(gradients, feeds, algorithm=algorithm), expected, strict=True):
        assert_close(actual, reference.astype(np.float32))


def test_long_weight_gradient_is_accurate_for_any_thread_count():
    image, weights, head = randn(8, 8, 64, 64), randn(16, 8, 3, 3), randn(8, 16, 64, 64)
    x, w, b = te.placeholder(image.shape), te.placeholder(weights.shape), te.placeholder((16,))
    y = ops.conv(x, w, b, padding=1)
    dy = declare_head(y)
    dw, db = build_and_run(stridec.grad(y, [w, b], dy), {x: image, dy: head})
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": [(1, 1)] * 2}
    assert_close(dw, compute_conv_gradients(image, weights, head, 1, **window)[1].astype(np.float32))
    assert_close(db, head.sum((0, 2, 3), np.float64).astype(np.float32))


def test_conv_gradients_have_standard_formulas():
    x, w = te.placeholder((2, 4, 8, 8), name="x"), te.placeholder((6, 4, 3, 3), name="w")
    y = ops.conv(x, w)
    dy = declare_head(y)
    text = stridec.build([x, w, dy], stridec.grad(y, [x, w], dy)).source("te")
    assert "* w[f, c, 2 - k0, 2 - k1] for f < 6, k0 < 3, k1 < 3)" in text
    assert "dw[f, c, k0, k1] = sum(dy[n, f, p, q] * x[n, c, k0 + p, k1 + q] for n < 2, p < 6, q < 6)" in text
