"""ONNX's node tests, for every operator in docs/operators.md. Cases are batched into one build to save time."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnx.compose
import pytest
from onnx.backend.test.case.node import collect_testcases

import stridec
from stridec import onnx_backend
from stridec.frontends.onnx.graph import walk_nodes
from stridec.frontends.onnx.operators import OPERATORS
from stridec.frontends.te.reader import DTYPES
from support.graphs import assert_close, assert_matches_onnxruntime, make_node_model, parse_model, randn

CASES_PER_BUILD = 24
FUNCTION_OPERATORS = {"AffineGrid", "CenterCropPad", "HannWindow", "RotaryEmbedding", "Shrink"}  # a sample
HALF_PRECISION_OPERATORS = {"AveragePool", "Col2Im", "Conv", "ConvTranspose", "Gemm", "LpPool", "MaxPool", "MaxUnpool"}

# Its expected values count the overhang beyond the padding, which PyTorch and ONNX Runtime do not.
OVERHANG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Where the exact result is 0, these expect one particular FFT's rounding error.
ROUNDING_CASES = ("test_dft_inverse", "test_dft_inverse_opset19")
RANDOM_CASES = {f"test_training_dropout{suffix}" for suffix in ("", "_mask", "_default", "_default_mask")}
RANDOM_CASES |= {f"test_bernoulli{suffix}" for suffix in ("", "_double", "_seed")}


def is_supported(case):
    graph = case.model.graph
    operators = {node.op_type for node in walk_nodes(graph.node)}
    dtypes = (*DTYPES, "float16", "bfloat16") if operators <= HALF_PRECISION_OPERATORS else DTYPES
    elements = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    return (
        "_expanded" not in case.name
        and case.name not in (OVERHANG_CASE, *ROUNDING_CASES, *RANDOM_CASES)
        and operators <= OPERATORS.keys() | FUNCTION_OPERATORS
        and all(element and onnx.helper.tensor_dtype_to_np_dtype(element).name in dtypes for element in elements)
    )


def batch_cases(cases):
    by_opset = defaultdict(list)
    for case in cases:
        by_opset[case.model.opset_import[0].version].append(case)
    return [
        group[i : i + CASES_PER_BUILD] for group in by_opset.values() for i in range(0, len(group), CASES_PER_BUILD)
    ]


with warnings.catch_warnings(action="ignore"):
    ALL_CASES = {case.name: case for case in collect_testcases()}
CASES = [case for case in ALL_CASES.values() if is_supported(case)]


def to_arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


@pytest.mark.parametrize("cases", batch_cases(CASES), ids=lambda cases: f"{cases[0].name}..{cases[-1].name}")
def test_node_cases(cases):
    model = onnx.helper.make_model(onnx.GraphProto(), opset_imports=cases[0].model.opset_import)
    for case in cases:
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/"))
    results = iter(onnx_backend.prepare(model).run([a for case in cases for a in to_arrays(case.data_sets[0][0])]))
    for case in cases:
        for expected, actual in zip(to_arrays(case.data_sets[0][1]), results, strict=False):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
            if expected.dtype.name == "bfloat16":
                actual, expected = actual.astype(np.float32), expected.astype(np.float32)
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol, err_msg=case.name)


def test_overhang_case_matches_onnxruntime():
    case = ALL_CASES[OVERHANG_CASE]
    assert_matches_onnxruntime(case.model, *case.data_sets[0][0])


@pytest.mark.parametrize("name", ROUNDING_CASES)
def test_rounding_error_cases_match_in_l2_norm(name):
    inputs, (expected,) = ALL_CASES[name].data_sets[0]
    assert_close(onnx_backend.run_model(ALL_CASES[name].model, inputs)[0], expected)


def test_new_shape_or_shape_input_recompiles():
    prepared = onnx_backend.prepare(parse_model("g (float[n] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }"))
    for shape in [(2, 3), (3, 2), (4, 2), (2, 3)]:
        x = randn(*shape)
        np.testing.assert_array_equal(prepared.run({"x": x.ravel(), "s": np.array(shape)}).y, x)


def test_run_node():
    x = randn(3, 4)
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [x, x[0]])
    np.testing.assert_array_equal(y, x - x[0])


def test_unsupported_operator_is_rejected_at_run():
    x = randn(3, 3)
    with pytest.raises(stridec.Error, match="Det"):
        onnx_backend.run_model(make_node_model("Det(x)", x), [x])
