"""Control flow and sequences, resolved at compile time."""

import itertools
from typing import Any

import numpy as np
import onnx
from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.movement import compute_chunk_sizes, squeeze, unsqueeze
from stridec.frontends.onnx.registry import ConstantRequiredError, Node, operator
from stridec.frontends.onnx.values import Constant, Value, get_value_shape
from stridec.ops.elementwise import elementwise, select
from stridec.ops.stages import get_shape, normalize_axis

_SEQUENCE_REMARK = "a model's own inputs and outputs must be tensors"


@operator("If", remark="a condition that depends on the data runs both branches, which must agree in shape")
def if_(condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, node: Node) -> tuple[Any, ...]:
    if isinstance(condition, Constant):
        return tuple(node.import_subgraph(then_branch if condition.array.item() else else_branch, ()))
    predicate = ops.reshape(condition, ())

    def run_branch(branch: onnx.GraphProto, is_then: bool) -> list[Any]:
        """The checks of a branch apply only if it is taken."""
        first = len(node.checks)
        results = node.import_subgraph(branch, ())
        node.checks[first:] = [check.only_if(predicate, is_then) for check in node.checks[first:]]
        return results

    pairs = list(zip(run_branch(then_branch, True), run_branch(else_branch, False), strict=True))
    if any(isinstance(a, list) or get_value_shape(a) != get_value_shape(b) for a, b in pairs):
        raise ConstantRequiredError("condition", condition)
    return tuple(elementwise("if", select, predicate, *map(node.to_tensor, pair)) for pair in pairs)


@operator("Loop", remark="unrolled; the number of trips must not depend on the data")
def loop(
    trip_count: int | None, condition: Value | None, *carried: Value | list[Value], body: onnx.GraphProto, node: Node
) -> tuple[Any, ...]:
    state, scan_outputs = list(carried), []
    should_continue = Constant.from_array("condition", np.array(True)) if condition is None else condition
    for iteration in itertools.count() if trip_count is None else range(trip_count):
        if condition is not None and not isinstance(should_continue, Constant):
            raise ConstantRequiredError("condition", should_continue)
        if condition is not None and not should_continue.array.item():
            break
        node.count_nodes(1)
        counter = Constant.from_array("trip", np.array(iteration))
        should_continue, *results = node.import_subgraph(body, [counter, should_continue, *state])
        state = results[: len(state)]
        scan_outputs.append(results[len(state) :])
    sequences = zip(*scan_outputs, strict=True)
    return *state, *(concat_from_sequence(list(steps), axis=0, new_axis=1, node=node) for steps in sequences)


@operator("SequenceEmpty", remark=_SEQUENCE_REMARK)
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct", remark=_SEQUENCE_REMARK)
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@operator("SequenceInsert", remark=_SEQUENCE_REMARK)
def sequence_insert(items: list[Value], item: Value, position: int | None = None) -> list[Value]:
    return [*items, item] if position is None else [*items[:position], item, *items[position:]]


@operator("SequenceAt", remark=_SEQUENCE_REMARK)
def sequence_at(items: list[Value], position: int) -> Value:
    return items[position]


@operator("SequenceLength", remark=_SEQUENCE_REMARK)
def sequence_length(items: list[Value]) -> np.ndarray:
    return np.array(len(items))


@operator("SplitToSequence", remark=_SEQUENCE_REMARK)
def split_to_sequence(
    x: te.Tensor, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1, node: Node
) -> list[Value]:
    extent = get_shape(x)[normalize_axis(axis, x.ndim)]
    if split is not None and split.ndim:
        return ops.split(x, split.tolist(), axis)
    size = 1 if split is None else int(split)
    node.count_nodes(extent // max(1, size))
    tensors = ops.split(x, compute_chunk_sizes(extent, size), axis)
    return tensors if keepdims or split is not None else [squeeze(tensor, [axis]) for tensor in tensors]


@operator("ConcatFromSequence", remark=_SEQUENCE_REMARK)
def concat_from_sequence(items: list[Value], *, axis: int, new_axis: int = 0, node: Node) -> te.Tensor:
    tensors = map(node.to_tensor, items)
    return ops.concat([unsqueeze(tensor, [axis]) if new_axis else tensor for tensor in tensors], axis)
