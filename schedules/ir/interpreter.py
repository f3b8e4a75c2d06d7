"""Evaluates a stage with constant inputs in NumPy, with one broadcast dimension for each axis."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from threadpoolctl import ThreadpoolController

from stridec.schedules.ir import (
    Apply,
    Axis,
    Const,
    Expr,
    Index,
    Load,
    Minimum,
    Quotient,
    Reduce,
    Remainder,
    Stage,
    Tensor,
    Within,
    extents,
    get_reducer_operand,
)
from stridec.targets.dtype import DType
from stridec.targets.execution.memory import copy_in_parallel

# Idle BLAS threads would spin on the cores that build kernels. The limit is process-wide, and only the thread that set
# it can restore it, so it is held under a lock.
_BLAS, _blas_lock = ThreadpoolController().select(user_api="blas"), threading.Lock()


def _replace_zeros(divisor: Any) -> Any:
    return divisor if divisor.dtype.kind == "f" else np.where(divisor == 0, 1, divisor).astype(divisor.dtype)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, _replace_zeros(b))) // _replace_zeros(b)


# Any other operation has the same name in NumPy.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "mod": lambda a, b: np.fmod(a, _replace_zeros(b)),
    "floordiv": lambda a, b: a // _replace_zeros(b),
    "floormod": lambda a, b: a % _replace_zeros(b),
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": lambda *conditions: reduce(np.logical_and, conditions),
    "not": np.logical_not,
    "select": np.where,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "erf": np.vectorize(math.erf, otypes=["float64"]),
    "exp10": lambda x: 10.0**x,
    "fma": lambda a, b, c: a * b + c,
    "nearbyint": np.rint,
    "popcount": lambda x: np.bitwise_count(x.astype(f"u{x.itemsize}")),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _get_function(op: str) -> Any:
    return _FUNCTIONS.get(op) or getattr(np, op)


def evaluate_into(result: np.ndarray, stage: Stage, constants: Mapping[Tensor, np.ndarray]) -> None:
    """Evaluate `stage` and write its elements to `result`."""
    stage = stage.flattened()
    axes = [*stage.axes, *(stage.reduction.axes if stage.reduction else ())]
    evaluator = _Evaluator([axis for axis in axes if axis.extent > 1], constants)
    with np.errstate(all="ignore"):
        copy_in_parallel(evaluator.view(result, stage.target.address), evaluator.evaluate(stage.body))


class _Evaluator:
    def __init__(self, axes: Sequence[Axis], constants: Mapping[Tensor, np.ndarray]) -> None:
        self.axes, self.constants = axes, constants
        self.cache: dict[Expr, np.ndarray] = {}

    def view(self, array: np.ndarray, address: Index) -> np.ndarray:
        """Return a view of the elements of `array` at the affine `address`."""
        shape = [axis.extent if address.factor(axis) else 1 for axis in self.axes]
        strides = [address.factor(axis) * array.itemsize for axis in self.axes]
        return as_strided(array.reshape(-1)[address.offset :], shape, strides)

    def evaluate(self, node: Expr) -> np.ndarray:
        if node not in self.cache:
            self.cache[node] = np.asarray(self._compute(node)).astype(node.dtype.container, copy=False)
        return self.cache[node]

    def _compute(self, node: Expr) -> Any:
        match node:
            case Const(value, dtype):
                return np.array(value, dtype.container)
            case Axis():
                return np.arange(node.extent).reshape([-1 if axis is node else 1 for axis in self.axes])
            case Index(terms, offset):
                return sum((self.evaluate(atom) * factor for atom, factor in terms), offset)
            case Quotient(dividend, divisor):
                return self.evaluate(dividend) // divisor
            case Remainder(dividend, divisor):
                return self.evaluate(dividend) % divisor
            case Minimum(left, right):
                return np.minimum(self.evaluate(left), self.evaluate(right))
            case Within(index, low, high):
                return (low <= self.evaluate(index)) & (self.evaluate(index) <= high - 1)
            case Load(tensor) if node.address.is_affine:
                return self.view(self.constants[tensor], node.address)
            case Load(tensor):
                return self.constants[tensor].reshape(-1)[self.evaluate(node.address)]
            case Apply("cast", [operand]):
                return self.evaluate(operand)
            case Apply("reinterpret", [operand], dtype):
                return self.evaluate(operand).copy().view(dtype.container)
            case Apply("quantize", args, dtype):
                x, zero_point, *bounds = map(self.evaluate, args)
                return np.clip(np.nan_to_num(np.rint(x.clip(*bounds))) + zero_point, *dtype.limits)
            case Apply(op, args):
                return _get_function(op)(*map(self.evaluate, args))
            case Reduce():
                return self._reduce_standard(node) if node.reducer.op else self._reduce_sequentially(node)
        raise TypeError(node)

    def _broadcast(self, source: Expr, reduction: Reduce) -> np.ndarray:
        """Broadcast `source` over all axes of `reduction`, including those that it does not use."""
        shape = [axis.extent if axis in reduction.axes or axis in source.free_axes else 1 for axis in self.axes]
        return np.broadcast_to(self.evaluate(source), shape)

    def _reduce_standard(self, reduction: Reduce) -> np.ndarray:
        (source,), op = reduction.sources, str(reduction.reducer.op)
        reduced = tuple(n for n, axis in enumerate(self.axes) if axis in reduction.axes)
        if op != "add" or not source.dtype.is_float:
            return _get_function(op).reduce(self._broadcast(source, reduction), reduced, source.dtype, keepdims=True)
        operands: list[Any] = []
        for factor in _collect_factors(source):  # einsum does not materialize the product
            used = [n for n, axis in enumerate(self.axes) if axis in factor.free_axes]
            shape = [self.axes[n].extent for n in used]
            operands += [self.evaluate(factor).reshape(shape).astype("float64"), used]
        operands += [np.ones([self.axes[n].extent for n in reduced]), list(reduced)]
        output_dimensions = [n for n, axis in enumerate(self.axes) if axis in reduction.free_axes]
        with _blas_lock, _BLAS.limit(limits=1):
            total = np.einsum(*operands, output_dimensions, optimize=True)
        return total.reshape([axis.extent if axis in reduction.free_axes else 1 for axis in self.axes])

    def _reduce_sequentially(self, reduction: Reduce) -> np.ndarray:
        sources = [self._broadcast(source, reduction) for source in reduction.sources]
        totals = [self.evaluate(identity) for identity in reduction.reducer.identities]
        for point in np.ndindex(extents(reduction.axes)):
            index = dict(zip(reduction.axes, point, strict=True))
            key = tuple(slice(index[axis], index[axis] + 1) if axis in index else slice(None) for axis in self.axes)
            step = _Evaluator(self.axes, self.constants)
            for slot, (total, source) in enumerate(zip(totals, sources, strict=True)):
                step.cache[get_reducer_operand("total", slot, DType(total.dtype.name))] = total
                step.cache[get_reducer_operand("next", slot, DType(total.dtype.name))] = source[key]
            totals = [step.evaluate(update) for update in reduction.reducer.updates]
        return totals[reduction.slot]


def _collect_factors(value: Expr) -> list[Expr]:
    if isinstance(value, Apply) and value.op == "mul" and value.depth < 8:
        return [factor for arg in value.args for factor in _collect_factors(arg)]
    return [value]
