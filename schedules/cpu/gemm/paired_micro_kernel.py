"""The micro-kernel for a dot product that takes two rows at once, as `smmla` does.

The instruction computes a 2 x 2 block of sums, so during the K loop a pair of rows accumulates in such blocks:

    rows r and s, columns 0 to 3:       [r0 r1 s0 s1] [r2 r3 s2 s3]
"""

from collections.abc import Sequence
from itertools import groupby

from stridec.schedules.cpu.gemm.micro_kernel import MicroKernel, Terms
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import Axis, Expr, Load, constant


class PairedMicroKernel(MicroKernel):
    """Requires full vectors of four accumulators."""

    def __post_init__(self) -> None:
        (zero,) = self.reducer.identities
        pairs = range(0, self.height, 2)
        self.blocks = [[self.code.allocate_accumulator(zero, 4) for _ in range(2 * len(self.widths))] for _ in pairs]

    def emit_reduction(self, axes: Sequence[Axis], terms: Terms) -> None:
        self.emit_k_loop(axes, terms)
        self.accumulators = []
        for row in range(self.height):
            blocks, indices = self.blocks[row // 2], [2 * (row % 2) + lane for lane in (0, 1, 4, 5)]
            halves = zip(blocks[::2], blocks[1::2], strict=True)
            vectors = (self.code.shuffle(pair, indices) for pair in halves)
            self.accumulators.append([self.code.allocate_accumulator(vector, 4) for vector in vectors])

    def _multiply_scalars(self, reads: list[tuple[Terms, int, Load]]) -> None:
        code, registers = self.code, dict[object, Expr]()
        for (step, pair), pair_reads in groupby(reads, lambda read: (read[0], read[1] // 2)):
            packed: list[Expr] = [constant(0, self.product.multiply_dtype)] * 2  # for padding, or past the last row
            for _, row, load in pair_reads:
                packed[row % 2] = code.to_register(self.product.read(load))
            a = code.shuffle(packed, [0, 1])
            for index, block in enumerate(self.blocks[pair]):
                b = self._load_b(step, index // 2, registers)
                assert isinstance(b, Load)
                code.assign(block, code.emit_matrix_dot(block, a, b.tensor[lanes(2) + 2 * (index % 2)]))
