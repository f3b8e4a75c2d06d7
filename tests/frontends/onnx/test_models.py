"""Model structures that exporters produce."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stridec
from stridec.frontends.onnx import read_model
from stridec.frontends.onnx.manual import format_operator_table
from support.graphs import (
    assert_close,
    assert_matches_onnxruntime,
    make_node_model,
    parse_model,
    randn,
    run_onnxruntime,
)

X = randn(1, 4, 6, 6)


def test_external_data(tmp_path):
    model = make_node_model("Conv(x, w)", X, w=randn(16, 4, 3, 3))
    (expected,) = run_onnxruntime(model, [X])
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert_close(stridec.compile(tmp_path / "model.onnx")(X), expected)


def test_weights_and_stages_keep_their_names():
    text = "g (float[2,3] x, float[4,3] w) => (float[] y) { t = Transpose(w) [product] y = MatMul(x, t) }"
    network = read_model(parse_model(text, w=randn(4, 3), unused=randn(2)))
    assert list(network.inputs) == ["x"]
    assert [weight.name for weight in network.constants] == ["w"]
    assert network.outputs["y"].name == "product"


def test_float16_model_runs_in_float32():
    text = """g (float16[2,3] x) => (float16[] y) {
        p = MatMul(x, w) q = Cast<to=1>(b) r = Cast<to=10>(q) y = Add(p, r)
    }"""
    x, w, b = randn(2, 3), randn(3, 4).astype(np.float16), randn(4).astype(np.float16)
    assert "float16 input 'x' is taken as float32" in read_model(parse_model(text, w=w, b=b)).notes[0]
    assert_close(stridec.compile(parse_model(text, w=w, b=b))(x), x @ w + b)


def test_local_functions_and_nodes_out_of_order():
    text = """g (float[1,4,6,6] x) => (float[] y) {
            y = custom.Twice<slope=0.5>(a)
            a = custom.Twice<slope=0.1>(x)
        }
        <domain: "custom", opset_import: ["": 21]>
        Twice <slope> (a) => (c) { b = LeakyRelu<alpha: float = @slope>(a) c = Add(b, b) }"""
    assert_close(stridec.compile(parse_model(text))(X), np.where(X > 0, X, X / 20) * 4)


def test_outputs_that_alias_inputs_weights_and_other_outputs():
    text = """g (float[1,4,6,6] x) => (float[] x, float[] a, float[] b, float[] w, int64[] s) {
        a = Relu(x) b = Identity(a) s = Shape(x)
    }"""
    assert_matches_onnxruntime(parse_model(text, w=randn(3)), X)


def test_shape_arithmetic_is_folded():
    text = """g (float[n,4,h,w] x) => (float[] y) {
        s = Shape(x)
        floats = Cast<to=1>(s)
        scaled = Mul(floats, factors)
        floored = Floor(scaled)
        sizes = Cast<to=7>(floored)
        big = Resize<mode="linear">(x, "", "", sizes)
        first = Constant<value_ints=[0]>()
        n = Gather(s, first)
        flat = Concat<axis=0>(n, rest)
        y = Reshape(big, flat)
    }"""
    model = parse_model(text, factors=np.float32([1, 1, 1.5, 2]), rest=[-1])
    assert_matches_onnxruntime(model, X, shapes={"x": X.shape})


LEGACY_GRAPHS = {
    7: """u = Upsample<scales=[1.0,1.0,2.0,3.0], mode="linear">(x)
          p = Pad<pads=[0,0,1,2,0,0,0,1], value=2.0>(u)
          c = Clip<min=-0.5, max=1.0>(p)
          s = Slice<starts=[1], ends=[-1], axes=[2]>(c)
          a, b = Split<axis=1, split=[1,3]>(s)
          m = Softmax(b)
          r = ReduceSum<axes=[3]>(m)
          q = Squeeze<axes=[3]>(r)
          d, mask = Dropout<ratio=0.3>(q)
          y = Unsqueeze<axes=[0]>(d)""",
    9: "u = Upsample(x, up) y, i = TopK<k=3, axis=1>(u)",
    10: 'u = Resize<mode="linear">(x, up) y = Resize(u, down)',
    11: """u = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, up)
           y = LogSoftmax<axis=2>(u)""",
}


@pytest.mark.parametrize("opset", LEGACY_GRAPHS)
def test_older_opsets(opset):
    scales = {"up": np.float32([1, 1, 2, 1.5]), "down": np.float32([1, 1, 0.4, 0.7]), "none": np.float32([])}
    assert_matches_onnxruntime(
        parse_model(f"g (float[1,4,6,6] x) => (float[] y) {{ {LEGACY_GRAPHS[opset]} }}", opset, **scales), X
    )


def test_control_flow_and_sequences():
    text = """g (float[1,4,6,6] x) => (float[] y, float[] steps) {
        size = Size(x)
        large = Greater(size, three)
        a = If(large) <
            then_branch = t () => (float[] r) { r = Relu(x) },
            else_branch = e () => (float[] r) { r = Det(x) }>
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        b = If(positive) <
            then_branch = t () => (float[] r) { r = Neg(a) },
            else_branch = e () => (float[] r) { r = Exp(a) }>
        parts = SplitToSequence<axis=1>(b)
        y, steps = Loop(three, "", b) <
            body = l (int64 i, bool on, float[] sum) => (bool still, float[] next, float[] part) {
                still = Identity(on)
                part = SequenceAt(parts, i)
                next = Add(sum, part)
            }>
    }"""
    model = parse_model(text, three=3, zero=np.float32(0))
    module = stridec.compile(model)
    for x in (X, -X):
        for actual, expected in zip(module(x), run_onnxruntime(model, [x]), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize(("layer", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset=1,", 3), ("RNN<clip=0.8,", 1)])
def test_recurrent_layers_over_sequences_of_unequal_length(layer, gates):
    text = f"""g (float[4,3,5] x, int32[3] lengths) => (float[] y, float[] last) {{
        y, last = {layer} hidden_size=6, direction="bidirectional">(x, w, r, b, lengths, h)
    }}"""
    model = parse_model(
        text, w=randn(2, 6 * gates, 5), r=randn(2, 6 * gates, 6), b=randn(2, 12 * gates), h=randn(2, 3, 6)
    )
    assert_matches_onnxruntime(model, randn(4, 3, 5), np.int32([4, 1, 3]))


def test_top_k_over_several_rounds_with_ties():
    text = """g (float[2,1500] x) => (float[] a, int64[] i, float[] b, int64[] j) {
        a, i = TopK(x, k) b, j = TopK<largest=0>(x, k)
    }"""
    assert_matches_onnxruntime(parse_model(text, k=[30]), np.round(randn(2, 1500), 1))


@pytest.mark.parametrize(("shape", "axis"), [((3, 1), 1), ((5, 4), 1), ((2, 17, 9), 1), ((3, 83), -1), ((64, 2), 0)])
def test_cumsum_exclusive_and_reverse(shape, axis):
    text = f"""g (float{list(shape)} x) => (float[] a, float[] b, float[] c, float[] d) {{
        a = CumSum(x, k) b = CumSum<exclusive=1>(x, k) c = CumSum<reverse=1>(x, k)
        d = CumSum<exclusive=1, reverse=1>(x, k)
    }}"""
    assert_matches_onnxruntime(parse_model(text, k=axis), randn(*shape))


def test_decomposed_mish_computes_no_logarithm():
    model = parse_model("g (float[90] x) => (float[] y) { s = Softplus(x) t = Tanh(s) y = Mul(x, t) }")
    assert_matches_onnxruntime(model, np.linspace(-30, 100, 90, dtype="f"))
    assert "log" not in stridec.compile(model).source("fused")


def test_constant_indices_scatter_and_gather():
    text = """g (float[1,4,6,6] x) => (float[] a, float[] b, float[] c) {
        frames = Gather<axis=3>(x, affine) a = GatherElements<axis=1>(x, elements)
        rows = GatherND(x, sources) b = ScatterND(x, destinations, rows) c = Relu(frames)
    }"""
    elements = np.random.default_rng(0).integers(-4, 4, (1, 2, 5, 6))
    indices = {"affine": [[0, 1, 2], [2, 3, 4]], "sources": [[0, 1], [0, -1]], "destinations": [[0, 2], [0, 0]]}
    assert_matches_onnxruntime(parse_model(text, elements=elements, **indices), X)


def test_offsets_past_32_bits():
    text = f"""g (uint8[5,{2**30}] x, int64[2] i) => (uint8[] column, uint8[] tail, uint8[] picked) {{
        column = Gather<axis=1>(x, last)
        flat = Reshape(x, last)
        tail = Slice(flat, start, end)
        picked = Gather(flat, i)
    }}"""
    x = np.zeros((5, 2**30), np.uint8)  # pages are allocated only when written
    x[:, -1] = [1, 2, 3, 4, 5]
    module = stridec.compile(parse_model(text, last=[-1], start=[-2], end=[2**40]))
    column, tail, gathered = module(x, np.array([2**32 - 1, -(2**31) - 1]))
    assert (column.ravel().tolist(), tail.tolist(), gathered.tolist()) == ([1, 2, 3, 4, 5], [0, 5], [4, 3])


def test_names_are_escaped_in_exported_files(tmp_path):
    names = ['*/\n#error "x"\\', '")\nmessage(FATAL_ERROR ${y}', "%s {{ 1 / 0 }} \u202e"]
    model = make_node_model("Relu(x)", X)
    node, graph = model.graph.node[0], model.graph
    node.input[0], node.output[0], node.name = names
    graph.input[0].name, graph.output[0].name = names[:2]
    stridec.compile(model).export(tmp_path / "out")
    np.testing.assert_array_equal(stridec.load(tmp_path / "out")(**{names[0]: X}), np.maximum(X, 0))
    (cmake,) = (tmp_path / "out").glob("*.cmake")
    assert "FATAL_ERROR ${y}" not in cmake.read_text()


def test_integer_division_never_traps():
    module = stridec.compile(parse_model("g (int32[4] a, int32[4] b) => (int32[] y) { y = Div(a, b) }"))
    y = module(np.int32([-7, 7, -(2**31), 1]), np.int32([2, -1, -1, 0]))
    assert y[:3].tolist() == [-3, -7, -(2**31)]


def test_unpooling_inverts_pooling():
    text = """g (float[1,4,6,6] x) => (float[] y) {
        m, i = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,0]>(x)
        y = MaxUnpool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,0]>(m, i)
    }"""
    assert_matches_onnxruntime(parse_model(text), np.round(X))


def test_operator_defined_by_an_onnx_function():
    model = make_node_model("Attention<is_causal=1>(x, x, x)", X, opset=23)
    assert_close(stridec.compile(model)(X), ReferenceEvaluator(model).run(None, {"x": X})[0])


def test_compiles_an_exported_program():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(128, 5)).eval()
    program = torch.export.export(model, (torch.from_numpy(X),))
    assert_close(stridec.compile(program)(X), model(torch.from_numpy(X)).detach().numpy())


def test_operator_table_in_the_docs_is_current():
    assert format_operator_table() in (Path(__file__).parents[3] / "docs/operators.md").read_text()
