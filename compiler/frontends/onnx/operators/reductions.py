"""Reductions and scans."""

from collections.abc import Callable

from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.arithmetic import raise_to_power
from stridec.frontends.onnx.registry import Ints, operator
from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.movement import slice_axes
from stridec.ops.reductions import arg_reduce, mean, product, reduce, scan_axis
from stridec.ops.stages import Expr, get_dtype, get_shape, is_float, normalize_axes, normalize_axis
from stridec.targets.errors import Error

Reduction = Callable[[te.Tensor, Ints], te.Tensor]  # keeps the axes


def declare_p_norm(x: te.Tensor, p: int, sum_function: Callable[[te.Tensor], te.Tensor]) -> te.Tensor:
    """Return the p-norm of `x`. `sum_function` sums over the reduced axes."""
    if p < 1:
        raise Error(f"p must be at least 1, not {p}")
    sums = sum_function(elementwise("power", lambda v: raise_to_power(te.abs(v), p), x))
    return _apply_in_float(lambda floats: elementwise("root", lambda v: raise_to_power(v, 1 / p), floats), sums)


def _apply_in_float(function: Callable[[te.Tensor], te.Tensor], x: te.Tensor) -> te.Tensor:
    return function(x) if is_float(x) else cast(function(cast(x, "float64")), get_dtype(x))


def _sum(x: te.Tensor, axes: Ints) -> te.Tensor:
    return reduce(te.sum, x, axes, keepdims=True)


def _make_min_max(reducer: Callable[..., Expr]) -> Reduction:
    def convert(x: te.Tensor, axes: Ints) -> te.Tensor:
        numbers = cast(x, "uint8") if get_dtype(x) == "bool" else x
        return cast(reduce(reducer, numbers, axes, keepdims=True), get_dtype(x))

    return convert


def _log_sum_exp(x: te.Tensor, axes: Ints) -> te.Tensor:
    maximum = reduce(te.max, x, axes, keepdims=True)
    maximum = elementwise("shift", lambda v: select(te.isinf(v), const_like(v, 0), v), maximum)  # inf - inf is NaN
    total = _sum(elementwise("exp", lambda v, shift: te.exp(v - shift), x, maximum), axes)
    return elementwise("log", lambda v, shift: te.log(v) + shift, total, maximum)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(elementwise("abs", te.abs, x), axes),
    "ReduceL2": lambda x, axes: declare_p_norm(x, 2, lambda squares: _sum(squares, axes)),
    "ReduceLogSum": lambda x, axes: _apply_in_float(lambda f: elementwise("log", te.log, f), _sum(x, axes)),
    "ReduceLogSumExp": lambda x, axes: _apply_in_float(lambda f: _log_sum_exp(f, axes), x),
    "ReduceMax": _make_min_max(te.max),
    "ReduceMean": lambda x, axes: mean(x, axes, keepdims=True),
    "ReduceMin": _make_min_max(te.min),
    "ReduceProd": lambda x, axes: reduce(product, x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(elementwise("square", lambda v: v * v, x), axes),
}


def _drop_axes(x: te.Tensor, axes: Ints, keepdims: int) -> te.Tensor:
    return ops.reshape(x, [extent for axis, extent in enumerate(get_shape(x)) if keepdims or axis not in axes])


def _register_reduction(name: str, reduction: Reduction) -> None:
    @operator(name)
    def convert(
        x: te.Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> te.Tensor:
        axes = normalize_axes(axes or range(0 if noop_with_empty_axes else x.ndim), x.ndim)
        return _drop_axes(reduction(x, axes), axes, keepdims)


for _name, _reduction in _REDUCTIONS.items():
    _register_reduction(_name, _reduction)


def _make_arg_reduction(reducer: Callable[..., Expr]) -> Callable[..., te.Tensor]:
    def convert(x: te.Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> te.Tensor:
        indices = arg_reduce(reducer, x, axis, last=bool(select_last_index))
        return _drop_axes(indices, [normalize_axis(axis, x.ndim)], keepdims)

    return convert


def _make_scan(reducer: Callable[..., Expr], combine: Callable[[Expr, Expr], Expr]) -> Callable[..., te.Tensor]:
    def convert(x: te.Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> te.Tensor:
        axis = normalize_axis(axis, x.ndim)
        order = {axis: range(get_shape(x)[axis])[:: -1 if reverse else 1]}
        return slice_axes(scan_axis(reducer, combine, slice_axes(x, order), axis, exclusive=bool(exclusive)), order)

    return convert


operator("ArgMax")(_make_arg_reduction(te.max))
operator("ArgMin")(_make_arg_reduction(te.min))
operator("CumSum")(_make_scan(te.sum, lambda a, b: a + b))
operator("CumProd")(_make_scan(product, lambda a, b: a * b))
