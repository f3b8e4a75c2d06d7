"""How the elements of a contraction's operands combine into a term of its sum.

Narrow integers have two forms. As declared, a term is `(int32(a) - zero) * int32(b)`. For a dot-product
instruction it becomes `dot(word(a), b)`, where `word` loads adjacent elements along K as one value of a packed type.
"""

from dataclasses import dataclass

from stridec.schedules.ir import Apply, Const, Expr, IndexLike, Load, apply, as_index, binary, cast, multiply, subtract
from stridec.targets.dtype import DType
from stridec.targets.instructions import MultiplyAccumulate
from stridec.targets.target import Target

ACCUMULATOR_DTYPE = DType.INT32  # of narrow integers


def select_int8_instruction(target: Target) -> MultiplyAccumulate:
    return next(row for row in target.instructions if row.accumulator is ACCUMULATOR_DTYPE)


def load_packed(first: Load, dtype: DType) -> Expr:
    """Load consecutive elements from `first` as one `dtype`, if that is a packed type."""
    return Apply("word", (first,), dtype) if dtype.depth > first.dtype.depth else first


def unpack(packed: Expr, index: IndexLike) -> Expr:
    """Return the element at `index` in `packed`."""
    element, container = packed.dtype.element, packed.dtype.container
    if element.is_float and packed.dtype is element:
        return packed
    shifted = binary("shift_right", packed, cast(as_index(index) * element.bits, container))
    if element.is_integer:
        return cast(shifted, element)
    return apply("reinterpret", cast(shifted, DType.from_kind("int", element.itemsize)), dtype=element)


def dot(a: Expr, b: Expr, accumulator_dtype: DType) -> Expr:
    """Return the dot product of packed `a` and `b`. Integers in `a` were cast from bytes, so are at most 255."""
    return Apply("dot", (a, b), accumulator_dtype)


def subtract_zero_point(element: Expr, zero_point: int) -> Expr:
    wide = cast(element, ACCUMULATOR_DTYPE)
    return subtract(wide, zero_point) if zero_point else wide


def match_zero_point(value: Expr) -> tuple[Expr, int] | None:
    """Return the element and the zero point if `value` is a result of `subtract_zero_point`, else None."""
    match value:
        case Apply("cast", [element], DType.INT32) if element.dtype.is_integer and element.dtype.bits < 32:
            return element, 0
        case Apply("sub", [Apply("cast") as wide, Const(zero_point)]) if matched := match_zero_point(wide):
            return (matched[0], zero_point) if matched[0].dtype.can_represent(zero_point, zero_point) else None
    return None


@dataclass(frozen=True)
class Product:
    """A contraction's arithmetic. Its storage types are those of the operands' tensors."""

    multiply_dtype: DType = DType.FLOAT32  # of A in a term
    accumulator_dtype: DType = DType.FLOAT32
    zero_points: tuple[int | None, ...] = (None, None)  # subtracted from A and B as they are widened, or None

    @property
    def is_dot(self) -> bool:
        """Whether the multiplication itself widens. Its operands then cannot be swapped."""
        return self.multiply_dtype is not self.accumulator_dtype

    @property
    def widens(self) -> bool:
        return self.is_dot or any(zero_point is not None for zero_point in self.zero_points)

    def select_instruction(self, target: Target) -> MultiplyAccumulate:
        """Return the row of `target` for these types, or else a row with no intrinsic."""
        element, depth = self.multiply_dtype.element, self.multiply_dtype.depth
        for row in target.instructions:
            if row.a is element and row.depth == depth and row.accumulator is self.accumulator_dtype:
                return row
        return MultiplyAccumulate(element, element, self.accumulator_dtype, depth)

    def read(self, element: Load) -> Expr:
        """Return the load of A for one term."""
        return load_packed(element, self.multiply_dtype)

    def make_term(self, a: Expr, b: Expr | None) -> Expr:
        if self.is_dot and b:
            return dot(a, b, self.accumulator_dtype)
        first, *second = (
            operand if zero_point is None else subtract_zero_point(operand, zero_point)
            for operand, zero_point in zip((a, b), self.zero_points, strict=False)
            if operand
        )
        return multiply(first, *second) if second else first
