"""`build`: its signature, and its error messages."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops

X, W = te.placeholder((1, 4, 6, 6), name="x"), te.placeholder((8, 4, 3, 3), name="w")
Y = ops.conv(X, W)
WEIGHTS = np.ones((8, 4, 3, 3), "f")


def test_inputs_are_distinguished_by_identity_and_an_unused_one_is_kept():
    a, b, unused = (te.placeholder((3,), name="x") for _ in range(3))
    module = stridec.build([a, b, unused], topi.subtract(a, b))
    assert [spec.name for spec in module.manifest.inputs] == ["x", "x_1", "x_2"]
    assert module(*np.array([[5] * 3, [2] * 3, [9] * 3], "f")).tolist() == [3] * 3


def test_an_output_may_be_an_input_a_constant_or_another_output():
    x, c = te.placeholder((2,), name="x"), te.placeholder((2,), name="c")
    y = topi.add(x, c)
    results = stridec.build([x], [x, c, y, y, topi.negative(y)], constants={c: [10, 20]})(np.array([1, 2], "f"))
    assert np.array(results).tolist() == [[1, 2], [10, 20], [11, 22], [11, 22], [-11, -22]]


def test_scalars_and_empty_tensors():
    s, empty = te.placeholder((), name="s"), te.placeholder((0, 3), name="empty")
    module = stridec.build([s, empty], [te.compute((), lambda: s() * 2), topi.sum(empty, 0), topi.negative(empty)])
    doubled, total, negated = module(np.float32(4), np.zeros((0, 3), "f"))
    assert (doubled, total.tolist(), negated.shape) == (8, [0, 0, 0], (0, 3))


def test_a_module_keeps_its_own_copy_of_the_constants():
    weights = WEIGHTS.copy()
    module = stridec.build([X], Y, constants={W: weights})
    weights[:] = 0
    assert (module(np.ones((1, 4, 6, 6), "f")) == 36).all()


def test_explain_lists_the_selected_config_and_the_other_estimates():
    text = stridec.build([X], Y, constants={W: WEIGHTS}, choices={Y: {"algorithm": "indirect", "rows": 3}}).explain()
    assert re.search(r"indirect\(.*rows=3.*\): as requested", text)
    assert re.search(r"im2col: (about|at least) [\d,]+ cycles", text)


def test_source_returns_each_compilation_stage():
    module = stridec.build([X, W], ops.relu(Y))
    assert "sum(" in module.source("te") and "max(sum(" in module.source("fused")
    assert "prim_func" in module.source("tir") and "ret" in module.source("asm")
    with pytest.raises(stridec.Error, match="no 'cuda' source"):
        module.source("cuda")


def test_code_generation_is_deterministic():
    def build():
        x, w = te.placeholder(X.shape), te.placeholder(W.shape)
        return stridec.build([x, w], ops.max_pool(ops.conv(x, w, padding=1), 2), threads=2).code.objects

    assert build() == build()


def defer_conv_build(constants=None, **options):
    return lambda: stridec.build([X], Y, constants=constants or {W: WEIGHTS}, **options)


def defer_direct_build(**fields):
    return defer_conv_build(choices={Y: {"algorithm": "direct", **fields}})


def defer_identity_build(x):
    return lambda: stridec.build([x], topi.identity(x))


INVALID_BUILDS = {
    "'w', which is neither an input nor a constant": lambda: stridec.build([X], Y),
    "'x' is given 2 times": lambda: stridec.build([X, X, W], Y),
    "is computed; inputs and constants must be placeholders": lambda: stridec.build([Y], Y),
    "outputs must be te.Tensors; got ndarray": lambda: stridec.build([X], WEIGHTS),
    "no outputs": lambda: stridec.build([X], []),
    "shape (8, 4, 3), but its placeholder has (8, 4, 3, 3)": defer_conv_build({W: WEIGHTS[..., 0]}),
    "type float64, but its placeholder has float32": defer_conv_build({W: WEIGHTS.astype("float64")}),
    "has shape (n, 3)": defer_identity_build(te.placeholder((te.var("n"), 3))),
    "has type float16": defer_identity_build(te.placeholder((3,), "float16")),
    "reads 'x' from 1 to 6 in dimension 3": lambda: stridec.build([X], te.compute((6,), lambda i: X[0, 0, 0, i + 1])),
    "free variable alpha": lambda: stridec.build([X], topi.multiply(X, te.var("alpha", "float32"))),
    "unknown option 'thread'": defer_conv_build(thread=2),
    "threads=0": defer_conv_build(threads=0),
    "threads=1.5": defer_conv_build(threads=1.5),
    "unknown algorithm 'fastest'": defer_conv_build(algorithm="fastest"),
    "unknown target 'x86-avx3'": defer_conv_build(target="x86-avx3"),
    "choices names 'nowhere'": defer_conv_build(choices={"nowhere": "direct"}),
    "it depends on no sum or pooling": defer_conv_build(choices={X: "direct"}),
    "direct has no field 'colour'": defer_direct_build(colour=1),
    "rows=0": defer_direct_build(rows=0),
    "rows=100000": defer_direct_build(rows=100_000),
    "packing='tight'": defer_direct_build(packing="tight"),
    "depth_block=1000000": defer_direct_build(depth_block=1_000_000),
}


@pytest.mark.parametrize("message", INVALID_BUILDS)
def test_an_invalid_build_raises_a_specific_error(message):
    with pytest.raises(stridec.Error, match=re.escape(message)):
        INVALID_BUILDS[message]()


def test_the_example_exports_a_kernel_that_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["emit_kernel.py", str(tmp_path / "out")])
    kernel = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "emit_kernel.py"))["kernel"]
    image = np.random.default_rng(1).standard_normal((1, 32, 28, 28), "f")
    np.testing.assert_array_equal(stridec.load(tmp_path / "out")(image), kernel(image))
