"""The number of kernels and the layouts after the graph passes."""

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops
from stridec.ops.movement import slice_axes
from stridec.passes.fuse_elementwise import fuse_elementwise, fuse_into_reductions
from support.kernels import get_algorithms, relative_error
from support.networks import Network, normal
from support.passes import apply_passes, find_reduction_stages, list_ops, read_graph


def test_an_epilogue_with_a_diamond_fuses_into_its_convolution():
    net = Network(1, 8, 6, 6)
    y, expected = net.conv(net.input, 16)
    module = net.build_and_check(topi.multiply(y, ops.sigmoid(y)), expected / (1 + np.exp(-expected)))
    assert len(module.program.steps) == 1


def test_a_residual_is_added_in_place_and_channels_last():
    net = Network(1, 8, 6, 5)
    shortcut = net.conv(net.input, 24)
    branch = net.conv(net.conv(shortcut, 16), 24)
    module = net.build_and_check(
        *net.conv((ops.relu(topi.add(branch[0], shortcut[0])), np.maximum(branch[1] + shortcut[1], 0)), 8)
    )
    first, _, third, _ = module.program.steps
    assert third.arguments[0] == first.arguments[0]
    assert module.report.calls[0].problem.stage.output.shape == (1, 6, 5, 24)


def test_concatenation_needs_no_kernel():
    net = Network(1, 8, 6, 6)
    parts = [net.conv(net.input, outputs) for outputs in (8, 19, 16)]
    concatenated = topi.concatenate([y for y, _ in parts], 1), np.concatenate([value for _, value in parts], 1)
    assert (
        len(
            net.build_and_check(*net.conv((ops.relu(concatenated[0]), np.maximum(concatenated[1], 0)), 8)).program.steps
        )
        == 4
    )


def test_a_channel_shuffle_folds_into_the_next_convolution():
    net = Network(1, 8, 5, 5)
    y, value = net.conv(net.input, 24)
    shuffled = topi.reshape(topi.transpose(topi.reshape(y, (1, 2, 12, 5, 5)), (0, 2, 1, 3, 4)), y.shape)
    value = value.reshape(1, 2, 12, 5, 5).swapaxes(1, 2).reshape(value.shape)
    assert len(net.build_and_check(*net.conv((shuffled, value), 8)).program.steps) == 2


@pytest.mark.parametrize("algorithm", ["direct", "indirect", "im2col", "winograd"])
def test_padding_around_a_slice_reads_zeros_not_the_cropped_elements(algorithm):
    net = Network(1, 8, 12, 12)
    cropped = topi.strided_slice(net.x, [0, 0, 2, 3], [1, 8, 10, 9]), net.image[:, :, 2:10, 3:9]
    assert algorithm in get_algorithms(net.build_and_check(*net.conv(cropped, 16, 3), algorithm=algorithm))


def test_a_view_that_is_not_affine_stays_a_stage_and_the_convolution_a_gemm():
    net = Network(1, 16, 5, 5)
    doubled = te.compute((1, 16, 10, 10), lambda n, c, h, w: net.x[n, c, h // 2, w // 2])
    module = net.build_and_check(*net.conv((doubled, net.image.repeat(2, 2).repeat(2, 3)), 16, 3), algorithm="direct")
    assert get_algorithms(module)[-1] == "direct"


def test_equal_layers_reuse_a_kernel_and_workspace_buffers():
    net = Network(1, 16, 12, 12)
    pair = net.input
    for _ in range(8):
        pair = net.conv(pair, 16)
    module = net.build_and_check(*pair)
    assert len({step.function for step in module.program.steps}) == 3  # the first and last change the layout
    assert len({step.arguments[0] for step in module.program.steps[:-1]}) == 2


def test_stages_that_read_only_constants_are_folded():
    x, a, b = (te.placeholder((4, 4), name=name) for name in "xab")
    values = {a: normal(4, 4), b: normal(4, 4)}
    folded = topi.add(topi.exp(topi.matmul(a, b)), topi.cast(topi.argmax(a, axis=0), "float32"))
    module, image = stridec.build([x], topi.multiply(x, folded), constants=values), normal(4, 4)
    expected = image * (np.exp(values[a].astype("float64") @ values[b]) + values[a].argmax(0))
    assert relative_error(module(image), expected) < 1e-6
    assert len(module.program.steps) == 1


def test_a_chain_deeper_than_the_recursion_limit_compiles():
    x = y = te.placeholder((8,), name="x")
    for _ in range(1200):
        y = te.compute((8,), lambda i: y[i] + 1)  # noqa: B023 (called at once)
    assert stridec.build([x], y)(np.zeros(8, "f")).tolist() == [1200] * 8


@pytest.mark.parametrize("batch", [1, 3])
def test_a_per_channel_gate_scales_the_next_weights(batch):
    net = Network(batch, 4, 12, 12)
    y, value = net.conv(net.input, 20)
    gated = (
        topi.multiply(y, ops.sigmoid(ops.avg_pool(y, 12))),
        value / (1 + np.exp(-value.mean((2, 3), keepdims=True))),
    )
    module = net.build_and_check(*net.conv(gated, 8))
    assert sum(call.problem.stage.size == value.size for call in module.report.calls) == 1


def test_a_resized_axis_keeps_its_position_in_the_layout():
    x = te.placeholder((3, 5, 16))
    wide = te.compute((3, 5, 24), lambda c, i, j: te.exp(x[c, i, j * 2 // 3]), name="wide")
    y = te.compute((3, 4, 24), lambda c, i, j: wide[c, i, j] + wide[c, i + 1, j])
    assert [call.arguments[0].shape for call in stridec.build([x], y).report.calls] == [(3, 5, 24), (3, 4, 24)]


@pytest.mark.parametrize(
    ("readers", "pixel_count"),
    [
        ([np.s_[::2, ::2]], 6 * 5),
        ([np.s_[3:4, :]], 10),
        ([np.s_[10:0:-3, 1::4], np.s_[4:5, 5:6]], 4 * 3),
        ([np.s_[::2, :], np.s_[1::4, :]], 11 * 10),
    ],
)
def test_bounds_inference_computes_only_the_loaded_elements(readers, pixel_count):
    net = Network(1, 8, 11, 10)
    y, expected = net.conv(net.input, 16)
    y, expected = ops.relu(y), np.maximum(expected, 0)
    ranges = [{2: range(11)[rows], 3: range(10)[columns]} for rows, columns in readers]
    parts = [topi.sum(slice_axes(y, spans), axis=(2, 3)) for spans in ranges]
    total = sum(expected[:, :, *slices].sum((2, 3)) for slices in readers)
    module = net.build_and_check(te.compute((1, 16), lambda n, c: sum(part[n, c] for part in parts)), total)
    assert max(call.arguments[0].size for call in module.report.calls) == 16 * pixel_count


def test_bounds_inference_handles_a_strided_load_of_padding():
    values, x = normal(9), te.placeholder((9,))
    padded = ops.pad(te.compute((9,), lambda i: te.exp(x[i])), [(3, 3)])
    z = te.compute((7,), lambda i: padded[2 * i] + padded[2 * i + 2])
    expected = np.pad(np.exp(values), 3)[::2]
    assert relative_error(stridec.build([x], z)(values), expected[:-1] + expected[1:]) < 1e-6


# From IR to IR.


def declare_product(x, w):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))


X, W = te.placeholder((4, 20), name="x"), te.placeholder((20, 6), name="w")


def test_an_elementwise_diamond_becomes_the_epilogue_of_its_reduction():
    y = ops.relu(declare_product(X, W))
    graph = read_graph([X, W], [te.compute(y.shape, lambda i, j: te.exp(-y[i, j]))])
    assert len(apply_passes(graph, fuse_elementwise).stages) == 1


def test_a_stage_keeps_at_most_one_reduction():
    graph = read_graph([X, W], [topi.add(declare_product(X, W), declare_product(ops.relu(X), W))])
    assert len(find_reduction_stages(apply_passes(graph, fuse_elementwise))) == 2


def test_a_broadcast_producer_is_not_recomputed():
    row = te.compute((20,), lambda j: te.exp(W[j, 0]))
    graph = read_graph([X, W], [te.compute(X.shape, lambda i, j: X[i, j] * row[j])])
    assert [stage.size for stage in apply_passes(graph, fuse_elementwise).stages] == [20, 80]


def test_the_producers_of_a_concatenation_write_their_parts_of_it():
    first, second = declare_product(X, W), declare_product(X, ops.relu(W))
    y = te.compute((4, 12), lambda i, j: te.if_then_else(j < 6, first[i, j], second[i, j - 6]))
    result = apply_passes(read_graph([X, W], [y]), fuse_elementwise)
    assert [(stage.output, stage.size) for stage in find_reduction_stages(result)] == [(result.outputs[0], 24)] * 2
    assert "select" not in list_ops(result)


def test_a_producer_is_fused_into_a_reduction_that_reads_each_element_once():
    squares, k = te.compute(X.shape, lambda i, j: X[i, j] * X[i, j]), te.reduce_axis((0, 20))
    graph = fuse_elementwise(read_graph([X], [te.compute((4,), lambda i: te.sum(squares[i, k], axis=k))]))
    assert (len(graph.stages), len(apply_passes(graph, fuse_into_reductions).stages)) == (2, 1)


def test_a_producer_is_not_fused_into_a_matrix_product():
    graph = fuse_elementwise(read_graph([X, W], [declare_product(ops.relu(X), W)]))
    assert len(apply_passes(graph, fuse_into_reductions).stages) == 2
