import math

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support.graphs import assert_close, randn


def logistic(v):
    return 1 / (1 + np.exp(-v))


def standardize(v, axes):
    return (v - v.mean(axes, keepdims=True)) / np.sqrt(v.var(axes, keepdims=True) + 1e-5)


ACTIVATIONS = {
    ops.elu: lambda v: np.where(v > 0, v, np.expm1(v)),
    ops.gelu: lambda v: v * (1 + np.vectorize(math.erf)(v / math.sqrt(2))) / 2,
    ops.hard_sigmoid: lambda v: np.clip(v / 6 + 0.5, 0, 1),
    ops.hard_swish: lambda v: v * np.clip(v + 3, 0, 6) / 6,
    ops.leaky_relu: lambda v: np.where(v > 0, v, v / 100),
    ops.log_softmax: lambda v: v - np.log(np.exp(v).sum(-1, keepdims=True)),
    ops.mish: lambda v: v * np.tanh(np.log1p(np.exp(v))),
    ops.relu: lambda v: np.maximum(v, 0),
    ops.relu6: lambda v: np.clip(v, 0, 6),
    ops.sigmoid: logistic,
    ops.silu: lambda v: v * logistic(v),
    ops.softmax: lambda v: np.exp(v) / np.exp(v).sum(-1, keepdims=True),
    ops.softplus: lambda v: np.log1p(np.exp(v)),
    ops.tanh: np.tanh,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations(dtype):
    x = te.placeholder((3, 37), dtype)
    module = stridec.build([x], [activation(x) for activation in ACTIVATIONS])
    for scale in (1, 100):  # 100 would overflow a naive exponential
        values = (randn(3, 37) * scale).astype(dtype)
        for (activation, formula), actual in zip(ACTIVATIONS.items(), module(values), strict=True):
            assert_close(
                actual, formula(values.astype(float)).astype(dtype), activation.__name__, 100 * np.finfo(dtype).eps
            )
    assert all(np.isnan(result).all() for result in module(np.full((3, 37), np.nan, dtype)))


def test_layers():
    image, (mean, weight, bias), matrix = randn(2, 6, 5, 6) + 30, randn(3, 6), randn(4, 6)
    variance, v = np.abs(randn(6)), image.astype(float)
    arrays = (image, mean, variance, weight, bias, matrix)
    x, m, s, w, b, a = inputs = [te.placeholder(array.shape) for array in arrays]

    def per_channel(vector):
        return vector[:, None, None]

    cases = [
        (ops.batch_norm(x, m, s), (v - per_channel(mean)) / np.sqrt(per_channel(variance) + 1e-5)),
        (
            ops.batch_norm(x, m, s, w, b, eps=0.1, channels_last=True),
            (v - mean) / np.sqrt(variance + 0.1) * weight + bias,
        ),
        (ops.layer_norm(x, w, b), standardize(v, -1) * weight + bias),
        (ops.group_norm(x, 2, w), standardize(v.reshape(2, 2, -1), -1).reshape(v.shape) * per_channel(weight)),
        (ops.dense(x, a), v @ matrix.T),
        (ops.matmul(w, ops.transpose(a, (1, 0))), matrix.astype(float) @ weight),
        (ops.global_avg_pool(x), v.mean((2, 3), keepdims=True)),
        (ops.global_max_pool(x, channels_last=True), v.max((1, 2), keepdims=True)),
        (ops.concat(ops.split(ops.flatten(x), [30, 150], 1)[::-1], 1), np.roll(v.reshape(2, -1), -30, 1)),
        *(
            (ops.pad(a, [(9, 0), (2, 13)], mode=mode), np.pad(matrix, [(9, 0), (2, 13)], mode))
            for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
        ),
    ]
    results = stridec.build(inputs, [tensor for tensor, _ in cases])(*arrays)
    for (tensor, expected), actual in zip(cases, results, strict=True):
        assert_close(actual, expected.astype(np.float32), tensor.name)


X, W = te.placeholder((1, 4, 8, 8), name="x"), te.placeholder((6, 4, 3, 3), name="w")
INVALID_CALLS = {
    r"'s' has the symbolic shape \(n, 4, 8, 8\)": lambda: ops.conv(te.placeholder((te.var("n"), 4, 8, 8), name="s"), W),
    "expected a te.Tensor, not ndarray": lambda: ops.conv(X, np.ones((6, 4, 3, 3))),
    "'x' is float32, 'd' is float64": lambda: ops.conv(X, te.placeholder(W.shape, "float64", name="d")),
    "floating-point operands, not int32": lambda: ops.sigmoid(te.placeholder((3,), "int32")),
    r"groups=2 .* \(6, 4, 3, 3\) .* \(1, 4, 8, 8\)": lambda: ops.conv(X, W, groups=2),
    r"weights of shape \(6, 4, 3\)": lambda: ops.conv(X, te.placeholder((6, 4, 3))),
    r"bias must have shape \(6,\), not \(4,\)": lambda: ops.conv(X, W, te.placeholder((4,))),
    "stride must be an integer of at least 1, not 0": lambda: ops.conv(X, W, stride=0),
    "dilation must be an integer of at least 1, not 1.5": lambda: ops.conv(X, W, dilation=1.5),
    "padding must be an integer of at least 0, not -1": lambda: ops.conv(X, W, padding=(1, -1)),
    r"padding \(1, 1, 1, 1\) has 4 entries where 2": lambda: ops.conv(X, W, padding=(1, 1, 1, 1)),
    "not 'full'": lambda: ops.conv(X, W, padding="full"),
    r"spatial axis, not shape \(4, 8\)": lambda: ops.max_pool(te.placeholder((4, 8)), 2),
    "needs 6 channels, not 4": lambda: ops.conv_transpose(X, W),
    r"output_padding \(2, 2\) must be below the stride \(2, 2\)": lambda: ops.conv_transpose(
        X, W, stride=2, output_padding=2
    ),
    r"channels \* 4, 49\], not shape \(1, 8, 16\)": lambda: ops.col2im(te.placeholder((1, 8, 16)), (8, 8), 2),
    r"weights \(5, 7\).* \(1, 4, 8, 8\)": lambda: ops.dense(X, te.placeholder((5, 7))),
    r"mean .* must have shape \(4,\), not \(8,\)": lambda: ops.batch_norm(X, *[te.placeholder((8,))] * 2),
    r"reshape \(1, 4, 8, 8\), which has 256 elements, to \(3, -1\)": lambda: ops.reshape(X, (3, -1)),
    "axis 4 is out of range": lambda: ops.softmax(X, 4),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_error_describes_invalid_argument(message):
    with pytest.raises(stridec.Error, match=message):
        INVALID_CALLS[message]()
