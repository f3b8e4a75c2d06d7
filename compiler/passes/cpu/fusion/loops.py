"""Fuses the loops of memory-bound stages over the same large tensors, such as a batch norm and the layer after it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from stridec.passes.cpu.fusion.policy import FusionPolicy
from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.analysis.contraction import analyse_contraction, is_contraction
from stridec.schedules.analysis.regions import compute_with, infer_regions
from stridec.schedules.analysis.tiled_axes import find_image_row_axes
from stridec.schedules.cpu.fusion.members import select_tile_kernels
from stridec.schedules.cpu.machine import MAX_CHAIN_LENGTH
from stridec.schedules.ir import FusionGroup, Load, Stage, Tensor, find_nodes
from stridec.schedules.ir.graph import Graph
from stridec.schedules.transforms.split_reduction import MAX_BIASED_CHAIN, accumulate_rows, is_float32_sum

_MAX_TERMS_PER_ELEMENT = 32  # of a member's largest tensor; above this it is compute-bound, and is not worth costing
_MAX_WORKSPACE_GROWTH = 1.6  # over the largest member, since all of a group's tensors are live at once
_MIN_ROW_PIXELS = 12
_MIN_THREAD_UTILIZATION = 0.85


def fuse_loops(graph: Graph, policy: FusionPolicy) -> Graph:
    stages, builder = list[Stage](), _FusionGroupBuilder(graph, policy)
    for stage in graph.stages:
        if _get_largest_tensor(stage).nbytes <= 2 * policy.threads * policy.cpu.l2_bytes:
            builder.add_small_stage(stage)
        elif not builder.try_add_member(stage):
            stages, builder = stages + builder.finish(), _FusionGroupBuilder(graph, policy)
            if not builder.try_add_member(stage):
                stages.append(stage)
    return replace(graph, stages=(*stages, *builder.finish()))


@dataclass
class _FusionGroupBuilder:
    """Grows a group. The small stages among its members are moved `before` or `after` it."""

    graph: Graph
    policy: FusionPolicy
    unfused: list[Stage] = field(default_factory=list)
    before: list[Stage] = field(default_factory=list)
    members: list[Stage] = field(default_factory=list)
    after: list[Stage] = field(default_factory=list)

    def add_small_stage(self, stage: Stage) -> None:
        self.unfused.append(stage)
        (self.after if self._depends_on(stage, self.members + self.after) else self.before).append(stage)

    def try_add_member(self, stage: Stage) -> bool:
        if not _is_memory_bound(stage):
            return False
        with self.policy.record_rejection(stage):
            if self._depends_on(stage, self.after):
                raise NotApplicableError("it needs a result that is computed from all rows of the previous stage")
            before, member, after = _split_row_reduction(stage)
            if member.output in self.graph.aliases:  # the dependence analysis knows each buffer by one name
                raise NotApplicableError("it overwrites an input")
            self.policy.check_requests([stage])
            self._check_limits(_create_group([*self.members, member]))
            self.unfused.append(stage)
            self.before, self.members, self.after = self.before + before, [*self.members, member], self.after + after
            return True
        return False

    def finish(self) -> list[Stage]:
        if len(self.members) > 1:
            with self.policy.record_rejection(self.members[0]):
                self.policy.check_cost(group := _create_group(self.members))
                return [*self.before, group, *self.after]
        return self.unfused

    def _check_limits(self, group: FusionGroup) -> None:
        loop, threads = infer_regions(group), self.policy.threads
        item_count = loop.image_count * (loop.count_iterations() if loop.is_parallel else 1)
        if item_count < _MIN_THREAD_UTILIZATION * (item_count + -item_count % threads):
            raise NotApplicableError(f"the group's work items would not balance {threads} threads")
        if sum(loop.iteration_bytes.values()) > self.policy.cpu.l2_bytes // 2:
            raise NotApplicableError("the rows of two iterations would exceed L2")
        if _count_bytes(group) > _MAX_WORKSPACE_GROWTH * max(map(_count_bytes, group.members)):
            raise NotApplicableError(f"the group would need over {_MAX_WORKSPACE_GROWTH}x the workspace of a member")
        select_tile_kernels(self.policy.create_problem(group), loop, loop.members[-1], tile_rows=1)

    def _depends_on(self, stage: Stage, earlier: list[Stage]) -> bool:
        def get_buffers(tensors: Iterable[Tensor]) -> set[Tensor]:
            return {self.graph.aliases.get(tensor, tensor) for tensor in tensors}

        def writes_into(writer: Stage, user: Stage) -> bool:
            return bool(get_buffers(writer.written_tensors) & get_buffers([user.output, *user.inputs]))

        return any(writes_into(other, stage) or writes_into(stage, other) for other in earlier)


def _create_group(members: list[Stage]) -> FusionGroup:
    return compute_with(members, [find_image_row_axes(member) for member in members])


def _count_bytes(stage: Stage) -> int:
    return sum(tensor.nbytes for tensor in {stage.output, *stage.inputs})


def _get_largest_tensor(stage: Stage) -> Tensor:
    return max((stage.output, *stage.inputs), key=lambda tensor: tensor.nbytes)


def _is_memory_bound(stage: Stage) -> bool:
    largest, term_count = _get_largest_tensor(stage), stage.size * (stage.reduction.length if stage.reduction else 1)
    if len(stage.members) > 1 or term_count > _MAX_TERMS_PER_ELEMENT * largest.size:
        return False
    if len(largest.shape) < 3 or largest.shape[-2] < _MIN_ROW_PIXELS:
        return False
    if not is_contraction(stage):
        return True
    contraction = analyse_contraction(stage)
    has_window = any(operand and operand.window_axes for operand in (contraction.a, contraction.b))
    return not (has_window and contraction.rows and contraction.columns)  # a dense convolution


def _split_row_reduction(stage: Stage) -> tuple[list[Stage], Stage, list[Stage]]:
    """Return `stage` as (stages before, member, stages after). A sum over the tiled axes is accumulated row by row."""
    *images, row = axes = find_image_row_axes(stage)
    factors = find_nodes(Load, stage.reduction) if stage.reduction else []
    if len(factors) > 1 and row not in max(factors, key=lambda load: load.tensor.size).free_axes:
        raise NotApplicableError("each row would read the whole image again")  # as a filter does with channels first
    if not (stage.reduction and stage.reduction.reducer.op and {*axes} <= {*stage.reduction.axes}):
        return [], stage, []
    initialization, member, total = accumulate_rows(stage, images, row)
    max_rows = MAX_BIASED_CHAIN if len(factors) == 1 and is_float32_sum(stage.reduction) else MAX_CHAIN_LENGTH
    if row.extent > max_rows or find_image_row_axes(member) != axes:
        raise NotApplicableError("its sum has too many rows to accumulate in order, or too large a result")
    if not member.reduction:  # as in a pointwise layer with channels first, whose rows are its channels
        raise NotApplicableError("each row would add one term to the whole result")
    return [initialization], member, [total]
