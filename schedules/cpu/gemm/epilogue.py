"""Applies a stage's epilogue to the final accumulators, and stores the results."""

from collections.abc import Callable, Iterator, Sequence

from stridec.schedules.analysis.contraction import Contraction
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.cpu.emit.transpose import store_interleaved, transpose
from stridec.schedules.cpu.machine import INDEPENDENT_VECTORS
from stridec.schedules.emit.functions import has_long_dependency_chains
from stridec.schedules.emit.values import get_width, lanes
from stridec.schedules.ir import Axis, Expr, Index, Load, as_index, substitute

IndexMap = Callable[[Index, Index], dict[Axis, Index]]  # maps a tile's (row, column) to the index of every axis


def _concatenate(code: Builder, vectors: Sequence[Load]) -> Load:
    return code.shuffle(vectors, range(sum(map(get_width, vectors))))


def _group_interleaved_rows(addresses: Sequence[Index], column: Axis) -> Iterator[range]:
    """Yield ranges of rows that interleave in the output, as a transposed convolution's phases do, or single rows."""
    step, top = max(1, addresses[0].stride(column) or 1), 0
    while top < len(addresses):
        offsets = [address - addresses[top] for address in addresses[top : top + step]]
        count = step if len(offsets) == step and offsets == list(map(as_index, range(step))) else 1
        yield range(top, top + count)
        top += count


def store_tile(
    code: Builder, contraction: Contraction, sums: Sequence[Sequence[Load]], width: int, index_map: IndexMap
) -> None:
    """Apply the epilogue and store. `sums[row]` holds one row's vectors, whose first `width` lanes are valid."""

    def finalize(row: Index, column: Index, accumulator: Load) -> tuple[Load, Expr]:
        values = index_map(row, column)
        body = substitute(contraction.stage.body, {**values, contraction.reduction: accumulator})
        return substitute(contraction.stage.target, values), body

    row, column = Axis("row", len(sums)), Axis("column", width)
    address = substitute(contraction.stage.target.address, index_map(row.index, column.index))
    batch = 2 if contraction.stage.output.itemsize < sums[0][0].tensor.itemsize else 1  # bytes pack in pairs
    has_long_chains = has_long_dependency_chains(contraction.stage.epilogue, code.approximations.keys())
    if address.stride(column) == 1 and has_long_chains:
        batch = INDEPENDENT_VECTORS
    if batch > 1:
        sums = [[_concatenate(code, regs[i : i + batch]) for i in range(0, len(regs), batch)] for regs in sums]
    lane_count = get_width(sums[0][0])
    vectors = [(start, min(lane_count, width - start)) for start in range(0, width, lane_count)]
    if address.stride(column) == 1 or address.stride(row) != 1 or len(sums) < 3 or lane_count == 1:
        row_addresses = [substitute(address, {row: as_index(index)}) for index in range(len(sums))]
        for rows in _group_interleaved_rows(row_addresses, column):
            for vector, (start, count) in enumerate(vectors):
                stores = [
                    finalize(as_index(index), lanes(count) + start, sums[index][vector].tensor[lanes(count)])
                    for index in rows
                ]
                store_interleaved(code, stores)
        return

    # The output is contiguous along the rows, as with channels first.
    block_size = 1 << (lane_count - 1).bit_length()
    for top in range(0, len(sums), block_size):
        height = min(block_size, len(sums) - top)
        for vector, (start, count) in enumerate(vectors):
            columns = transpose(code, [regs[vector] for regs in sums[top : top + height]], block_size)
            for index in range(count):
                code.assign(*finalize(lanes(height) + top, as_index(start + index), columns[index][lanes(height)]))
