from tvm import te

from stridec import ops
from stridec.passes.inline_views import inline_views
from support.passes import apply_passes, find_reduction_stages, read_graph


def test_a_transpose_and_a_slice_become_indexing():
    x = te.placeholder((6, 8), name="x")
    transposed = te.compute((8, 6), lambda i, j: x[j, i])
    sliced = te.compute((4, 6), lambda i, j: transposed[2 * i, j])
    result = apply_passes(read_graph([x], [ops.sigmoid(sliced)]), inline_views)
    assert len(result.stages) == 2  # the sigmoid, and the copy to the output
    assert result.stages[0].inputs == list(result.inputs)


def test_padding_becomes_a_guard_in_the_convolution():
    x, w = te.placeholder((6,), name="x"), te.placeholder((3,), name="w")
    padded, k = (
        te.compute((8,), lambda i: te.if_then_else(te.all(i >= 1, i < 7), x[i - 1], 0.0)),
        te.reduce_axis((0, 3)),
    )
    graph = read_graph([x, w], [te.compute((6,), lambda i: te.sum(padded[i + k] * w[k], axis=k))])
    (convolution,) = find_reduction_stages(result := apply_passes(graph, inline_views))
    assert set(convolution.inputs) == set(result.inputs)


def test_a_gather_is_not_a_view():
    x, indices = te.placeholder((100,), name="x"), te.placeholder((8,), "int32", name="indices")
    graph = read_graph([x, indices], [ops.sigmoid(te.compute((8,), lambda i: x[indices[i]]))])
    assert apply_passes(graph, inline_views).stages == graph.stages
