from functools import partial

import pytest
from tvm import te

from stridec import targets
from stridec.passes.cpu.promote_int8_to_float32 import promote_int8_to_float32
from support.passes import apply_passes, find_reduction_stages, read_graph


def promote_depthwise_sum(target, tap_count):
    """Return the dtypes of the reduction and of its operands after the pass."""
    x, w = te.placeholder((tap_count + 3, 8), "uint8", name="x"), te.placeholder((tap_count, 8), "int8")
    halved, k = te.compute(x.shape, lambda i, c: x[i, c] >> 1), te.reduce_axis((0, tap_count))
    y = te.compute((4, 8), lambda i, c: te.sum(halved[i + k, c].astype("int32") * w[k, c].astype("int32"), axis=k))
    run_pass = partial(promote_int8_to_float32, cpu=targets.find_target(target))
    (stage,) = find_reduction_stages(apply_passes(read_graph([x], [y], [w]), run_pass))
    return [stage.reduction.dtype, *(tensor.dtype for tensor in stage.inputs)]


def test_a_short_sum_and_its_operands_become_float32_without_a_fused_dot_product():
    assert promote_depthwise_sum("x86-avx2", 3) == ["float32"] * 3


@pytest.mark.parametrize(("target", "tap_count"), [("x86-avx512-vnni", 3), ("x86-avx2", 300)])
def test_a_sum_stays_integer_with_a_fused_dot_product_or_if_float32_could_round_it(target, tap_count):
    assert promote_depthwise_sum(target, tap_count) == ["int32", "uint8", "int8"]
