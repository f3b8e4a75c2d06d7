"""Free dimensions, pixel preprocessing and output selection."""

import numpy as np
import pytest

import stridec
from stridec.cli.verification.reference import Reference
from stridec.frontends import Camera
from stridec.frontends.onnx import read_model
from support.graphs import assert_close, parse_model, randn, run_onnxruntime

MEAN, STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)


def make_add_model(first, second):
    return parse_model(f"g (float{first} a, float{second} b) => (float[] y) {{ y = Add(a, b) }}")


def get_input_shapes(network):
    return [tuple(map(int, x.shape)) for x in network.inputs.values()]


@pytest.mark.parametrize("free", ["batch", "?", "-1"])
def test_free_batch_defaults_to_one_with_a_note(free):
    network = read_model(make_add_model(f"[{free},3]", "[3]"))
    assert get_input_shapes(network) == [(1, 3), (3,)]
    assert "batch of 'a' defaulted to 1" in network.notes[0]


def test_named_dimension_is_bound_in_every_input():
    network = read_model(make_add_model("[n,width]", "[n,width]"), shapes={"a": (4, 7)})
    assert (get_input_shapes(network), network.notes) == ([(4, 7), (4, 7)], ())


@pytest.mark.parametrize(
    ("declared", "shapes", "message"),
    [
        ("[n,3,height,?]", None, "--shape a=1,3,HEIGHT,D3"),
        ("[time,batch,4]", None, "--shape a=TIME,1,4"),
        ("[samples]", None, "--shape a=SAMPLES"),
        ("[n,3]", {"a": (1, 4)}, r"\(1, 4\) does not match the input 'a', declared as \('n', 3\)"),
        ("[n,3]", {"a": (3,)}, r"\(3,\) does not match"),
        ("[n,3]", {"a": (-1, 3)}, "not -1"),
        ("[n,3]", {"c": (1, 3)}, r"no input 'c'; its inputs are \['a', 'b'\]"),
        ("[n,3]", (1, 3), "must be a dictionary"),
    ],
)
def test_invalid_or_missing_shapes_are_rejected(declared, shapes, message):
    with pytest.raises(stridec.Error, match=message):
        read_model(make_add_model(declared, "[1]"), shapes=shapes)


@pytest.mark.parametrize("pixels_layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(("shape", "order"), [("[1,3,9,11]", [0, 1, 2, 3]), ("[1,9,11,3]", [0, 3, 1, 2])])
def test_camera_input(shape, order, pixels_layout):
    """The padding must be zeros after normalization, not before."""
    text = f"""g (float{shape} x) => (float[] y) {{
        t = Transpose<perm={order}>(x)
        y = Conv<pads=[1,1,1,1]>(t, w)
    }}"""
    model, inputs = parse_model(text, w=randn(8, 3, 3, 3)), {"x": Camera("uint8", pixels_layout, MEAN, STD)}
    image = np.random.default_rng(0).integers(0, 256, (1, 9, 11, 3), np.uint8)
    normalized = np.float32((image - MEAN) / STD).transpose(0, 3, 1, 2).transpose(np.argsort(order))
    (expected,) = run_onnxruntime(model, [normalized])
    pixels = image if pixels_layout == "nhwc" else image.transpose(0, 3, 1, 2)
    module = stridec.compile(model, inputs=inputs)
    assert_close(module(pixels), expected)
    assert_close(Reference(model, module.manifest.settings).run({"x": pixels})[0], expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mean": 0.5, "std": 0.2}, "--mean 127.5 --std 51"),
        ({"mean": (1, 2)}, "2 values for an image of 3 channels"),
        ({"std": 0}, "std nonzero"),
        ({"layout": "hwc"}, "not 'hwc'"),
        ({"dtype": "byte"}, "not 'byte'"),
    ],
)
def test_invalid_camera_is_rejected(keywords, message):
    with pytest.raises(stridec.Error, match=message):
        read_model(make_add_model("[1,3,8,8]", "[1]"), inputs={"a": Camera(**keywords)})


DETECTOR = """g (float[1,5,4] x, int64[1] max_boxes) => (int64[n,3] y) {
    boxes = Abs(x)
    scores = Einsum<equation="nbk,c->ncb">(x, classes)
    kept = NonMaxSuppression(boxes, scores, max_boxes)
    y = Neg(kept)
}"""


def test_outputs_suggested_by_the_error_compile():
    model, x, outputs = parse_model(DETECTOR, classes=randn(2)), randn(1, 5, 4), ["boxes", "scores"]
    with pytest.raises(
        stridec.Error, match=r"(?s)NonMaxSuppression at 'kept': .* depends on the data.*--outputs boxes scores$"
    ):
        stridec.compile(model)
    module = stridec.compile(model, outputs=outputs)
    expected_outputs = Reference(model, module.manifest.settings).run({"x": x})
    for actual, expected in zip(module(x), expected_outputs, strict=True):
        assert_close(actual, expected)


def test_misspelled_output_suggests_similar_names():
    with pytest.raises(stridec.Error, match=r"no tensor 'box'; similar names: \['boxes'\]"):
        read_model(parse_model(DETECTOR, classes=randn(2)), outputs=["box"])


def test_data_dependent_shape_is_rejected():
    with pytest.raises(stridec.Error, match="Reshape at 'y': its input 'shape' must be known at compile time"):
        read_model(parse_model("g (float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"))
