import pytest
from tvm import te

from stridec.passes.cpu.specialize_softmax_exp import specialize_softmax_exp
from stridec.schedules.ir.verifier import verify_graph
from support.passes import list_ops, read_graph


@pytest.mark.parametrize(("reduced_length", "expected"), [(8, "exp_nonpositive"), (4, "exp")])
def test_exp_is_specialized_only_if_the_maximum_covers_the_element(reduced_length, expected):
    x, k = te.placeholder((2, 8), name="x"), te.reduce_axis((0, reduced_length))
    maximum = te.compute((2,), lambda i: te.max(x[i, k], axis=k))
    graph = read_graph([x], [te.compute(x.shape, lambda i, j: te.exp(x[i, j] - maximum[i]))])
    verify_graph(result := specialize_softmax_exp(graph))
    assert [op for op in list_ops(result) if "exp" in op] == [expected]
