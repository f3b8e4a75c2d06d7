"""Warp-level tile multiplication, by fused multiply-adds or on tensor cores.

In both cases a thread holds four consecutive values of K for each of its rows of A and of B. The native MMA
layout differs, but a sum is invariant under a permutation of K that A and B have in common, and the rows
are reordered when the results are stored. So both read their fragments with plain 16-byte loads.
"""

from collections.abc import Callable
from dataclasses import dataclass

from stridec.schedules.cuda.emit.builder import VECTOR_WIDTH, ThreadBuilder
from stridec.schedules.ir import Index, IndexLike, Load, Tensor, add, as_index, multiply
from stridec.targets.cuda.description import Gpu
from stridec.targets.dtype import DType
from stridec.targets.instructions import MultiplyAccumulate

Fragment = Callable[[IndexLike, IndexLike], Load]  # from a thread's row, and a k below 4, to a register


@dataclass(frozen=True)
class LaneCoordinates:
    """A lane's coordinates in its warp."""

    row: Index  # among the lanes that partition the rows of A
    column: Index  # likewise for B
    depth: Index  # its first k within a step
    result_lanes: tuple[Index, ...]  # the lanes whose rows of B are the columns of its results


class FmaWarp:
    """4 x 8 lanes, each with its own register tile. 8 x 8 results take 256 multiply-adds for 16 loads."""

    row_lanes, column_lanes, step = 4, 8, VECTOR_WIDTH
    results_per_column = 1
    shapes: tuple[tuple[int, int], ...] = ((32, 64), (32, 32), (16, 32))

    def locate_lane(self, code: ThreadBuilder, lane: Index) -> LaneCoordinates:
        row, column = code.split_index(lane, lane_row=self.row_lanes, lane_column=self.column_lanes)
        return LaneCoordinates(row, column, as_index(0), (column,))

    def count_instructions(self, rows: int, columns: int) -> int:
        """Return the instructions per K step of a thread that holds `rows` rows of A and `columns` rows of B."""
        return rows * columns * VECTOR_WIDTH

    def multiply_fragments(self, code: ThreadBuilder, accumulators: Tensor, a: Fragment, b: Fragment) -> None:
        rows, _, columns = accumulators.shape
        for k in code.unrolled_loop(VECTOR_WIDTH, "k"):
            for row in code.unrolled_loop(rows, "i"):
                for column in code.unrolled_loop(columns, "j"):
                    accumulator = accumulators[row, 0, column]
                    code.assign(accumulator, add(accumulator, multiply(a(row, k), b(column, k))))


class MmaWarp(FmaWarp):
    """mma.sync multiplies 16 x 8 tiles. Each of 8 quads has its rows, and a quad's lanes partition K."""

    row_lanes, column_lanes, step = 8, 8, 4 * VECTOR_WIDTH
    results_per_column = 2
    shapes = ((64, 64), (64, 32), (32, 32))

    def __init__(self, row: MultiplyAccumulate) -> None:
        self._instruction = f"mma.sync.aligned.m{row.rows}n{row.columns}k{row.depth}.row.col.{row.intrinsic}"
        self._conversion, self._per_register = str(row.conversion), DType.UINT32.itemsize // row.a.itemsize

    def locate_lane(self, code: ThreadBuilder, lane: Index) -> LaneCoordinates:
        quad, member = code.split_index(lane, quad=8, member=4)
        return LaneCoordinates(quad, quad, member * VECTOR_WIDTH, (member * 2, member * 2 + 1))

    def count_instructions(self, rows: int, columns: int) -> int:
        registers = VECTOR_WIDTH // self._per_register
        return (rows + columns) * registers + rows * columns * registers // 4

    def _convert_fragment(self, code: ThreadBuilder, name: str, fragment: Fragment, rows: int) -> Tensor:
        count = self._per_register
        registers = code.allocate_array(name, (rows, VECTOR_WIDTH // count), DType.UINT32)
        for row in code.unrolled_loop(rows, "i"):
            for index in code.unrolled_loop(VECTOR_WIDTH // count, "k"):
                high_first = (fragment(row, index * count + k) for k in reversed(range(count)))
                code.emit_ptx(self._conversion, registers[row, index], *high_first)
        return registers

    def multiply_fragments(self, code: ThreadBuilder, accumulators: Tensor, a: Fragment, b: Fragment) -> None:
        rows, _, columns = accumulators.shape
        left = self._convert_fragment(code, "a_bits", a, rows)
        right = self._convert_fragment(code, "b_bits", b, columns)
        for pair in code.unrolled_loop(left.shape[1] // 2, "k"):  # an instruction takes two registers of each row
            for tile in code.unrolled_loop(rows // 2, "i"):
                for column in code.unrolled_loop(columns, "j"):
                    both_rows, both_ks = (tile * 2, tile * 2 + 1), (pair * 2, pair * 2 + 1)
                    results = [accumulators[row, side, column] for row in both_rows for side in (0, 1)]
                    factors = [left[row, k] for k in both_ks for row in both_rows]
                    factors += [right[column, k] for k in both_ks]
                    code.emit_ptx(self._instruction, *results, *factors, *results)


WARPS = {row.precision: MmaWarp(row) if row.intrinsic else FmaWarp() for row in Gpu.instructions}
