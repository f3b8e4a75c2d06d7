from tvm import te

from stridec import ops
from stridec.passes.choose_layouts import choose_layouts
from stridec.passes.inline_views import inline_views
from support.passes import apply_passes, read_graph


def choose_for_two_layers():
    x, w1, w2 = te.placeholder((1, 3, 5, 6), name="x"), te.placeholder((8, 3, 1, 1)), te.placeholder((4, 8, 1, 1))
    graph = read_graph([x], [ops.conv(ops.relu(ops.conv(x, w1)), w2)], [w1, w2])
    return graph, apply_passes(graph, inline_views, choose_layouts)


def test_a_convolution_and_its_elementwise_reader_store_channels_last():
    _, result = choose_for_two_layers()
    shapes = {stage.output.shape for stage in result.stages if 8 in stage.output.shape}
    assert shapes == {(1, 5, 6, 8)}


def test_inputs_and_outputs_keep_the_users_layout():
    graph, result = choose_for_two_layers()
    assert (result.inputs, result.outputs) == (graph.inputs, graph.outputs)
    assert result.stages[-1].output.shape == (1, 4, 5, 6)
