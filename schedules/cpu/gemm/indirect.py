"""Indirect: a table gives the offset of every (pixel, tap) pair, and padding points at one shared row.

A tile can then span rows of the image, and all tiles share the same code. The table has only the axes of
the windows, so it grows with neither the channels nor the batch.
"""

from math import prod

from stridec.schedules.algorithm import Problem
from stridec.schedules.analysis.offsets import build_offset_table
from stridec.schedules.cpu.gemm.blocking import Blocking, Orientation
from stridec.schedules.cpu.gemm.cost import OperandAccess
from stridec.schedules.cpu.gemm.kernel import Gemm
from stridec.schedules.cpu.gemm.micro_kernel import Row
from stridec.schedules.cpu.gemm.search_space import GemmAlgorithm, compute_window_overlap
from stridec.schedules.ir import Axis, extents
from stridec.targets.cpu.description import Cpu
from stridec.targets.dtype import DType


def _get_table_axes(orientation: Orientation) -> list[Axis]:
    axes = (*orientation.groups, *orientation.rows, *orientation.depth)
    return [axis for axis in axes if axis in orientation.a.window_axes]


class IndirectGemm(Gemm):
    def __init__(self, blocking: Blocking, cpu: Cpu) -> None:
        super().__init__(blocking, cpu)
        if axes := _get_table_axes(self.orientation):
            table, load, guard = build_offset_table(self.a, axes)
            self.pre_stages.append(table)
            self.a_row = Row(load, guard)


class Indirect(GemmAlgorithm):
    name = "indirect"
    core = IndirectGemm
    max_rows = 8  # each row needs a pointer in a general-purpose register

    def estimate_access(self, blocking: Blocking, problem: Problem[Cpu]) -> OperandAccess:
        orientation = blocking.orientation
        overlap = 1 if orientation.is_channelwise else compute_window_overlap(orientation)
        # With channels first the taps are the inner loops, and each channel looks them up again.
        last_tap = max((n for n, axis in enumerate(orientation.depth) if axis in orientation.a.window_axes), default=0)
        lookups = prod(axis.extent for axis in orientation.depth[:last_tap] if axis not in orientation.a.window_axes)
        table_bytes = DType.INT32.itemsize * prod(extents(_get_table_axes(orientation)))
        return OperandAccess(row_cycles=2 * lookups, a_overlap=overlap, table_bytes=table_bytes)
