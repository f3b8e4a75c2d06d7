"""Dropout: its distribution, its gradient, and reproducibility."""

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from support.graphs import parse_model, randn, run_onnxruntime

SHAPE = (64, 500)
ONES = np.ones(SHAPE, "float32")


def sum_elements(y):
    rows, columns = (te.reduce_axis((0, extent)) for extent in y.shape)
    return te.compute((), lambda: te.sum(y[rows, columns], axis=[rows, columns]))


def build_step(probability=0.3, **settings):
    """Build a step that subtracts from each of `u` and `v` the scale sampled by its dropout."""
    x, u, v = (te.placeholder(SHAPE, name=name) for name in "xuv")
    first, second = ops.dropout(u, probability), ops.dropout(v, probability)
    y = te.compute(SHAPE, lambda *i: (first[i] + second[i]) * x[i])
    settings |= {"loss": sum_elements, "labels": [], "optimizer": stridec.SGD(1)}
    return stridec.train_step(y, inputs=[x], constants={u: ONES, v: 0 * ONES}, **settings)


def draw_scales(step):
    step.parameters["u"][:], step.parameters["v"][:] = 1, 0
    loss = step(ONES)
    scales = 1 - step.parameters["u"], -step.parameters["v"]
    assert loss == pytest.approx(scales[0].sum(dtype="float64"), rel=1e-5)  # the backward pass has the same mask
    return scales


def test_masks_are_bernoulli_and_independent():
    step = build_step()
    scales = np.reshape([draw_scales(step) for _ in range(4)], (8, -1))
    np.testing.assert_allclose(np.unique(scales.round(5)), [0, 1 / 0.7], rtol=1e-5)
    masks = scales == 0
    shifted = [np.roll(masks[0], shift) for shift in (1, 2, 8, SHAPE[1])]
    deviation = masks.shape[1] ** -0.5
    assert abs(masks.mean(1) - 0.3).max() < 4 * deviation * (0.3 * 0.7) ** 0.5
    assert abs(np.corrcoef([*masks, *shifted]) - np.eye(12)).max() < 4 * deviation


def test_masks_depend_only_on_seed():
    first, repeated, other = (
        draw_scales(build_step(seed=seed, threads=threads)) for seed, threads in ((7, 1), (7, 3), (8, 1))
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("settings", "scale"), [({"dropout": False}, 1), ({"probability": 0}, 1), ({"probability": 1}, 0)]
)
def test_disabled_dropout_and_boundary_probabilities(settings, scale):
    np.testing.assert_array_equal(draw_scales(build_step(**settings)), [scale * ONES] * 2)


def test_dropout_is_identity_in_inference():
    x = te.placeholder((5, 7))
    np.testing.assert_array_equal(stridec.build([x], ops.dropout(x, 0.9))(randn(5, 7)), randn(5, 7))


@pytest.mark.parametrize(("opset", "node"), [(21, "Dropout(t, ratio, mode)"), (10, "Dropout <ratio = 0.25> (t)")])
def test_onnx_dropout_is_active_only_in_training(opset, node):
    text = f"g (float[64, 500] x) => (float[64, 500] y) {{ t = Mul(x, w)  y = {node} }}"
    model = parse_model(text, opset, w=ONES, ratio=np.float32(0.25), mode=True)
    step = stridec.train_step(model, loss=sum_elements, labels=[], optimizer=stridec.SGD(1))
    step(ONES)
    assert step.parameters.keys() == {"w"}
    assert (step.parameters["w"] == 1).mean() == pytest.approx(0.25, abs=0.01)
    trained = stridec.with_parameters(model, step.parameters)
    np.testing.assert_array_equal(run_onnxruntime(trained, [ONES])[0], step.parameters["w"])
    np.testing.assert_array_equal(stridec.compile(trained)(ONES), step.parameters["w"])


def test_bernoulli_is_one_with_the_given_probability():
    model = parse_model("g (float[64, 500] x) => (float[64, 500] y) { b = Bernoulli(x)  y = Mul(b, w) }", w=ONES)
    step = stridec.train_step(model, loss=sum_elements, labels=[], optimizer="sgd")
    assert step(0.9 * ONES) / ONES.size == pytest.approx(0.9, abs=0.01)
