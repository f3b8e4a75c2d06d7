"""Expressions as scalar TIR for one CUDA thread. Indices take 32 bits wherever their range allows."""

from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.functions import FALLBACK_DEFINITIONS
from stridec.schedules.emit.values import Tir, ValueBuilder, emit_range_test, integer
from stridec.schedules.ir import INDEX_TYPE, Apply, Division, Expr, Index, Load, Minimum, Quotient, Variable, Within
from stridec.targets.dtype import DType

_MAX_INLINE_DEPTH = 8
_LIBDEVICE_OPS = ("exp", "tanh", "erf")  # a GPU has special-function units, where a CPU needs polynomials


def _select_index_dtype(*indices: Index) -> DType:
    """Return the narrowest index dtype that holds `indices` and all their partial sums."""
    max_magnitude = max(
        abs(index.offset) + sum(abs(factor) * max(map(abs, atom.bounds)) for atom, factor in index.terms)
        for index in indices
    )
    return DType.INT32 if max_magnitude < 2**31 - 1 else INDEX_TYPE


def convert_dtype(value: Tir, dtype: DType) -> Tir:
    if isinstance(value, tirx.IntImm):
        return integer(value.value, dtype)
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def _restore_dtype(result: Tir, value: Expr) -> Tir:
    """Convert `result` to the dtype of `value`, which may be an index that was narrowed."""
    return convert_dtype(result, value.dtype) if value.dtype.is_integer else result


def _call_libdevice(op: str, operands: Sequence[Tir], dtype: DType, width: int) -> Tir:
    if op == "popcount":
        bits = tirx.Cast(DType.UINT64, convert_dtype(operands[0], DType.from_kind("uint", dtype.itemsize)))
        return convert_dtype(tirx.call_pure_extern(DType.INT32, "__popcll", bits), dtype)
    return arithmetic.call_libm("nearbyint" if op == "round" else op, operands, dtype, width)


class ThreadValues(ValueBuilder):
    def evaluate(self, value: Expr) -> Tir:
        return _restore_dtype(super().evaluate(value), value)

    def evaluate_index(self, index: Index) -> Tir:
        """Like `evaluate`, but return int32 if the range of `index` allows."""
        return super().evaluate(index)

    def _emit_value(self, value: Expr) -> Tir:
        # These stay inline for readability; nvcc eliminates the common subexpressions.
        is_mutable_load = isinstance(value, Load) and value.tensor in self.mutable
        if is_mutable_load or (isinstance(value, Index | Division | Within) and value.depth < _MAX_INLINE_DEPTH):
            return self._compute(value)
        return super()._emit_value(value)

    def _emit_minimum(self, minimum: Minimum) -> Tir:
        sides = minimum.left, minimum.right
        return tirx.Min(*(self._emit_index(side, _select_index_dtype(*sides)) for side in sides))

    def _emit_index(self, index: Index, dtype: DType | None = None) -> Tir:
        dtype = dtype or _select_index_dtype(index)
        terms = [(convert_dtype(self._emit_value(atom), dtype), factor) for atom, factor in index.terms]
        parts = [term if factor == 1 else tirx.Mul(term, integer(factor, dtype)) for term, factor in terms]
        return reduce(tirx.Add, parts + [integer(index.offset, dtype)] * bool(index.offset or not parts))

    def _emit_division(self, division: Division) -> Tir:
        is_quotient, divisor = isinstance(division, Quotient), division.divisor
        dtype = _select_index_dtype(division.dividend, Index((), divisor))
        dividend = self._emit_index(division.dividend, dtype)
        if divisor.bit_count() == 1:
            if is_quotient:
                return tirx.RShift(dividend, integer(divisor.bit_length() - 1, dtype))
            return tirx.BitwiseAnd(dividend, integer(divisor - 1, dtype))
        if division.dividend.bounds[0] < 0:
            rounded_down = Apply("floordiv" if is_quotient else "floormod", (Variable("", dtype),), dtype)
            return arithmetic.emit_operation(rounded_down, (dividend, integer(divisor, dtype)), 1, _call_libdevice)
        unsigned = DType.from_kind("uint", dtype.itemsize)
        operands = convert_dtype(dividend, unsigned), integer(divisor, unsigned)
        return tirx.Cast(dtype, (tirx.Div if is_quotient else tirx.Mod)(*operands))  # no sign to correct for

    def _emit_within(self, condition: Within) -> Tir:
        dtype = _select_index_dtype(condition.index)
        return emit_range_test(self._emit_index(condition.index, dtype), condition, dtype)

    def _emit_load(self, load: Load) -> Tir:
        stored = tirx.BufferLoad(self.buffers[load.tensor], [self._emit_value(load.address)])
        return arithmetic.cast(stored, arithmetic.get_storage_dtype(load.dtype), load.dtype, 1)

    def _emit_apply(self, operation: Apply) -> Tir:
        op, args = operation.op, operation.args
        if op == "sigmoid":
            return self._emit_value(FALLBACK_DEFINITIONS[op](*args))
        if op in _LIBDEVICE_OPS:
            return _call_libdevice(op, [self._emit_value(arg) for arg in args], operation.dtype, 1)
        return super()._emit_apply(operation)

    def _emit_operation(self, operation: Apply) -> Tir:
        operands = [_restore_dtype(self._emit_value(arg), arg) for arg in operation.args]
        return arithmetic.emit_operation(operation, operands, 1, _call_libdevice)
