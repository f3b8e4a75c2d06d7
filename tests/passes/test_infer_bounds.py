from tvm import te

from stridec import ops
from stridec.passes.infer_bounds import infer_bounds
from support.passes import apply_passes, read_graph


def get_stage_sizes(read_elements, extent):
    """Return the sizes of two chained producers of 16 elements, of which `read_elements` reads `extent`."""
    x = te.placeholder((16,), name="x")
    producer = ops.sigmoid(ops.relu(x))
    graph = read_graph([x], [te.compute((extent,), lambda i: read_elements(producer, i))])
    return [stage.size for stage in apply_passes(graph, infer_bounds).stages[:2]]


def test_a_strided_read_restricts_every_producer():
    assert get_stage_sizes(lambda t, i: t[4 * i + 1], 4) == [4, 4]


def test_the_range_covers_all_reads():
    assert get_stage_sizes(lambda t, i: t[i] + t[i + 4], 4) == [8, 8]


def test_a_small_saving_is_not_taken():
    assert get_stage_sizes(lambda t, i: t[i], 15) == [16, 16]
