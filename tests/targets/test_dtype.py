"""`DType` agrees with NumPy."""

import ml_dtypes
import numpy as np
import pytest

from stridec.targets.dtype import DType


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype not in (DType.BOOL, DType.TFLOAT32)])
def test_size_and_limits_match_numpy(dtype):
    info = (ml_dtypes.finfo if dtype.element.is_float else np.iinfo)(dtype.element)
    assert dtype.limits == (info.min, info.max)
    assert dtype.itemsize == np.dtype(dtype.container).itemsize == dtype.depth * np.dtype(dtype.element).itemsize


def test_16_bit_floats_are_floats_and_packed_types_are_not_numbers():
    assert DType.BFLOAT16.is_float and DType.FLOAT16.is_float
    assert DType.UINT8.pack(4) is DType.UINT8X4 and not DType.UINT8X4.is_integer and not DType.UINT8X4.is_float
