"""Distributes the prefetching of a group's next iteration among the members of the current one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import ceil

from stridec.schedules.analysis.regions import Member
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.fusion.members import uses_micro_kernel
from stridec.schedules.cpu.fusion.plan import FusionPlan
from stridec.schedules.ir import Index, Load, Tensor, get_epilogue_operands, substitute


@dataclass(frozen=True)
class _Stream:
    """A global tensor that `member` accesses first. Iteration 0 accesses it up to the address `front`."""

    member: Member
    tile_offset: Index
    front: int


class PrefetchSchedule:
    """Micro-kernels prefetch, each member's in proportion to its cycles. With none, the slowest loop nest does."""

    def __init__(self, plan: FusionPlan) -> None:
        loop, self._tile_rows = plan.loop, plan.config.tile_rows
        members = [member for member in loop.members if uses_micro_kernel(member.stage, loop)]
        if not members and loop.is_row_local:  # the first member stalls on its own loads, so prefer another
            members = [max(loop.members[len(loop.members) > 2 :], key=plan.image_cycles.__getitem__)]
        ends = list(accumulate(plan.image_cycles[member] for member in members))
        self._fractions = dict(zip(members, pairwise([0, *(end / ends[-1] for end in ends)]), strict=True))

        # The hardware prefetches an elementwise member's sequential accesses, so those get only spare bandwidth.
        spare_bytes = loop.image_count * max(ends, default=0) * plan.problem.target.memory_bytes_per_cycle
        streams = _find_streams(plan) if plan.config.prefetch else {}
        self._streams: dict[Tensor, _Stream] = {}
        for tensor, stream in sorted(streams.items(), key=lambda item: item[1].member not in members):
            if loop.is_row_local or stream.member in members or tensor.nbytes <= spare_bytes:
                self._streams[tensor], spare_bytes = stream, spare_bytes - tensor.nbytes

    def get_ranges(
        self, member: Member, image: Sequence[Index], iteration: Index, position: Index
    ) -> Iterator[tuple[Load, int]]:
        """Yield the (start, length) ranges for the tile at `position` in the region of `member`."""
        begin, end = self._fractions.get(member, (0, 0))
        for tensor, stream in self._streams.items() if end else ():
            row_count = stream.member.region.step * self._tile_rows
            size = stream.tile_offset.factor(stream.member.row_axis) * row_count
            origin = substitute(stream.tile_offset, stream.member.bind_axes(image, iteration * row_count))
            length = ceil(size * (end - begin) / member.region.step)
            yield tensor[origin + stream.front + int(size * begin) + position * length], length


def _find_streams(plan: FusionPlan) -> dict[Tensor, _Stream]:
    group, streams = plan.problem.stage, dict[Tensor, _Stream]()
    tensors = [group.output, *group.inputs]
    large = {tensor for tensor in tensors if plan.loop.is_row_local or machine.exceeds_l2(plan.problem.target, tensor)}
    for member in plan.loop.members:
        stage = member.stage
        operands = (tensor[stage.target.indices] for tensor in get_epilogue_operands(stage))
        for access in (stage.target, *stage.loads, *operands):
            offset = member.get_tile_offset(access)
            if access.tensor in large and (stride := offset.factor(member.row_axis)) > 0:
                last_row = member.region.stop * plan.config.tile_rows - 1
                front = (access.address - offset).bounds[1] + 1 + stride * last_row
                first = streams.get(access.tensor, _Stream(member, offset, front))
                streams[access.tensor] = replace(first, front=max(first.front, front))
    return streams
