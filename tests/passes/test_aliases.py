import numpy as np
import pytest
from tvm import te

from stridec import ops
from stridec.passes.aliases import accumulate_outputs, guard_aliased_writes, order_aliased_writes
from stridec.schedules.ir import Axis, Tensor, add, define_stage, multiply
from stridec.schedules.ir.graph import Graph
from stridec.schedules.ir.verifier import InvalidIrError, verify_aliased_writes, verify_graph
from stridec.targets.dtype import DType
from support.passes import apply_passes, create_values, interpret_graph, read_graph

AXIS = Axis("i", 4)
A, B = (Tensor(name, (4,), DType.FLOAT32) for name in "ab")
STATUS_STAGE = define_stage("status", [], Tensor("failed_check", (), DType.INT32)[()])


def create_graph(updates, *other_stages):
    """Return a graph that updates each input in `updates` to its expression, then runs `other_stages`."""
    stages = [define_stage(f"new_{old.name}", [AXIS], value) for old, value in updates.items()]
    aliases = {stage.output: old for stage, old in zip(stages, updates, strict=True)}
    stages += other_stages
    has_status = STATUS_STAGE in stages
    inputs = (A, B, *STATUS_STAGE.inputs * has_status)
    outputs = tuple(stage.output for stage in stages)
    return Graph(inputs, outputs, {}, tuple(stages), aliases, STATUS_STAGE.output if has_status else None)


def order_and_check(graph):
    """Return the ordered stages' names, after asserting that sharing the aliased buffers changes no result."""
    with pytest.raises(InvalidIrError):
        verify_aliased_writes(graph)
    verify_aliased_writes(result := apply_passes(graph, order_aliased_writes))
    inputs = list(create_values(graph.inputs).values())
    shared = interpret_graph(result, inputs, share_aliases=True)
    np.testing.assert_equal(shared, interpret_graph(graph, inputs))
    return [stage.name for stage in result.stages]


def test_a_write_follows_the_readers_of_the_old_value():
    assert order_and_check(create_graph({A: add(A[AXIS], 1)}, define_stage("y", [AXIS], multiply(A[AXIS], 2)))) == [
        "y",
        "new_a",
    ]


def test_a_write_follows_the_status():
    assert order_and_check(create_graph({A: add(A[AXIS], 1)}, STATUS_STAGE)) == ["status", "new_a"]


def test_a_swap_takes_one_copy():
    assert len(order_and_check(create_graph({A: B[AXIS], B: A[AXIS]}))) == 3


@pytest.mark.parametrize(("status", "increment"), [(0, 1), (2, 0)])
def test_a_guarded_write_keeps_the_old_value_after_a_failed_check(status, increment):
    verify_graph(result := guard_aliased_writes(create_graph({A: add(A[AXIS], 1)}, STATUS_STAGE)))
    a = np.arange(4, dtype="float32")
    np.testing.assert_array_equal(interpret_graph(result, [a, a, np.array(status, "int32")])[0], a + increment)


def test_an_accumulated_output_aliases_a_new_input():
    x = te.placeholder((4,), name="x")
    verify_graph(result := accumulate_outputs(read_graph([x], [ops.relu(x)])))
    assert result.aliases == {result.outputs[0]: result.inputs[1]}
    inputs = [np.array([-1, 0, 1, 2], "float32"), np.full(4, 10, "float32")]
    np.testing.assert_array_equal(interpret_graph(result, inputs, share_aliases=True)[0], [10, 10, 11, 12])
