"""Infers, from affine accesses, the rows that each member of a fusion group computes in an iteration of its loop.

A member is viewed as images of rows. If the intermediates are local (`compute_at`), a producer computes the rows that
its consumers read. If they are global (`compute_with`), a member is shifted by as many iterations as preserve its
dependences on the earlier members.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, groupby, islice, pairwise
from math import prod

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.emit.loops import Tiling, ceil_div
from stridec.schedules.ir import (
    Axis,
    Expr,
    FusionGroup,
    Index,
    Load,
    Stage,
    Storage,
    Tensor,
    Within,
    as_index,
    extents,
    find_nodes,
    rewrite,
    substitute,
)

_MAX_ROW_VARIANTS = 7  # each has specialized code

type TiledAxes = Sequence[tuple[Axis, ...]]  # of each member: its image axes, then its row axis


@dataclass(frozen=True)
class Region:
    """In iteration `i`, the `count` rows from `step * i + start`."""

    step: int = 1
    start: int = 0
    count: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def overlap(self) -> int:
        """The number of rows that the previous iteration's region includes too."""
        return max(0, self.count - self.step)


@dataclass(frozen=True)
class Member:
    stage: Stage
    image_axes: tuple[Axis, ...]
    row_axis: Axis
    region: Region = Region()
    storage: Storage = Storage.GLOBAL

    def bind_axes(self, image: Sequence[Index], row: Index) -> dict[Axis, Index]:
        return {**dict(zip(self.image_axes, image, strict=True)), self.row_axis: row}

    def get_tile_offset(self, access: Load) -> Index:
        """Return the terms of the address of `access` in the tiled axes."""
        return Index(tuple(term for term in access.address.terms if term[0] in (*self.image_axes, self.row_axis)), 0)

    @cached_property
    def tile_offsets(self) -> dict[Tensor, Index]:
        offsets: dict[Tensor, Index] = {}
        for access in (self.stage.target, *self.stage.loads):
            offset = self.get_tile_offset(access)
            is_affine = (access.address - offset).free_axes.isdisjoint([*self.image_axes, self.row_axis])
            if offsets.setdefault(access.tensor, offset) is not offset or not is_affine:
                raise NotApplicableError("a member's accesses to a tensor do not have one row stride")
        return offsets

    def get_row_stride(self, tensor: Tensor) -> int:
        return self.tile_offsets[tensor].factor(self.row_axis)

    @cached_property
    def row_conditions(self) -> list[Within]:
        return [condition for condition in find_nodes(Within, self.stage.body) if self.row_axis in condition.free_axes]

    def enumerate_variants(self, tile_rows: int = 1) -> Iterator[tuple[range, Stage]]:
        """Yield each range of tiles with equal size and borders, and the stage for its first tile of image 0."""
        row = self.row_axis

        def get_borders(index: int) -> list[Expr]:
            return [substitute(condition, {row: as_index(index)}) for condition in self.row_conditions]

        if self.row_conditions:
            assert tile_rows == 1
            starts = (next(equal_rows) for _, equal_rows in groupby(range(row.extent), get_borders))
            runs = ((first, stop, 1) for first, stop in pairwise(chain(starts, [row.extent])))
        else:
            runs = ((run.first, run.stop, run.size) for run in Tiling.regular(row.extent, tile_rows).runs)
        for first, stop, size in runs:
            tile = Axis(row.name, size)
            values = self.bind_axes([as_index(0)] * len(self.image_axes), tile.index + first * tile_rows)
            yield range(first, stop), self.stage.reindex(values, [tile] * (size > 1))

    def validate_rows(self) -> None:
        """Raise `NotApplicableError` unless the rows differ only in their addresses and in a few border cases."""

        def drop_indices(node: Expr) -> Expr:
            return Load(node.tensor, ()) if isinstance(node, Load) else node

        borders = (cond for cond in self.row_conditions if cond.free_axes.isdisjoint(self.image_axes))
        body = rewrite(self.stage.body, drop_indices, dict.fromkeys(borders, as_index(0)))
        if not self.tile_offsets or body.free_axes & {*self.image_axes, self.row_axis}:
            raise NotApplicableError("a member's formula depends on the row")
        if any(islice(self.enumerate_variants(), _MAX_ROW_VARIANTS, None)):
            raise NotApplicableError(f"a member's rows have more than {_MAX_ROW_VARIANTS} border cases")

    def get_footprint(self, access: Load) -> tuple[tuple[int, ...], Region]:
        """Return the image and row dimensions of `access`, and the indices in the last that an iteration accesses."""
        row, images = self.row_axis, tuple(axis.index for axis in self.image_axes)
        for dimension, index in enumerate(access.indices):
            leading = {position: outer for position, outer in enumerate(access.indices[:dimension]) if outer.terms}
            if index.is_affine and (stride := index.factor(row)) > 0 and tuple(leading.values()) == images:
                (low, high), region = (index - row.index * stride).bounds, self.region
                start, last = stride * region.start + low, stride * (region.stop - 1) + high
                dimensions = (*leading, dimension, len(access.indices))  # the rank distinguishes a flat access
                return dimensions, Region(stride * region.step, start, last + 1 - start)
        raise NotApplicableError("a member does not access an intermediate in row order")

    def get_accesses(self, tensor: Tensor) -> list[Load]:
        return [access for access in (self.stage.target, *self.stage.loads) if access.tensor is tensor]


@dataclass(frozen=True)
class TileLoop:
    """The loop that the members of a group run in, for each image."""

    members: tuple[Member, ...]
    is_parallel: bool  # whether a task can start at any iteration, recomputing the overlap of local intermediates

    @property
    def image_axes(self) -> tuple[Axis, ...]:
        return self.members[-1].image_axes

    @property
    def image_count(self) -> int:
        return prod(extents(self.image_axes))

    @cached_property
    def is_row_local(self) -> bool:
        """Whether each row depends only on the same row of local intermediates. A tile may then have many rows."""
        is_tiled = {member.storage for member in self.members[:-1]} == {Storage.TILE}
        return is_tiled and not any(member.row_conditions for member in self.members)

    @property
    def has_line_buffer(self) -> bool:
        return any(member.storage is Storage.LINE_BUFFER for member in self.members)

    def count_iterations(self, tile_rows: int = 1) -> int:
        return max(
            ceil_div(member.row_axis.extent - member.region.start, member.region.step * tile_rows)
            for member in self.members
            if member.storage is Storage.GLOBAL
        )

    @cached_property
    def iteration_bytes(self) -> dict[Tensor, int]:
        """The bytes by which an iteration of one-row tiles advances in each tensor."""
        return {
            tensor: abs(member.get_row_stride(tensor)) * member.region.step * tensor.itemsize
            for member in self.members
            for tensor in member.tile_offsets
        }


def compute_at(stages: Sequence[Stage], tiled_axes: TiledAxes) -> FusionGroup:
    """Return the group that computes `stages` in the loop of the last, and keeps the intermediates local."""
    members = _infer_producer_regions(_create_members(stages, tiled_axes)).members
    return FusionGroup.from_members(stages, tiled_axes, [member.storage for member in members])


def compute_with(stages: Sequence[Stage], tiled_axes: TiledAxes) -> FusionGroup:
    """Return the group that fuses the loops of `stages`, and stores every result."""
    return FusionGroup.from_members(stages, tiled_axes, [Storage.GLOBAL] * len(stages))


@lru_cache(maxsize=64)
def infer_regions(group: FusionGroup) -> TileLoop:
    """Return the loop of `group`. Raises `NotApplicableError` if its members cannot be interleaved."""
    members = _create_members(group.members, group.tiled_axes)
    return _infer_producer_regions(members) if group.local_tensors else _infer_loop_shifts(members)


def _create_members(stages: Sequence[Stage], tiled_axes: TiledAxes) -> list[Member]:
    members = [Member(stage, axes[:-1], axes[-1]) for stage, axes in zip(stages, tiled_axes, strict=True)]
    if len({extents(member.image_axes) for member in members}) > 1:
        raise NotApplicableError("the members' image axes have different extents")
    for member in members:
        if not {*member.image_axes, member.row_axis} <= {*member.stage.axes}:
            raise NotApplicableError("a member reduces along a tiled axis")
        member.validate_rows()
    return members


def _infer_producer_regions(members: Sequence[Member]) -> TileLoop:
    """Visit the producers last to first, and give each the hull of the rows that its consumers read."""
    consumers = [members[-1]]
    for producer in reversed(members[:-1]):
        output = producer.stage.output
        dimensions, row = producer.get_footprint(producer.stage.target)
        if producer.stage.size != output.size or row != Region(row.step, 0, row.step):
            raise NotApplicableError("a producer does not write its full tensor row by row")
        footprints = [member.get_footprint(access) for member in consumers for access in member.get_accesses(output)]
        steps = {read.step if read_dimensions == dimensions else None for read_dimensions, read in footprints}
        if len(steps) != 1 or not (step := steps.pop()) or step % row.step:
            raise NotApplicableError("the consumers do not read an intermediate at its producer's row stride")
        start = min(read.start for _, read in footprints) // row.step
        region = Region(step // row.step, start, ceil_div(max(read.stop for _, read in footprints), row.step) - start)
        storage = Storage.TILE if region == Region() else Storage.LINE_BUFFER
        consumers.insert(0, replace(producer, region=region, storage=storage))
    return TileLoop(tuple(consumers), is_parallel=True)


def _infer_loop_shifts(members: Sequence[Member]) -> TileLoop:
    """Visit the members first to last, and shift each until it runs after every access that it depends on."""
    results = {member.stage.output for member in members}
    reductions = [(member.stage.output, stage) for member in members for stage in member.stage.epilogue_reductions]
    if any((results - {operand}).intersection(stage.inputs) for operand, stage in reductions):
        raise NotApplicableError("an epilogue reduction reads another member's result")
    if {stage.output for _, stage in reductions} & {load.tensor for member in members for load in member.stage.loads}:
        raise NotApplicableError("a member reads the partial sums of an epilogue reduction")

    min_rows, shifted = min(member.row_axis.extent for member in members), list[Member]()
    is_parallel = all(member.row_axis in member.stage.target.free_axes for member in members)
    for member in members:
        step = round(member.row_axis.extent / min_rows)
        member = replace(member, region=Region(step, 0, step))
        dependences = [pair for earlier in shifted for pair in _enumerate_dependences(earlier, member)]
        loop_shift = max([0, *((sink.stop - 1 - source.start) // sink.step for source, sink in dependences)])
        shifted.append(replace(member, region=Region(step, -loop_shift * step, step)))
        is_parallel &= all(rows.start >= 0 and rows.stop <= rows.step for pair in dependences for rows in pair)
    return TileLoop(tuple(shifted), is_parallel)


def _enumerate_dependences(earlier: Member, later: Member) -> Iterator[tuple[Region, Region]]:
    """Yield the footprints of each pair of their accesses to a tensor that either writes."""
    for tensor in dict.fromkeys([earlier.stage.output, later.stage.output]):
        for first in earlier.get_accesses(tensor):
            for second in later.get_accesses(tensor):
                source_dimensions, source = earlier.get_footprint(first)
                dimensions, sink = later.get_footprint(second)
                if (source_dimensions, source.step) != (dimensions, sink.step):
                    raise NotApplicableError("the members advance through a tensor at different rates")
                yield source, sink
