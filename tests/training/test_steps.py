"""Training steps against NumPy, on models small enough to differentiate analytically."""

import numpy as np
import onnx
import pytest
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.graphs import assert_close, parse_model, randn, run_onnxruntime

X, W, B = randn(6, 5), randn(3, 5), randn(3)
CLASSES = np.array([0, 2, 1, 1, 0, 2])


def build_linear_step(**settings):
    x, w, b = (te.placeholder(a.shape, name=name) for name, a in {"x": X, "w": W, "b": B}.items())
    settings = {"loss": "cross_entropy", "optimizer": stridec.SGD(0.5)} | settings
    return stridec.train_step(ops.dense(x, w, b), inputs=[x], constants={w: W, b: B}, **settings)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def test_cross_entropy_and_the_learning_rate():
    step, probabilities = build_linear_step(), softmax(X @ W.T + B)
    error = (probabilities - np.eye(3, dtype=np.float32)[CLASSES]) / 6
    assert step(X, CLASSES, learning_rate=0) == pytest.approx(-np.log(probabilities[range(6), CLASSES]).mean())
    np.testing.assert_array_equal(step.parameters["w"], W)
    step(X, CLASSES)
    assert_close(step.parameters["w"], W - 0.5 * error.T @ X)
    assert_close(step.parameters["b"], B - 0.5 * error.sum(0))


def test_out_of_range_labels():
    step, probabilities = build_linear_step(), softmax(X @ W.T + B)
    assert step(X, [0, 2, -100, -1, -1, -1], 0) == pytest.approx(-np.log(probabilities[[0, 1], [0, 2]]).mean())
    before = step.state.copy()
    with pytest.raises(stridec.Error, match="a label is beyond the last of the 3 classes"):
        step(X, [0, 1, 2, 3, 1, 2])
    np.testing.assert_array_equal(step.state, before)


def test_labels_that_are_probabilities():
    step, labels = build_linear_step(labels=te.placeholder((6, 3))), softmax(randn(6, 3))
    assert step(X, labels) == pytest.approx(-(labels * np.log(softmax(X @ W.T + B))).sum() / 6)


def apply_sgd(w, g, state, step, nesterov=False):
    g = g + 0.1 * w
    state[0] = 0.8 * state[0] + g
    return w - 0.05 * (g + 0.8 * state[0] if nesterov else state[0])


def apply_adam(w, g, state, step, decoupled=False):
    w, g = (w * (1 - 0.05 * 0.1), g) if decoupled else (w, g + 0.1 * w)
    state[:] = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
    return w - 0.05 * state[0] / (1 - 0.9**step) / (np.sqrt(state[1] / (1 - 0.999**step)) + 1e-8)


@pytest.mark.parametrize("variant", [False, True])
@pytest.mark.parametrize("update", [apply_sgd, apply_adam])
def test_optimizers(update, variant):
    optimizer = {
        apply_sgd: stridec.SGD(0.05, momentum=0.8, weight_decay=0.1, nesterov=variant),
        apply_adam: stridec.Adam(0.05, weight_decay=0.1, decoupled_weight_decay=variant),
    }[update]
    step, labels = build_linear_step(loss="mse", optimizer=optimizer, trainable=["w"]), randn(6, 3)
    w, state = W.astype(np.float64), [0, 0]
    for step_number in range(1, 6):
        error = X @ w.T + B - labels
        assert step(X, labels) == pytest.approx((error**2).mean(), rel=1e-5)
        w = update(w, 2 * error.T @ X / error.size, state, step_number, variant)
    assert step.parameters.keys() == {"w"}
    assert_close(step.parameters["w"], w.astype(np.float32))


@pytest.mark.parametrize("optimizer", [stridec.SGD(0.1), stridec.SGD(0.1, momentum=0.9)])
def test_a_parameter_is_overwritten_only_after_its_last_use(optimizer):
    """Each gradient reads the other parameter, and one reads its own, transposed."""
    x, u, v = (te.placeholder((4, 4), name=name) for name in "xuv")
    a, first, second = randn(4, 4), randn(4, 4, seed=1), randn(4, 4, seed=2)
    k, j = te.reduce_axis((0, 4)), te.reduce_axis((0, 4))
    step = stridec.train_step(
        te.compute((4, 4), lambda r, c: x[r, c] * (u[r, c] * v[r, c] + u[r, c] * u[c, r])),
        inputs=[x],
        constants={u: first, v: second},
        loss=lambda y: te.compute((), lambda: te.sum(y[k, j], axis=[k, j])),
        labels=[],
        optimizer=optimizer,
    )
    step(a)
    assert_close(step.parameters["u"], first - 0.1 * (a * second + (a + a.T) * first.T))
    assert_close(step.parameters["v"], second - 0.1 * a * first)


def make_small_model(training_mode=0):
    """Return a model with the shared initializers and the extra outputs that exporters write."""
    normalized = "n, m, v" if training_mode else "n"
    return parse_model(
        f"""g (float[batch, 2, 5, 5] x) => (float[batch, 3] y) {{
            variance = Identity(scale)
            c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, filters)
            {normalized} = BatchNormalization <momentum = 0.75, training_mode = {training_mode}>
                (c, scale, shift, mean, variance)
            r = Relu(n)
            f = Flatten(r)
            logits = Gemm <transB = 1> (f, head)
            y = Mul(logits, temperature)
        }}""",
        filters=randn(4, 2, 3, 3),
        scale=np.ones(4, np.float32),
        shift=randn(4),
        mean=randn(4, seed=1),
        head=randn(3, 36) / 6,
        temperature=np.float32(1),
    )


def build_onnx_step(model, **settings):
    settings = {"loss": "cross_entropy", "optimizer": stridec.SGD(0.1, momentum=0.9)} | settings
    return stridec.train_step(model, shapes={"x": (6, 2, 5, 5)}, **settings)


IMAGES = randn(6, 2, 5, 5)


def compute_reference_loss(p, training):
    """Return the float64 loss for the parameters `p`, and the input of the batch norm."""
    c = windows.conv(IMAGES, p["filters"], (2, 2), [(1, 1)] * 2, (1, 1)).transpose(0, 2, 3, 1)
    mean, variance = (c.mean((0, 1, 2)), c.var((0, 1, 2))) if training else (p["mean"], p["variance"])
    r = np.maximum((c - mean) / np.sqrt(variance + 1e-5) * p["scale"] + p["shift"], 0).transpose(0, 3, 1, 2)
    probabilities = softmax(r.reshape(6, -1) @ p["head"].T * p["temperature"])
    return -np.log(probabilities[range(6), CLASSES]).mean(), c.reshape(-1, 4)


@pytest.mark.parametrize(("mode", "exported_mode"), [("training", 0), ("training", 1), ("frozen", 1)])
def test_batch_norm(mode, exported_mode):
    model, trained = make_small_model(exported_mode), ["filters", "scale", "shift", "head", "temperature"]
    before = {t.name: onnx.numpy_helper.to_array(t).astype(np.float64) for t in model.graph.initializer}
    before["variance"] = before["scale"]
    step = build_onnx_step(model, batch_norm=mode, trainable=trained)
    loss, norm_input = compute_reference_loss(before, mode == "training")
    assert step(IMAGES, CLASSES) == pytest.approx(loss, rel=1e-5)

    for name in trained:
        direction = randn(*before[name].shape, seed=3)
        loss_plus, loss_minus = (
            compute_reference_loss(before | {name: before[name] + size * np.float64(direction)}, mode == "training")[0]
            for size in (1e-6, -1e-6)
        )
        gradient = (before[name] - step.parameters[name]) / 0.1
        assert np.vdot(gradient, direction) == pytest.approx((loss_plus - loss_minus) / 2e-6, abs=1e-4), name
    if mode == "frozen":
        assert step.parameters.keys() == set(trained)
    else:
        for name, current in (("mean", norm_input.mean(0)), ("variance", norm_input.var(0, ddof=1))):
            assert_close(step.parameters[name], np.float32(0.75 * before[name] + 0.25 * current))


@pytest.mark.parametrize("sampled_rows", [0, 1000])
def test_batch_norm_variance_is_accurate_with_large_mean_and_biased_sample(sampled_rows):
    images = randn(2, 16, 96, 96) + 10_000
    images[-1, :, -12:] += sampled_rows
    x, (mean, variance, weight) = te.placeholder(images.shape), (te.placeholder((16,), name=name) for name in "mvw")
    constants = dict.fromkeys([mean, variance, weight], np.ones(16, "f"))
    y = ops.batch_norm(x, mean, variance, weight, momentum=1.0)
    step = stridec.train_step(y, inputs=[x], constants=constants, loss="mse", optimizer="sgd")
    step(images, images)
    np.testing.assert_allclose(step.parameters["v"], np.float64(images).var((0, 2, 3), ddof=1), rtol=1e-4)


def test_writing_back_to_onnx():
    model = make_small_model(training_mode=1)
    step = build_onnx_step(model, optimizer=stridec.Adam(0.02))
    losses = [step(IMAGES, CLASSES) for _ in range(40)]
    trained = stridec.with_parameters(model, step.parameters)
    onnx.checker.check_model(trained, full_check=True)
    (logits,) = run_onnxruntime(trained, [IMAGES])
    assert losses[-1] < 0.02 * losses[0]
    np.testing.assert_array_equal(logits.argmax(1), CLASSES)
    assert model == make_small_model(training_mode=1)


def test_gradients_of_frozen_parameters_are_pruned():
    full, head = (
        build_onnx_step(make_small_model(), batch_norm="frozen", trainable=names) for names in (None, ["head"])
    )
    assert "dfilters" in full.source("te")
    assert "dfilters" not in head.source("te")
    assert "dr[" not in head.source("te")
    assert head.manifest.workspace_bytes < full.manifest.workspace_bytes
    assert len(head.manifest.steps) < len(full.manifest.steps)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable": ["filter"]}, r"no trainable parameter 'filter'; the nearest names are \['filters'"),
        ({"trainable": ["mean"]}, "no trainable parameter 'mean'"),
        ({"trainable": []}, "no parameter to train"),
        ({"loss": "hinge"}, "loss must be one of cross_entropy, mse, not 'hinge'"),
        ({"loss": lambda y, labels: y}, r"one element, but 'y' has shape \(6, 3\)"),
        ({"labels": te.placeholder((5,), "int32")}, r"labels must have shape \(6,\), not \(5,\)"),
        ({"optimizer": "lbfgs"}, "optimizer must be one of sgd, adam"),
        ({"batch_norm": True}, "batch_norm must be one of training, frozen"),
        ({"constants": {}}, "constants= does not apply to an ONNX model"),
    ],
)
def test_invalid_settings(settings, message):
    with pytest.raises(stridec.Error, match=message):
        build_onnx_step(make_small_model(), **settings)


def test_invalid_hyperparameters_and_shapes():
    with pytest.raises(stridec.Error, match="learning_rate=nan"):
        stridec.SGD(float("nan"))
    with pytest.raises(stridec.Error, match=r"betas\[1\]=1"):
        stridec.Adam(betas=(0.9, 1))
    with pytest.raises(stridec.Error, match=r"'head' has shape \(3, 36\), not \(3, 5\)"):
        stridec.with_parameters(make_small_model(), {"head": W})


def test_literals_are_not_trained():
    model = parse_model(
        """g (float[6, 3] x) => (float[6, 3] y) {
            offset = Constant <value = float[3] {1, 2, 3}> ()
            scaled = Mul(x, gain)
            y = Add(scaled, offset)
        }""",
        gain=B,
    )
    assert stridec.train_step(model, loss="mse", optimizer="sgd").parameters.keys() == {"gain"}


def test_statistics_merged_with_parameters_are_rejected():
    model = parse_model("g (float[6, 3] x) => (float[6, 3] y) { y = BatchNormalization(x, a, b, b, a) }", a=B, b=B)
    with pytest.raises(stridec.Error, match=r"'a' is both.*optimize=False"):
        stridec.train_step(model, loss="mse", optimizer="sgd")


def test_a_new_pytorch_model_trains_as_it_does_in_pytorch():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")
    nn, _ = torch.nn, torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU6(), nn.Flatten(), nn.Linear(36, 3)
    model, x = nn.Sequential(*layers), torch.tensor(IMAGES)
    program = torch.export.export(model.eval(), (x,))
    step = stridec.train_step(program, loss="cross_entropy", optimizer=stridec.Adam(0.01))
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for _ in range(5):
        step(IMAGES, CLASSES)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), torch.tensor(CLASSES)).backward()
        optimizer.step()
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            assert_close(step.parameters[name], value.numpy(), name, tolerance=1e-4)


def test_rematerialization_preserves_results(monkeypatch):
    baseline = build_onnx_step(make_small_model(), optimizer="sgd")
    monkeypatch.setattr("stridec.training.rematerialization._TERMS_PER_ELEMENT", 1)
    rematerialized = build_onnx_step(make_small_model(), optimizer="sgd")
    assert ("r/recomputed" in baseline.source("te"), "r/recomputed" in rematerialized.source("te")) == (False, True)
    for step in (baseline, rematerialized):
        step(IMAGES, CLASSES, 0.1)
    for name, value in baseline.parameters.items():
        assert_close(rematerialized.parameters[name], value, name)
