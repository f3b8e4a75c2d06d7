"""For each type of model, correct outputs pass the comparison and incorrect ones fail."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.reference
import pytest
from onnxruntime import quantization

import stridec
from stridec.cli.verification.comparison import TOLERANCE, compare_outputs
from stridec.cli.verification.reference import DEFAULT_SETTINGS, Reference
from stridec.targets.artifact.program import TensorSpec


def parse_model(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compare_results(model, inputs, *results, tolerance=None, precision="fp32"):
    """Return the comparison results for a module that returns `results`."""

    def module(*_):
        return results

    module.manifest = SimpleNamespace(
        inputs=[TensorSpec(name, array.shape, array.dtype.name) for name, array in inputs.items()],
        outputs=[TensorSpec(f"y{index}", array.shape, array.dtype.name) for index, array in enumerate(results)],
    )
    return compare_outputs(module, Reference(model, replace(DEFAULT_SETTINGS, precision=precision)), inputs, tolerance)


def is_accepted(*arguments, **keywords):
    return all(comparison.passed for comparison in compare_results(*arguments, **keywords))


def make_network(element="float", dtype="float32"):
    text = f"""g ({element}[1,8,24,24] x) => ({element}[1,16,20,20] y) {{
        a = Conv(x, v)  b = Relu(a)  y = Conv(b, w)
    }}"""
    weights = {"v": sample_normal(16, 8, 3, 3, seed=1) / 8, "w": sample_normal(16, 16, 3, 3, seed=2) / 12}
    return parse_model(text, **{name: value.astype(dtype) for name, value in weights.items()})


def edit_weight(model, name, edit):
    result = onnx.ModelProto.FromString(model.SerializeToString())
    (tensor,) = (tensor for tensor in result.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(edit(array), array.dtype), name))
    return result


def swap_channels(weights):
    return weights[[1, 0, *range(2, len(weights))]]


IMAGE = {"x": sample_normal(1, 8, 24, 24)}


def test_float16_tolerance_derives_from_float16_rounding():
    model = make_network("float16", "float16")
    assert all(comparison.passed for comparison in compare_outputs(stridec.compile(model), Reference(model), IMAGE))
    # Another correct implementation, which rounds the tensor between the layers.
    (hidden,) = Reference(model, replace(DEFAULT_SETTINGS, outputs=("b",))).run(IMAGE)
    last_layer = parse_model(
        "g (float[1,16,22,22] b) => (float[1,16,20,20] y) { y = Conv(b, w) }",
        w=np.float32(onnx.numpy_helper.to_array(model.graph.initializer[1])),
    )
    (rounded,) = Reference(last_layer).run({"b": np.float32(hidden)})
    assert is_accepted(model, IMAGE, rounded)
    for edit in (swap_channels, lambda w: w * 1.01, lambda w: w * (1 + 0.01 * sample_normal(*w.shape))):
        (incorrect,) = Reference(edit_weight(model, "v", edit)).run(IMAGE)
        assert not is_accepted(model, IMAGE, np.float32(incorrect))


@pytest.mark.parametrize(
    ("quant_format", "activations"), [*itertools.product(("QDQ", "QOperator"), ("QUInt8", "QInt8")), ("dynamic", None)]
)
def test_quantized_tolerance_derives_from_rounding_ties(quant_format, activations, tmp_path):
    """With int8 weights of full range, ONNX Runtime's default kernels saturate on AVX2."""
    path = tmp_path / "int8.onnx"
    network = make_network()
    del network.opset_import[1]
    if quant_format == "dynamic":
        quantization.quantize_dynamic(network, path, weight_type=quantization.QuantType.QUInt8)
    else:
        batches = iter([IMAGE])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        options = {
            "quant_format": quantization.QuantFormat[quant_format],
            "activation_type": quantization.QuantType[activations],
        }
        quantization.quantize_static(network, path, reader, **options)
    model, module = onnx.load(path), stridec.compile(path)
    for seed in range(4):
        inputs = {"x": sample_normal(1, 8, 24, 24, seed=seed)}
        assert all(comparison.passed for comparison in compare_outputs(module, Reference(path), inputs))
    edits = [
        ("v_scale", lambda scale: scale * 1.02),
        ("v_quantized", swap_channels),
        ("w_quantized", lambda w: np.where(sample_normal(*w.shape) > 2.5, w // 2, w)),
    ]
    for name, edit in edits:
        (incorrect,) = Reference(edit_weight(model, name, edit)).run(IMAGE)
        assert not is_accepted(model, IMAGE, incorrect), name


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_reference_does_not_saturate(dtype):
    text = f"g ({dtype}[4,64] x) => (int32[4,16] y) {{ y = MatMulInteger(x, w) }}"
    x, w = np.full((4, 64), np.iinfo(dtype).max, dtype), np.full((64, 16), 127, np.int8)
    np.testing.assert_array_equal(Reference(parse_model(text, w=w)).run({"x": x})[0], np.int32(x) @ w)


@pytest.mark.parametrize(
    "second_product",
    ["MatMulInteger(x, w, a, b)", "MatMulInteger(x, v, a, b)", "MatMulInteger(x, u)", "MatMulInteger(s, v)"],
    ids=["shared weights", "shared zero point", "weights as an input", "int8 activations too"],
)
def test_the_reference_does_not_saturate_where_the_session_option_fails(second_product):
    text = f"""g (uint8[4,64] x, int8[4,64] s, int8[64,16] u) => (int32[4,16] y, int32[4,16] z) {{
        y = MatMulInteger(x, w, a, b)  z = {second_product}
    }}"""
    w = np.full((64, 16), 127, np.int8)
    model = parse_model(text, w=w, v=-w, a=np.uint8(3), b=np.int8(-2))
    inputs = {"x": np.full((4, 64), 255, np.uint8), "s": np.full((4, 64), 127, np.int8), "u": -w}
    expected = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_array_equal(Reference(model).run(inputs), expected)


def test_a_quantized_output_may_round_a_tie_either_way():
    model = parse_model(
        "g (float[400] x) => (int8[400] y) { y = QuantizeLinear(x, s, z) }", s=np.float32(2), z=np.int8(0)
    )
    x = np.arange(400, dtype=np.float32) % 100 * 2
    x[0] = 5
    expected = np.int8(np.round(x / 2))
    assert is_accepted(model, {"x": x}, expected + np.int8(x == 5))
    assert not is_accepted(model, {"x": x}, expected + np.int8(x == 6) * np.int8(2))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_narrow_precision_allows_rounded_factors(precision):
    x, w = sample_normal(32, 64), sample_normal(64, 48, seed=1)
    model = parse_model("g (float[32,64] x) => (float[32,48] y) { y = MatMul(x, w) }", w=w)
    rounded = np.float32(np.float16(x)) @ np.float32(np.float16(w))  # tf32 has the 11 bits of float16
    assert is_accepted(model, {"x": x}, rounded, precision=precision)
    assert not is_accepted(model, {"x": x}, rounded)
    assert not is_accepted(model, {"x": x}, rounded, precision=precision, tolerance=1e-4)
    assert not is_accepted(model, {"x": x}, rounded * np.float32(1.005), precision=precision)


def test_the_fp32_bound_is_not_widened():
    text = "g (float[500] x) => (float[500] y) { a = Add(x, k)  b = Sub(a, k)  s = Sigmoid(b)  y = Mul(b, s) }"
    model, inputs = parse_model(text, k=np.float32(50.5)), {"x": sample_normal(500)}
    (comparison,) = compare_results(model, inputs, Reference(model).run(inputs)[0] * np.float32(1.0002))
    assert comparison.tolerance == TOLERANCE and not comparison.passed


@pytest.mark.parametrize(("opset", "tail"), [(7, "Identity(s)"), (17, "Mul(s, k)"), (17, "Sqrt(s)")])
def test_scores_near_zero_are_allowed_the_error_of_the_reference_sigmoid(opset, tail):
    model = parse_model(f"g (float[500] x) => (float[500] y) {{ s = Sigmoid(x)  y = {tail} }}", opset, k=np.float32(9))
    inputs = {"x": sample_normal(500) - 12}
    scores = stridec.compile(model)(**inputs)
    (comparison,) = compare_results(model, inputs, scores)
    assert TOLERANCE < comparison.error <= comparison.tolerance
    assert is_accepted(model, inputs, scores, tolerance=1e-4)
    assert not is_accepted(model, inputs, scores * np.float32(1.1))


NEAR_TIE = {"x": np.float32([[0.1, 0.7, 0.7000001, 0.3], [0.9, 0.2, 0.8, 0.1]])}


@pytest.mark.parametrize(
    ("nodes", "output", "accepted", "rejected"),
    [
        ("y = ArgMax<axis=1, keepdims=0>(e)", "int64[2]", [[1, 0], [2, 0]], [[3, 0], [2, 2]]),
        ("v, y = TopK(e, k)", "int64[2,2]", [[[1, 2], [0, 2]], [[2, 1], [0, 2]]], [[[2, 1], [2, 0]]]),
        ("y = Greater(e, t)", "bool[2,4]", [[[0, 1, 0, 0], [1, 0, 1, 0]]], [[[0, 1, 1, 1], [1, 0, 1, 0]]]),
        ("y = ArgMax<axis=1, keepdims=0>(x)", "int64[2]", [[2, 0]], [[1, 0]]),  # nothing is rounded
        (
            "g = Greater(e, t)  y = Cast<to=1>(g)",
            "float[2,4]",
            [[[0, 1, 0, 0], [1, 0, 1, 0]]],
            [[[0, 1, 1, 0], [1.001, 0, 1, 0]]],
        ),
    ],
)
def test_a_decision_may_differ_only_near_a_tie(nodes, output, accepted, rejected):
    text = f"g (float[2,4] x) => ({output} y) {{ e = Exp(x)  {nodes} }}"
    model = parse_model(text, k=np.int64([2]), t=np.exp(np.float32(0.7)))
    dtype = output.partition("[")[0].replace("float", "float32")
    assert all(is_accepted(model, NEAR_TIE, np.array(values, dtype)) for values in accepted)
    assert not any(is_accepted(model, NEAR_TIE, np.array(values, dtype)) for values in rejected)


def test_float16_argmax_labels_may_differ_only_near_ties():
    model = make_network("float16", "float16")
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["labels"], axis=1))
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="labels"))
    assert all(comparison.passed for comparison in compare_outputs(stridec.compile(model), Reference(model), IMAGE))
    assert not is_accepted(model, IMAGE, *Reference(edit_weight(model, "w", swap_channels)).run(IMAGE))


def test_integer_arithmetic_must_be_exact():
    model, x = parse_model("g (int64[2] x) => (int64[2] y) { y = Add(x, x) }"), np.int64([2**60, 1])
    assert is_accepted(model, {"x": x}, 2 * x)
    assert not is_accepted(model, {"x": x}, 2 * x + [1, 0])
    assert not is_accepted(model, {"x": x}, 2 * x[:1])


def test_noise_reaches_into_functions_and_subgraphs():
    text = """g (float[50] x, bool c) => (float[50] y) {
        y = If(c) <then_branch = t () => (float[50] a) { a = local.Score(x) },
                   else_branch = e () => (float[50] b) { b = Neg(x) }>
    }
    <domain: "local", opset_import: ["" : 17]> Score (p) => (q) { q = Sigmoid(p) }"""
    model, inputs = parse_model(text), {"x": sample_normal(50) - 12, "c": np.array(True)}
    scores = 1 / (1 + np.exp(-inputs["x"]))
    assert is_accepted(model, inputs, scores) and not is_accepted(model, inputs, scores * np.float32(1.1))


@pytest.mark.parametrize(
    ("element", "slope", "expected"), [("float", 0.5, True), ("float", 0.01, False), ("float16", 0.01, False)]
)
def test_the_reference_keeps_the_default_attribute_of_a_local_function(element, slope, expected):
    text = f"""g ({element}[4] x) => ({element}[4] y) {{ y = local.Act(x) }}
    <domain: "local", opset_import: ["" : 17]>
    Act <slope: float = 0.5> (a) => (b) {{ b = LeakyRelu <alpha: float = @slope> (a) }}"""
    x = np.float32([-4, -2, 1, 2])
    assert is_accepted(parse_model(text), {"x": x}, np.where(x < 0, x * np.float32(slope), x)) == expected


def test_duplicate_outputs_are_each_compared():
    model, x = parse_model("g (float[4] x) => (float[4] y, float[4] y) { y = Neg(x) }"), sample_normal(4)
    assert is_accepted(model, {"x": x}, -x, -x) and not is_accepted(model, {"x": x}, -x, x)
    with pytest.raises(stridec.Error, match=r"outputs are \['y', 'y'\], but the compiled one has 1"):
        compare_results(model, {"x": x}, -x)


def test_an_opset_below_7_has_a_reference():
    model = parse_model("g (float[2,3] x) => (float[2,3] y) { y = Add<broadcast=1>(x, b) }", 6, b=sample_normal(3))
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [3]))
    x = sample_normal(2, 3)
    assert is_accepted(model, {"x": x}, x + sample_normal(3))


def test_output_extraction_drops_unknown_operators_and_keeps_subgraph_inputs():
    text = """g (float[4] x, bool c, float[4] unread) => (float[4] z) {
        n = Neg(x)
        y = If(c) <then_branch = t () => (float[4] a) { a = Add(n, k) },
                   else_branch = e () => (float[4] b) { b = Abs(x) }>
        z = local.Unknown(y, unread)
    }"""
    reference = Reference(parse_model(text, k=np.float32(1)), replace(DEFAULT_SETTINGS, outputs=("y",)))
    x = sample_normal(4)
    np.testing.assert_array_equal(reference.run({"x": x, "c": np.array(True)})[0], 1 - x)


@pytest.mark.parametrize("outputs", [(), ("a",)])
def test_external_data_is_read_from_the_model_directory(outputs, tmp_path):
    path, settings = tmp_path / "model.onnx", replace(DEFAULT_SETTINGS, outputs=outputs, precision="tf32")
    onnx.save(make_network(), path, save_as_external_data=True, location="weights.bin")
    module = stridec.compile(edit_weight(make_network(), "v", lambda w: w * 1.0003), outputs=outputs)
    (comparison,) = compare_outputs(module, Reference(path, settings), IMAGE)
    assert TOLERANCE < comparison.error <= comparison.tolerance
