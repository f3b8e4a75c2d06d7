"""Each invalid model raises one error that identifies the cause."""

import io
import resource
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import stridec
from stridec.frontends.onnx import read_model
from support.graphs import make_node_model, parse_model, randn

X = randn(1, 3, 8, 8)


def make_conv_model():
    return make_node_model("Conv(x, w)", X, w=randn(16, 3, 3, 3))


def make_zip_archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (make_conv_model().SerializeToString()[:900], "truncated"),
        (make_conv_model().SerializeToString()[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (make_zip_archive(), "PyTorch .pt"),
        (b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
        (b"<!DOCTYPE html>", "web page"),
        (b"plain words", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_onnx_file_is_diagnosed(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(stridec.Error, match=rf"model\.onnx.*{message}"):
        read_model(tmp_path / "model.onnx")


def test_invalid_model_argument_is_rejected(tmp_path):
    for model, message in [(tmp_path / "absent", "No such file"), (tmp_path, "Is a directory"), (3, "not int")]:
        with pytest.raises(stridec.Error, match=message):
            read_model(model)


@pytest.mark.parametrize("fault", ["missing", "short", "parent", "absolute", "link", "not loaded"])
def test_invalid_external_data_is_rejected(fault, tmp_path):
    path, weights, outside = tmp_path / "models/model.onnx", tmp_path / "models/w.bin", tmp_path / "w.bin"
    path.parent.mkdir()
    onnx.save(make_conv_model(), path, save_as_external_data=True, location="w.bin")
    weights.rename(outside)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = {"parent": "../w.bin", "absolute": str(outside)}.get(
        fault, "w.bin"
    )
    path.write_bytes(model.SerializeToString())
    if fault == "short":
        weights.write_bytes(outside.read_bytes()[:100])
    if fault == "link":
        weights.symlink_to(outside)
    with pytest.raises(stridec.Error, match="external data"):
        read_model(model if fault == "not loaded" else path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle through the nodes 'y', 'a'"),
        ("y = Add(x, y)", "cycle through the nodes 'y'"),
        ("y = Add(x, undefined)", "reads the tensor 'undefined', which nothing defines"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("z = Relu(x)", "no tensor 'y'"),
        ("y = Add(x, four)", r"node 'y' \(Add\): shapes \(2, 3\) and \(4,\) do not broadcast"),
        ("y = MatMul(x, x)", r"\(2, 3\) and \(2, 3\)"),
        ("y = Concat<axis=0>(x, four)", r"\(2, 3\), \(4,\)"),
        ("y = Add(x, five)", "'x' is float32, .* is int64"),
        ("y = Gather(x, five)", "index 5 is out of range for an extent of 2"),
        ("y = Relu<slope=2>(x)", "no attribute 'slope'"),
        ('y = Softmax<axis="last">(x)', "'axis' must be of type INT"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = Cast<to=8>(x)", "STRING is not supported"),
    ],
)
def test_malformed_graph_is_rejected(nodes, message):
    with pytest.raises(stridec.Error, match=message):
        read_model(parse_model(f"g (float[2,3] x) => (float[] y) {{ {nodes} }}", four=randn(4), five=5))


def test_non_utf8_tensor_name_is_rejected():
    data = parse_model("g (float[2] image) => (float[] y) { y = Relu(image) }").SerializeToString()
    with pytest.raises(stridec.Error, match="not UTF-8"):
        read_model(onnx.load_from_string(data.replace(b"image", b"im\xffge")))


def test_unknown_opset_is_rejected():
    with pytest.raises(stridec.Error, match="opset 999"):
        read_model(make_node_model("Relu(x)", X, opset=999))


def test_all_unsupported_operators_are_listed_at_once():
    text = """g (float[3,3] x) => (float[] y) {
        a = Det(x) b = Relu(a) c = custom.Magic(b) d = Det(x) e = RandomNormal<shape=[1]>() y = Sum(c, d, e)
    }"""
    with pytest.raises(stridec.Error) as raised:
        read_model(parse_model(text))
    lines = [line.strip() for line in str(raised.value).splitlines()[1:]]
    assert lines == [
        f"{operator}: not supported" for operator in ("Det at 'a', 'd'", "custom.Magic at 'c'", "RandomNormal at 'e'")
    ]


def make_nested_functions(depth, leaf):
    """Each function calls the one before it twice."""
    header = '<domain: "custom", opset_import: ["": 21, "custom": 1]>'
    functions = [f"{header} f{n + 1} (a) => (c) {{ b = custom.f{n}(a) c = custom.f{n}(b) }}" for n in range(depth)]
    graph = f"g (float[2] x) => (float[] y) {{ y = custom.f{depth}(x) }}"
    return parse_model(" ".join([graph, f"{header} f0 (a) => (c) {{ c = {leaf}(a) }}", *functions]))


def test_recursive_function_is_rejected():
    with pytest.raises(stridec.Error, match="calls itself"):
        read_model(make_nested_functions(2, "custom.f2"))


def make_add_model(node, **weights):
    return parse_model(f"g (float[1] x) => (float[] y) {{ c = {node} y = Add(x, c) }}", **weights)


OVERSIZED_MODELS = {
    "1,099,511,627,776 nodes, over the limit": make_nested_functions(40, "Relu"),
    r"(1048576, 1048576), over the limit": make_node_model("Expand(x, s)", randn(1), s=[2**20] * 2),
    r"'x' has shape (1099511627776,), over": parse_model(f"g (float[{2**40}] x) => (float[] y) {{ y = Relu(x) }}"),
    "8,589,934,592 bytes, over the limit": make_add_model("ConstantOfShape(s)", s=[2**31]),
    "17,179,869,184 bytes, over the limit": make_add_model("Tile(w, s)", w=randn(4), s=[2**30]),
    "34,359,738,368 bytes, over the limit": make_add_model(
        "Mul(a, b)", a=np.ones((2**16, 1), int), b=np.ones(2**16, int)
    ),
    "68,719,476,736 bytes, over the limit": make_add_model("Range(a, b, c0)", a=0, b=2**33, c0=1),
    "nodes, over the limit of 50,000": parse_model(
        "g (float[1000000,1,2] x) => (float[] y) { y = RNN(x, w, w) }", w=randn(1, 2, 2)
    ),
}


def test_oversized_models_are_rejected_within_a_memory_limit(tmp_path):
    paths = [tmp_path / f"{index}.onnx" for index in range(len(OVERSIZED_MODELS))]
    for path, model in zip(paths, OVERSIZED_MODELS.values(), strict=True):
        onnx.save(model, path)
    script = """if True:
        import sys, stridec
        for path in sys.argv[1:]:
            try:
                stridec.compile(path)
            except stridec.Error as error:
                print(error)
    """
    memory_limit = (3 * 2**30,) * 2
    output = subprocess.check_output(
        [sys.executable, "-c", script, *paths],
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, memory_limit),
    )
    for message, line in zip(OVERSIZED_MODELS, output.splitlines(), strict=True):
        assert message in line
