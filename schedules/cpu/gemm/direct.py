"""Direct: reads A in place. A tile extends along an image row, so its rows have a constant stride.

Padding is never read. Taps above and below the image are excluded from the loop, and each tile at the left or right
border has specialized code.
"""

from math import prod

from stridec.schedules.algorithm import Problem
from stridec.schedules.analysis.contraction import Coordinate
from stridec.schedules.cpu.gemm.blocking import Blocking, Orientation
from stridec.schedules.cpu.gemm.cost import OperandAccess
from stridec.schedules.cpu.gemm.kernel import Gemm
from stridec.schedules.cpu.gemm.search_space import GemmAlgorithm, compute_window_overlap
from stridec.schedules.emit.loops import Tiling
from stridec.schedules.ir import TRUE, Axis, Within, extents, within
from stridec.targets.cpu.description import Cpu

_MAX_BORDER_TAPS = 150  # border rows times their taps; above this, a padded copy is cheaper


class DirectGemm(Gemm):
    def get_line_tiling(self) -> Tiling:
        line, tiles = self.blocking.line, self.blocking.line_tiles
        border = _find_padded_coordinate(self.orientation, line)
        if not border:
            return tiles
        first, stop = _get_interior_range(border, line[0])
        return tiles.split_runs(lambda start, size: None if first <= start <= stop - size else start)


def _find_padded_coordinate(orientation: Orientation, line: tuple[Axis, ...]) -> Coordinate | None:
    """Return the padded coordinate of A that depends on `line`, if any."""
    return next((dim for dim in orientation.a.coordinates if dim.is_padded and dim.index.free_axes & {*line}), None)


def _get_interior_range(coordinate: Coordinate, row: Axis) -> tuple[int, int]:
    """Return the range of `row` in which no tap reads padding."""
    row_offset = row.index * coordinate.index.factor(row)
    min_offset, max_offset = (coordinate.index - row_offset).bounds
    inside = within(row_offset, coordinate.low - min_offset, coordinate.high - max_offset)
    return (inside.low, inside.high) if isinstance(inside, Within) else (0, row.extent if inside is TRUE else 0)


class Direct(GemmAlgorithm):
    name = "direct"
    core = DirectGemm

    def get_line_axes(self, orientation: Orientation) -> tuple[Axis, ...]:
        return orientation.contiguous_rows

    def get_leading_axis(self, orientation: Orientation, cpu: Cpu) -> Axis | None:
        """Return the tap axis that slides along a tile's rows with channels first. See `MicroKernel.emit_k_loop`."""
        a, tap, rows = orientation.a, orientation.depth[-1], orientation.rows[-1:]
        window = next((coord.index for coord in a.coordinates if coord.index.free_axes == {tap, *rows}), None)
        if window is None or not rows or orientation.is_channelwise or cpu.multiplies_by_lane:
            return None
        return tap if abs(window.factor(tap)) * (tap.extent - 1) >= abs(window.factor(rows[0])) else None

    def must_stage(self, orientation: Orientation, rows: int) -> bool:
        line = self.get_line_axes(orientation)
        if border := _find_padded_coordinate(orientation, line):
            first, stop = _get_interior_range(border, line[0])
            border_rows = line[0].extent - max(0, min(stop, line[0].extent) - max(first, 0))
            taps = prod(extents(border.index.free_axes - {line[0]}))
            if border_rows * min(taps, 2 * rows) > _MAX_BORDER_TAPS:
                return True
        return orientation.needs_staging

    def estimate_access(self, blocking: Blocking, problem: Problem[Cpu]) -> OperandAccess:
        orientation = blocking.orientation
        return OperandAccess(a_overlap=compute_window_overlap(orientation), valid_fraction=orientation.a.valid_fraction)
