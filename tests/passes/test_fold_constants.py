from functools import partial

import pytest
from tvm import te, topi

from stridec import ops
from stridec.passes.fold_constants import fold_constants
from support.passes import apply_passes, list_ops, read_graph


def test_a_stage_of_constants_becomes_a_constant_and_its_operand_is_dropped():
    x, w = te.placeholder((4, 8), name="x"), te.placeholder((4, 8))
    graph = read_graph([x], [topi.add(x, ops.sigmoid(w))], [w])
    result = apply_passes(graph, partial(fold_constants, may_grow=False))
    assert "sigmoid" in list_ops(graph) and "sigmoid" not in list_ops(result)
    assert len(result.constants) == 1 and result.constants.keys().isdisjoint(graph.constants)


def test_a_constant_of_one_element_becomes_a_literal():
    x, scale = te.placeholder((8,), name="x"), te.placeholder((1,))
    graph = read_graph([x], [te.compute((8,), lambda i: x[i] * scale[0])], [scale])
    assert apply_passes(graph, partial(fold_constants, may_grow=False)).constants == {}


@pytest.mark.parametrize(("may_grow", "expected_size"), [(False, 512), (True, 256 * 512)])
def test_a_large_broadcast_is_folded_only_if_constants_may_grow(may_grow, expected_size):
    x, bias = te.placeholder((256, 512), name="x"), te.placeholder((512,))
    graph = read_graph([x], [topi.add(x, te.compute(x.shape, lambda _, j: bias[j]))], [bias])
    (constant,) = apply_passes(graph, partial(fold_constants, may_grow=may_grow)).constants
    assert constant.size == expected_size


def test_a_constant_output_keeps_its_stage():
    w = te.placeholder((8,))
    result = apply_passes(read_graph([], [ops.relu(w)], [w]), partial(fold_constants, may_grow=True))
    assert [stage.output for stage in result.stages] == list(result.outputs)
