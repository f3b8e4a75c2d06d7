"""The result of DequantizeLinear: quantized integers, converted to floats only for consumers that need floats."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from tvm import te

from stridec.frontends.onnx.values import Constant, Value, get_value_dtype
from stridec.ops import clip, quantized
from stridec.ops.elementwise import elementwise
from stridec.ops.stages import Expr, is_float

Declare = Callable[[Value], te.Tensor]


def collapse_uniform(array: np.ndarray) -> np.ndarray:
    """Return a scalar if all elements of `array` are equal, and otherwise `array`."""
    return np.asarray(array.flat[0]) if array.size and (array == array.flat[0]).all() else array


def declare_zero_point(zero: np.ndarray, declare: Declare) -> quantized.ZeroPoint:
    zero = collapse_uniform(zero)
    return declare(Constant.from_array("zero_point", zero.astype("int32"))) if zero.ndim else int(zero)


@dataclass(frozen=True, eq=False)
class Scaled:
    """`clip((integers - zero) * scale + offset, low, high)`. The arrays broadcast against the integers."""

    integers: Value  # float32 with fractional parts after an Add
    scale: np.ndarray
    zero: np.ndarray = field(default_factory=lambda: np.array(0))
    offset: np.ndarray = field(default_factory=lambda: np.array(0.0))
    low: float = -np.inf
    high: float = np.inf

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-np.inf, np.inf)

    @property
    def is_8bit(self) -> bool:
        """Whether the values are int8 or uint8 with no offset or clipping, as an integer kernel requires."""
        return get_value_dtype(self.integers) in ("int8", "uint8") and not self.offset.any() and not self.is_clipped

    @property
    def is_activation(self) -> bool:
        """Whether the values are 8-bit, with one positive scale and one zero point for the tensor."""
        return self.is_8bit and self.scale.ndim == self.zero.ndim == 0 and bool(self.scale > 0)

    def dequantize(self, declare: Declare) -> Value:
        low, high = (None if np.isinf(bound) else bound for bound in (self.low, self.high))
        if isinstance(integers := self.integers, Constant):

            def evaluate() -> np.ndarray:
                values = (integers.array.astype("float64") - self.zero) * self.scale + self.offset
                return np.asarray(np.clip(values, self.low, self.high), "float32")

            return Constant(integers.name, integers.shape, "float32", evaluate)
        values = self.rescale("dequantize", 1, declare)
        return clip(values, low, high) if self.is_clipped else values

    def requantize(self, scale: float, zero: int, dtype: str, declare: Declare) -> Value:
        """Requantize with one multiply-add per element, so a value near a tie may round in the other direction."""
        if self.is_activation and (self.scale, self.zero, get_value_dtype(self.integers)) == (scale, zero, dtype):
            return self.integers
        bounds = self.low / scale, self.high / scale
        rescaled = self.rescale("steps", scale, declare)
        return elementwise("requantize", lambda v: quantized.quantize(v, zero, dtype, *bounds), rescaled)

    def rescale(self, name: str, unit: float, declare: Declare) -> te.Tensor:
        """Return the dequantized values before clipping, divided by `unit`."""
        zero, scale, offset = (
            declare(Constant.from_array(name, collapse_uniform(np.asarray(array)).astype(dtype)))
            for array, dtype in ((self.zero, "int32"), (self.scale / unit, "float32"), (self.offset / unit, "float32"))
        )
        integers = declare(self.integers)

        def element(v: Expr, z: Expr, factor: Expr, term: Expr) -> Expr:
            if not is_float(integers):
                v = quantized.subtract_zero_point(v, z if self.zero.any() else 0)
            real = v.astype("float32") * factor
            return real + term if self.offset.any() else real

        return elementwise(name, element, integers, zero, scale, offset)
