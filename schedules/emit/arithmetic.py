"""Emits single operations as TIR, defining the corner cases that TVM leaves to the hardware.

Results are fully lowered: TVM's LowerIntrin pass is slow, and its analyzer fails on boolean vectors.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.target.codegen import llvm_lookup_intrinsic_id

from stridec.schedules.ir import COMPARISONS, Apply, Const
from stridec.schedules.ir.tvm_names import BINARY_NODES, INTRINSICS
from stridec.targets.dtype import DType

Tir = Any
Call = Callable[[str, Sequence[Tir], DType, int], Tir]  # (function name, operands, dtype, lane count)

# Functions that have an LLVM intrinsic. Any other function is a call to libm.
_INSTRUCTIONS = {name: name for name in ("ceil", "fabs", "floor", "nearbyint", "sqrt", "trunc")}
_INSTRUCTIONS |= {"fma": "fmuladd", "popcount": "ctpop", "round": "nearbyint", "max": "maximum", "min": "minimum"}
_DIVISIONS = ("div", "mod", "floordiv", "floormod")
_BOOLEAN_OPS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def get_vector_dtype(dtype: DType, width: int) -> str:
    return dtype.container if width == 1 else f"{dtype.container}x{width}"


def get_storage_dtype(dtype: DType) -> DType:
    return DType.UINT8 if dtype == DType.BOOL else dtype.container


def is_scalar_only(op: str) -> bool:
    return op in INTRINSICS and op not in (*_INSTRUCTIONS, "isnan", "reinterpret")


def literal(number: Any, dtype: DType, width: int = 1) -> Tir:
    scalar = tirx.FloatImm(dtype, number) if dtype.is_float else tirx.const(number, dtype.container)
    return scalar if width == 1 else tirx.Broadcast(scalar, width)


def cast(value: Tir, source: DType, dtype: DType, width: int) -> Tir:
    if source.container is dtype.container:
        return value
    if dtype == DType.BOOL:
        return tirx.Not(tirx.EQ(value, literal(0, source, width)))
    if source == DType.BOOL:
        return tirx.Select(value, literal(1, dtype, width), literal(0, dtype, width))
    return tirx.Cast(get_vector_dtype(dtype, width), value)


def emit_operation(operation: Apply, operands: Sequence[Tir], width: int, call: Call) -> Tir:
    op, dtype, source = operation.op, operation.dtype, operation.args[-1].dtype
    if source == DType.BOOL:
        op = _BOOLEAN_OPS.get(op, op)
        if op in COMPARISONS:  # TVM would compare them as floats
            operands = [cast(operand, DType.BOOL, DType.UINT8, width) for operand in operands]
    match op:
        case "cast":
            return cast(operands[0], source, dtype, width)
        case "select":
            return tirx.Select(*operands)
        case "not":
            return tirx.Not(operands[0])
        case "ne" | "isnan":  # TVM's own != is false for NaN
            return tirx.Not(tirx.EQ(operands[0], operands[-1]))
        case "max" | "min" if dtype.is_float:
            return _emit_min_max(operation, operands, width)
        case "floordiv" if dtype.is_float:
            return call("floor", [tirx.Div(*operands)], dtype, width)
        case "floormod" if dtype.is_float:
            quotient = call("floor", [tirx.Div(*operands)], dtype, width)
            return tirx.Sub(operands[0], tirx.Mul(quotient, operands[1]))
        case _ if op in _DIVISIONS and not dtype.is_float:
            return _emit_integer_division(op, operands[0], operands[1], dtype, width)
        case _ if op in BINARY_NODES:
            return reduce(BINARY_NODES[op], operands)
        case "reinterpret":
            return reinterpret(operands[0], dtype, width)
    return call(op, operands, dtype, width)


def call_libm(op: str, operands: Sequence[Tir], dtype: DType, width: int) -> Tir:
    return tirx.call_pure_extern(dtype, op + ("f" if dtype == DType.FLOAT32 else ""), *operands)


def call_llvm(op: str, operands: Sequence[Tir], dtype: DType, width: int) -> Tir:
    if op not in _INSTRUCTIONS:
        return call_libm(op, operands, dtype, width)
    return _prepare_llvm_call(_INSTRUCTIONS[op], get_vector_dtype(dtype, width))(operands)


@cache
def _prepare_llvm_call(name: str, dtype: DType) -> Callable[[Sequence[Tir]], Tir]:
    """Return a constructor that is equivalent to `tirx.call_llvm_pure_intrin`, in one FFI call instead of five."""
    call, create = tirx.call_llvm_pure_intrin(dtype, get_llvm_intrinsic_id(name)), tvm.get_global_func("ir.Call")
    result_type, op, (intrinsic,) = call.ty, call.op, call.args
    return lambda operands: create(result_type, op, [intrinsic, *operands], None, [], None)


@cache
def get_llvm_intrinsic_id(name: str) -> int:
    return llvm_lookup_intrinsic_id(f"llvm.{name}")


def reinterpret(value: Tir, dtype: DType, width: int) -> Tir:
    return tirx.call_intrin(get_vector_dtype(dtype, width), "tirx.reinterpret", value)


def _emit_min_max(operation: Apply, operands: Sequence[Tir], width: int) -> Tir:
    """Emit `max` or `min`. A NaN in either operand gives NaN."""
    first, second = operands
    is_constant = [isinstance(arg, Const) and not np.isnan(arg.value) for arg in operation.args]
    if is_constant[1]:
        first, second = second, first
    compare = tirx.GT if operation.op == "max" else tirx.LT
    result = tirx.Select(compare(first, second), first, second)  # one instruction, which propagates NaN in `second`
    if any(is_constant):
        return result
    bits_dtype = DType.from_kind("int", operation.dtype.itemsize)
    nan_mask = tirx.Select(tirx.EQ(first, first), literal(0, bits_dtype, width), literal(-1, bits_dtype, width))
    masked = tirx.BitwiseOr(reinterpret(result, bits_dtype, width), nan_mask)
    return reinterpret(masked, operation.dtype, width)


def _emit_integer_division(op: str, dividend: Tir, divisor: Tir, dtype: DType, width: int) -> Tir:
    """Emit a division that cannot trap: a `divisor` of 0 or -1 (which traps on INT_MIN) is replaced by 1."""
    zero = literal(0, dtype, width)
    traps = tirx.EQ(divisor, zero)
    if dtype.kind == "int":
        negates = tirx.EQ(divisor, literal(-1, dtype, width))
        traps, dividend = tirx.Or(traps, negates), tirx.Select(negates, tirx.Sub(zero, dividend), dividend)
    divisor = tirx.Select(traps, literal(1, dtype, width), divisor)
    quotient, remainder = tirx.Div(dividend, divisor), tirx.Mod(dividend, divisor)
    if op in ("div", "mod"):
        return quotient if op == "div" else remainder
    rounded_up = tirx.And(tirx.NE(remainder, zero), tirx.LT(tirx.BitwiseXor(remainder, divisor), zero))
    if op == "floordiv":
        return tirx.Sub(quotient, cast(rounded_up, DType.BOOL, dtype, width))
    return tirx.Add(remainder, tirx.Select(rounded_up, divisor, zero))
