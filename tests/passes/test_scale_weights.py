from tvm import te

from stridec.passes.scale_weights import scale_weights
from support.passes import apply_passes, find_reduction_stages, read_graph


def scale_gated_layer(row_count, *, is_gated_an_output=False):
    """Return the names of the operands of `(x * gate) @ w` after the pass."""
    x, gate, w = (te.placeholder(s, name=n) for n, s in {"x": (row_count, 8), "gate": (8,), "w": (8, 4)}.items())
    gated, k = te.compute(x.shape, lambda i, j: x[i, j] * gate[j]), te.reduce_axis((0, 8))
    y = te.compute((row_count, 4), lambda i, j: te.sum(gated[i, k] * w[k, j], axis=k))
    result = apply_passes(read_graph([x, gate, w], [y, *[gated] * is_gated_an_output]), scale_weights)
    (product,) = find_reduction_stages(result)
    return [tensor.name for tensor in product.inputs]


def test_a_gate_moves_from_the_large_operand_to_the_weights():
    assert scale_gated_layer(64) == ["x", "w/scaled"]


def test_weights_that_are_not_much_smaller_are_not_scaled():
    assert "w" in scale_gated_layer(8)


def test_a_gated_tensor_with_another_reader_is_reused():
    assert "w" in scale_gated_layer(64, is_gated_an_output=True)
