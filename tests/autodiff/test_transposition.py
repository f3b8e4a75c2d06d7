"""The gradient of a linear expression is its transpose. Small integers make every comparison exact."""

import math
import random

import numpy as np
import pytest
from tvm import te

from stridec import grad, ops
from stridec.frontends.te.reader import read_stages
from stridec.passes.fold_constants import fold_stage
from stridec.schedules.analysis.contraction import analyse_contraction
from stridec.schedules.ir import Within, all_of, cast, define_stage, find_nodes, format_stage, reduce_over
from stridec.schedules.transforms.scatter import find_scatter_indices
from stridec.targets.dtype import DType


def make_placeholder(*shape, name="x"):
    return te.placeholder(shape, "float64", name=name)


def declare_gradients(y, *wrt):
    dy = make_placeholder(*y.shape, name="dy")
    return dy, grad(y, wrt, dy)


def interpret(outputs, feeds):
    """Evaluate `outputs` in NumPy from (placeholder, array) `feeds`. Compiling hundreds of cases would be slow."""
    stages, tensors = read_stages(outputs)
    arrays = {tensors[x]: array for x, array in feeds if x in tensors}
    for stage in stages:
        fold_stage(stage, arrays)
    return [arrays[tensors[y]] for y in outputs]


def draw_integers(rng, tensor):
    return rng.integers(-9, 10, [int(size) for size in tensor.shape]).astype("float64")


def assert_transposes(y, *wrt):
    """Assert <y(x), dy> == <x, dx(dy)> for each x in `wrt`, and that transposing twice gives `y`, which is linear."""
    rng, (dy, results) = np.random.default_rng(0), declare_gradients(y, *wrt)
    back = grad(results[0], [dy], wrt[0])
    for _ in range(2):
        feeds = [(x, draw_integers(rng, x)) for x in (*wrt, dy)]
        forward, double_transpose, *transposed = interpret([y, *back, *results], feeds)
        text = "\n".join(map(format_stage, read_stages([y, *results])[0]))
        for (_, x), dx in zip(feeds, transposed, strict=False):
            assert np.vdot(forward, feeds[-1][1]) == np.vdot(x, dx), text
        np.testing.assert_array_equal(double_transpose, forward, text)


def get_backward_stages(y, x):
    return read_stages(declare_gradients(y, x)[1])[0]


def draw_index(rng, axes):
    """Return a non-negative expression of a subset of `axes`, and its upper bound."""
    value, maximum = rng.randrange(3), 2
    for axis, extent in rng.sample(axes, rng.randint(0, min(3, len(axes)))):
        factor = rng.choice([1, 1, 1, 2, 2, 3, 4, 6, 11])
        value += factor * (axis if rng.random() < 0.8 else extent - 1 - axis)
        maximum += factor * (extent - 1)
    divisor = rng.randint(2, 5)
    return rng.choice([(value, maximum)] * 4 + [(value // divisor, maximum // divisor), (value % divisor, divisor - 1)])


def draw_read(rng):
    """Return a weighted read, optionally guarded or summed, whose index may be out of bounds and so clamped."""
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 2))]
    taps = [te.reduce_axis((0, rng.randint(1, 4)), f"k{n}") for n in range(rng.randint(0, 2))]
    inputs = []

    def element(*index):
        axes = [*zip(index, shape, strict=True), *((k.var, int(k.dom.extent)) for k in taps)]
        indices = [draw_index(rng, axes) for _ in range(rng.randint(1, 2))]
        inputs.append(make_placeholder(*(max(1, maximum + rng.choice([1, 1, 1, 3, -2])) for _, maximum in indices)))
        value = inputs[0](*(read_index for read_index, _ in indices)) * (1 + sum(a for a, _ in axes)).astype("float64")
        if rng.random() < 0.4:
            limit, maximum = draw_index(rng, axes)
            value = te.if_then_else(te.const(maximum // 2) <= limit, value, te.const(0, "float64"))
        return te.sum(value, axis=taps) if taps else value

    return te.compute(shape, element, name="y"), *inputs


@pytest.mark.parametrize("seed", range(10))
def test_any_quasi_affine_read(seed):
    rng = random.Random(seed)
    for _ in range(25):
        assert_transposes(*draw_read(rng))


def draw_convolution(rng, rank):
    kernel, stride, dilation = ([rng.randint(1, maximum) for _ in range(rank)] for maximum in (4, 4, 3))
    sizes = [(k - 1) * d + 1 + rng.randint(0, 12 // rank) for k, d in zip(kernel, dilation, strict=True)]
    groups, depth, filters, channels_last = (
        rng.choice([1, 1, 2]),
        rng.randint(1, 2),
        rng.randint(1, 3),
        rng.random() < 0.5,
    )
    x = make_placeholder(2, *sizes, groups * depth) if channels_last else make_placeholder(2, groups * depth, *sizes)
    w = make_placeholder(groups * filters, depth, *kernel, name="w")
    padding = [(rng.randint(0, k), rng.randint(0, k)) for k in kernel]
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return ops.conv(x, w, groups=groups, channels_last=channels_last, **window), x, w


@pytest.mark.parametrize(("rank", "cases"), [(1, 40), (2, 25), (3, 4)])
def test_convolutions(rank, cases):
    rng = random.Random(rank)
    for _ in range(cases):
        assert_transposes(*draw_convolution(rng, rank))


def test_reshape_gradient_has_no_reduction():
    rng = random.Random(0)

    def draw_shape():
        shape = [1] * rng.randint(1, 4)
        for factor in (2, 2, 2, 3, 3, 5):
            shape[rng.randrange(len(shape))] *= factor
        return shape

    for _ in range(100):
        x = make_placeholder(*draw_shape())
        y = ops.reshape(x, draw_shape())
        assert_transposes(y, x)
        assert not any(stage.reduction for stage in get_backward_stages(y, x)), (x.shape, y.shape)


@pytest.mark.parametrize(
    "declare",
    [
        lambda x: ops.concat([x, x, ops.pad(x, [(0, 0), (1, 2), (0, 0)])], 1),
        lambda x: ops.transpose(x, (2, 0, 1)),
        lambda x: ops.split(x, [1, 3], 1)[1],
        *(lambda x, mode=mode: ops.pad(x, [(0, 0), (2, 1), (3, 3)], mode=mode) for mode in ("reflect", "edge", "wrap")),
        lambda x: te.compute((2, 4), lambda n, i: x[n, i, i]),
        lambda x: te.compute((2, 3, 2), lambda n, i, j: x[n, 3 - i, i * j]),
        lambda x: te.compute((2, 8, 15), lambda n, i, j: x[n, i // 2, j // 3]),
        lambda x: ops.im2col(x, 3, stride=2, padding=2),
    ],
)
def test_data_movement_operators(declare):
    x = make_placeholder(2, 4, 5)
    assert_transposes(declare(x), x)


def count_multiplications(stages):
    """Return the number of multiplications executed, and the number in which no operand is padding."""
    executed = useful = 0
    for stage in (stage for stage in stages if stage.reduction):
        inside, counts = cast(all_of(*find_nodes(Within, stage.body)), DType.FLOAT64), {}
        fold_stage(define_stage("count", (), reduce_over("add", stage.axes + stage.reduction.axes, inside)), counts)
        executed += stage.size * stage.reduction.length
        useful += sum(counts.values())
    return executed, useful


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [(3, 2, 1, 1), (1, 2, 0, 1), (7, 2, 3, 1), (4, 2, 1, 1), (3, 3, 1, 1), (5, 3, 4, 2), (3, 2, 2, 2), (8, 8, 0, 1)],
)
def test_a_strided_input_gradient_multiplies_no_more_than_the_forward_pass(kernel, stride, padding, dilation):
    x, w = make_placeholder(1, 2, 24, 24), make_placeholder(3, 2, kernel, kernel, name="w")
    y = ops.conv(x, w, stride=stride, padding=padding, dilation=dilation)
    forward = math.prod(map(int, y.shape)) * 2 * kernel**2
    inside = np.pad(np.ones(24), padding)
    reads = sum(inside[tap * dilation :: stride][: int(y.shape[2])].sum() for tap in range(kernel))
    executed, useful = count_multiplications(get_backward_stages(y, x))
    assert executed <= forward
    assert useful == reads**2 * 2 * 3


def test_gradients_of_a_convolution_are_contractions():
    rng = random.Random(0)
    for _ in range(40):
        y, x, w = draw_convolution(rng, 2)
        for stage in get_backward_stages(y, x) + get_backward_stages(y, w):
            if stage.reduction:
                assert analyse_contraction(stage).a.address.is_affine


def test_many_phases_use_one_stage():
    x, w = make_placeholder(1, 2, 45, 45), make_placeholder(2, 2, 16, 16, name="w")
    y = ops.conv(x, w, stride=8, padding=3)
    assert_transposes(y, x, w)
    (reduction_stage,) = [stage for stage in get_backward_stages(y, x) if stage.reduction]
    assert reduction_stage.reduction.length == 2 * 2 * 2


def test_a_tensor_with_a_thousand_readers():
    x = make_placeholder(1000)
    y = ops.concat(ops.split(x, [1] * 1000, 0)[::-1], 0)
    head = np.arange(1000.0)
    dy, (dx,) = declare_gradients(y, x)
    np.testing.assert_array_equal(interpret([dx], [(dy, head)])[0], head[::-1])


def test_nested_divisions_become_a_scatter():
    x = make_placeholder(97, 101)
    y = te.compute((12, 12, 12), lambda i, j, k: x[(37 * i + 11 * j + k) % 97, (5 * i + j + 29 * k) % 101])
    (reduction_stage,) = [stage for stage in get_backward_stages(y, x) if stage.reduction]
    assert len(find_scatter_indices(reduction_stage)) == 2
