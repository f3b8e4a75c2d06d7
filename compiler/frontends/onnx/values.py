"""The values that tensor names are bound to during import."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import onnx
from onnx import TensorProto
from onnx.external_data_helper import uses_external_data
from tvm import te

from stridec.frontends.te.reader import DTYPES
from stridec.ops.stages import Shape, check_size, get_dtype, get_shape
from stridec.targets.dtype import DType
from stridec.targets.errors import Error

# These are computed in float32.
WIDENED_TYPES: dict[int, DType] = {TensorProto.FLOAT16: DType.FLOAT16, TensorProto.BFLOAT16: DType.BFLOAT16}
_WIDENED_DTYPES = tuple(WIDENED_TYPES.values())


@dataclass(eq=False)
class Constant:
    """A tensor that does not depend on the inputs. Its elements are computed lazily."""

    name: str
    shape: Shape
    dtype: str
    evaluate: Callable[[], np.ndarray]
    tensor: te.Tensor | None = None

    @classmethod
    def from_array(cls, name: str, array: np.ndarray) -> Self:
        wide = widen_to_float32(np.asarray(array))
        return cls(name, wide.shape, wide.dtype.name, lambda: wide)

    @cached_property
    def array(self) -> np.ndarray:
        return self.evaluate()


type Value = te.Tensor | Constant


def widen_to_float32(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.name in _WIDENED_DTYPES else array


def get_value_shape(value: Value) -> Shape:
    return value.shape if isinstance(value, Constant) else get_shape(value)


def get_value_dtype(value: Value) -> str:
    return value.dtype if isinstance(value, Constant) else get_dtype(value)


def get_onnx_type(value: Value) -> onnx.TypeProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(get_value_dtype(value)))
    return onnx.helper.make_tensor_type_proto(element, get_value_shape(value))


def get_compute_dtype(element_type: int) -> DType:
    """Return the dtype in which tensors of the ONNX `element_type` are computed."""
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"{element_type} is not one of ONNX's element types")
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    if name not in DTYPES + _WIDENED_DTYPES:
        raise Error(f"the element type {TensorProto.DataType.Name(element_type)} is not supported")
    return DType.FLOAT32 if name in _WIDENED_DTYPES else DType(name)


def read_tensor(proto: TensorProto | onnx.SparseTensorProto) -> np.ndarray:
    if isinstance(proto, onnx.SparseTensorProto):
        raise Error(f"the tensor {proto.values.name!r} is sparse, which is not supported")
    if uses_external_data(proto):
        raise Error(f"the tensor {proto.name!r} is in external data that was not loaded; pass the model's path")
    check_size(proto.name, proto.dims)
    try:
        return onnx.numpy_helper.to_array(proto)
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the tensor {proto.name!r} of shape {tuple(proto.dims)} is damaged: {error}") from None
