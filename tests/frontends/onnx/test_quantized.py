"""Quantized models, in the formats that quantization tools write."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import stridec
from support.graphs import parse_model, randn, run_onnxruntime
from support.kernels import get_algorithms, register_simulated_target, relative_error
from support.quantized import BYTE_DTYPES, make_quantized_model, random_integers

F = np.float32


def compute_step_errors(model, x, **options):
    module = stridec.compile(model, **options)
    (expected,), actual = ReferenceEvaluator(model).run(None, {"x": x}), module(x)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > min(8, expected.size // 3), "`expected` has too few distinct values"
    return np.abs(actual.astype("int32") - expected), module


@pytest.mark.parametrize("dtype", BYTE_DTYPES)
def test_quantizing_rounds_half_to_even_and_saturates(dtype):
    x = F([-np.inf, -1e30, -300, -2.5, -1.5, -0.5, -0.0, 0.5, 1.5, 2.5, 3.49, 300, 1e30, np.inf]) * 2
    y = stridec.compile(make_quantized_model("y = QuantizeLinear(x, s, z)", x, s=F(2), z=np.array(5, dtype)))(x)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert y.tolist() == [low] * 3 + [3, 3, 5, 5, 5, 7, 7, 8] + [high] * 3


def test_requantizing_rounds_half_to_even_and_saturates():
    x = np.arange(-128, 128, dtype="int8").reshape(-1, 1)
    parameters = {"one": F(1), "two": F(2), "z": np.int8(0), "yz": np.int8(3), "w": np.int8([[1, 5]])}
    model = make_quantized_model("y = QLinearMatMul(x, one, z, w, one, z, two, yz)", x, **parameters)
    expected = np.clip(np.rint(x * np.array([0.5, 2.5])) + 3, -128, 127)
    np.testing.assert_array_equal(stridec.compile(model)(x), expected)


WEIGHTS = "w = DequantizeLinear<axis=0>(wq, ws, wz) b = DequantizeLinear<axis=0>(bq, bs) "
LAYERS = {
    "conv": WEIGHTS + "r = Conv<pads=[1,1,1,1]>(d, w, b)",
    "relu": WEIGHTS + "c = Conv<pads=[2,0,1,1], strides=[2,1]>(d, w, bias) r = Relu(c)",
    "clip": WEIGHTS + "c = Conv(d, w) r = Clip(c, xs, six)",
    "depthwise": "w = DequantizeLinear<axis=0>(taps, ws, wz) r = Conv<group=8, pads=[1,1,1,1]>(d, w)",
    "gemm": "w = DequantizeLinear<axis=0>(rows, ws, wz) f = Flatten(d) r = Gemm<transB=1, alpha=0.5>(f, w, bias)",
    "matmul": "t = Transpose<perm=[0,1,3,2]>(d) r = MatMul(d, t)",
    "max pool": "r = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(d)",
    "average pool": "r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(d)",
    "with padding": "r = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0], count_include_pad=1>(d)",
    "global pool": "r = GlobalAveragePool(d)",
    "add": "e = DequantizeLinear(x, ys, yz) r = Add(d, e)",
    "concat": "e = DequantizeLinear(x, ys, yz) r = Concat<axis=1>(d, e)",
}


@pytest.mark.parametrize(("seed", "layer"), list(enumerate(LAYERS)))
def test_layer_runs_in_integers_within_one_step_of_the_reference(seed, layer):
    rng, dtype = np.random.default_rng(seed), BYTE_DTYPES[seed % 2]
    x, zero_point = random_integers(rng, dtype, 2, 8, 7, 6), np.array(120 if dtype == "uint8" else -9, dtype)
    ws = rng.uniform(0.002, 0.004, 8).astype(F)
    model = make_quantized_model(
        f"d = DequantizeLinear(x, xs, xz) {LAYERS[layer]} y = QuantizeLinear(r, ys, yz)",
        x,
        xs=F(0.02),
        xz=zero_point,
        ys=F(0.03),
        yz=zero_point + 7,
        six=F(3),
        bias=randn(8),
        ws=ws,
        wz=rng.integers(-3, 3, 8, "int8") * np.int8(layer in ("conv", "depthwise", "gemm")),
        wq=random_integers(rng, "int8", 8, 8, 3, 3),
        bq=rng.integers(-9999, 9999, 8, "int32"),
        bs=ws / 50,
        taps=random_integers(rng, "int8", 8, 1, 3, 3),
        rows=random_integers(rng, "int8", 8, 8 * 7 * 6),
    )
    errors, module = compute_step_errors(model, x)
    assert errors.max() <= 1
    assert errors.mean() < 0.1  # only near ties
    assert not re.search(r"float32\[|no integer kernel", module.explain())


def test_explain_lists_float_fallbacks():
    x = random_integers(np.random.default_rng(0), "uint8", 4, 50)
    nodes = "d = DequantizeLinear(x, s, z) curve = Tanh(d) y = QuantizeLinear(curve, s, z)"
    errors, module = compute_step_errors(make_quantized_model(nodes, x, s=F(0.01), z=np.uint8(128)), x)
    assert errors.max() <= 1
    assert "Tanh has no integer kernel and runs in float at 'curve'" in module.explain()


def test_weights_with_per_input_channel_scales_run_in_float():
    rng = np.random.default_rng(0)
    x, w = random_integers(rng, "int8", 9, 6), random_integers(rng, "int8", 6, 6)
    nodes = """d = DequantizeLinear(x, s)  w = DequantizeLinear<axis=0>(q, ws)
        r = MatMul(d, w)  y = QuantizeLinear(r, s, z)"""
    model = make_quantized_model(nodes, x, s=F(0.1), z=np.int8(0), q=w, ws=rng.uniform(0.001, 0.005, 6).astype(F))
    errors, module = compute_step_errors(model, x)
    assert errors.max() <= 1
    assert "MatMul has no integer kernel" in module.explain()


def make_network():
    """Return a model with a residual block, an inverted residual block and a concatenation."""
    shapes = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (64, 16, 1, 1), "w3": (64, 1, 3, 3)}
    shapes |= {"w4": (16, 64, 1, 1), "w5": (1000, 32)}
    weights = {name: randn(*shape) * F(np.prod(shape[1:]) ** -0.5) for name, shape in shapes.items()}
    return parse_model(
        """g (float[1, 3, 16, 16] x) => (float[1, 1000] y) {
            a = Conv<pads=[1,1,1,1]>(x, w0, b0)  ar = Relu(a)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(ar)
            b = Conv<pads=[1,1,1,1]>(p, w1)  s = Add(b, p)
            e = Conv(s, w2)  er = Relu(e)  d = Conv<pads=[1,1,1,1], group=64>(er, w3)  o = Conv(d, w4)
            c = Concat<axis=1>(o, s)  m = GlobalAveragePool(c)  f = Flatten(m)  y = Gemm<transB=1>(f, w5, b5)
        }""",
        opset=17,
        b0=randn(16),
        b5=randn(1000),
        **weights,
    )


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": randn(1, 3, 16, 16, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("quant_format", "activations", "weights", "per_channel", "target"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8, True, "native"),
        (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt8, False, "aarch64-dotprod"),
        (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QUInt8, True, "native"),
    ],
)
def test_onnxruntime_static_quantization(tmp_path, quant_format, activations, weights, per_channel, target):
    path, x = tmp_path / "int8.onnx", randn(1, 3, 16, 16)
    quantization.quantize_static(
        make_network(),
        path,
        CalibrationReader(),
        quant_format,
        activation_type=activations,
        weight_type=weights,
        per_channel=per_channel,
    )
    module = stridec.compile(path, target=target if target == "native" else register_simulated_target(target))
    (exact,), (onnxruntime_result,) = (run_onnxruntime(model, [x]) for model in (make_network(), onnx.load(path)))
    assert relative_error(module(x), exact) < min(0.05, 1.1 * relative_error(onnxruntime_result, exact))
    assert "no integer kernel" not in module.explain()
    assert module.source("fused").count("dot(") == 5
    assert len(module.program.weights) < 0.4 * make_network().ByteSize()  # each filter has a scale and a bias too


def test_dynamic_quantization(tmp_path):
    nodes = "c = Conv<pads=[1,1,1,1]>(x, w) y = MatMul(c, m)"
    weights, x = {"w": randn(8, 4, 3, 3), "m": randn(9, 5)}, randn(1, 4, 6, 9)
    model = parse_model(f"g (float[1, 4, 6, 9] x) => (float[1, 8, 6, 5] y) {{ {nodes} }}", 17, **weights)
    quantization.quantize_dynamic(model, tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    (expected,) = ReferenceEvaluator(onnx.version_converter.convert_version(onnx.load(tmp_path / "int8.onnx"), 21)).run(
        None, {"x": x}
    )
    assert relative_error(stridec.compile(tmp_path / "int8.onnx")(x), expected) < 1e-3


@pytest.mark.filterwarnings("ignore")
def test_pytorch_static_quantization(tmp_path):
    torch = pytest.importorskip("torch")
    nn, ao = torch.nn, torch.ao.quantization
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 10)
    model, x = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).eval(), torch.randn(4, 3, 8, 8)
    model.qconfig = ao.get_default_qconfig("x86")
    model = ao.prepare(ao.fuse_modules(model, ["1", "2"]))
    model(x)
    model = ao.convert(model)
    torch.onnx.export(model, (x,), tmp_path / "int8.onnx", dynamo=False, opset_version=17)
    module = stridec.compile(tmp_path / "int8.onnx")
    np.testing.assert_allclose(module(x.numpy()), model(x).numpy(), atol=1.01 * model[5].scale)
    assert "no integer kernel" not in module.explain()


def test_line_buffer_fusion_preserves_quantized_results():
    rng = np.random.default_rng(0)
    x, shapes = (
        random_integers(rng, "uint8", 1, 8, 26, 26),
        {"a": (32, 8, 1, 1), "b": (32, 1, 3, 3), "c": (8, 32, 1, 1)},
    )
    model = make_quantized_model(
        """n = BitwiseNot(x)  p = QLinearConv(n, s, z, square, s, wz, s, z)
        e = QLinearConv(p, s, z, a, s, wz, s, z)
        d = QLinearConv<group=32, pads=[1,1,1,1]>(e, s, z, b, s, wz, s, z)
        y = QLinearConv(d, s, z, c, s, wz, s, z)""",
        x,
        s=F(0.004),
        z=np.uint8(100),
        wz=np.int8(0),
        square=random_integers(rng, "int8", 8, 8, 1, 1),
        **{name: random_integers(rng, "int8", *shape) for name, shape in shapes.items()},
    )
    fused = stridec.compile(model, target=register_simulated_target("x86-avx2", l2_bytes=16384), threads=1)
    assert "fused" in get_algorithms(fused)
    np.testing.assert_array_equal(fused(x), stridec.compile(model, algorithm="unfused")(x))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = DequantizeLinear(x, three)", r"shape \(3,\) does not match axis 1 of shape \(2, 4\)"),
        ("y = DequantizeLinear(x, s, signed)", "its zero point is int8, but its input is uint8"),
        ("f = Cast<to=1>(x) y = DequantizeLinear(x, f)", "'scale' must be known at compile time"),
        ("f = Cast<to=1>(x) y = MatMulInteger(f, f)", "its operands must be int8 or uint8, not float32"),
    ],
)
def test_error_names_the_invalid_parameter(nodes, message):
    model = make_quantized_model(nodes, np.zeros((2, 4), "uint8"), s=F(1), three=np.ones(3, F), signed=np.int8(0))
    with pytest.raises(stridec.Error, match=message):
        stridec.compile(model)
