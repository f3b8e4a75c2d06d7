"""In-register transposition and interleaving of vectors."""

from collections.abc import Sequence
from itertools import accumulate

from stridec.schedules.cpu.emit.statements import VectorBuilder
from stridec.schedules.emit.values import get_lane, get_width, lanes
from stridec.schedules.ir import Expr, Load, Tensor, as_index, substitute

_BLOCK_BYTES = 16  # shuffles are cheapest within 128 bits


def transpose(code: VectorBuilder, rows: Sequence[Expr], width: int) -> list[Tensor]:
    """Return registers where register j holds lane j of each row.

    `width` is a power of two that bounds the row and lane counts. Interleaving rows transposes each 128-bit block; then
    the blocks are swapped across the diagonal.
    """
    vectors = [code.shuffle([row], [min(lane, get_width(row) - 1) for lane in range(width)]) for row in rows]
    vectors += vectors[-1:] * (width - len(rows))
    block_size = min(width, _BLOCK_BYTES // vectors[0].tensor.itemsize)

    def shuffle_pairs(distance: int, indices: list[int], shift: int) -> list[list[Load]]:
        pairs = [(vectors[row], vectors[row + distance]) for row in range(width) if not row & distance]
        return [[code.shuffle(pair, [index + offset for index in indices]) for offset in (0, shift)] for pair in pairs]

    interleaved = [lane // block_size * block_size + lane % block_size // 2 + lane % 2 * width for lane in range(width)]
    for _ in range(block_size.bit_length() - 1):
        vectors = [half for pair in shuffle_pairs(block_size // 2, interleaved, block_size // 2) for half in pair]

    distance = block_size
    while distance < width:
        lower = [lane - distance + width if lane & distance else lane for lane in range(width)]
        pairs = shuffle_pairs(distance, lower, distance)
        vectors = [
            pairs[row // (2 * distance) * distance + row % distance][row // distance % 2] for row in range(width)
        ]
        distance *= 2
    return [vector.tensor for vector in vectors]


def store_interleaved(code: VectorBuilder, stores: Sequence[tuple[Load, Expr]]) -> None:
    """Store (target, value) vectors with interleaved addresses as one vector. The last may be one lane shorter."""
    (first, value), widths = stores[0], [get_width(target) for target, _ in stores]
    if len(stores) > 1:
        starts = [0, *accumulate(widths)]
        indices = [starts[index % len(stores)] + index // len(stores) for index in range(starts[-1])]
        value = code.shuffle([code.to_register(part, get_width(target)) for target, part in stores], indices)
        origin = substitute(first.address, {lane: as_index(0)}) if (lane := get_lane(first)) else first.address
        first = first.tensor[origin + lanes(len(indices))]
    code.assign(first, value)
