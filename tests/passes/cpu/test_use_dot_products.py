import pytest
from tvm import te

from stridec import targets
from stridec.passes.cpu.use_dot_products import use_dot_products
from stridec.schedules.ir.verifier import verify_graph
from support.passes import find_reduction_stages, list_ops, read_graph


def read_product_graph(dtype):
    x, w, k = te.placeholder((8, 32), dtype, name="x"), te.placeholder((32, 16), "int8"), te.reduce_axis((0, 32))
    y = te.compute((8, 16), lambda i, j: te.sum(x[i, k].astype("int32") * w[k, j].astype("int32"), axis=k))
    return read_graph([x], [y], [w])


@pytest.mark.parametrize(("target", "depth"), [("x86-avx2", 2), ("x86-avx512-vnni", 4), ("aarch64-dotprod", 4)])
def test_an_int8_sum_takes_one_step_for_each_dot_product(target, depth):
    verify_graph(result := use_dot_products(read_product_graph("uint8"), targets.find_target(target)))
    assert "dot" in list_ops(result)
    assert [stage.reduction.length for stage in find_reduction_stages(result)] == [32 // depth]


def test_a_sum_of_wider_integers_is_unchanged():
    graph = read_product_graph("int32")
    assert use_dot_products(graph, targets.find_target("x86-avx512-vnni")).stages == graph.stages
