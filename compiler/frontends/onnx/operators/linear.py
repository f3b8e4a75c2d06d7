"""Matrix products."""

from collections import Counter
from math import prod

from tvm import te

from stridec import ops
from stridec.frontends.onnx.registry import operator
from stridec.ops.elementwise import broadcast_shapes, elementwise
from stridec.ops.stages import Expr, Index, declare_stage, get_shape, make_reduce_axes, require_same_dtype
from stridec.targets.errors import Error

operator("MatMul")(ops.matmul)


@operator("Gemm")
def gemm(
    a: te.Tensor,
    b: te.Tensor,
    c: te.Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> te.Tensor:
    require_same_dtype("Gemm", a, b, c)
    if b.ndim != 2:
        raise Error(f"its second operand must be a matrix, not of shape {get_shape(b)}")
    a = ops.transpose(a, [*range(a.ndim - 2), -1, -2]) if transA and a.ndim > 1 else a
    y = ops.dense(a, b) if transB else ops.matmul(a, b)
    if c is None or beta == 0:
        return y if alpha == 1 else elementwise("scale", lambda v: _scale(v, alpha), y)
    if broadcast_shapes(get_shape(y), get_shape(c)) != get_shape(y):
        raise Error(f"cannot add shape {get_shape(c)} to a product of shape {get_shape(y)}")
    return elementwise("bias", lambda v, bias: _scale(v, alpha) + _scale(bias, beta), y, c)


def _scale(v: Expr, factor: float) -> Expr:
    return v if factor == 1 else (v * factor).astype(v.ty)


@operator("Einsum")
def einsum(*operands: te.Tensor, equation: str) -> te.Tensor:
    require_same_dtype("Einsum", *operands)
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(operands):
        raise Error(f"the equation {equation!r} does not have {len(operands)} operands")
    labels = [_parse_labels(term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    extents: dict[str | int, int] = {}
    for term, x in zip(labels, operands, strict=True):
        for label, extent in zip(term, get_shape(x), strict=True):
            (extents[label],) = broadcast_shapes((extents.get(label, 1),), (extent,))
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in Counter(left).items() if n == 1 and label.isalpha()))
    ellipsis_rank = sum(isinstance(label, int) for label in extents) if "..." in right else 0
    output_labels = _parse_labels(right, len(right.replace("...", "")) + ellipsis_rank)
    reduced_labels = [label for label in extents if label not in output_labels]
    k = make_reduce_axes([extents[label] for label in reduced_labels])

    def element(index: Index) -> Expr:
        indices = dict(zip(output_labels + reduced_labels, [*index, *k], strict=True))
        first, *rest = (
            x(*(0 if n == 1 else indices[label] for label, n in zip(term, get_shape(x), strict=True)))
            for term, x in zip(labels, operands, strict=True)
        )
        return te.sum(prod(rest, start=first), axis=k) if k else prod(rest, start=first)

    return declare_stage("einsum", [extents[label] for label in output_labels], element)


def _parse_labels(term: str, rank: int) -> list[str | int]:
    """Return one label per axis. Axes covered by an ellipsis are labelled by their distance from its end."""
    before, ellipsis, after = term.partition("...")
    ellipsis_rank = rank - len(before) - len(after)
    if ellipsis_rank < 0 or (ellipsis_rank and not ellipsis):
        raise Error(f"the term {term!r} does not describe {rank} axes")
    return [*before, *range(ellipsis_rank, 0, -1), *after]
