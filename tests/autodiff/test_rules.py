"""Derivatives of the scalar operations and the reducers, against central differences in float64."""

import numpy as np
import pytest
from tvm import te, tirx

import stridec
from stridec import ops
from stridec.autodiff.rules import DERIVATIVES, SELECTION_OPS
from stridec.ops.reductions import product
from stridec.schedules.ir.tvm_names import INTRINSICS
from support.gradients import assert_matches_finite_differences, build_and_run

SHAPE = (3, 5)
UNARY = [
    name
    for name in INTRINSICS
    if name in DERIVATIVES and name not in ("pow", "hypot", "atan2", "copysign", "fmod", "fma")
]


def make_placeholders(count, shape=SHAPE):
    return [te.placeholder(shape, "float64", name=name) for name in "abc"[:count]]


def map_elements(function, *operands):
    return te.compute(operands[0].shape, lambda *i: function(*(x(*i) for x in operands)), name="y")


def call_intrinsic(name, *operands):
    return tirx.call_intrin("float64", INTRINSICS[name], *operands)


def stack_results(functions, *operands):
    """Concatenate the results of all `functions`, so that one gradient covers them."""
    return ops.concat([map_elements(function, *operands) for function in functions], 0)


def test_every_intrinsic_has_a_rule_or_is_rejected():
    assert INTRINSICS.keys() - DERIVATIVES.keys() - {*SELECTION_OPS} == {
        "isnan",
        "nextafter",
        "popcount",
        "reinterpret",
    }


@pytest.mark.parametrize("order", [1, 2])
def test_unary_functions(order):
    (a,) = make_placeholders(1)
    shifts = {"acosh": 2.0, "log": 1.0, "log2": 1.0, "log10": 1.0, "sqrt": 1.0, "rsqrt": 1.0}
    y = stack_results([lambda v, name=name: call_intrinsic(name, v + shifts.get(name, 0.0)) * v for name in UNARY], a)
    assert_matches_finite_differences(y, [a], order=order, draw=lambda rng, shape: rng.uniform(-0.9, 0.9, shape))


@pytest.mark.parametrize("order", [1, 2])
def test_functions_of_several_operands(order):
    a, b, c = make_placeholders(3)
    functions = [
        lambda u, v, w: (u - v) * w / (u * u + 1.0) + u,
        lambda u, v, w: te.power(u * u + 0.5, v) + te.power(w, te.const(2, "float64")),
        lambda u, v, w: te.power(u, te.const(3, "float64")) + te.power(v, te.const(0, "float64")),
        lambda u, v, w: te.max(u, v) * te.min(v, w) + te.max(u, u),
        lambda u, v, w: te.if_then_else(u > v, u * w, tirx.Select(w > 0, v * v, w)),
        lambda u, v, w: call_intrinsic("fma", u, v, w),
        *(lambda u, v, w, name=name: call_intrinsic(name, u, v) * w for name in ("hypot", "atan2", "copysign", "fmod")),
    ]
    assert_matches_finite_differences(stack_results(functions, a, b, c), [a, b, c], order=order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("reducer", [te.sum, te.max, te.min, product])
def test_reducers(reducer, order):
    a, b = make_placeholders(2)
    k = te.reduce_axis((1, 4), "k")
    y = te.compute((3, 2), lambda i, j: reducer(te.sin(a[i, j + k]) * b[i, k], axis=k, where=k + j != 2))
    assert_matches_finite_differences(map_elements(lambda v: v * v, y), [a, b], order=order)


def test_a_product_with_zeros():
    (a,), k = make_placeholders(1, (3, 3)), te.reduce_axis((0, 3))
    (first,) = stridec.grad(te.compute((3,), lambda i: product(a[i, k], axis=k)), [a])
    (second,) = stridec.grad(first, [a])
    da, dda = build_and_run([first, second], {a: [[2.0, 0, 3], [0, 0, 5], [0, 0, 0]]})
    np.testing.assert_array_equal(da, [[0, 6, 0], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(dda, [[3, 5, 2], [5, 5, 0], [0, 0, 0]])


def test_tuple_reducer_of_two_sums():
    (a,), k = make_placeholders(1), te.reduce_axis((0, 5))
    pair = te.comm_reducer(lambda u, v: (u[0] + v[0], u[1] + v[1]), lambda s, t: (te.const(0, s), te.const(0, t)))
    total, squares = te.compute((3,), lambda i: pair((a[i, k], a[i, k] * a[i, k]), axis=k))
    assert_matches_finite_differences(map_elements(lambda s, q: q - s * s, total, squares), [a])


def test_untaken_branch_produces_no_nan():
    (a,) = make_placeholders(1, (3,))
    y = map_elements(lambda v: te.if_then_else(v > 0, te.sqrt(v) + te.log(v), v), a)
    np.testing.assert_array_equal(build_and_run(stridec.grad(y, [a]), {a: [-1.0, 0, 4]})[0], [1, 1, 0.5])


def test_gradient_of_cast():
    a = te.placeholder((2,), "float32")
    (da,) = build_and_run(
        stridec.grad(map_elements(lambda v: v.astype("float64") * v.astype("float64"), a), [a]), {a: [1, 3]}
    )
    assert (da.dtype, da.tolist()) == (np.float32, [2, 6])


def test_sources_may_be_intermediate_repeated_unused_or_the_result():
    a, unused = make_placeholders(2, (2,))
    intermediate = map_elements(lambda v: v * 3.0, a)
    y = map_elements(lambda m, v: m * v, intermediate, a)
    gradients = build_and_run(stridec.grad(y, [intermediate, a, unused, y, a]), {a: [1.0, 2]})
    np.testing.assert_array_equal(gradients, [[1, 2], [6, 12], [0, 0], [1, 1], [6, 12]])


def increment_bits(v):
    return tirx.reinterpret("float64", tirx.reinterpret("int64", v) + 1)


def log_sum_exp(a):
    reducer = te.comm_reducer(lambda u, v: te.log(te.exp(u) + te.exp(v)), lambda t: te.min_value(t))
    k = te.reduce_axis((0, 5))
    return te.compute((3,), lambda i: reducer(a[i, k], axis=k), name="y")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda a: map_elements(lambda v: tirx.nextafter(v, v + 1.0), a), "'y': nextafter has no derivative"),
        (lambda a: map_elements(increment_bits, a), "'y': reinterpret has no derivative"),
        (
            lambda a: map_elements(lambda v: tirx.call_pure_extern("float64", "tgamma", v), a),
            "'y': the function tgamma",
        ),
        (log_sum_exp, "'y': its reducer is not"),
        (lambda a: map_elements(lambda v: v.astype("int32"), a), "'y' is int32"),
    ],
)
def test_error_names_non_differentiable_operation(declare, message):
    (a,) = make_placeholders(1)
    with pytest.raises(stridec.Error, match=message):
        stridec.grad(declare(a), [a])


def test_invalid_arguments():
    (a,) = make_placeholders(1)
    with pytest.raises(stridec.Error, match=r"must be float64 \(3, 5\) like 'a', not float32 \(5,\)"):
        stridec.grad(a, [a], te.placeholder((5,)))
    with pytest.raises(stridec.Error, match="got ndarray"):
        stridec.grad(a, [np.zeros(3)])
