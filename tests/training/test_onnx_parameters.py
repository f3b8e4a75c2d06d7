"""Which initializers of an ONNX file are trained, and the files in which that is ambiguous."""

import numpy as np
import pytest

import stridec
from support.graphs import parse_model, randn

X = np.abs(randn(2, 4)) + 0.5


@pytest.mark.parametrize(
    ("nodes", "initial", "function"),
    [
        ("u = Unsqueeze(w, axes)  c = CastLike(u, x)  y = Mul(x, c)", [1, 2, 3, 4], lambda w: X * w),
        ("c = CastLike(w, x)  m = Mul(x, c)  y = Add(m, w)", [1] * 4, lambda w: X * w + w),
        ("c = Identity(w)  m = Mul(x, c)  y = Add(m, w)", [1] * 4, lambda w: X * w + w),
        ("y = Pow(x, w)", [3], lambda w: X**w),
        ("r = Reciprocal(w)  p = Pow(x, w)  y = Mul(p, r)", 2, lambda w: X**w / w),
        ('y = Clip(x, "", w)', 1, lambda w: np.minimum(X, w)),
        ("p = Pad(x, pads, w)  y = Slice(p, axes, four, one)", 3, lambda w: np.hstack([w + 0 * X[:, :1], X[:, :3]])),
        ("y = Mul(x, w)", 0, lambda w: X * w),
    ],
)
def test_parameter_is_trained_for_any_consumer_operator(nodes, initial, function):
    w = np.array(initial, "float64")
    integers = {"axes": [0], "pads": [0, 1, 0, 0], "four": [4], "one": [1]}
    model = parse_model(f"g (float[2, 4] x) => (float[2, 4] y) {{ {nodes} }}", w=w.astype("float32"), **integers)
    step = stridec.train_step(model, loss="mse", optimizer=stridec.SGD(0.01))
    step(X, np.ones_like(X))
    deltas = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    gradient = [(((function(w + d) - 1) ** 2).mean() - ((function(w - d) - 1) ** 2).mean()) / 2e-6 for d in deltas]
    assert step.parameters.keys() == {"w"}
    np.testing.assert_allclose(step.parameters["w"], w.ravel() - 0.01 * np.array(gradient), atol=1e-6)


def test_literals_and_settings_are_not_parameters():
    model = parse_model(
        """g (float[2, 4] x) => (float[2, 8] y) {
            a = Mul(x, w)  b = Min(a, const_fold_opt__7)  y = Resize(b, "", scales)
        }""",
        w=randn(4),
        const_fold_opt__7=np.float32(6),
        scales=np.float32([1, 2]),
    )
    assert stridec.train_step(model, loss="mse", optimizer="sgd").parameters.keys() == {"w"}
    with pytest.raises(stridec.Error, match="'scales' must be known at compile time"):
        stridec.train_step(model, loss="mse", optimizer="sgd", trainable=["w", "scales"])


def test_initializer_of_a_subgraph_is_rejected():
    model = parse_model(
        """g (float[2, 4] x, bool c) => (float[2, 4] y) {
            z = Mul(x, w)
            y = If <then_branch = a () => (float[] p) <float[4] v = {1, 2, 3, 4}> { p = Mul(z, v) },
                    else_branch = b () => (float[] q) { q = Neg(z) }> (c)
        }""",
        w=randn(4),
    )
    with pytest.raises(stridec.Error, match="move 'v' to the main graph"):
        stridec.train_step(model, loss="mse", optimizer="sgd")
    assert stridec.train_step(model, loss="mse", optimizer="sgd", trainable=["w"]).parameters.keys() == {"w"}
