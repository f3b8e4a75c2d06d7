"""Bit masks with one bit per vector lane."""

from collections.abc import Iterator

from stridec.schedules.cpu.emit.statements import VectorBuilder
from stridec.schedules.emit.values import get_width
from stridec.schedules.ir import Expr, Index, apply, as_index, binary, cast, constant, subtract
from stridec.targets.dtype import DType

MASK_TYPE = DType.INT64
MASK_BITS = MASK_TYPE.bits


def compute_nonzero_mask(code: VectorBuilder, vector: Expr) -> Expr:
    """Return the mask of nonzero lanes in `vector`. NaN counts as nonzero, and -0.0 as zero."""
    width = get_width(vector)
    bit_count = max(8, 1 << (width - 1).bit_length())
    padded = code.shuffle([vector, constant(0, vector.dtype)], [min(lane, width) for lane in range(bit_count)])
    return cast(code.to_bitmask(binary("ne", padded, 0)), MASK_TYPE)


def loop_set_bits(code: VectorBuilder, mask: Expr, bit_count: int) -> Iterator[Index]:
    """Loop over the indices of the set bits in `mask`, in ascending order. All must be less than `bit_count`."""
    remaining = code.allocate_accumulator(mask, 1)
    set_count = code.assume_range(as_index(code.to_register(apply("popcount", remaining))), 0, bit_count + 1)
    for _ in code.loop(0, set_count, "bit"):
        decremented = subtract(remaining, 1)
        trailing = binary("bit_and", decremented, binary("bit_xor", remaining, -1))  # LLVM matches this as cttz
        yield code.assume_range(as_index(code.to_register(apply("popcount", trailing))), 0, bit_count)
        code.assign(remaining, binary("bit_and", remaining, decremented))
