"""Run-time index checks: an out-of-range index is an error on every target."""

import numpy as np
import pytest

import stridec
from support.graphs import assert_matches_onnxruntime, parse_model, randn
from support.tools import require_tool

TABLE = randn(5, 3)


def make_model(body, index_shape="2", **weights):
    return parse_model(f"g (int64[{index_shape}] i) => (float[] y) {{ {body} }}", t=TABLE, **weights)


@pytest.mark.parametrize(
    ("body", "valid", "invalid", "message"),
    [
        ("y = Gather(t, i)", [-5, 4], [[0, 5], [-6, 0], [0, 2**32]], "Gather.: an index is outside the range -5 to 4"),
        ("y = GatherElements <axis = 1> (t, i)", [[2, -3]], [[[3, 0]]], "-3 to 2"),
        ("y = GatherND(t, i)", [[4, 2]], [[[2, 4]]], "coordinate 1 of an index is outside the range -3 to 2"),
        ("y = NegativeLogLikelihoodLoss(row, i)", [1], [[2], [-1]], "a label is outside the range 0 to 1"),
        ("y = SoftmaxCrossEntropyLoss <ignore_index = -100> (t, i)", [0, 2, -100, 1, 1], [[0, 2, -1, 1, 1]], "0 to 2"),
        (
            "u = Unsqueeze(row, zero)  y = MaxUnpool <kernel_shape = [2], strides = [2]> (u, i)",
            [[[0, 3]]],
            [[[[0, 4]]], [[[0, -1]]]],
            "0 to 3",
        ),
        ("y = ScatterND(t, i, one)", [[4, 2]], [[[5, 0]]], "coordinate 0"),
        ("y = ScatterElements(t, i, row)", [[4, 0]], [[[0, -6]]], "-5 to 4"),
        (
            "y = ReverseSequence(t, i)",
            [1, 5, 2],
            [[1, 6, 2], [-1, 1, 1]],
            "a sequence length is outside the range 0 to 5",
        ),
    ],
)
def test_an_index_out_of_range_is_an_error(body, valid, invalid, message):
    model = make_model(body, ", ".join(map(str, np.shape(valid))), one=randn(1), row=randn(1, 2), zero=[0])
    module = assert_matches_onnxruntime(model, np.array(valid))
    expected = module(valid)
    for indices in invalid:
        with pytest.raises(stridec.Error, match=message):
            module(indices)
        np.testing.assert_array_equal(module(valid), expected)


def test_only_the_branch_that_is_taken_is_checked():
    model = make_model(
        """small = Less(i, five)
        y = If <then_branch = a () => (float[] p) { p = Gather(t, i) },
                else_branch = b () => (float[] q) { q = Gather(u, i) }> (small)""",
        "1",
        five=[5],
        u=randn(9, 3),
    )
    module = stridec.compile(model)
    np.testing.assert_array_equal(module([8]), randn(9, 3)[8:])
    for index, message in ((9, "'q' .Gather.*-9 to 8"), (-6, "'p' .Gather.*-5 to 4")):
        with pytest.raises(stridec.Error, match=message):
            module([index])


def test_runner_reports_a_check_message_with_special_characters():
    require_tool("qemu-aarch64")
    model = make_model("y = Gather(t, i)")
    model.graph.node[0].name = '*/ "\\ %s é'
    with pytest.raises(stridec.Error, match=r"%s é' \(Gather\): an index is outside"):
        stridec.compile(model, target="aarch64-neon")([0, 5])


def test_failed_check_leaves_an_accumulated_output_unchanged():
    module, out = stridec.compile(make_model("y = Gather(t, i)"), accumulate=True), randn(2, 3)
    with pytest.raises(stridec.Error, match="outside"):
        module([0, 5], out=out)
    np.testing.assert_array_equal(out, randn(2, 3))


def test_a_check_late_in_the_forward_pass_still_precedes_every_update():
    model = parse_model(
        """g (float[4, 3] x) => (float[4, 3] y) {
            n = BatchNormalization(x, scale, shift, mean, variance)
            s = ReduceMax <keepdims = 0> (x)  i = Cast <to = 7> (s)  row = Gather(t, i)  y = Add(n, row)
        }""",
        t=TABLE,
        **{name: np.full(3, value, "float32") for value, name in enumerate(["shift", "scale", "mean", "variance"])},
    )
    step = stridec.train_step(model, loss="mse", optimizer="adam")
    step(randn(4, 3), randn(4, 3))
    before = step.state.copy()
    with pytest.raises(stridec.Error, match="outside"):
        step(randn(4, 3) + 9, randn(4, 3))
    np.testing.assert_array_equal(step.state, before)
