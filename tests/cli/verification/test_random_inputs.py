import numpy as np
import onnx
import pytest

import stridec
from stridec.cli.verification.random_inputs import generate_inputs
from stridec.cli.verification.reference import Reference
from stridec.targets.artifact.program import TensorSpec


def generate_indices(element, nodes):
    """Return the distinct values of the input `i`, after ONNX Runtime has accepted them."""
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
        g (float[5,3] x, {element}[200,1] i) => (float[] y) <int64 four = {{4}}, float[2] values = {{0, 1}}>
        {{ {nodes} }}""")
    model.graph.output[0].ClearField("type")
    specs = [TensorSpec("x", (5, 3), "float32"), TensorSpec("i", (200, 1), element.replace("float", "float32"))]
    reference = Reference(model)
    x, indices = generate_inputs(specs, reference.run, model)
    reference.run({"x": x, "i": indices})
    return np.unique(indices).tolist()


@pytest.mark.parametrize(
    ("element", "nodes", "expected"),
    [
        ("int64", "y = Gather(x, i)", range(5)),
        ("int32", "t = Transpose(i)  y = Gather<axis=-1>(x, t)", range(3)),
        ("uint8", "c = Cast<to=7>(i)  y = Gather(x, c)", range(5)),
        ("float", "c = Cast<to=7>(i)  y = Gather(x, c)", range(5)),
        ("int64", "a = Gather(x, i)  b = Gather<axis=1>(x, i)  y = Size(b)", range(3)),
        ("int64", "y = GatherND(x, i)", range(5)),
        ("int64", "y = GatherElements(x, i)", range(5)),
        ("int64", "y = OneHot(i, four, values)", range(4)),
        ("int64", "y = Div(four, i)", range(1, 8)),
        ("int8", "c = Cast<to=7>(i)  s = Add(c, c)  y = Gather(x, s)", range(2)),
        ("int64", "s = Add(i, four)  y = Gather(x, s)", range(1)),
    ],
)
def test_random_integers_cover_the_valid_range(element, nodes, expected):
    assert generate_indices(element, nodes) == list(expected)


def test_floats_that_compute_an_index_are_narrowed():
    values = generate_indices("float", "f = Cast<to=1>(four)  m = Mul(i, f)  c = Cast<to=7>(m)  y = Gather(x, c)")
    assert len(values) > 100 and 0 <= min(values) < max(values) < 1


def test_a_model_that_rejects_all_random_inputs_asks_for_data():
    with pytest.raises(stridec.Error, match="give inputs with --data"):
        generate_indices("int64", "a = Add(i, four)  b = Add(a, four)  y = Gather(x, b)")


def test_no_row_of_a_mask_is_empty():
    (mask,) = generate_inputs([TensorSpec("mask", (100, 2), "int64")], lambda _: None)
    assert mask.any(axis=1).all() and not mask.all()
