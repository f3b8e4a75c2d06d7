"""For a longer run: STRIDEC_SEEDS=1000 pytest tests/frontends/onnx/test_random_graphs.py"""

import os
import random

import onnx
import pytest

import stridec
from stridec.frontends.onnx import read_model
from support.graphs import assert_matches_onnxruntime
from support.random_graphs import make_random_graph

SEEDS = range(int(os.environ.get("STRIDEC_SEEDS", "30")))
BOUNDARY_VALUES = (-(2**63), -(2**31), -5, -1, 0, 1, 2, 7, 2**16, 2**31, 2**40, 2**63 - 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_onnxruntime(seed):
    assert_matches_onnxruntime(*make_random_graph(seed), tolerance=1e-4)


def corrupt_bytes(model, rng):
    for tensor in model.graph.initializer:  # so that most corruption hits the graph structure
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.raw_data) > 256:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
            tensor.Clear()
    data = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.randrange(8)])
    return data[: rng.choice([None, None, None, rng.randrange(len(data))])]


def corrupt_fields(model, rng):
    node, graph = rng.choice(model.graph.node), model.graph
    lists = [a.ints for a in node.attribute if a.ints] + [t.dims for t in graph.initializer if t.name in node.input]
    for tensor in graph.initializer:
        if tensor.name in node.input and tensor.data_type == onnx.TensorProto.INT64:
            tensor.int64_data[:] = onnx.numpy_helper.to_array(tensor).ravel()
            tensor.ClearField("raw_data")
            lists.append(tensor.int64_data)
    match rng.randrange(5):
        case 0:
            node.op_type = rng.choice(sorted(schema.name for schema in onnx.defs.get_all_schemas()))
        case 1:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *(n.output[0] for n in graph.node)])
        case 2 if node.attribute:
            rng.choice(node.attribute).i = rng.choice(BOUNDARY_VALUES)
        case _ if any(lists):
            numbers = rng.choice([numbers for numbers in lists if numbers])
            index = rng.randrange(len(numbers))
            numbers[index : index + 1] = rng.choices(BOUNDARY_VALUES, k=rng.choice([0, 1, 1, 1, 2]))
    return model.SerializeToString()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("corrupt", [corrupt_bytes, corrupt_fields])
def test_corrupted_file_is_read_or_rejected(corrupt, seed, tmp_path):
    rng, path, error_count = random.Random(seed), tmp_path / "corrupted.onnx", 0
    for _ in range(20):
        path.write_bytes(corrupt(make_random_graph(seed)[0], rng))
        try:
            read_model(path)
        except stridec.Error:
            error_count += 1
    assert error_count
