"""Saving, restoring and exporting a training step's state."""

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.targets.artifact import checkpoint
from stridec.targets.execution import memory
from support.graphs import parse_model, randn

X, TARGET = randn(4, 16), randn(4, 16, seed=1)
WEIGHTS = randn(16, 16) / 4, randn(16, 16, seed=1) / 4


def build_step(names="ab", order=(0, 1), trainable=None, optimizer="adam", width=16):
    x = te.placeholder((4, 16), name="x")
    first, second = te.placeholder((width, 16), name=names[0]), te.placeholder((16, width), name=names[1])
    constants = [(first, WEIGHTS[0][:width]), (second, WEIGHTS[1][:, :width])]
    y = ops.dense(ops.dropout(ops.tanh(ops.dense(x, first)), 0.25), second)
    return stridec.train_step(
        y, inputs=[x], constants=dict(constants[i] for i in order), loss="mse", optimizer=optimizer, trainable=trainable
    )


@pytest.fixture(scope="module")
def saved_run():
    """A checkpoint after two steps, and the losses of the next three."""
    step = build_step()
    step(X, TARGET), step(X, TARGET)
    return step.state.copy(), [step(X, TARGET) for _ in range(3)]


def test_restoring_copies_the_checkpoint_and_keeps_views_valid(saved_run):
    step, (state, losses) = build_step(), saved_run
    views, aligned = step.parameters, memory.allocate_aligned(len(state))
    aligned[:] = state
    step.state = aligned
    assert [step(X, TARGET) for _ in range(3)] == losses
    np.testing.assert_array_equal(aligned, state)
    np.testing.assert_array_equal(views["a"], step.parameters["a"])


@pytest.mark.parametrize("names", ["ab", "ww"])
def test_restore_is_independent_of_constant_order(saved_run, names):
    first, second = build_step(names), build_step(names, order=(1, 0))
    first(X, TARGET), first(X, TARGET)
    second.state = first.state.tobytes()
    assert [second(X, TARGET) for _ in range(3)] == saved_run[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainable": ["a"]}, "has a tensor 'b' that this step lacks"),
        ({"optimizer": stridec.SGD(momentum=0.9)}, "has no tensor '[ab]/velocity'"),
        ({"width": 8}, r"has a: float32\[16, 16\], and this step has a: float32\[8, 16\]"),
    ],
)
def test_checkpoint_with_different_layout_is_rejected(saved_run, settings, message):
    step = build_step(**settings)
    before = step.state.copy()
    with pytest.raises(stridec.Error, match=message):
        step.state = saved_run[0]
    np.testing.assert_array_equal(step.state, before)


def test_corrupted_or_newer_checkpoint_is_rejected(saved_run):
    step, corrupted, newer = build_step(), saved_run[0].copy(), saved_run[0].copy()
    corrupted[-40] ^= 1
    newer[-8] = checkpoint.VERSION + 1
    cases = [
        (corrupted, "damaged"),
        (newer, "has format 2"),
        (saved_run[0][64:], "descriptor says"),
        (X, "vector of uint8"),
    ]
    for value, message in cases:
        with pytest.raises(stridec.Error, match=message):
            step.state = value


def test_library_rejects_state_with_different_layout():
    step, other = build_step(), build_step(order=(1, 0))
    step.state[:] = other.state  # as a C program would read it from a file
    with pytest.raises(stridec.Error, match="status 2"):
        step(X, TARGET)


@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_export_resumes_from_current_state(saved_run, tmp_path, weights):
    step = build_step()
    step.export(tmp_path / "new", weights=weights)
    step.state = saved_run[0]
    step.export(tmp_path / "trained", weights=weights)
    new, trained = stridec.load(tmp_path / "new"), stridec.load(tmp_path / "trained")
    np.testing.assert_array_equal(new.parameters["a"], WEIGHTS[0])
    assert new.manifest.weights_bytes < trained.manifest.weights_bytes / 2  # all-zero optimizer state is not stored
    assert [trained(X, TARGET) for _ in range(3)] == saved_run[1]


def test_checkpoint_of_0_1_0_restores_a_subset_of_tensors():
    """Version 0.1.0 omitted `gain`, a scalar, and `exponent`, which it read by value."""
    model = parse_model(
        """g (float[4, 16] x) => (float[4, 16] y) {
            a = Mul(x, gain)  b = Pow(a, exponent)  c = Mul(b, w)  y = Add(c, v)
        }""",
        gain=np.float32(2),
        exponent=np.float32([2]),
        v=randn(16),
        w=randn(16, seed=1),
    )
    step = stridec.train_step(model, loss="mse", optimizer=stridec.SGD(0.1, momentum=0.5))
    step(X, TARGET)
    w, v, w_velocity, v_velocity = blocks = randn(4, 16, seed=2)
    step.state = blocks.view("uint8").ravel()
    assert {name: list(value) for name, value in step.parameters.items()} == {
        "w": list(w),
        "v": list(v),
        "gain": [2],
        "exponent": [2],
    }
    step(X, (2 * X) ** 2 * w + v)  # the gradient is 0, so only the momentum updates them
    np.testing.assert_allclose(step.parameters["w"], w - 0.05 * w_velocity, atol=1e-4)
    np.testing.assert_allclose(step.parameters["v"], v - 0.05 * v_velocity, atol=1e-4)
