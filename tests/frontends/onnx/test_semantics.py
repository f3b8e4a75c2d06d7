"""ONNX semantics that a naive importer gets wrong."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.helper import make_node

import stridec
from support.graphs import assert_close, make_node_model, parse_model, randn


def test_default_attributes_of_local_functions():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[1] x) => (float[1] a, float[1] b, float[1] c, float[1] d, float[1] e) {
            a = local.Inner(x)  b = local.Inner <slope = 0.25> (x)
            c = local.Forward(x)  d = local.Forward <outer = 2.0> (x)  e = local.Override(x)
        }
        <domain: "local", opset_import: ["" : 18]>
        Inner <slope: float = 0.5> (p) => (q) { q = LeakyRelu <alpha: float = @slope> (p) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Forward <outer> (p) => (q) { q = local.Inner <slope: float = @outer> (p) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Override <outer: float = 4.0> (p) => (q) { q = local.Forward <outer: float = @outer> (p) }""")
    assert np.ravel(stridec.compile(model)([-4.0])).tolist() == [-2, -1, -2, -8, -16]


def test_an_output_that_is_listed_twice_is_returned_twice():
    model = parse_model("g (float[2] x) => (float[2] a, float[2] b, float[2] a) { a = Relu(x)  b = Neg(x) }")
    assert np.array(stridec.compile(model)([-1.0, 2.0])).tolist() == [[0, 2], [1, -2], [0, 2]]
    assert len(stridec.compile(model, outputs=["b", "b"])([-1.0, 2.0])) == 2


ROUNDINGS = {
    "round_prefer_floor": lambda position: math.ceil(position - Fraction(1, 2)),
    "round_prefer_ceil": lambda position: math.floor(position + Fraction(1, 2)),
    "floor": math.floor,
    "ceil": math.ceil,
}
TRANSFORMATIONS = {
    "half_pixel": lambda o, old, new: Fraction((2 * o + 1) * old - new, 2 * new),
    "asymmetric": lambda o, old, new: Fraction(o * old, new),
    "align_corners": lambda o, old, new: Fraction(o * (old - 1), new - 1),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_resize_in_exact_arithmetic(rounding, transformation):
    sizes = [3, 6, 7, 11, 14, 22, 39, 82]
    attributes = f'<nearest_mode = "{rounding}", coordinate_transformation_mode = "{transformation}">'
    nodes = " ".join(f'y{new} = Resize {attributes} (x, "", "", size{new})' for new in sizes)
    outputs = ", ".join(f"float[{new}] y{new}" for new in sizes)
    model = parse_model(f"g (float[20] x) => ({outputs}) {{ {nodes} }}", **{f"size{new}": [new] for new in sizes})
    for new, y in zip(sizes, stridec.compile(model)(np.arange(20, dtype="float32")), strict=True):
        pixels = [ROUNDINGS[rounding](TRANSFORMATIONS[transformation](o, 20, new)) for o in range(new)]
        assert y.tolist() == np.clip(pixels, 0, 19).tolist(), new


def test_resize_scale_is_converted_to_the_simple_fraction():
    x = np.arange(30, dtype="float32")
    call = 'Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, "", scale)'
    np.testing.assert_array_equal(stridec.compile(make_node_model(call, x, scale=np.float32([1 / 3])))(x), x[::3])


@pytest.mark.parametrize(("source", "declared"), [("float32", "float"), ("float64", "double")])
@pytest.mark.parametrize(("dtype", "to"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_a_cast_to_16_bits_rounds(source, declared, dtype, to):
    with np.errstate(all="ignore"):
        exact = np.arange(2**15, dtype="uint16").view(dtype).astype("float64")
        finite = exact[np.isfinite(exact)]
        ties = ((finite + np.append(finite[1:], 2 * finite[-1] - finite[-2])) / 2).astype(source)
        x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0), exact.astype(source)])
        above = np.append(finite[1:], np.inf)
        expected = np.concatenate([np.where(np.arange(len(ties)) % 2, above, finite), above, finite, exact])
        x, expected = np.concatenate([x, -x]), np.concatenate([expected, -expected]).astype("float32")
    nodes = f"h = Cast <to = {to}> (x)  y = Cast <to = 1> (h)  k = CastLike(x, h)  z = Cast <to = 1> (k)"
    for result in stridec.compile(parse_model(f"g ({declared}[{len(x)}] x) => (float[] y, float[] z) {{ {nodes} }}"))(
        x
    ):
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (11, "Softmax <axis = 1> ({})"),
        (11, "LogSoftmax({})"),
        (11, "Hardmax({})"),
        (21, 'MaxPool <kernel_shape = [3], strides = [2], auto_pad = "SAME_LOWER"> ({})'),
        (10, 'Resize <mode = "linear"> ({}, scales)'),
        (21, "Cast <to = 10> ({})"),
    ],
)
def test_folded_node_matches_its_run_time_result(opset, call):
    """Pow reads the value of a constant exponent, which makes the importer evaluate the node."""
    x, base = randn(2, 3, 5), np.float32(1.01)
    nodes = f"a = {call.format('x')}  b = {call.format('w')}  m = ReduceSumSquare <keepdims = 0> (b)  y = Pow(base, m)"
    text = f"g (float[2, 3, 5] x, float base) => (float[] a, float[] y) {{ {nodes} }}"
    direct, power = stridec.compile(parse_model(text, opset, w=x, scales=np.float32([1, 1, 2])))(x, base)
    assert power == pytest.approx(float(base) ** (direct.astype("float64") ** 2).sum(), rel=1e-6)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Add <broadcast = 1, axis = 1> (x, w)", lambda x, w: x + w[:, None]),
        ("Mul <broadcast = 1> (x, w)", lambda x, w: x * w),
        ("PRelu(x, w)", lambda x, w: np.where(x > 0, x, x * w[:, None])),
        ("Dropout <is_test = 1> (x)", lambda x, w: x),
        (
            "BatchNormalization <is_test = 1> (x, w, w, w, one)",
            lambda x, w: ((x.T - w[:, None]) * w[:, None] / 1.00001**0.5 + w[:, None]).T,
        ),
    ],
)
def test_opset_6(call, expected):
    x, w = randn(2, 3, 3), randn(3)
    assert_close(stridec.compile(make_node_model(call, x, 6, w=w, one=np.ones(3, "float32")))(x), expected(x, w))


def test_random_dropout_in_opset_6_is_rejected():
    with pytest.raises(stridec.Error, match="training mode"):
        stridec.compile(make_node_model("Dropout(x)", randn(3), 6))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("QLinearAdd", ["x", "s", "", "x", "s", "", "t"]),
        ("QLinearMul", ["x", "s", "", "x", "s", "", "t", ""]),
        ("QLinearLeakyRelu", ["x", "s", "", "t"]),
    ],
)
def test_a_qoperator_without_zero_points_keeps_its_type(dtype, op_type, inputs):
    model = parse_model(f"g ({dtype}[5] x) => ({dtype}[5] y) {{ }}", s=np.float32(0.5), t=np.float32(0.25))
    model.graph.node.append(make_node(op_type, inputs, ["y"], domain="com.microsoft"))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    x, limits = np.array([-100, -3, 0, 7, 100]).astype(dtype), np.iinfo(dtype)
    reals = {"QLinearAdd": 1.0 * x, "QLinearMul": (0.5 * x) ** 2, "QLinearLeakyRelu": np.maximum(0.5 * x, 0.005 * x)}
    assert_close(
        stridec.compile(model)(x), np.clip(np.rint(reals[op_type] / 0.25), limits.min, limits.max).astype(dtype)
    )


def test_an_expanded_operator_may_omit_outputs_in_the_middle():
    call = 'y, "", "", weights = Attention <qk_matmul_output_mode = 3> (q, q, q)'
    q = randn(1, 2, 3, 4)
    y, weights = stridec.compile(
        parse_model(f"g (float[1, 2, 3, 4] q) => (float[] y, float[] weights) {{ {call} }}", 23)
    )(q)
    exponentials = np.exp(q @ q.swapaxes(2, 3) / 2)
    assert_close(weights, exponentials / exponentials.sum(3, keepdims=True))
    assert_close(y, weights @ q)
