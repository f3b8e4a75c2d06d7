"""Compiled gradients against central differences."""

import numpy as np
from tvm import te

import stridec
from stridec.ops.stages import get_dtype, get_shape
from support.kernels import run_guarded

STEP = 1e-6


def build_and_run(outputs, feeds, **options):
    """Build `outputs` and run them in poisoned memory with guard pages. `feeds` maps placeholders to values."""
    return run_guarded(stridec.build(list(feeds), outputs, **{"threads": 3} | options), *feeds.values())


def declare_head(y, name="dy"):
    return te.placeholder(y.shape, get_dtype(y), name=name)


def assert_matches_finite_differences(y, wrt, *, order=1, fixed=None, draw=np.random.Generator.standard_normal):
    """Check the gradient for each float64 tensor of `wrt` along random directions. `order=2` checks its gradient."""
    rng, inputs = np.random.default_rng(0), list(wrt)
    for _ in range(order):
        result, head = y, declare_head(y)
        gradients = stridec.grad(result, wrt, head)
        y, inputs = gradients[0], [*inputs, head]
    arrays = [draw(rng, get_shape(x)) for x in inputs]
    module = stridec.build([*inputs, *(fixed or {})], [result, *gradients])

    def run_perturbed(index, offset):
        values = [array + offset if position == index else array for position, array in enumerate(arrays)]
        return module(*values, *(fixed or {}).values())

    for index, gradient in enumerate(run_perturbed(0, 0)[1:]):
        for _ in range(3):
            direction = rng.standard_normal(gradient.shape)
            slope = (run_perturbed(index, STEP * direction)[0] - run_perturbed(index, -STEP * direction)[0]) / (
                2 * STEP
            )
            scale = np.linalg.norm(gradient) + 0.01 * np.linalg.norm(arrays[-1])
            assert abs(np.vdot(slope, arrays[-1]) - np.vdot(gradient, direction)) <= 1e-6 * scale, wrt[index].name
