"""Emits `accumulator + dot(a, b)` as the target's instruction, or as its definition."""

from collections.abc import Sequence

from tvm import tirx

from stridec.schedules.analysis.products import unpack
from stridec.schedules.emit import arithmetic
from stridec.schedules.emit.arithmetic import Tir, get_vector_dtype
from stridec.schedules.ir import Expr, add, cast, multiply
from stridec.targets.dtype import DType
from stridec.targets.instructions import MultiplyAccumulate


def expand_dot_product(accumulator: Expr, a: Expr, b: Expr) -> Expr:
    for index in range(a.dtype.depth):
        accumulator = add(accumulator, multiply(*(cast(unpack(side, index), accumulator.dtype) for side in (a, b))))
    return accumulator


def call_intrinsic(instruction: MultiplyAccumulate, values: Sequence[Tir], b_dtype: DType, width: int) -> Tir:
    """`values` are the `width` accumulators, packed A and packed B, which is stored as `b_dtype`."""
    (accumulator, a, b), count, stored = values, width // instruction.rows * instruction.depth, b_dtype.element
    operands = {
        "total": accumulator,
        "a": arithmetic.reinterpret(a, instruction.a, count),
        "b": arithmetic.cast(arithmetic.reinterpret(b, stored, count), stored, instruction.b, count),
    }
    result = tirx.call_llvm_pure_intrin(
        get_vector_dtype(instruction.accumulator, width),
        arithmetic.get_llvm_intrinsic_id(instruction.intrinsic),
        *(operands[name] for name in instruction.operands),
    )
    return result if "total" in instruction.operands else tirx.Add(accumulator, result)
