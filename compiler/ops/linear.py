"""Matrix products."""

from collections.abc import Callable
from operator import mul

from tvm import te

from stridec.ops.elementwise import add_bias, broadcast_index, broadcast_shapes
from stridec.ops.stages import Expr, Index, declare_stage, get_shape, require_same_dtype
from stridec.targets.errors import Error


def dense(x: te.Tensor, w: te.Tensor, bias: te.Tensor | None = None) -> te.Tensor:
    """As `torch.nn.functional.linear`: `w` is [outputs, inputs], and applies to the last axis of `x`."""
    require_same_dtype("dense", x, w, bias)
    shape, weights = get_shape(x), get_shape(w)
    if len(weights) != 2 or shape[-1:] != weights[1:]:
        raise Error(f"dense cannot apply weights {weights}, as [outputs, inputs], to an input of shape {shape}")
    k = te.reduce_axis((0, weights[1]), "k")
    names = ("n", "f") if len(shape) == 2 else ()
    y = declare_stage("dense", (*shape[:-1], weights[0]), lambda i: te.sum(x(*i[:-1], k) * w(i[-1], k), axis=k), names)
    return add_bias(y, bias, -1)


def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """As `numpy.matmul`: leading axes broadcast, and either operand may be a vector."""
    require_same_dtype("matmul", a, b)
    return contract(a, b, mul)


def contract(a: te.Tensor, b: te.Tensor, term: Callable[[Expr, Expr], Expr]) -> te.Tensor:
    """Return `matmul(a, b)`, with `term` replacing the product of two elements."""
    left, right = get_shape(a), get_shape(b)
    if not left or not right or left[-1] != right[-2:][0]:
        raise Error(f"cannot multiply matrices of shapes {left} and {right}")
    batch = broadcast_shapes(left[:-2], right[:-2])
    rows, columns = left[-2:-1], right[-2:][1:]  # each is empty for a vector
    k = te.reduce_axis((0, left[-1]), "k")

    def element(index: Index) -> Expr:
        outer, inner = index[: len(batch)], index[len(batch) :]
        a_element = a(*broadcast_index(left[:-2], outer), *inner[: len(rows)], k)
        b_element = b(*broadcast_index(right[:-2], outer), k, *inner[len(rows) :])
        return te.sum(term(a_element, b_element), axis=k)

    return declare_stage("matmul", (*batch, *rows, *columns), element)
