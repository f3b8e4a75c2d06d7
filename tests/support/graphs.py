"""Small ONNX models, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import stridec

IR_VERSION = 10


def parse_model(text, opset=21, **weights):
    """Parse a graph in ONNX's text syntax into a model. `weights` become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "custom": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def make_node_model(call, x, opset=21, **weights):
    """Return the model `y = call`, whose input has the shape of `x`."""
    return parse_model(f"g (float{list(x.shape)} x) => (float[] y) {{ y = {call} }}", opset, **weights)


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run_onnxruntime(model, arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {value.name: a for value, a in zip(session.get_inputs(), arrays, strict=True)})


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(actual, expected, name="", tolerance=1e-5):
    """Assert that floats match within relative L2 error `tolerance`, and other dtypes exactly."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if expected.dtype.kind == "f":
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), name
    else:
        np.testing.assert_array_equal(actual, expected, name)


def assert_matches_onnxruntime(model, *arrays, tolerance=1e-5, **options):
    module = stridec.compile(model, **options)
    results = zip(as_tuple(module(*arrays)), run_onnxruntime(model, arrays), model.graph.output, strict=True)
    for actual, expected, output in results:
        assert_close(actual, expected, output.name, tolerance)
    return module
