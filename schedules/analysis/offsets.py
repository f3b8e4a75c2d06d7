"""The indirect algorithm's offset table: the part of each address that depends on an operand's windows."""

from collections.abc import Sequence

from stridec.schedules.analysis.contraction import Operand
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Load,
    Stage,
    as_index,
    binary,
    cast,
    define_stage,
    select,
    weighted_sum,
)
from stridec.targets.dtype import DType


def build_offset_table(operand: Operand, axes: Sequence[Axis], padding: int = -1) -> tuple[Stage, Load, Expr]:
    """Return the offset table over the window `axes`, an indirect load, and the condition that it is not padding."""
    offset = weighted_sum((axis, operand.stride(axis)) for axis in axes)
    offset -= offset.bounds[0]
    dtype = DType.INT32 if offset.bounds[1] < 2**31 else DType.INT64
    table = define_stage("offsets", axes, cast(select(operand.guard, offset, as_index(padding)), dtype))
    entry = table.output[table.target.address]
    guard = TRUE if operand.guard is TRUE else binary("ne", entry, padding)
    return table, operand.tensor[operand.address - offset + entry], guard
