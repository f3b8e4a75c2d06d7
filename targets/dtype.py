"""Element types."""

from enum import StrEnum
from functools import cached_property
from typing import Literal, Self

type Kind = Literal["bool", "int", "uint", "float", "packed"]

_EXPONENT_AND_FRACTION_BITS = {
    "float16": (5, 10),
    "bfloat16": (8, 7),
    "tfloat32": (8, 10),
    "float32": (8, 23),
    "float64": (11, 52),
}


class DType(StrEnum):
    """An element type. As a string, an unpacked type is the name that NumPy, TVM and `serialize_stage` use.

    A packed type is an operand of a dot product: `depth` elements that are adjacent along K, the first in the lowest
    bits. It is one scalar, which NumPy, TVM, `serialize_stage` and shifts see as its `container`.
    """

    kind: Kind
    itemsize: int  # in bytes

    BOOL = "bool", "bool", 1
    INT8 = "int8", "int", 1
    INT16 = "int16", "int", 2
    INT32 = "int32", "int", 4
    INT64 = "int64", "int", 8
    UINT8 = "uint8", "uint", 1
    UINT16 = "uint16", "uint", 2
    UINT32 = "uint32", "uint", 4
    UINT64 = "uint64", "uint", 8
    FLOAT16 = "float16", "float", 2
    BFLOAT16 = "bfloat16", "float", 2
    TFLOAT32 = "tfloat32", "float", 4  # only the operands of tensor cores have it
    FLOAT32 = "float32", "float", 4
    FLOAT64 = "float64", "float", 8
    INT8X2 = "int8x2", "packed", 2
    INT8X4 = "int8x4", "packed", 4
    INT8X8 = "int8x8", "packed", 8
    UINT8X4 = "uint8x4", "packed", 4
    INT16X2 = "int16x2", "packed", 4
    BFLOAT16X2 = "bfloat16x2", "packed", 4
    BFLOAT16X4 = "bfloat16x4", "packed", 8

    def __new__(cls, name: str, kind: Kind = "bool", itemsize: int = 0) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.kind, member.itemsize = name, kind, itemsize
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def from_kind(cls, kind: Kind, itemsize: int) -> DType:
        return cls(f"{kind}{8 * itemsize}")

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The minimum and maximum finite value of an element."""
        element = self.element
        if element.is_float:
            exponent_bits, fraction_bits = _EXPONENT_AND_FRACTION_BITS[element]
            maximum = (2 - 2.0**-fraction_bits) * 2.0 ** (2 ** (exponent_bits - 1) - 1)
            return -maximum, maximum
        minimum = -(2 ** (element.bits - 1)) if element.kind == "int" else 0
        return minimum, minimum + 2**element.bits - 1 if element.is_integer else 1

    def can_represent(self, low: float, high: float) -> bool:
        """Return whether the range from `low` to `high`, inclusive, is within `limits`."""
        return self.limits[0] <= low and high <= self.limits[1]

    @cached_property
    def element(self) -> DType:
        return DType(self.partition("x")[0])

    @cached_property
    def depth(self) -> int:
        return self.itemsize // self.element.itemsize

    @cached_property
    def container(self) -> DType:
        """The integer type that holds a packed value. Any other type is its own container."""
        return DType.from_kind("int", self.itemsize) if self.kind == "packed" else self

    def pack(self, depth: int) -> DType:
        """Return the type that holds `depth` elements of this type."""
        return self if depth == 1 else DType(f"{self}x{depth}")
