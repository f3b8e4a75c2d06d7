"""Layers that are fused through a line buffer. A tiny L2 makes small tensors worth fusing."""

import numpy as np
import pytest
from tvm import te, topi

from stridec import ops
from support import windows
from support.fusion import count_groups
from support.kernels import register_simulated_target
from support.networks import Network, normal

SMALL_CACHE = [register_simulated_target(name, l2_bytes=16_384) for name in ("x86-avx2", "x86-avx512", "aarch64-neon")]


def relu(pair):
    return ops.relu(pair[0]), np.maximum(pair[1], 0)


@pytest.mark.parametrize(
    ("target", "batch", "size", "stride"),
    [(SMALL_CACHE[0], 1, 3, 1), (SMALL_CACHE[1], 3, 3, 2), (SMALL_CACHE[2], 2, 5, 1), (SMALL_CACHE[0], 1, 5, 2)],
)
def test_expand_depthwise_and_project_are_one_kernel(target, batch, size, stride):
    net = Network(batch, 4, 17, 51)
    block_input = net.conv(net.input, 6)
    expanded = relu(net.conv(block_input, 21))
    y, expected = net.conv(relu(net.conv(expanded, 21, size, groups=21, stride=stride)), 6)
    if stride == 1:  # strips read each other's rows of the shortcut, so it must not be overwritten
        y, expected = net.conv((topi.add(y, block_input[0]), expected + block_input[1]), 2)
    module = net.build_and_check(y, expected, target=target, algorithm="fused")
    assert count_groups(module, "line_buffer") == 1
    assert len(module.program.steps) == (3 if stride == 1 else 2)


def test_a_first_layer_and_its_pooling_are_one_kernel():
    net = Network(2, 3, 22, 101)
    y, value = net.conv(net.input, 20, 3, stride=2)
    pooled = windows.extract_windows(value, (3, 3), (2, 2), [(1, 1)] * 2, (1, 1), -np.inf).max((-1, -2))
    module = net.build_and_check(
        ops.max_pool(y, 3, stride=2, padding=1), pooled, target=SMALL_CACHE[0], algorithm="fused"
    )
    assert count_groups(module, "line_buffer") == len(module.program.steps) == 1


@pytest.mark.parametrize(
    ("window", "consumer"),
    [
        ({"size": 3}, {"size": 5, "groups": 16, "stride": 2}),
        ({"size": 3, "stride": 2}, {"size": 3}),
        ({"size": 3, "stride": 4}, {"size": 3, "groups": 16}),
    ],
)
def test_a_consumer_with_a_window_gets_a_second_line_buffer(window, consumer):
    net = Network(2, 4, 23, 37)
    pair = net.conv(net.conv(net.conv(net.input, 16), 16, groups=16, **window), 16, **consumer)
    module = net.build_and_check(*pair, target=SMALL_CACHE[0], algorithm="fused")
    assert [level.name for level in module.report.fused.stages[0].storage] == ["LINE_BUFFER", "LINE_BUFFER", "GLOBAL"]


def test_the_consumer_s_shortcut_is_read_from_the_line_buffer():
    net = Network(2, 4, 23, 37)
    shortcut = net.conv(net.input, 16)
    y, value = net.conv(net.conv(shortcut, 16, 3, groups=16), 16)
    module = net.build_and_check(
        topi.add(y, shortcut[0]), value + shortcut[1], target=SMALL_CACHE[0], algorithm="fused"
    )
    assert count_groups(module, "line_buffer") == len(module.program.steps) == 1


def test_a_row_of_a_volume_is_a_plane():
    net, shapes = Network(2, 4, 7, 9, 13), [(16, 4, 1, 1, 1), (16, 1, 3, 3, 3), (8, 16, 3, 3, 3)]
    y, value = net.input
    for shape in shapes:
        net.constants[w := te.placeholder(shape)] = weights = normal(*shape)
        padding, groups = shape[-1] // 2, value.shape[1] // shape[1]
        y = ops.conv(y, w, padding=padding, groups=groups)
        value = windows.conv(value, weights, [1] * 3, [(padding, padding)] * 3, [1] * 3, groups)
    assert count_groups(net.build_and_check(y, value, target=SMALL_CACHE[0], algorithm="fused"), "line_buffer") == 1
