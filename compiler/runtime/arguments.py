"""Converts the arguments of a `Module` call to the dense arrays that the library requires."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from stridec.targets.artifact.program import TensorSpec
from stridec.targets.errors import Error
from stridec.targets.execution import memory

_DENSE_FLAGS = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED
_LITERAL_TYPES = (bool, int, float, list, tuple)

# From this size on, stores that straddle cache lines cost more than aligning the result does.
_MIN_ALIGNED_BYTES = 1 << 15


class Parameter:
    """One input or output."""

    def __init__(self, role: str, spec: TensorSpec, zero_initialized: bool = False) -> None:
        if spec.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401 - registers the dtype with NumPy, and is slow to import
        self._zero_initialized = zero_initialized
        self.name, self._label = spec.name, f"{role} {spec.name!r}"
        self._shape, self._dtype, self._bytes = spec.shape, np.dtype(spec.dtype), spec.bytes

    def is_compatible(self, value: Any) -> bool:
        """Return whether the library can use `value` without a copy."""
        return (
            type(value) is np.ndarray
            and value.shape == self._shape
            and value.dtype == self._dtype
            and value.flags.num & _DENSE_FLAGS == _DENSE_FLAGS
        )

    def to_input_array(self, value: Any) -> np.ndarray:
        if self.is_compatible(value):
            return value
        return np.require(self._to_checked_array(value), self._dtype, ["C_CONTIGUOUS", "ALIGNED"])

    def to_output_array(self, value: Any) -> np.ndarray:
        """Return a writable view of `value`, which may be strided."""
        array = self._to_checked_array(value)
        if isinstance(value, (*_LITERAL_TYPES, np.generic)) or not array.flags.writeable:
            raise Error(f"{self._label} cannot be written to this {type(value).__name__}, which is read-only")
        return array

    def allocate_array(self) -> np.ndarray:
        if self._bytes < _MIN_ALIGNED_BYTES:
            array = np.empty(self._shape, self._dtype)
        else:
            array = memory.allocate_aligned(self._bytes).view(self._dtype).reshape(self._shape)
        if self._zero_initialized:
            array.fill(0)
        return array

    def _to_checked_array(self, value: Any) -> np.ndarray:
        try:
            array = self._to_array(value)
        except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"{self._label} cannot be read from this {type(value).__name__}: {error}") from error
        if array.shape != self._shape or array.dtype.newbyteorder("=") != self._dtype:
            raise Error(f"{self._label} must be {self._dtype} {self._shape}, not {array.dtype} {array.shape}")
        return array

    def _to_array(self, value: Any) -> np.ndarray:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        array = np.asarray(value)
        if type(value) in _LITERAL_TYPES and np.can_cast(array.dtype, self._dtype, "same_kind"):
            return np.asarray(value, self._dtype)  # Python numbers have no fixed bit width
        return array


def bind_arguments(inputs: Sequence[Parameter], positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return one value for each of `inputs`, in order."""
    names = [parameter.name for parameter in inputs]
    remaining = names[len(positional) :]
    if len(positional) > len(names):
        problem = f"{len(positional)} were given"
    elif unexpected := [name for name in named if name not in remaining]:
        problem = f"{unexpected[0]!r} " + ("was given twice" if unexpected[0] in names else "is not among them")
    elif missing := [name for name in remaining if name not in named]:
        problem = f"{missing[0]!r} is missing"
    else:
        return (*positional, *(named[name] for name in remaining))
    raise Error(f"the inputs are {names}, and {problem}")


def to_output_arrays(outputs: Sequence[Parameter], out: Sequence[Any]) -> list[np.ndarray]:
    """Return writable views of `out`, which must not overlap."""
    if len(out) != len(outputs):
        raise Error(f"the outputs are {[parameter.name for parameter in outputs]}, and out= has {len(out)}")
    arrays = list(map(Parameter.to_output_array, outputs, out, strict=True))
    for first, second in combinations(range(len(arrays)), 2):
        if np.shares_memory(arrays[first], arrays[second]):
            raise Error(f"out= gives the same memory to {outputs[first].name!r} and {outputs[second].name!r}")
    return arrays


def can_write_directly(outputs: Sequence[Parameter], out: Sequence[Any], inputs: list[np.ndarray]) -> bool:
    """Return whether the library can write to `out` without temporary buffers."""
    if len(out) != len(outputs):
        return False
    others = inputs.copy()
    for parameter, value in zip(outputs, out, strict=True):
        if not (parameter.is_compatible(value) and value.flags.writeable):
            return False
        for other in others:
            if np.may_share_memory(value, other):
                return False
        others.append(value)
    return True
