"""Which groups are formed, by cost and by request, and what `explain` says about them."""

import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.ops.normalization import compute_moments
from support.fusion import count_epilogue_reductions, count_groups
from support.kernels import get_algorithms, register_simulated_target
from support.networks import Network

SMALL_CACHE = register_simulated_target("x86-avx2", l1_bytes=4096, l2_bytes=16_384, l3_bytes=32_768)


def build_separable_layers(**options):
    net = Network(1, 4, 17, 51)
    return net.build_and_check(*net.conv(net.conv(net.input, 24), 24, 3, groups=24), target=SMALL_CACHE, **options)


@pytest.mark.parametrize("algorithm", ["auto", "direct", "scatter"])
def test_layers_are_fused_unless_another_algorithm_is_requested_and_applies(algorithm):
    assert count_groups(build_separable_layers(algorithm=algorithm), "line_buffer") == 1


def test_explain_compares_a_group_with_its_members():
    text = build_separable_layers().explain()
    assert "  fused: about" in text and "  unfused: about" in text and "not fused" not in text


@pytest.mark.parametrize(
    ("algorithm", "reason"), [("indirect", "indirect, has no tile kernel"), ("unfused", "unfused is requested")]
)
def test_explain_names_the_request_that_prevents_a_group(algorithm, reason):
    module = build_separable_layers(algorithm=algorithm)
    assert "fused" not in get_algorithms(module) and reason in module.explain()


def test_a_group_that_is_estimated_to_be_slower_is_not_formed():
    """Fused, the dense layer could not use Winograd."""
    net = Network(1, 32, 24, 24)
    y, _ = net.conv(net.conv(net.input, 32, 3), 32, 3, groups=32)
    module = stridec.build([net.x], y, constants=net.constants, target=SMALL_CACHE, threads=1)
    assert "winograd" in get_algorithms(module) and "as long as its members" in module.explain()
    assert "note: " not in module.explain()  # `stridec compile` would print it


def test_a_requested_algorithm_leaves_normalizations_fused():
    x = te.placeholder((900, 32))
    y = ops.layer_norm(x)
    k = te.reduce_axis((0, 900))
    sums = te.compute((32,), lambda c: te.sum(y[k, c], k))
    module = stridec.build([x], [y, sums], target=SMALL_CACHE, threads=1, algorithm="direct")
    assert count_groups(module, "tile") == count_epilogue_reductions(module) == 1
    module = stridec.build([x], [y, sums], target=SMALL_CACHE, threads=1, choices={sums: "direct"})
    assert (count_groups(module, "tile"), count_epilogue_reductions(module)) == (1, 0)


def test_sums_down_the_columns_are_not_tiled_by_parts_of_a_cache_line():
    x = te.placeholder((1300, 24))
    module = stridec.build([x], compute_moments(x, [0])[1], target=SMALL_CACHE, threads=2)
    assert not count_groups(module, "tile") and "as long as its members" in module.explain()
