"""The position of a register tile in each loop of the GEMM core, as indices of the emitted code."""

from dataclasses import dataclass

from stridec.schedules.ir import Axis, Index, IndexLike, unravel


@dataclass(frozen=True)
class DepthBlock:
    """One block of K: its position among the blocks, its local axes, and each K axis in terms of those."""

    position: tuple[Index, ...]
    axes: tuple[Axis, ...]
    values: dict[Axis, Index]


@dataclass(frozen=True)
class WorkItem:
    """An independent unit of work: a group, a range of row tiles and a range of panels."""

    group: dict[Axis, Index]
    tiles: tuple[Index, Index]
    panels: tuple[Index, Index]


@dataclass(frozen=True)
class RowTile:
    slot: Index  # index within the work item
    outer: dict[Axis, Index]  # the group axes, and the row axes outside `line`
    line: tuple[Axis, ...]
    start: Index
    height: int

    def get_indices(self, row: IndexLike) -> dict[Axis, Index]:
        return {**self.outer, **unravel(self.start + row, self.line)}


@dataclass(frozen=True)
class Panel:
    slot: Index
    index: Index
    start: Index
    width: int


@dataclass(frozen=True)
class TilePosition:
    """The indices of the loops around one register tile."""

    item: WorkItem
    block: DepthBlock
    rows: RowTile
    panel: Panel
