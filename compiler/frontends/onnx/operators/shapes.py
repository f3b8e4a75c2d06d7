"""Constants, shape queries and Identity."""

import math
from typing import Any

import numpy as np

from stridec.frontends.onnx.registry import Ints, Node, operator
from stridec.frontends.onnx.values import Value, get_compute_dtype, get_value_dtype, get_value_shape, widen_to_float32


@operator("Constant")
def constant(**attributes: Any) -> np.ndarray:
    ((attribute, value),) = attributes.items()
    return np.asarray(value, np.float32 if attribute.startswith("value_float") else None)


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(get_value_shape(x)[start:end], np.int64)


@operator("Size")
def size(x: Value) -> np.ndarray:
    return np.array(math.prod(get_value_shape(x)), np.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: np.ndarray | None = None, node: Node) -> np.ndarray:
    element = np.float32(0) if value is None else widen_to_float32(value).reshape(())
    node.reserve_bytes(tuple(shape), element.dtype.name)
    return np.full(shape, element)


@operator("Range")
def range_(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1, node: Node) -> np.ndarray:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    node.reserve_bytes((count,), "float64")
    return (np.arange(count) * delta.item() + start.item()).astype(start.dtype)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0, node: Node) -> np.ndarray:
    result_dtype = get_value_dtype(x) if dtype is None else get_compute_dtype(dtype)
    rows, columns = get_value_shape(x)
    node.reserve_bytes((rows, columns), result_dtype)
    return np.eye(rows, columns, k, result_dtype)


@operator("Identity")
def identity(x: Value | list[Value]) -> Value | list[Value]:
    return x
