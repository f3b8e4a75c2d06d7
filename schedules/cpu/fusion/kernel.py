"""Emits the kernel of a fusion group.

for each strip of an image:                             partitioned among threads
    for each iteration, for each member:
        for each tile of its region that is new:        in a strip's first iteration, all of them
            run the member's tile kernel                with views of this tile, and its part of the prefetches
"""

from collections.abc import Iterator, Sequence
from functools import partial

from stridec.schedules.algorithm import Lowering
from stridec.schedules.analysis.regions import Member
from stridec.schedules.cpu import machine
from stridec.schedules.cpu.emit.builder import Builder, RegionKernel, define_kernel
from stridec.schedules.cpu.fusion.epilogue_reductions import ReductionEpilogue
from stridec.schedules.cpu.fusion.plan import FusionPlan
from stridec.schedules.cpu.fusion.prefetch import PrefetchSchedule
from stridec.schedules.emit.context import EmitContext
from stridec.schedules.ir import Axis, Index, Load, Stage, Storage, Tensor, index_max, index_min, substitute, unravel

type _MemberKernels = dict[Member, list[tuple[range, RegionKernel]]]  # each kernel with the tiles that it computes


def lower_group(plan: FusionPlan) -> Lowering:
    packing: list[Stage] = []
    kernels: _MemberKernels = {}
    for member, tile_kernels in plan.kernels.items():
        for kernel in tile_kernels:
            config = kernel.get_candidate(plan.register_tiles[member]).config
            *stages, main = kernel.algorithm.lower(kernel.problem, config).parts
            assert isinstance(main, RegionKernel)
            packing += [stage for stage in stages if isinstance(stage, Stage)]
            kernels.setdefault(member, []).append((kernel.tiles, main))
    group, cpu = plan.problem.stage, plan.problem.target
    local = {member.stage.output for member in plan.loop.members if member.storage is not Storage.GLOBAL}
    operands = [tensor for variants in kernels.values() for _, kernel in variants for tensor in kernel.arguments]
    operands += [tensor for member in group.members for stage in member.epilogue_reductions for tensor in stage.inputs]
    inputs = [tensor for tensor in operands if tensor not in local]
    fused = define_kernel(group.output, inputs, cpu, lambda code: _GroupEmitter(code, plan, kernels).emit())
    return Lowering((*packing, fused))


class _GroupEmitter:
    def __init__(self, code: Builder, plan: FusionPlan, kernels: _MemberKernels) -> None:
        self.code, self.plan, self.kernels, self.prefetches = code, plan, kernels, PrefetchSchedule(plan)
        self.output_alias = _find_output_alias(plan)
        self.buffers: dict[Tensor, tuple[Storage, Tensor]] = {}
        self.epilogues: dict[tuple[Stage, ...], ReductionEpilogue] = {}  # shared by the writers of one tensor
        for member in plan.loop.members:
            stage, output = member.stage, member.stage.output
            code.mutable.add(output)
            if member.storage is not Storage.GLOBAL and output is not self.output_alias:
                shape = member.region.count * plan.config.tile_rows, member.get_row_stride(output)
                self.buffers[output] = member.storage, code.allocate_scratch("rows", shape, output.dtype)
            if stage.epilogue_reductions:
                self.epilogues[stage.epilogue_reductions] = ReductionEpilogue(stage, plan.problem.target)

    def emit(self) -> None:
        code, plan, loop = self.code, self.plan, self.plan.loop
        strip, iteration_count = Axis("strip", plan.config.strips), loop.count_iterations(plan.config.tile_rows)
        task_count = machine.choose_task_count(plan.work.cycles, plan.problem)
        work_items = code.parallel_for(loop.image_count * strip.extent, task_count)
        for epilogue in self.epilogues.values():
            epilogue.begin_task(code)
        for work_item in work_items:
            point = unravel(work_item, [*loop.image_axes, strip])
            image = [point[axis] for axis in loop.image_axes]
            first, stop = ((point[strip] + end) * iteration_count // strip.extent for end in (0, 1))
            for iteration in code.loop(first, stop, "iteration"):
                for member in loop.members:
                    origin = iteration * member.region.step + member.region.start
                    for tile in self._loop_new_tiles(member, origin, index_min(iteration - first, 1)):
                        prefetches = list(self.prefetches.get_ranges(member, image, iteration, tile - origin))
                        self._emit_tile(member, image, tile, prefetches)
        for epilogue in self.epilogues.values():
            epilogue.end_task(code)

    def _loop_new_tiles(self, member: Member, origin: Index, has_previous: Index) -> Iterator[Index]:
        """Loop over the region at `origin`, except the overlap with the previous iteration if `has_previous` is 1."""
        region = member.region
        if member.storage is not Storage.LINE_BUFFER:
            return (origin + position for position in self.code.loop(0, region.count, "row"))
        start, stop = origin + has_previous * region.overlap, origin + region.count
        return self.code.loop(index_max(start, 0), index_min(stop, member.row_axis.extent), "row")

    def _emit_tile(self, member: Member, image: list[Index], tile: Index, prefetches: list[tuple[Load, int]]) -> None:
        epilogue = self.epilogues.get(member.stage.epilogue_reductions)
        for tiles, kernel in self.kernels[member]:
            for index in self.code.emit_if_in_range(tile, tiles.start, tiles.stop):
                resolve = partial(self._resolve_address, member, image, index, tiles.start)
                views = {tensor: partial(resolve, tensor) for tensor in member.tile_offsets}
                kernel.emit_region(self.code.with_context(EmitContext(views, epilogue, prefetches, is_nested=True)))

    def _resolve_address(
        self, member: Member, image: Sequence[Index], tile: Index, base_tile: int, tensor: Tensor, address: Index
    ) -> Load:
        """Map `address`, which is that for `base_tile` of image 0, to the storage for `tile` of `image`."""
        tile_rows = self.plan.config.tile_rows
        distance = (tile - base_tile) * tile_rows
        if tensor not in self.buffers:
            offset = substitute(member.tile_offsets[tensor], member.bind_axes(image, distance))
            return (self.plan.problem.stage.output if tensor is self.output_alias else tensor)[address + offset]
        storage, buffer = self.buffers[tensor]
        row_count, row_size = buffer.shape
        if storage is Storage.TILE:
            return buffer[address - base_tile * tile_rows * row_size]
        row = address // row_size + distance * member.get_row_stride(tensor) // row_size
        return buffer[row % row_count, address % row_size]


def _find_output_alias(plan: FusionPlan) -> Tensor | None:
    """Return an intermediate that can use the output buffer, since the root reads it only where it writes."""
    group, root = plan.problem.stage, plan.loop.members[-1].stage
    if not plan.loop.is_row_local or root.reduction or root.epilogue_reductions or group.output in group.inputs:
        return None
    # A second such load may be of the output's previous value, under another name.
    match [load for load in root.loads if (load.tensor.size, load.dtype) == (root.output.size, root.output.dtype)]:
        case [load] if load.address is root.target.address and load.tensor not in group.inputs:
            return load.tensor
    return None
