"""Modules that update memory in place: training steps, and kernels that add to their outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stridec
from support.fixture_modules import (
    build_fixture_accumulator,
    build_fixture_module,
    build_fixture_train_step,
    create_fixture_inputs,
)
from support.tools import require_tool


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("target", ["native", "aarch64-neon"])
def test_a_step_updates_its_parameters(tmp_path, target, exported):
    step = build_fixture_train_step(target)
    if step.manifest.foreign:
        require_tool("qemu-aarch64")
    if exported:
        step.export(tmp_path)
        step = stridec.load(tmp_path)
    assert [step(2.0), step(2.0, 3.0), step(x=1.0, learning_rate=1.0), step(0.0)] == [16, 15, 9, 8]
    assert {name: list(view) for name, view in step.parameters.items()} == {"w": [8, 17]}
    step.parameters["w"][0] = 100
    assert step(0.0) == 100


def test_a_state_can_be_saved_and_restored_and_timing_does_not_modify_it():
    step = build_fixture_train_step()
    step(2.0)
    saved = step.state.tobytes()
    step.time(2.0)
    assert step.state.tobytes() == saved
    step(2.0)
    step.state = np.frombuffer(saved, "uint8")
    assert step(2.0) == 15

    with pytest.raises(stridec.Error, match="has 64 bytes and no descriptor"):
        step.state = saved[:64]
    with pytest.raises(stridec.Error, match="only a training step"):
        _ = build_fixture_module().state


def test_steps_from_several_threads_are_serialized():
    step = build_fixture_train_step()
    with ThreadPoolExecutor(4) as callers:
        losses = list(callers.map(lambda _: float(step(2.0)), range(2000)))
    assert sorted(losses) == list(range(16 - 1999, 17))


@pytest.mark.parametrize("location", [None, "qemu"])
def test_an_accumulating_module_adds_to_out_or_to_zeros(location):
    add = build_fixture_accumulator()
    if location:
        require_tool(f"qemu-{add.target.architecture}")
        add = add.on(location)
    x, b = create_fixture_inputs()
    np.testing.assert_array_equal(add(x), x)
    for out in (b.copy(), np.asfortranarray(b)):
        np.testing.assert_array_equal(add(x, out=out), x + b)
    np.testing.assert_array_equal(add(aliased := x.copy(), out=aliased), 2 * x)
